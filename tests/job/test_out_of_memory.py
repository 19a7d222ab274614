"""Runs that run out of memory, against undisturbed ones. The errors are simulated, since no test fills a device."""

import gc
import itertools
import json
import logging
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.report.stored import read_run
from chatflow.rollout.builtin import paged, sampling
from chatflow.rollout.builtin.kv_cache import KVCache
from chatflow.storage.folder import Folder
from scripts.harness.runs import assert_identical_run, assert_same_run, assert_same_samples, merge, metrics
from scripts.harness.tiny import save_tiny_lm
from tests.engines import Echo, save_lm
from tests.job.cramped_roles import run_out

ROLES = Path(__file__).with_name("cramped_roles.py")
NO_RESTARTS = {"faults": {"max_restarts": 0}}


def cramped(role, limit, *phases, **params):
    return {"role": f"{ROLES}:{role}", "params": {"limit": limit, "phases": phases, **params}}


@pytest.fixture(autouse=True)
def quick_collections():
    """Each retry collects garbage, and a run in bfloat16 undoes `frozen_heap`."""
    gc.freeze()


@pytest.fixture
def log(caplog):
    """The `chatflow` logger's messages since the last call."""
    logger = logging.getLogger("chatflow")
    logger.addHandler(caplog.handler)

    def take():
        text = "\n".join(dict.fromkeys(record.getMessage() for record in caplog.records))
        caplog.clear()
        return text

    yield take
    logger.removeHandler(caplog.handler)


def lowerings(text):
    found = re.findall(r"Lowering models\.(\S+) from (\d+) to (\d+)", text)
    return [(key, int(old), int(new)) for key, old, new in found]


def assert_same_metrics(run, other):
    for ours, theirs in zip(metrics(run), metrics(other), strict=True):
        keys = [key for key in theirs if "time" not in key and "second" not in key and "idle" not in key]
        assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, abs=1e-4)


@pytest.fixture(scope="module")
def straight(shelf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    cf.run(shelf.grpo(folder), local=True)
    return folder


def test_each_role_lowers_its_budget_in_place_and_the_run_is_the_undisturbed_one(shelf, tmp_path, log):
    common = {"params": {"mini_batches": 2, "epochs": 2}, "data": {"eval": shelf.prompts}}
    cf.run(shelf.ppo(tmp_path / "straight", **common), local=True)
    models = {
        "actor": cramped("Policy", 30, "backward", since=2),
        "critic": cramped("Critic", 40, "score", "train"),
        "ref": cramped("Policy", 40, "score"),
        "reward": cramped("Reward", 80, "score"),
    }
    cf.run(shelf.ppo(tmp_path / "run", models=models, **common), local=True)
    assert_same_run(tmp_path / "run", tmp_path / "straight", shelf.lm)
    assert_same_metrics(tmp_path / "run", tmp_path / "straight")
    text = log()
    assert {key for key, _, _ in lowerings(text)} == {f"{name}.micro_batch_tokens" for name in models}
    assert "starts again" not in text
    assert read_run(Folder(str(tmp_path / "run"))).lowered == {f"models.{name}.micro_batch_tokens" for name in models}
    for tokens, new in re.findall(r"a micro-batch of (\d+) tokens.* to (\d+)", text):
        assert int(tokens) // 2 <= int(new) < int(tokens)  # straight to the first half that changes it


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_later_update_is_made_again_without_its_gradient_metrics_or_random_numbers(shelf, tmp_path, log, dtype):
    def run(name, budget, fail_at):
        calls = itertools.count(1)

        @cf.loss
        def noisy(logprobs):
            cf.log("tokens", len(logprobs), reduce="sum")
            noise = torch.rand(len(logprobs)) + random.random() + np.random.rand()
            if next(calls) == fail_at:
                logprobs.register_hook(lambda gradient: run_out())
            return -noise * logprobs

        def flow(models, batch):
            models.actor.train(noisy, models.actor.encode(batch, "prompt"), epochs=2)

        models = {"actor": {"micro_batch_tokens": budget, "dtype": dtype}, "ref": None, "reward": None}
        config = shelf.grpo(tmp_path / name, compute_flow=None, params=None, steps=1, models=models)
        cf.run(merge(config, {"data": {"prompts_per_step": 12}}), flow, local=True)

    # The second micro-batch fails, when the first has already added its gradient.
    run("run", 128, fail_at=2)
    [(_, _, lower)] = lowerings(log())
    run("straight", lower, fail_at=None)
    assert_identical_run(tmp_path / "run", tmp_path / "straight")
    assert_same_metrics(tmp_path / "run", tmp_path / "straight")


def test_a_prefill_pass_lowers_the_micro_batch_and_an_allocation_the_cache(shelf, tmp_path, straight, log, monkeypatch):
    cf.run(shelf.grpo(tmp_path / "prefill", models={"actor": cramped("Policy", 14, "sample")}), local=True)
    assert {key for key, _, _ in lowerings(log())} == {"actor.micro_batch_tokens"}
    assert_same_run(tmp_path / "prefill", straight, shelf.lm)

    zeros = KVCache._zeros
    monkeypatch.setattr(KVCache, "_zeros", lambda self, like, n: run_out() if n > 12 else zeros(self, like, n))
    monkeypatch.setattr(paged, "small_batch_forwards", lambda *_: run_out())
    cf.run(shelf.grpo(tmp_path / "cache"), local=True)
    text = log()
    assert {key for key, _, _ in lowerings(text)} == {"actor.kv_cache_tokens"} and "samples more slowly" in text
    assert_same_run(tmp_path / "cache", straight, shelf.lm)


@pytest.mark.parametrize(("arch", "staleness"), [("llama", 0), ("llama", 1), ("bloom", 0)])
def test_episodes_go_on_after_a_failure_between_drawing_a_token_and_taking_it(
    shelf, tmp_path, log, monkeypatch, arch, staleness
):
    started = []

    class Counted(Echo):
        def start(self, row):
            started.append(row["prompt_index"])
            return super().start(row)

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3, env=Counted)
        models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)

    def run(name):
        models = {"actor": {"path": save_tiny_lm(tmp_path / "lm", arch)}, "ref": None, "reward": None}
        changes = {"compute_flow": None, "params": None, "steps": 1, "schedule": {"max_staleness": staleness}}
        cf.run(shelf.grpo(tmp_path / name, models=models, **changes), flow, local=True)

    run("straight")
    draw, steps = sampling._gumbel_max, itertools.count()

    def draw_and_fail(probs, rows):
        tokens = draw(probs, rows)
        return run_out() if len(rows) > 1 and rows[0].logprobs and next(steps) == 2 else tokens

    monkeypatch.setattr(sampling, "_gumbel_max", draw_and_fail)
    run("run")
    assert [key for key, _, _ in lowerings(log())] == ["actor.kv_cache_tokens"]
    assert_same_samples(tmp_path / "run", tmp_path / "straight")
    assert len(started) == 2 * 12


def test_a_failure_in_a_roles_own_code_replaces_it_and_counts_as_no_restart(shelf, tmp_path, straight, log):
    models = {"actor": cramped("Wrapper", 300), "ref": cramped("Wrapper", 512)}
    cf.run(shelf.grpo(tmp_path, models=models, checkpoint={"every": 1}, **NO_RESTARTS), local=True)
    assert lowerings(log()) == [
        ("ref.micro_batch_tokens", 1024, 512),
        ("actor.micro_batch_tokens", 1024, 512),
        ("actor.micro_batch_tokens", 512, 256),
    ]
    assert_identical_run(tmp_path, straight)


def test_a_lower_budget_is_remembered_until_the_config_has_another(shelf, tmp_path, log):
    @cf.loss
    def interrupted(logprobs):
        if len(logprobs) > 20:
            run_out()
        raise ValueError("the run ends in the middle of this task")

    def flow(models, batch):
        models.actor.train(interrupted, models.actor.generate(batch, n=3))

    def attempt(**settings):
        models = {"actor": settings, "ref": None, "reward": None}
        with pytest.raises(cf.RunFailed, match="in the middle"):
            cf.run(shelf.grpo(tmp_path, compute_flow=None, params=None, models=models), flow, local=True)
        return lowerings(log())

    first = attempt()
    stored = {"actor": {"micro_batch_tokens": {"configured": "auto", "lowered": first[-1][2]}}}
    assert first[0][1] == 1024 and json.loads((tmp_path / "lowered_budgets.json").read_text()) == stored
    assert attempt() == []
    assert attempt(micro_batch_tokens=500)[0][1] == 500
    assert attempt(micro_batch_tokens=1) == [] and not (tmp_path / "lowered_budgets.json").exists()
    (tmp_path / "lowered_budgets.json").write_text(
        '{"actor": {"micro_batch_tokens": {"configured": "auto", "lowered": 0}}}'
    )
    assert attempt() == first


@cf.loss
def negated(logprobs):
    return -logprobs


def test_vllm_starts_again_with_a_cache_that_still_holds_the_longest_row(shelf, tmp_path, log):
    """Against the stand-in, which here has room for 1,000 tokens of 1 KiB."""
    shutil.copy(ROLES.parents[1] / "rollout/vllm_stand_in.py", module := tmp_path / "vllm.py")
    check = 'if arguments["kv_cache_memory_bytes"] > 1000 * 1024:\n            raise RuntimeError("CUDA out of memory")'
    module.write_text(module.read_text().replace("import torch", f"{check}\n        import torch"))

    def run(context):
        actor = {
            "path": save_lm(tmp_path / f"lm{context}", max_position_embeddings=context),
            "calls": {"generate": {"engine": "vllm"}},
            "kv_cache_tokens": 1000,
            "env": {"CHATFLOW_VLLM_PYTHON": "", "PYTHONPATH": str(tmp_path)},
        }
        models = {"actor": actor, "ref": None}
        cf.run(shelf.grpo(tmp_path / str(context), steps=1, models=models, params={"kl_coef": 0}), local=True)

    run(context=300)
    assert lowerings(log()) == [("actor.kv_cache_tokens", 1000, 500), ("actor.kv_cache_tokens", 500, 300)]
    with pytest.raises(cf.RunFailed, match=r"vLLM with a KV cache of 1000 tokens does not fit.*length of a row"):
        run(context=2000)


@cf.loss(per="group")
def whole_groups(logprobs):
    run_out()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("row", r"one row of \d+ tokens does not fit.*sampling.max_new_tokens.*actor.activation_checkpointing"),
        ("sampling", r"sampling one row of \d+ tokens does not fit.*sampling.max_new_tokens"),
        ("group", r"a group of 3 rows and \d+ tokens, which its loss keeps whole, does not fit.*fewer rows"),
        ("state", r"the state of actor itself does not fit.*Its [\d,]+ weights.*models.actor.lora"),
    ],
)
def test_what_no_budget_can_shrink_ends_the_run_and_leaves_no_budget_low(shelf, tmp_path, monkeypatch, case, message):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        models.actor.train(whole_groups if case == "group" else negated, seqs)

    if case == "state":
        monkeypatch.setattr(torch.optim.SGD, "step", lambda *_, **__: run_out())
    actor = {"row": cramped("Policy", 0, "train"), "sampling": cramped("Policy", 0, "sample")}.get(case, {})
    config = shelf.grpo(tmp_path, compute_flow=None, params=None, models={"actor": actor, "ref": None, "reward": None})
    with pytest.raises(cf.RunFailed, match=f"(?s)CUDA out of memory.*Out of memory: {message}"):
        cf.run(config, flow, local=True)
    assert not (tmp_path / "lowered_budgets.json").exists()


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
def test_one_rank_of_two_runs_out_while_its_peer_waits_in_a_collective(shelf, tmp_path, straight, log):
    """Workers are slow to start, so the actor's limit is one that a single replacement meets."""
    models = {
        "actor": cramped("Policy", 32, "backward", rank=1, since=2) | {"parallel": {"zero": 2}},
        "ref": cramped("Policy", 32, "score") | {"devices": [1, 2]},
    }
    cf.run(shelf.grpo(tmp_path, models=models, pools={"main": {"devices": 2}}, checkpoint={"every": 1}, **NO_RESTARTS))
    assert {key for key, _, _ in lowerings(log())} == {"actor.micro_batch_tokens", "ref.micro_batch_tokens"}
    assert_same_run(tmp_path, straight, shelf.lm)
