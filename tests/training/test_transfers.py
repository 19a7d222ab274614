"""The bytes that a backend sends through collectives, and those that it keeps in host memory."""

import inspect
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from chatflow.parallel.rendezvous import local_mesh
from chatflow.training import offload
from scripts.harness.ranks import run_ranks
from tests.training import passes
from tests.training.test_deepspeed import ADAMW, BF16, FP32, Net, assert_same, start, train

HOST = {"device": "cpu"}
COLLECTIVES = ["all_reduce", "all_gather", "all_gather_into_tensor", "reduce", "reduce_scatter_tensor", "broadcast"]
WEIGHTS = sum(parameter.numel() for parameter in Net().parameters() if parameter.requires_grad)


@contextmanager
def counting_bytes():
    sent = []

    def counted(collective):
        def call(*args, **kwargs):
            sent.append(next(offload.tensors_in([args, kwargs])).nbytes)
            return collective(*args, **kwargs)

        call.__signature__ = inspect.signature(collective)
        return call

    with ExitStack() as patches:
        for name in COLLECTIVES:
            patches.enter_context(mock.patch.object(dist, name, counted(getattr(dist, name))))
        yield sent


def bytes_in_an_update(mesh):
    backend = start(mesh, 0, ADAMW, BF16)
    with counting_bytes() as sent:
        train(backend, mesh, ADAMW, 0)
    return sum(sent)


def test_one_replica_reduces_no_gradient():
    assert bytes_in_an_update(local_mesh(torch.device("cpu"))) <= 8  # the norm
    assert min(run_ranks(bytes_in_an_update, 2)) >= 4 * WEIGHTS


@pytest.mark.parametrize(
    ("zero", "extra"), [(0, {}), (2, {"offload_optimizer": HOST}), (3, {"offload_optimizer": HOST})]
)
def test_one_replica_reads_its_trained_state_without_a_collective(zero, extra):
    mesh, net = local_mesh(torch.device("cpu")), Net()
    expected = {f"weights/{name}": p.detach().clone() for name, p in net.named_parameters() if p.requires_grad}
    backend = start(mesh, zero, ADAMW, BF16, net, {"zero_optimization": extra})
    with counting_bytes() as sent:
        state = dict(backend.state())
    assert not sent
    assert_same({key: state[key] for key in expected}, expected)


@contextmanager
def pinned_blocks():
    """Treats the CPU as an accelerator, and lists the sizes of the blocks that a GPU's offload would pin."""
    sizes, empty = [], torch.empty

    def allocate(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if "pin_memory" in kwargs:
            sizes.append(tensor.nbytes)
        return tensor

    with (
        mock.patch.object(offload, "_on_accelerator", lambda tensor: tensor.is_cpu),
        mock.patch.object(offload, "CHUNK_BYTES", 4096, create=True),
        mock.patch.object(torch, "empty", allocate),
    ):
        yield sizes


def offload_between_updates(mesh, zero, dtype, offloads):
    torch.manual_seed(0)
    backend = start(mesh, zero, ADAMW, dtype, nn.Linear(256, 257, bias=False))
    inputs = torch.randn(2, 256).to(dtype)
    for _ in range(2):
        passes.update(backend, [inputs], lambda out: out.float().square().mean(), inputs, 0.1)
        with pinned_blocks() as sizes:
            if offloads:
                backend.offload()
    return sizes, dict(backend.state())


# The bytes for each weight that one of two ranks has to keep: weights, and its share of masters and moments.
KEPT = {(0, FP32): 12, (1, BF16): 8, (2, BF16): 8, (3, BF16): 7}


def offload_at_each_stage(mesh):
    return {case: [offload_between_updates(mesh, *case, offloads) for offloads in (True, False)] for case in KEPT}


@pytest.fixture(scope="module")
def offloaded():
    return run_ranks(offload_at_each_stage, 2)[0]


@pytest.mark.parametrize("case", KEPT, ids=str)
def test_an_offload_pins_what_it_keeps_and_no_gradient(offloaded, case):
    (sizes, state), (_, undisturbed) = offloaded[case]
    pinned = sum(1 << (size - 1).bit_length() for size in sizes)  # torch rounds each block up to a power of two
    assert 0 <= pinned - KEPT[case] * 256 * 257 <= 4096
    assert_same(state, undisturbed)
