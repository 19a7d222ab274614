"""Mixtures of experts whose experts are divided among ranks, against the same role on one rank."""

import asyncio
import functools

import pytest
import torch
import transformers

import chatflow as cf
from chatflow import losses
from chatflow.data.batch import ids_of
from chatflow.data.routing import routings_of
from chatflow.flow.call import Call, running
from chatflow.parallel.rendezvous import local_mesh
from chatflow.roles.loaded_model import DUMMY_ROWS
from chatflow.storage.folder import Folder
from scripts.benchmark_context import PeakBytes
from scripts.harness.driven_roles import SGD, DrivenRole, combined
from scripts.harness.families import load_plain, save_family
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import assert_same_update
from tests.roles.test_layouts import AS_IF_LARGE, offload_and_count
from tests.training.test_checkpoint_shares import assert_holds, restore, save

ALONE = functools.partial(local_mesh, torch.device("cpu"))
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {
    "qwen3_moe": BALANCED,
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 1},  # so that ranks go without tokens
    "gpt_oss": BALANCED,
    "deepseek_v3": {"first_k_dense_replace": 2},  # a pipeline's first stage has no experts
    "qwen3_5_moe": BALANCED,
}
CASES = {
    "qwen3_moe": ("policy", "qwen3_moe", {"optimizer": SGD, "activation_checkpointing": True, "routing_replay": True}),
    "mixtral": ("policy", "mixtral", {"optimizer": SGD, "kv_cache_tokens": 40}),
    "gpt_oss": ("policy", "gpt_oss", {"optimizer": SGD}),
    "deepseek_v3": ("policy", "deepseek_v3", {"optimizer": SGD}),
    "hybrid": ("policy", "qwen3_5_moe", {"optimizer": SGD}),
    "lora": ("policy", "qwen3_moe", {"optimizer": SGD, "lora": {"rank": 2}}),
    "frozen": ("policy", "mixtral", {}),
    "critic": ("critic", "qwen3_moe", {"optimizer": SGD}),
    "reward": ("reward", "mixtral", {"optimizer": SGD}),
}
HOST = {"offload_optimizer": {"device": "cpu"}}
LAYOUTS = {  # ranks, degrees, and the cases with their ZeRO settings
    "ep2": (
        2,
        {"ep": 2},
        [("mixtral", 0), ("hybrid", 1), ("lora", 1), ("frozen",), ("critic", 2, HOST), ("reward", 2)],
    ),
    "ep2-dp4": (4, {"ep": 2}, [("qwen3_moe", 1), ("mixtral", 0)]),
    "ep2-pp2": (4, {"ep": 2, "pp": 2}, [("qwen3_moe", 1), ("deepseek_v3", 0)]),
    "ep2-tp2": (4, {"ep": 2, "tp": 2}, [("gpt_oss", 1)]),
    "ep2-cp2": (4, {"ep": 2, "cp": 2}, [("qwen3_moe", 0)]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    for name, changes in MODELS.items():
        save_family(folder / name, name, **changes)
    return folder


def start_role(mesh, folder, case, zero=0, extra=None, **changes):
    role, model, settings = CASES[case]
    if "optimizer" in settings:
        settings = {"parallel": {"zero": zero}, "deepspeed": {"zero_optimization": extra or {}}} | settings
    return DrivenRole(mesh, role, str(folder / model), **settings | changes)


def experts_held(driven):
    held = [p for name, p in driven.role.model.network.named_parameters() if ".experts." in name]
    return sum(parameter.numel() for parameter in held)


def assert_reads_the_gradient_that_it_steps_by(driven):
    """As `verify` reads it, in step 2."""
    backend = driven.role.model.train_backend
    backend.keep_gradients()
    before = dict(backend.weights())
    driven.step(2)
    expected = {name: before[name] - SGD["lr"] * gradient for name, gradient in backend.gradients()}
    assert_same_update(before, dict(backend.weights()), expected)


def two_steps(mesh, folder, case, *zero):
    """In the second, all replicas but one have no rows."""
    driven = start_role(mesh, folder, case, *zero)
    before = driven.weights()
    driven.step(1)
    assert mesh.size == 1 or offload_and_count(driven.role) == 0
    assert case != "qwen3_moe" or driven.spoil(4)
    if case == "qwen3_moe":
        assert_reads_the_gradient_that_it_steps_by(driven)
    else:
        driven.step(2)
    return driven.report() | {"before": before, "held": experts_held(driven)}


def each_run(mesh, folder, layout):
    return [two_steps(mesh, folder, *run) for run in LAYOUTS[layout][2]]


@functools.cache
def on_one_rank(folder, case):
    return combined([two_steps(ALONE(), folder, case)], 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_metrics_and_updates_match_one_rank(folder, layout):
    if layout == "ep2-tp2" and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 declares no tensor-parallel plan for gpt-oss")
    size, degrees, runs = LAYOUTS[layout]
    by_run = zip(*run_ranks(each_run, size, folder, layout, **degrees), strict=True)
    for (case, *_), reports in zip(runs, by_run, strict=True):
        replica = degrees.get("tp", 1) * degrees.get("pp", 1) * degrees.get("cp", 1)
        ours, expected = combined(reports, replica), on_one_rank(folder, case)
        torch.testing.assert_close(ours["before"], expected["before"], rtol=0, atol=0)
        torch.testing.assert_close(ours["outputs"], expected["outputs"], rtol=0, atol=1e-4)  # tokens too
        assert ours["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-5), case
        if case != "frozen":
            assert expected["metrics"][1, "grad_norm"] > SGD["max_grad_norm"], case
            assert_same_update(expected["before"], ours["weights"], expected["weights"])
        for report in reports:
            torch.testing.assert_close(report["weights"], ours["weights"], rtol=0, atol=0)
            assert report["held"] <= expected["held"] / 2


class Slow(cf.Env):
    """Later prompts have more turns, and wait longer in each."""

    def __init__(self, row):
        self.left = self.index = row["prompt_index"]

    async def step(self, text):
        await asyncio.sleep(0.01 * self.index)
        self.left -= 1
        return (" and" if self.left > 0 else None), 1.0


def episodes_and_slices(mesh, folder):
    """Each replica's slices have another length, and in the second batch only the first replica has rows."""
    driven = start_role(mesh, folder, "qwen3_moe")
    driven.call(1, "begin_rollouts", 1, driven.prompts(1), 2, env=Slow)
    driven.call(1, "begin_rollouts", 2, driven.prompts(2), 2)
    unfinished = True
    while unfinished:
        driven.call(1, "advance_rollouts", 0.01 + 0.1 * mesh.dp_rank)
        unfinished = mesh.sum([sum(driven.role.unfinished_rollouts().values())])[0]
    batches = [driven.call(1, "collect_rollouts", key) for key in (1, 2)]
    batches.append(driven.call(3, "generate", driven.prompts(3), 2, env=Slow, max_new_tokens=3))
    return {
        row: (tokens.tolist(), routing.each[0].tolist())
        for seqs in batches
        for row, tokens, routing in zip(ids_of(seqs), seqs["tokens"], routings_of(seqs), strict=True)
    }


def test_replicas_that_take_different_numbers_of_steps_sample_as_one_rank(folder):
    ranks = run_ranks(episodes_and_slices, 4, folder, ep=2, pp=2)
    assert ranks[0] | ranks[2] == ranks[1] | ranks[3] == episodes_and_slices(ALONE(), folder)


def resume_and_train(mesh, folder, source, target, dtype, zero):
    """The whole state after one more step."""
    driven = start_role(mesh, folder, "qwen3_moe", zero, optimizer=ADAMW, dtype=dtype)
    if source:
        restore(driven.role, Folder(str(source)))
        assert_holds(driven.role, Folder(str(source)))
    before = dict(driven.role.state_dict())
    seqs = driven.call(1, "encode", driven.prompts(1), "chosen", "rejected")
    driven.call(1, "train", losses.nll, seqs, rows=ids_of(seqs))
    save(driven.role, Folder(str(target)))
    assert_holds(driven.role, Folder(str(target)))
    driven.call(1, "export", None if mesh.rank else target / "export")
    return before, dict(driven.role.state_dict()), driven.weights(), driven.metrics[1].get("grad_norm")


def in_each_dtype(mesh, folder, source, target, zero):
    return [
        resume_and_train(mesh, folder, source and source / dtype, target / dtype, dtype, zero)
        for dtype in ("float32", "bfloat16")
    ]


def test_a_checkpoint_resumes_across_changes_of_ep(folder, tmp_path):
    source = None
    for index, (size, degrees, zero) in enumerate([(4, {"ep": 2}, 1), (4, {"ep": 4}, 0), (4, {"ep": 2, "pp": 2}, 1)]):
        target = tmp_path / str(index)
        found = run_ranks(in_each_dtype, size, folder, source, target, zero, **degrees)[0]
        alone = in_each_dtype(ALONE(), folder, source, tmp_path / f"alone-{index}", 0)
        for ours, expected, tolerance in zip(found, alone, (1e-4, 0.1), strict=True):  # bfloat16 has 8 bits
            torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=0)
            assert_same_update(*(_of_weights(state) for state in (ours[0], ours[1], expected[1])), tolerance)
            assert ours[3].value == pytest.approx(expected[3].value, rel=tolerance / 10)
        exported = dict(load_plain(target / "float32" / "export").named_parameters())
        torch.testing.assert_close(exported, found[0][2], rtol=0, atol=0)
        source = target


def _of_weights(state):
    return {key: value for key, value in state.items() if key.startswith("weights/")}


def peak_while_loading(mesh, path, **settings):
    with PeakBytes() as memory:
        DrivenRole(mesh, "policy", path, **settings)
    return memory.peak


def peaks_while_loading(mesh, *paths):
    return [peak_while_loading(mesh, path, **settings) for path in paths for settings in ({}, {"optimizer": SGD})]


WIDE_EXPERTS = 4 * 16 * 3 * 512 * 32 * 4  # bytes


@pytest.fixture(scope="module")
def wide(folder):
    return save_family(folder / "wide", "qwen3_moe", num_experts=16, moe_intermediate_size=512)


def test_a_rank_holds_only_its_own_experts_while_loading(wide, tmp_path):
    """The first model's files have a tensor for each expert, and the second's have them stacked."""
    stacked = save_family(tmp_path, "gpt_oss", num_local_experts=16, intermediate_size=512)
    for peaks in run_ranks(peaks_while_loading, 2, wide, stacked, ep=2):
        assert all(0.5 < peak / WIDE_EXPERTS < 0.6 for peak in peaks), peaks


def under_zero_3(mesh, folder, wide):
    """The most that a forward pass takes, and the weights of a balanced mixture after two steps."""
    freeing = AS_IF_LARGE | {"stage3_prefetch_bucket_size": 64}
    large = DrivenRole(
        mesh, "policy", wide, optimizer=SGD, parallel={"zero": 3}, deepspeed={"zero_optimization": freeing}
    )
    with PeakBytes() as memory:
        large.role.model.backend.forward(DUMMY_ROWS, 1.0)
    driven = start_role(mesh, folder, "qwen3_moe", 3, freeing, activation_checkpointing=False)
    driven.step(1), driven.step(2)
    return memory.peak, driven.weights()


def test_zero_3_frees_each_layers_experts_until_the_backward_pass(folder, wide):
    expected = on_one_rank(folder, "qwen3_moe")
    for peak, weights in run_ranks(under_zero_3, 2, folder, wide):
        assert peak / WIDE_EXPERTS < 0.6
        assert_same_update(expected["before"], weights, expected["weights"])


def progress_while_waiting(mesh, folder):
    experts, shown = start_role(mesh, folder, "frozen").role.model.network.expert_parallel, []
    with running(Call("generate", 1, progress=lambda: shown.append(True))), experts.independent_passes():
        if mesh.rank:
            experts.serve_while(lambda: True)
    return len(shown)


def test_replicas_that_only_wait_for_episodes_show_no_progress_so_that_a_hang_is_seen(folder):
    assert run_ranks(progress_while_waiting, 2, folder, ep=2) == [0, 0]
