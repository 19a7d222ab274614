"""Recognises a lack of memory, marks it with the work at fault, and does that work again under a lower budget."""

import errno
import gc
import random
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from chatflow.flow.call import running_call
from chatflow.records.shortage import Shortage

T = TypeVar("T")

OUT_OF_MEMORY = re.compile(
    r"out of memory|can(?:'t|not) allocate memory|not enough memory|std::bad_alloc|STATUS_ALLOC_FAILED"
    r"|Failed to CUDA (?:host )?c?alloc",
    re.IGNORECASE,
)
"""How torch's allocators, the C++ runtime, cuBLAS, cuDNN and NCCL say it, each in a plain `RuntimeError`."""
_LIBRARY = re.compile(r"NCCL|CUBLAS|CUDNN", re.IGNORECASE)
_MARK = "_chatflow_shortage"


def error_chain(error: BaseException) -> list[BaseException]:
    """`error`, and every error that it wraps. One that a caller further out is handling is not among them."""
    chain, frames = [error], set()
    for each in chain:
        frames |= {frame for frame, _ in traceback.walk_tb(each.__traceback__)}
        inner = [each.__cause__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ())]
        if (handled := each.__context__) and handled.__traceback__ and handled.__traceback__.tb_frame in frames:
            inner.append(handled)
        chain += [other for other in inner if other is not None and not any(other is seen for seen in chain)]
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(each, MemoryError | torch.OutOfMemoryError)
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError) and OUT_OF_MEMORY.search(str(each)))
        or _MARK in vars(each)
        for each in error_chain(error)
    )


def is_from_library(error: BaseException) -> bool:
    """Whether a GPU library failed to allocate. Those cannot use what torch has cached from earlier passes."""
    return bool(_LIBRARY.search(str(error)))


def blame(error: BaseException, shortage: Shortage) -> None:
    vars(error)[_MARK] = shortage


def blamed(error: BaseException) -> Shortage | None:
    """The work that `error` was marked with, if any."""
    return next((vars(each)[_MARK] for each in error_chain(error) if _MARK in vars(each)), None)


@contextmanager
def blaming(describe: Callable[[], Shortage]) -> Iterator[None]:
    """A lack of memory inside is marked with `describe()`, unless a block further inside has marked it."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and blamed(error) is None:
            blame(error, describe())
        raise


def release(error: BaseException) -> None:
    """Lets go of the tensors in a handled error's frames, also if the code that raised it has kept the error."""
    for each in error_chain(error):
        each.__traceback__ = None
        vars(each).pop(_MARK, None)


def until_it_fits(work: Callable[[], T], repeatable: bool) -> T:
    """Calls `work` again whenever it runs out of memory and the budget at fault can be lowered.

    It is `repeatable` if a failure leaves nothing half done, and no other rank waiting. What a failed attempt
    logged is dropped, and the next one draws the same random numbers.
    """
    call = running_call()
    if not repeatable or call is None:
        return work()
    metrics, restore_generators = dict(call.metrics), _saved_generators()
    while True:
        try:
            return work()
        except Exception as error:
            shortage = blamed(error)
            if shortage is None or not call.lower_budget(shortage):
                raise
            release(error)
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        call.metrics.clear()
        call.metrics.update(metrics)
        restore_generators()


def _saved_generators() -> Callable[[], None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu)

    return restore
