"""Elementwise functions that the Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton's own `tanh` is in CUDA's libdevice, which its interpreter cannot run."""
    # Near zero `1 - decay` cancels, and a soft cap would multiply that error. The series is exact to float32 there.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(square < 1 / 16, series, tl.where(x < 0, -size, size))
