"""Compares a fast path with the eager one on the device itself, before a run relies on it."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

log = logging.getLogger("chatflow")

Outputs = Callable[[], Sequence[Tensor]]


def passes_self_check(name: str, fast: Outputs, eager: Outputs, tolerance: float) -> bool:
    """Whether `fast` gives what `eager` gives. If it differs or fails, this warns that `name` is not used.

    No element may differ by more than `tolerance` times the largest magnitude in the eager tensor. Running out of
    memory says nothing of the fast path, so that error is raised.
    """
    expected = [tensor.detach().float().cpu() for tensor in eager()]
    try:
        actual = [tensor.detach().float().cpu() for tensor in fast()]
        problem = _difference(actual, expected, tolerance)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may fail in any way
        reason = str(error).strip().partition("\n")[0]
        problem = f"it fails with {type(error).__name__}: {reason}"
    if problem:
        log.warning("%s is not used on this device, so the slower eager path runs instead: %s", name, problem)
    return not problem


def _difference(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape:
            return f"it gives the shape {tuple(ours.shape)} where the eager path gives {tuple(theirs.shape)}"
        error, size = float((ours - theirs).abs().max()), float(theirs.abs().max())
        if not error <= tolerance * size:  # also true of NaN
            return f"it differs from the eager path by {error:.2g}, in values of up to {size:.2g}"
    return None
