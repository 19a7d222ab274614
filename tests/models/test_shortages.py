import errno

import pytest
import torch

from chatflow.models.memory import is_out_of_memory
from chatflow.records.shortage import OWN_STATE, Shortage


def caught(work):
    with pytest.raises(Exception) as raised:
        work()
    return raised.value


def exhaust():
    torch.empty(2**60, dtype=torch.uint8)


def wrap():
    try:
        exhaust()
    except RuntimeError:
        raise KeyError("other words") from None


@pytest.mark.parametrize(
    "error",
    [
        caught(exhaust),
        caught(wrap),
        caught(lambda: bytearray(2**60)),
        torch.OutOfMemoryError(),
        ExceptionGroup("several", [ValueError(), MemoryError()]),
        OSError(errno.ENOMEM, "no room"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        torch.distributed.DistBackendError("ncclUnhandledCudaError. Last error:\nCuda failure 2 'out of memory'"),
    ],
)
def test_a_lack_of_memory_is_recognised(error):
    assert is_out_of_memory(error)


def test_other_errors_are_not_mistaken_for_it():
    assert not is_out_of_memory(KeyError("a prompt that says out of memory"))
    try:
        exhaust()
    except RuntimeError:  # as in a program that starts its run again
        assert not is_out_of_memory(caught(lambda: 1 / 0))


@pytest.mark.parametrize(
    ("shortage", "budget", "lower"),
    [
        (Shortage("micro_batch_tokens", tokens=1000), 1024, 512),
        (Shortage("micro_batch_tokens", tokens=128), 1024, 64),
        (Shortage("micro_batch_tokens", tokens=1), 1024, 1),
        (Shortage("micro_batch_tokens"), 1000, 500),
        (Shortage("micro_batch_tokens"), 1, None),
        (Shortage("kv_cache_tokens", least=600), 1000, 600),
        (Shortage("kv_cache_tokens", least=600), 600, None),
        (OWN_STATE, 1024, None),
    ],
)
def test_a_budget_is_halved_until_the_work_changes(shortage, budget, lower):
    assert shortage.halve(budget) == lower
