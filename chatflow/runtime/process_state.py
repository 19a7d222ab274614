"""Puts back the process-wide state that a run changes, so that `chatflow.run` can be called from a user's program."""

import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from chatflow.config.source import forgetting_user_files
from chatflow.runtime.allocator import release_freed_memory


@contextmanager
def preserving_process_state() -> Iterator[None]:
    """However the block ends, the environment, `sys.path`, warnings filters and random generators are as before.

    A default process group that the block opened is closed, and glibc's allocator gives freed memory back again.
    """
    with ExitStack() as undo:
        undo.enter_context(preserving_environment())
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(_preserving_import_path())
        undo.enter_context(forgetting_user_files())
        undo.callback(random.setstate, random.getstate())
        undo.callback(release_freed_memory)
        undo.enter_context(_preserving_numpy())
        undo.enter_context(_preserving_torch() if "torch" in sys.modules else _leaving_torch_as_new())
        yield


@contextmanager
def preserving_environment() -> Iterator[None]:
    """Undoes every change to `os.environ` that the block makes."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _preserving_import_path() -> Iterator[None]:
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = before


@contextmanager
def _preserving_numpy() -> Iterator[None]:
    import numpy as np

    before = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        np.random.set_state(before)


@contextmanager
def _preserving_torch() -> Iterator[None]:
    import torch

    def seed_gpus_if_started(seed: int) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)

    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        else:
            # Reading the GPUs' generators would start CUDA. Nothing has drawn from them yet, so their state is
            # only a seed, and `torch.manual_seed` gives them the CPU's.
            undo.callback(seed_gpus_if_started, torch.initial_seed())
        if not torch.distributed.is_initialized():
            undo.callback(_close_process_group)
        yield


@contextmanager
def _leaving_torch_as_new() -> Iterator[None]:
    """For a caller that has not imported torch, which takes seconds and which a refused config never needs."""
    try:
        yield
    finally:
        if torch := sys.modules.get("torch"):
            torch.seed()  # at random, as in a new process
            _close_process_group()


def _close_process_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        with suppress(RuntimeError):  # after a GPU's failure, NCCL's must not hide the error that ended the run
            dist.destroy_process_group()
