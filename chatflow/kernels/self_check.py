"""Compares a fast path with the eager one on the device itself, before a run relies on it."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

log = logging.getLogger("chatflow")

Outputs = Callable[[], Sequence[Tensor]]


def passes_self_check(name: str, fast: Outputs, eager: Outputs, tolerance: float) -> bool:
    """Whether `fast` gives what `eager` gives. If it differs or fails, this warns that `name` is not used.

    No element may differ by more than `tolerance` times the largest magnitude in the eager tensor. `fast` runs first,
    so it cannot profit from what `eager` stores. Running out of memory says nothing of it, so that error is raised.
    """
    try:
        actual = _on_host(fast())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may fail in any way
        reason = str(error).strip().partition("\n")[0]
        problem: str | None = f"it fails with {type(error).__name__}: {reason}"
    else:
        problem = _difference(actual, _on_host(eager()), tolerance)
    if problem:
        log.warning("%s is not used on this device, so the slower eager path runs instead: %s", name, problem)
    return not problem


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", torch.float32, copy=True) for tensor in tensors]


def _difference(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape:
            return f"it gives the shape {tuple(ours.shape)} where the eager path gives {tuple(theirs.shape)}"
        error, size = float((ours - theirs).abs().max()), float(theirs.abs().max())
        if not error <= tolerance * size:  # also true of NaN
            return f"it differs from the eager path by {error:.2g}, in values of up to {size:.2g}"
    return None
