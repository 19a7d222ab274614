"""What the runtime does on GPUs, as far as a machine without one can show it."""

import os
import weakref
from unittest import mock

import pytest
import torch

import chatflow as cf
from chatflow.config.load import load_config
from chatflow.parallel.mesh import Mesh
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.runtime import local
from chatflow.runtime.failures import describe_failure
from chatflow.runtime.messages import Program
from chatflow.runtime.worker import Worker
from chatflow.schedule.placement import place

NCCL = "NCCL error in: NCCLUtils.cpp:94, {} (run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n{}"


def test_device_cuda_is_refused_in_process_with_torchs_version_and_error(shelf, tmp_path, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040)")

    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(cf.Refused, match=r"(?s)device: .* built for CUDA 13\.0, .*too old .*or set device: cpu"):
        cf.run(shelf.grpo(tmp_path, device="cuda"), local=True)
    assert not os.listdir(tmp_path)


def test_cards_without_peer_access_get_advice_and_only_a_lost_peer_gets_a_restart():
    def failure(*words):
        return describe_failure(torch.distributed.DistBackendError(NCCL.format(*words)), "actor", TaskKind.TRAIN)

    cards = failure("unhandled cuda error", "Cuda failure 217 'peer access is not supported between these two devices'")
    assert cards.kind == "failed" and "NCCL_P2P_DISABLE" in cards.message
    assert failure("invalid usage", "ncclInvalidUsage: Duplicate GPU detected").kind == "failed"
    assert failure("remote process exited or there was a network error", "ncclRemoteError").kind == "peer"


class Loader(cf.Role):
    def setup(self):
        weights = torch.zeros(1)
        weights.cycle = weights
        self.config.params["temporary"].append(weakref.ref(weights))


def test_the_cuda_cache_is_emptied_after_setup_once_its_garbage_is_gone(shelf, tmp_path, monkeypatch):
    temporary, seen = [], []
    config = load_config(shelf.grpo(tmp_path, models={"loader": {"role": f"{__file__}:Loader"}}))
    config.models["loader"].params["temporary"] = temporary
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: seen.append([each() for each in temporary]))
    Worker(Program(config, {}, int), GroupId("loader"), Mesh(torch.device("cuda")), int)
    assert seen == [[None]]


def test_in_process_the_world_is_the_gpus_even_if_a_role_without_a_device_starts_first(shelf, tmp_path, monkeypatch):
    """The first mesh opens the process group for all, and on gloo a GPU's tensors would go through the host."""
    asked = []
    monkeypatch.setattr(local, "local_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(local, "Worker", lambda *_, **__: mock.Mock())
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: bool(asked))
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **_: asked.append(backend))
    config = load_config(shelf.grpo(tmp_path, models={"loader": {"role": f"{__file__}:Loader"}}))
    placement = place(config, [GroupId("loader"), GroupId("actor")], 1, one_rank=True)
    local.LocalExecutor(Program(config, {}, int), placement)
    assert asked == ["cpu:gloo,cuda:nccl"]


@pytest.mark.needs("ray")
@pytest.mark.parametrize("gpus", [0, 8])
def test_an_embedded_ray_passes_on_the_cpu_allocators_settings_only_where_it_has_no_gpu(monkeypatch, gpus):
    """No Ray starts: the test reads what its node would have been given."""
    import ray
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    from chatflow.runtime.ray import cluster
    from chatflow.runtime.ray.embedded import embedded

    node = {}
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: gpus)
    monkeypatch.setattr(ray, "init", lambda labels, **_: node.update(Labels=labels, env=dict(os.environ)))
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with embedded(num_cpus=1):
        assert ("GLIBC_TUNABLES" in node["env"]) == (gpus == 0)
        assert "GLIBC_TUNABLES" in node["env"] | cluster.allocator_settings(), "a CPU pool still gets them"
