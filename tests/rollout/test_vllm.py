"""What the contract does not cover: vLLM's arguments, its process, tensor parallelism, and a whole run."""

import os
import signal
import sys
import time
import venv
from statistics import mean

import psutil
import pytest
import torch

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.flow.call import Call, running
from chatflow.flow.role import RankContext
from chatflow.models.rows import TokenRow
from chatflow.parallel.direct import Offer, libraries
from chatflow.records.errors import Refused, RunFailed
from chatflow.roles.policy import Policy
from chatflow.rollout.request import SamplingParams
from chatflow.rollout.vllm.arguments import vllm_arguments
from chatflow.rollout.vllm.child import PYTHON, Peer
from chatflow.rollout.vllm.engine import VllmEngine
from chatflow.runtime.failures import describe_failure
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import metrics, samples
from scripts.harness.tiny import EOS, tiny_tokenizer
from tests.engines import (
    Echo,
    cut_at,
    gap,
    needs_vllm,
    prompts,
    requests,
    save_lm,
    through_one_buffer,
    tokens,
    vllm_config,
)
from tests.models.reference import plain_lm, plain_scores


def arguments(path, device="cpu", tp=1, **settings):
    config = vllm_config(path, **settings)
    return vllm_arguments(config, config.models["actor"], device, tp)


def start(shelf, python):
    return VllmEngine(arguments(shelf.lm), key="here", peer=Peer(), env={PYTHON: str(python)}, on_progress=int)


def test_the_cache_holds_the_models_budget_unless_a_share_of_the_device_is_given(tmp_path):
    path = save_lm(tmp_path, max_position_embeddings=9000)
    ours = arguments(path, "cuda", 2, model={"kv_cache_tokens": 1000})
    # Keys and values, 2 layers, one of 2 heads of width 32, 2 bytes.
    assert ours["kv_cache_memory_bytes"] == (1000 + 512) * 2 * 2 * 32 * 2
    assert (ours["max_model_len"], ours["dtype"], ours["enable_sleep_mode"]) == (1000, "bfloat16", True)
    long = {"data": {"train": "rows.jsonl", "max_prompt_tokens": 2000}, "model": {"kv_cache_tokens": 1000}}
    assert arguments(path, **long)["max_model_len"] == 2000 + 128
    config = vllm_config(path, **long)
    assert vllm_arguments(config, config.models["actor"], "cpu", 1, 5000)["max_model_len"] == 2000 + 5000
    assert arguments(path, episodes={"max_tokens": 6000}, **long)["max_model_len"] == 2000 + 6000
    theirs = arguments(path, "cuda", call={"engine_args": {"gpu_memory_utilization": 0.6}})
    assert theirs["gpu_memory_utilization"] == 0.6 and "kv_cache_memory_bytes" not in theirs


@pytest.mark.parametrize(("name", "fix"), [("tensor_parallel_size", "parallel.tp"), ("logprobs_mode", "remove")])
def test_an_argument_that_chatflow_sets_is_refused_by_check(shelf, tmp_path, name, fix):
    actor = {"calls": {"generate": {"engine": "vllm", "engine_args": {name: 2}}}}
    with pytest.raises(Refused, match=f"models.actor.calls.generate.engine_args.{name}: .*{fix}"):
        preflight(load_config(shelf.grpo(tmp_path, models={"actor": actor})))


def test_a_python_that_is_missing_or_lacks_vllm_is_refused(shelf, tmp_path):
    with pytest.raises(Refused, match=f"{PYTHON}: cannot run"):
        start(shelf, tmp_path / "bin/python")
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(Refused, match=f"here.engine: .* has no vLLM; .*{PYTHON}"):
        start(shelf, tmp_path / "bin/python")


def test_a_child_that_is_killed_counts_as_a_lost_worker(shelf, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\nkill -9 $$\n")
    python.chmod(0o755)
    with pytest.raises(RunFailed, match="ended with status -9") as raised:
        start(shelf, python)
    assert describe_failure(raised.value, "actor", None).kind == "lost"


def test_a_child_that_dies_is_reported_with_its_output_and_had_no_usage_report(shelf, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    monkeypatch.delenv("VLLM_LOGGING_LEVEL", raising=False)
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$VLLM_NO_USAGE_STATS $VLLM_HOST_IP"; exit 3\n')
    python.chmod(0o755)
    with pytest.raises(RunFailed, match=r"ended with status 3\n1 127\.0\.0\.1"):
        start(shelf, python)


def test_the_child_needs_no_cuda_toolkit_nor_a_peers_memory_and_finds_its_own_tools(shelf, tmp_path, monkeypatch):
    names = "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_LOGGING_LEVEL"
    for name in names:
        monkeypatch.delenv(name, raising=False)
    (python := tmp_path / "python").write_text(f'#!/bin/sh\necho "${names[0]} ${names[1]} $(ninja)"; exit 3\n')
    (ninja := tmp_path / "ninja").write_text("#!/bin/sh\necho its own ninja\n")
    for program in (python, ninja):
        program.chmod(0o755)
    with pytest.raises(RunFailed, match=r"\n0 0 its own ninja"):
        start(shelf, python)
    monkeypatch.setenv(names[0], "1")
    with pytest.raises(RunFailed, match=r"\n1 0 its own ninja"):
        start(shelf, python)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, {"pass_config": {"fuse_allreduce_rms": False}}),
        (3, {"mode": 3, "pass_config": {"fuse_allreduce_rms": False}}),
        ({"pass_config": {"enable_sp": False}}, {"pass_config": {"fuse_allreduce_rms": False, "enable_sp": False}}),
        ({"pass_config": {"fuse_allreduce_rms": True}}, {"pass_config": {"fuse_allreduce_rms": True}}),
    ],
)
def test_tensor_ranks_fuse_no_all_reduce_unless_asked_to(shelf, given, expected):
    call = {"engine_args": {"compilation_config": given} if given else {}}
    assert arguments(shelf.lm, "cuda", 2, call=call)["compilation_config"] == expected


def longer_than_the_cache(shelf, folder):
    """A config and a flow whose call asks for more tokens than both the run's limit and `kv_cache_tokens`."""

    def flow(models, batch):
        models.reward.score(models.actor.generate(batch, max_new_tokens=150))

    actor = {"path": save_lm(folder / "lm"), "kv_cache_tokens": 64, "calls": {"generate": {"engine": "vllm"}}}
    changes = {"data": {"max_prompt_tokens": 40}, "sampling": {"stop_ids": []}, "models": {"actor": actor}}
    return shelf.grpo(folder / "run", steps=1, params=None, **changes), flow


def test_vllm_starts_with_room_for_a_calls_own_limit(shelf, tmp_path, monkeypatch):
    def refuse(self, arguments, **_):
        raise Refused(f"max_model_len is {arguments['max_model_len']}.")

    monkeypatch.setattr(VllmEngine, "__init__", refuse)
    config, flow = longer_than_the_cache(shelf, tmp_path)
    with pytest.raises(Refused, match=r"max_model_len is 190\."):
        cf.run(config, compute_flow=flow, local=True)


@needs_vllm
def test_vllm_samples_to_a_calls_own_limit(shelf, tmp_path):
    config, flow = longer_than_the_cache(shelf, tmp_path)
    assert cf.run(config, compute_flow=flow, local=True)[0]["actor/completion_length"] == 150


def start_and_die(mesh, shelf, python, pid_file):
    def die():
        pid_file.write_text(str(psutil.Process().children()[0].pid))
        os.kill(os.getpid(), signal.SIGKILL)

    VllmEngine(arguments(shelf.lm), key="", peer=Peer(), env={PYTHON: str(python)}, on_progress=die)


def test_a_busy_child_counts_as_progress_and_ends_with_its_parent(shelf, tmp_path):
    """The child is stuck where it imports vLLM, and its parent is killed at the first report of progress."""
    venv.create(tmp_path, symlinks=True)
    (tmp_path / "lib/python{}.{}/site-packages/vllm.py".format(*sys.version_info)).write_text("while True: pass")
    with pytest.raises(AssertionError, match="died"):
        run_ranks(start_and_die, 1, shelf, tmp_path / "bin/python", tmp_path / "pid")

    def alive():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive()


def sample_around_a_sync(mesh, path, other):
    config = vllm_config(path, sampling={"max_new_tokens": 40, "temperature": 0.6})
    policy = Policy(RankContext("actor", config, mesh, serves_generate=True))
    with running(Call("generate", 1)):
        policy.setup()
        before = policy.generator.engine.sample(requests(), policy.generator.sampling_params(None))
        policy.begin_rollouts("plain", prompts("one two"), 3)
        policy.begin_rollouts("episodes", prompts("three", "four"), 2, env=Echo)
        policy.begin_rollouts("stopped", prompts("five"), 8, stop=["e", "t"], max_new_tokens=70, top_k=100)
        policy.advance_rollouts(1e-9)
        policy.offload()
        policy.onload()
        policy.load_weights(through_one_buffer(other))
        policy.counters.version = 1
        while any(policy.unfinished_rollouts().values()):
            policy.advance_rollouts(0.25)
        carried = [policy.collect_rollouts(key) for key in ("plain", "episodes", "stopped")]
        after = policy.generator.engine.sample(requests(), policy.generator.sampling_params(None))
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    addresses = {connection.laddr.ip for process in processes for connection in process.net_connections()}
    with running(Call("sync", 2)):
        with pytest.raises(RunFailed, match=r"did not reach model\.norm\.weight"):
            policy.load_weights(pair for pair in through_one_buffer(path) if pair[0] != "model.norm.weight")
        with pytest.raises(RunFailed, match="has stopped"):
            policy.generator.engine.sample(requests(), policy.generator.sampling_params(None))
    return before, after, addresses, carried


@needs_vllm
def test_two_tensor_ranks_of_vllm_sample_alike_and_take_a_sync_on_the_loopback(tmp_path):
    """Qwen2 has biases, and here a head of its own."""
    path, other = (save_lm(tmp_path / str(seed), "qwen2", seed, hidden_size=128) for seed in range(2))
    first, second = run_ranks(sample_around_a_sync, 2, path, other, tp=2, timeout=600)
    for weights, ours, theirs in zip((path, other), first[:2], second[:2], strict=True):
        assert tokens(ours) == tokens(theirs)
        print(f"largest log-prob difference {(worst := gap(weights, requests(), ours, 0.6)):.1e}")
        assert worst < 1e-3
    for seqs, theirs in zip(first[3], second[3], strict=True):  # begun before the sync, and ended after it
        assert seqs["raw_text"] == theirs["raw_text"]
        rows = [TokenRow(*pair) for pair in zip(seqs["tokens"], seqs["mask"], strict=True)]
        with torch.no_grad():
            old, new = (plain_scores(plain_lm(weights), rows, 0.6)[0] for weights in (path, other))
        errors = torch.cat(seqs.logprobs) - torch.where(torch.cat(seqs.token_versions) == 0, old, new)
        print(f"across the sync {errors.abs().max():.1e}")
        assert errors.abs().max() < 1e-3
    assert [0] + [1] * 39 in [versions.tolist() for versions in first[3][0]["token_versions"]]
    assert first[3][1]["env_reward"] == (1.5,) * 4
    stopped, hf = first[3][2], tiny_tokenizer()
    assert "stop" in stopped["finish_reason"]
    for ids in map(list, stopped["completion_ids"]):
        assert cut_at(hf, ids, ["e", "t"]) == (ids, "length" if ids[-1] == EOS or len(ids) == 70 else "stop")
    assert {address.removeprefix("::ffff:") for address in first[2] | second[2]} == {"127.0.0.1"}


@needs_vllm
def test_a_sync_reaches_the_experts_in_vllm(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    path, other = (save_lm(tmp_path / str(seed), "qwen3_moe", seed, **sizes) for seed in range(2))
    engine = VllmEngine(arguments(path), key="", peer=Peer(), env={}, on_progress=int)
    # First a search for its parts fails in the middle of a layer, which must leave no zeros behind.
    shapes = {name: weight.shape for name, weight in through_one_buffer(other) if "k_proj" not in name}
    offer = Offer(("127.0.0.1", 0), "unused", 2, 1, libraries(torch.device("cpu")), shapes | {"no.such": (1,)}, None)
    assert engine.direct_receiver().prepare(offer).problem.startswith("ValueError")
    engine.load_weights(through_one_buffer(other))
    assert gap(other, requests(), engine.sample(requests(), SamplingParams(12, 1.0)), 1.0) < 1e-3
    engine.close()


@needs_vllm
def test_grpo_through_vllm_raises_the_reward(shelf, tmp_path):
    """With LoRA, so that what vLLM gets is merged, and the reference is the actor without its adapters."""
    path = save_lm(tmp_path / "lm")
    optimizer = {"name": "adamw", "lr": 0.02, "max_grad_norm": 1.0}
    actor = {"path": path, "optimizer": optimizer, "lora": {"rank": 8, "alpha": 16.0}}
    config = shelf.grpo(
        tmp_path / "run",
        steps=25,
        params={"samples_per_prompt": 8, "kl_coef": 0.001},
        models={"actor": actor | {"calls": {"generate": {"engine": "vllm"}}}, "ref": {"path": path}},
    )
    cf.run(config, local=True)

    rows = metrics(tmp_path / "run")
    rewards, worst = [row["reward"] for row in rows], max(row["logprob_gap"] for row in rows)
    print(f"reward {mean(rewards[:3]):.2f} -> {mean(rewards[-3:]):.2f}, largest logprob_gap {worst:.1e}")
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.25
    assert worst < 1e-3
    assert {row["policy_version"] for row in samples(tmp_path / "run", 25)} == {24}
