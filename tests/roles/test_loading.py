"""What a role holds as it loads, which kernels it probes, and that its long loops show progress."""

import os
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from chatflow.compiler import system_tasks
from chatflow.flow.call import Call, running
from chatflow.models import weight_files
from chatflow.models.packed.attention import PackedAttention
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused
from chatflow.storage.background_write import BackgroundWriter
from chatflow.storage.checkpoints import list_files
from chatflow.storage.folder import Folder
from chatflow.training import offload
from scripts.harness.driven_roles import SGD, DrivenRole
from scripts.harness.ranks import run_ranks
from scripts.harness.tiny import save_tiny_classifier, save_tiny_lm

FP32, BF16 = torch.float32, torch.bfloat16
DEEP = {"num_hidden_layers": 16, "intermediate_size": 256}
TRAINED = {"optimizer": SGD, "dtype": "bfloat16"}
# Role, files, settings, and the bytes for each weight that one of two ranks has to hold, besides the optimizer's.
LOADS = {
    "policy": ("policy", "llama", TRAINED, 2),
    "critic at stage 2": ("critic", "gemma2", TRAINED | {"parallel": {"zero": 2}}, 2),
    "policy at stage 3": ("policy", "gemma2", TRAINED | {"parallel": {"zero": 3}}, 1),
    "float32 at stage 3": ("policy", "gemma2", {"optimizer": SGD, "parallel": {"zero": 3}}, 2),
    "classifier at stage 3": ("reward", "bert", TRAINED | {"parallel": {"zero": 3}}, 1),
    "float32 files at stage 3": ("policy", "gemma2-float32", TRAINED | {"parallel": {"zero": 3}}, 1),
    "adapters on float32 files": (
        "policy",
        "gemma2-float32",
        TRAINED | {"parallel": {"zero": 3}, "lora": {"rank": 1}},
        1,
    ),
    "frozen": ("policy", "gemma2-float32", {"dtype": "bfloat16"}, 2),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    save_tiny_lm(folder / "gemma2-float32", "gemma2", **DEEP)
    for arch in ("llama", "gemma2", "bert"):
        if arch == "bert":
            path, kind = (
                save_tiny_classifier(folder / arch, ["SCORE"], arch, **DEEP),
                AutoModelForSequenceClassification,
            )
        else:
            path, kind = save_tiny_lm(folder / arch, arch, **DEEP), AutoModelForCausalLM
        kind.from_pretrained(path, dtype=BF16).save_pretrained(path)
    for arch in ("llama", "gpt2"):
        save_tiny_lm(folder / f"small-{arch}", arch)
    return folder


@pytest.fixture
def mesh():
    return local_mesh(torch.device("cpu"))


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made inside have held at once. A map of a file holds none."""

    def __init__(self):
        super().__init__()
        self.peak, self._live, self._total = 0, {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.untyped_storage().resizable():
                storage, size = StorageWeakRef(tensor.untyped_storage()), tensor.untyped_storage().nbytes()
                self._total += size - self._live.get(storage, 0)
                self._live[storage] = size
        if self._total > self.peak:
            self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
            self._total = sum(self._live.values())
            self.peak = max(self.peak, self._total)
        return result


def load(mesh, folder, role, files, settings):
    """The peak before the optimizer's state is made, in bytes for each weight, and the masters."""
    import deepspeed  # only in a rank, since it chooses its device for the whole process

    initialize, peaks = deepspeed.initialize, []

    def noting_the_peak(**arguments):
        peaks.append(allocations.peak)
        return initialize(**arguments)

    with mock.patch.object(deepspeed, "initialize", noting_the_peak), Allocations() as allocations:
        held = DrivenRole(mesh, role, str(folder / files), **settings).role.model.backend
    masters = {name.removeprefix("model."): weight for name, weight in held.weights()}
    return [*peaks, allocations.peak][0] / sum(weight.numel() for weight in masters.values()), masters


def load_each(mesh, folder):
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # `Allocations` sees one thread
    return {name: load(mesh, folder, *case[:3]) for name, case in LOADS.items()}


@pytest.fixture(scope="module")
def loaded(folder):
    return run_ranks(load_each, 2, folder)


@pytest.mark.parametrize("case", LOADS)
def test_a_rank_loads_little_more_than_it_will_hold(loaded, case):
    for rank in loaded:
        assert LOADS[case][3] <= rank[case][0] < LOADS[case][3] + 0.75


def test_the_masters_of_float32_files_are_exact(folder, loaded):
    expected = dict(AutoModelForCausalLM.from_pretrained(folder / "gemma2-float32").named_parameters())
    for rank in loaded:
        torch.testing.assert_close(rank["float32 files at stage 3"][1], expected, rtol=0, atol=0)


def wrong_in(dtype):
    """A kernel that forgets its values in one dtype."""
    attend = PackedAttention.__call__
    return mock.patch.object(
        PackedAttention, "__call__", lambda self, q, k, v, scores: attend(self, q, k, v * (v.dtype != dtype), scores)
    )


@pytest.mark.parametrize("role", ["policy", "critic", "reward"])
@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_a_trained_model_is_probed_in_the_dtype_that_it_trains_in(mesh, folder, role, arch):
    path = str(folder / f"small-{arch}")
    assert DrivenRole(mesh, role, path, **TRAINED).role.model.network.packed
    with wrong_in(BF16):
        assert not DrivenRole(mesh, role, path, **TRAINED).role.model.network.packed


def test_a_family_that_is_not_known_by_name_is_probed_in_float32_too(mesh, folder):
    with wrong_in(FP32):
        assert not DrivenRole(mesh, "policy", str(folder / "small-gpt2"), **TRAINED).role.model.network.packed


def load_cut_with_a_wrong_kernel(mesh, path):
    with wrong_in(BF16), pytest.raises(Refused) as error:
        DrivenRole(mesh, "policy", path, **TRAINED)
    return str(error.value)


def is_packed_with_a_wrong_kernel(mesh, path):
    with wrong_in(BF16):
        return DrivenRole(mesh, "policy", path, **TRAINED).role.model.network.packed


def test_a_model_that_will_be_split_is_probed_and_only_tp_has_a_padded_path(folder):
    assert run_ranks(is_packed_with_a_wrong_kernel, 2, str(folder / "llama"), tp=2) == [False, False]
    for message in run_ranks(load_cut_with_a_wrong_kernel, 2, str(folder / "llama"), pp=2):
        assert "models.it.parallel: pp and cp need packed rows" in message


def ticks(action):
    seen = []
    with running(Call("system", 1, progress=lambda: seen.append(1))):
        action()
    return len(seen)


def test_a_restore_shows_progress_at_each_tensor_that_it_reads(mesh, folder, tmp_path):
    role = DrivenRole(mesh, "policy", str(folder / "small-llama"), optimizer={"lr": 0.1}).role
    tensors = [key for key, value in role.state_dict() if isinstance(value, torch.Tensor)]
    reports, writer = [], BackgroundWriter(60)
    writer.publish = lambda _, report: reports.append(report)
    ticks(lambda: (system_tasks.save(role, writer, Folder(tmp_path), is_last=True), writer.wait(int)))
    list_files(Folder(tmp_path) / role.name, [reports[-1].files])
    role.load_state_dict = dict  # as a role of a user's own, which only reads
    assert ticks(lambda: system_tasks.restore(role, Folder(tmp_path))) >= len(tensors) > 50


def test_loading_syncing_and_offloading_show_progress_at_each_weight(mesh, folder):
    role = DrivenRole(mesh, "policy", str(folder / "llama")).role
    weights, state = dict(role.named_weights()), dict(role.state_dict())
    with mock.patch.object(offload, "_on_accelerator", lambda _: True):
        counts = {
            "setup": ticks(role.setup),
            "send": ticks(lambda: list(role.named_weights())),
            "receive": ticks(lambda: role.load_weights(weights.items())),
            "restore": ticks(lambda: role.load_state_dict(state)),
            "offload": ticks(role.offload),
            "onload": ticks(role.onload),
        }
    assert not {name: count for name, count in counts.items() if count < len(weights)}


def test_an_export_shows_progress_between_its_files(mesh, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "FILE_BYTES", 50_000)
    role, written, synced = DrivenRole(mesh, "policy", str(folder / "small-gpt2")).role, [], []
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(len(written)))

    def count_files():
        written.append(sum(file.suffix in (".part", ".safetensors") for file in tmp_path.rglob("*")))

    with running(Call("export", 1, progress=count_files)):
        system_tasks.export(role, Folder(tmp_path))
    assert written[-1] > 2 and set(written) == set(range(written[-1] + 1))
    assert len(set(synced)) > written[-1]
