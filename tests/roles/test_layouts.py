"""Every role, in each layout, against the same role on one rank."""

import functools
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import chatflow as cf
from chatflow import losses
from chatflow.data.batch import ids_of
from chatflow.models import weight_files
from chatflow.models.language import LanguageModel
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused
from chatflow.training import offload
from scripts.harness.driven_roles import SGD, DrivenRole, combined
from scripts.harness.families import save_family
from scripts.harness.ranks import needs_gpus, run_ranks
from scripts.harness.runs import assert_same_run, assert_same_update, metrics, weights
from scripts.harness.tiny import save_tiny_lm
from tests.kernels.cpu import use_onednn

ALONE = functools.partial(local_mesh, torch.device("cpu"))
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
# By default ZeRO-3 never releases a small weight, which would hide a missing gather.
AS_IF_LARGE = {"stage3_param_persistence_threshold": 8, "stage3_max_reuse_distance": 64}
HOST = {"device": "cpu"}
MODELS = {
    # Sizes that two ranks do not divide, a middle stage, and each family's own kind of weight.
    "llama": {"vocab_size": 301, "intermediate_size": 47, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {},
}
CASES = {
    "llama": ("policy", "llama", {"optimizer": SGD}),
    "qwen3": ("policy", "qwen3", {"optimizer": SGD, "activation_checkpointing": True}),
    "qwen2": ("policy", "qwen2", {"optimizer": SGD, "kv_cache_tokens": 40}),
    "hybrid": ("policy", "qwen3_5_text", {"optimizer": SGD, "activation_checkpointing": True}),
    "frozen": ("policy", "mistral", {}),
    "critic": ("critic", "mistral", {"optimizer": SGD}),
    "reward": ("reward", "qwen2", {"optimizer": SGD}),
}
LAYOUTS = {  # ranks, tp, pp, and the cases with their ZeRO settings
    "tp2": (2, 2, 1, [(case, 0, {}) for case in CASES if case != "hybrid"]),
    "pp2": (2, 1, 2, [(case, 0, {}) for case in ("llama", "frozen", "critic", "reward")]),
    "pp3": (3, 1, 3, [("qwen3", 0, {}), ("qwen2", 0, {})]),
    "tp2-pp2": (4, 2, 2, [("llama", 0, {}), ("critic", 0, {})]),
    "pp2-dp2": (4, 1, 2, [("qwen3", 1, {}), ("reward", 0, {})]),
    "tp2-dp2": (4, 2, 1, [("llama", 1, {}), ("qwen3", 3, AS_IF_LARGE), ("reward", 2, {}), ("critic", 0, {})]),
    "dp2": (
        2,
        1,
        1,
        [
            ("reward", 0, {}),
            ("llama", 1, {}),
            ("qwen3", 3, AS_IF_LARGE),
            ("hybrid", 3, AS_IF_LARGE),
            ("critic", 2, {"offload_optimizer": HOST}),
            ("llama", 3, {"offload_optimizer": HOST, "offload_param": HOST, **AS_IF_LARGE}),
        ],
    ),
}
RUNS = [
    pytest.param(device, layout, i, id=f"{device}-{layout}-{case}-{zero}", marks=needs_gpus(2) * (device == "cuda"))
    for layout, (size, _, _, runs) in LAYOUTS.items()
    for device in (("cpu", "cuda") if size == 2 else ("cpu",))
    for i, (case, zero, _) in enumerate(runs)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    for name, sizes in MODELS.items():
        save_tiny_lm(folder / name, name, num_hidden_layers=3, **sizes)
    save_family(folder / "qwen3_5_text", "qwen3_5_text")
    # Most checkpoints are bfloat16, and larger ones come in several files.
    model = AutoModelForCausalLM.from_pretrained(folder / "qwen2", dtype=torch.bfloat16)
    (folder / "qwen2" / "model.safetensors").unlink()
    model.save_pretrained(folder / "qwen2", max_shard_size=30_000)
    return folder


def start_role(mesh, folder, case, zero=0, extra=None, **changes):
    role, model, settings = CASES[case]
    if "optimizer" in settings:
        settings = {"parallel": {"zero": zero}, "deepspeed": {"zero_optimization": extra or {}}} | settings
    return DrivenRole(mesh, role, str(folder / model), **settings | changes)


def offload_and_count(role):
    """The bytes of weights and optimizer state that stay on the device. The next call brings the rest back."""
    tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in role.model.network.parameters()]
    if role.model.train_backend:
        optimizer = role.model.train_backend._optimizer
        tensors += offload.tensors_in([optimizer.state, optimizer.param_groups])
    as_a_gpu = mock.patch.object(offload, "_on_accelerator", lambda t: t.is_cpu and t.untyped_storage().resizable())
    with as_a_gpu if role.mesh.device.type == "cpu" else nullcontext():
        role.offload()
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor.device == role.mesh.device)


def three_steps(mesh, folder, name, case, *zero):
    driven = start_role(mesh, folder, case, *zero)
    before = driven.weights()
    held = sum(getattr(p, "ds_tensor", p).numel() for p in driven.role.model.network.parameters())
    for step in (1, 2, 3):
        driven.step(step)
        assert mesh.size == 1 or offload_and_count(driven.role) == 0
        if step == 1 and case in ("llama", "qwen3"):
            assert driven.spoil(4)
        if step == 2 and case in ("llama", "qwen3"):
            driven.distill(step)
    driven.call(3, "export", None if mesh.rank else folder / mesh.device.type / name / case)
    return driven.report() | {"before": before, "held": held}


def each_run(mesh, folder, layout):
    if mesh.rank % 2:  # as on another processor
        use_onednn()
    return [three_steps(mesh, folder, f"{layout}-{i}", *run) for i, run in enumerate(LAYOUTS[layout][3])]


@functools.cache
def in_layout(folder, layout, device):
    size, tp, pp, _ = LAYOUTS[layout]
    return list(zip(*run_ranks(each_run, size, folder, layout, tp=tp, pp=pp, device=device), strict=True))


def each_case(mesh, folder):
    return {case: three_steps(mesh, folder, "alone", case) for case in CASES}


@functools.cache
def on_one_gpu(folder):
    return run_ranks(each_case, 1, folder, device="cuda")[0]


@functools.cache
def on_one_rank(folder, case, device):
    return combined([three_steps(ALONE(), folder, "alone", case) if device == "cpu" else on_one_gpu(folder)[case]], 1)


@pytest.mark.parametrize(("device", "layout", "index"), RUNS)
def test_three_steps_match_one_rank(folder, device, layout, index):
    _, tp, pp, runs = LAYOUTS[layout]
    reports = in_layout(folder, layout, device)[index]
    ours, expected = combined(reports, tp * pp), on_one_rank(folder, runs[index][0], device)

    torch.testing.assert_close(ours["before"], expected["before"], rtol=0, atol=0)
    assert list(ours["weights"]) == list(expected["weights"])
    torch.testing.assert_close(ours["outputs"], expected["outputs"], rtol=0, atol=1e-4)  # tokens too
    assert ours["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-5)
    if runs[index][0] != "frozen":
        assert expected["metrics"][1, "grad_norm"] > SGD["max_grad_norm"]
        assert_same_update(expected["before"], ours["weights"], expected["weights"])
    for report in reports:
        torch.testing.assert_close(report["weights"], ours["weights"], rtol=0, atol=0)
        assert report["held"] < 0.8 * expected["held"] or layout == "dp2"
    export, alone = (folder / device / name / runs[index][0] for name in (f"{layout}-{index}", "alone"))
    torch.testing.assert_close(weights(export), ours["weights"], rtol=0, atol=0)
    assert (export / "config.json").read_text() == (alone / "config.json").read_text()


def save_after_two_steps(mesh, folder):
    driven = start_role(mesh, folder, "llama", optimizer=ADAMW)
    driven.step(1)
    seqs = driven.call(2, "encode", driven.prompts(1), "chosen")
    driven.call(2, "train", losses.nll, seqs, rows=ids_of(seqs), evaluating=True)
    driven.step(2)
    with mock.patch.object(weight_files, "FILE_BYTES", 50_000):
        driven.call(2, "export", None if mesh.rank else folder / f"export-{mesh.size}")
    return dict(driven.role.state_dict()), driven.report()


def resume(mesh, folder, state, *zero):
    """Also moves the trained weights a quarter of the way to zero, as `cf.sync` could."""
    driven = start_role(mesh, folder, "llama", *zero, optimizer=ADAMW)
    driven.role.load_state_dict(state)
    assert offload_and_count(driven.role) == 0 or mesh.size == 1  # alone, its weights are maps of the file
    torch.testing.assert_close(dict(driven.role.state_dict()), state, rtol=0, atol=0)
    driven.step(3)
    trained = driven.weights()
    driven.role.load_weights(((name, 0 * weight) for name, weight in trained.items()), mix=0.25)
    torch.testing.assert_close(driven.weights(), {name: 0.75 * weight for name, weight in trained.items()})
    return trained


def in_bfloat16(mesh, folder, *zero):
    """A trained model's masters around a step, and a frozen one's around following another slowly."""

    def masters(driven):
        return {key.removeprefix("weights/model."): value for key, value in driven.role.state_dict() if "/" in key}

    trained = start_role(mesh, folder, "llama", *zero, dtype="bfloat16")
    before = masters(trained)
    assert offload_and_count(trained.role) == 0
    seqs = trained.call(1, "encode", trained.prompts(1), "chosen")
    trained.call(1, "train", losses.nll, seqs, rows=ids_of(seqs))

    frozen, restored = (start_role(mesh, folder, "frozen", dtype="bfloat16") for _ in range(2))
    start = frozen.weights()
    for _ in range(5):
        frozen.role.load_weights(((name, 2 * weight) for name, weight in start.items()), mix=1e-3)
        restored.role.load_state_dict(dict(frozen.role.state_dict()))
        frozen, restored = restored, frozen
    assert trained.role.model.network.packed
    kept = sum(master.untyped_storage().nbytes() for master in frozen.role.model.backend._shards._masters.values())
    assert 0 < kept < 1.01 * 4 * sum(p.numel() for p in frozen.role.model.network.parameters()) / mesh.dp_size
    return before, masters(trained), start, masters(frozen)


def save_and_more(mesh, folder):
    return save_after_two_steps(mesh, folder), in_bfloat16(mesh, folder)


@pytest.fixture(scope="module")
def whole_and_cut(folder):
    return save_and_more(ALONE(), folder), run_ranks(save_and_more, 4, folder, tp=2, pp=2)[0]


def test_a_checkpoint_and_an_export_are_those_of_one_rank(folder, whole_and_cut):
    ((expected, expected_report), _), ((state, report), _) = whole_and_cut
    assert list(state) == list(expected)
    torch.testing.assert_close(state, expected, rtol=0, atol=2e-5)
    assert report["metrics"][2]["loss"].value == pytest.approx(expected_report["metrics"][2]["loss"].value, rel=1e-4)

    exported, loading = AutoModelForCausalLM.from_pretrained(folder / "export-4", output_loading_info=True)
    assert not any(loading.values()) and len(list((folder / "export-4").glob("*.safetensors"))) > 1
    torch.testing.assert_close(dict(exported.named_parameters()), report["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "tp", "pp", "zero", "extra"),
    [(4, 2, 1, 3, {}), (3, 1, 3, 0, {}), (1, 1, 1, 2, {"offload_optimizer": HOST})],
    ids=["tp2-zero3", "pp3", "zero-offload"],
)
def test_a_checkpoint_resumes_in_another_layout(folder, whole_and_cut, size, tp, pp, zero, extra):
    state, report = whole_and_cut[1][0]
    straight = resume(ALONE(), folder, state)
    for trained in run_ranks(resume, size, folder, state, zero, extra, tp=tp, pp=pp):
        assert_same_update(report["weights"], trained, straight)


def test_bfloat16_trains_from_float32_masters_when_cut(whole_and_cut):
    (_, (expected_before, expected, _, _)), (_, (before, after, _, _)) = whole_and_cut
    torch.testing.assert_close(before, expected_before, rtol=0, atol=0)
    assert_same_update(before, after, expected, tolerance=0.05)  # bfloat16 has 8 bits


def test_a_slow_average_of_frozen_bfloat16_weights_moves_and_survives_a_checkpoint(whole_and_cut):
    for _, (_, _, start, averaged) in whole_and_cut:
        expected = {name: weight.float() * (2 - 0.999**5) for name, weight in start.items()}
        torch.testing.assert_close(averaged, expected, rtol=1e-6, atol=0)


def in_bfloat16_at_each_stage(mesh, folder, stages):
    return [in_bfloat16(mesh, folder, *zero) for zero in stages]


STAGES = [(1, {}), (2, {"offload_optimizer": HOST}), (3, AS_IF_LARGE)]


@pytest.mark.parametrize(
    ("device", "size", "tp", "pp", "stages"),
    [
        pytest.param("cpu", 2, 1, 1, STAGES, id="cpu-dp2"),
        pytest.param("cuda", 1, 1, 1, STAGES[:2], id="cuda-alone", marks=needs_gpus(1)),
        pytest.param("cuda", 2, 1, 1, STAGES, id="cuda-dp2", marks=needs_gpus(2)),
        pytest.param("cuda", 2, 2, 1, STAGES[:1], id="cuda-tp2", marks=needs_gpus(2)),
        pytest.param("cuda", 2, 1, 2, STAGES[:1], id="cuda-pp2", marks=needs_gpus(2)),
    ],
)
def test_bfloat16_follows_float32_and_replicas_share_the_master_of_an_average(folder, device, size, tp, pp, stages):
    exact = start_role(ALONE(), folder, "llama")
    expected_before = exact.weights()
    seqs = exact.call(1, "encode", exact.prompts(1), "chosen")
    exact.call(1, "train", losses.nll, seqs, rows=ids_of(seqs))
    for rank in run_ranks(in_bfloat16_at_each_stage, size, folder, stages, tp=tp, pp=pp, device=device):
        for before, after, start, averaged in rank:
            torch.testing.assert_close(before, expected_before, rtol=0, atol=0)
            assert_same_update(before, after, exact.weights(), tolerance=0.1)  # bfloat16 has 8 bits
            expected = {name: weight.float() * (2 - 0.999**5) for name, weight in start.items()}
            torch.testing.assert_close(averaged, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("case", ["llama", "frozen"])
def test_whole_weights_are_streamed_without_a_copy(folder, case):
    role = start_role(ALONE(), folder, case).role
    expected = [(name, parameter.data_ptr()) for name, parameter in role.model.network.model.named_parameters()]
    assert [(name, weight.data_ptr()) for name, weight in role.named_weights()] == expected


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory maps")
def test_a_model_that_will_be_sharded_is_mapped_from_its_files_and_not_read(folder):
    model = LanguageModel.load(str(folder / "qwen2"), device=torch.device("cpu"), dtype=torch.float32, lazily=True)
    files = [area.addr for area in psutil.Process().memory_maps(grouped=False) if area.path.endswith(".safetensors")]
    areas = [range(*(int(end, 16) for end in area.split("-"))) for area in files]
    assert all(any(parameter.data_ptr() in area for area in areas) for parameter in model.parameters())


def test_a_setting_that_deepspeed_does_not_know_is_refused(folder):
    with pytest.raises(Refused, match="reduce_buket_size"):
        start_role(ALONE(), folder, "llama", 0, {"reduce_buket_size": 5})


@pytest.mark.parametrize(("engine", "epochs"), [("builtin", 1), ("vllm", 1), ("vllm", 2)])
def test_proximal_is_the_trainers_view_before_the_call_if_another_engine_sampled(folder, engine, epochs):
    seen = []

    @cf.loss
    def spy(logprobs, proximal):
        seen.append(proximal)
        return -logprobs

    driven = start_role(ALONE(), folder, "llama", micro_batch_tokens=999, calls={"generate": {"engine": engine}})
    seqs = driven.call(1, "encode", driven.prompts(1), "chosen")
    before = torch.cat(driven.call(1, "logprobs", seqs))
    driven.call(1, "train", spy, seqs, rows=ids_of(seqs), epochs=epochs)
    torch.testing.assert_close(seen, [before if engine == "vllm" else None] * epochs)


@pytest.mark.ray
def test_ppo_on_ray_with_a_sharded_actor_and_critic_equals_the_in_process_run(shelf, tmp_path, shared_ray):
    reward = {"reward": {"path": None, "label": None, "functions": [shelf.letters]}}
    cut = {"actor": {"parallel": {"pp": 2}}, "critic": {"parallel": {"tp": 2}}, "ref": {"devices": [0, 1]}}
    cf.run(shelf.ppo(tmp_path / "local", models=reward), local=True)
    cf.run(shelf.ppo(tmp_path / "cut", models=reward | cut, pools={"main": {"devices": 2}}))
    assert_same_run(tmp_path / "cut", tmp_path / "local", shelf.lm)
    for key in ("actor/loss", "critic/loss", "actor/grad_norm", "completion_tokens"):
        ours, expected = ([row[key] for row in metrics(tmp_path / run)] for run in ("cut", "local"))
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)
