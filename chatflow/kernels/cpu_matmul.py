"""float32 matrix products on a CPU, each by the library that is fastest for the processor and the shapes.

The choice is a fixed rule and never a timing, so a run repeats bit for bit on one kind of processor. Operands of any
other device or dtype go to torch's own product.
"""

import math
import platform
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FEW_ROWS = 64
"""Up to this many rows, as in a decode step, a product is mostly the reading of its weights."""
_SMALLEST_SIDE = 64  # below this, as with LoRA's adapters, oneDNN's longer call costs more than its kernel saves


class Kernel(Enum):
    """A way to compute `left @ right`."""

    BLAS = auto()
    """torch's own, which is MKL on x86."""
    ONEDNN = auto()
    ONEDNN_SWAPPED = auto()
    """`(right.T @ left.T).T`. A library copies its right operand into panels, and here that is the small one."""


@cache
def has_onednn() -> bool:
    """Whether oneDNN has generated kernels for this processor. Its portable ones are far slower than any BLAS."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN is the faster for many rows: MKL uses AVX-512 only on Intel's processors, and oneDNN on any."""
    return has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512" and "GenuineIntel" not in _processor()


def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open() as description:
            return description.read(256)  # the vendor is on the second line
    except OSError:
        return platform.processor()


def takes(left: Tensor, right: Tensor) -> bool:
    """Whether these are ordinary float32 tensors on the CPU, and not, for example, quantized."""
    return right.is_cpu and left.dtype == right.dtype == torch.float32 and type(right) in (Tensor, nn.Parameter)


def kernel_for(left: Tensor, right: Tensor) -> Kernel:
    """The kernel that computes `left @ right` fastest, by the shapes, the strides and the processor."""
    if not takes(left, right) or not has_onednn() or min(right.shape) < _SMALLEST_SIDE:
        return Kernel.BLAS
    rows, by_column = left.shape[0], right.stride() == (1, right.shape[0])
    if rows <= FEW_ROWS:
        return Kernel.ONEDNN_SWAPPED if by_column and rows > 1 else Kernel.BLAS
    # For any other strides oneDNN has only its portable kernel.
    return Kernel.ONEDNN if prefers_onednn() and (by_column or right.is_contiguous()) else Kernel.BLAS


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`left @ right + bias` of two matrices, contiguous and without gradients."""
    match kernel_for(left, right):
        case Kernel.BLAS:
            return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
        case Kernel.ONEDNN:
            product = _onednn(contiguous(left), right, bias)
        case Kernel.ONEDNN_SWAPPED:
            product = _swapped(left.contiguous(), right.T, bias)
    return product if out is None else out.copy_(product)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds `left @ right` to `total` in place."""
    return total.addmm_(left, right) if kernel_for(left, right) is Kernel.BLAS else total.add_(matmul(left, right))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
    """`functional.linear`, with its backward pass. A `transposed` weight is [inputs, outputs], as GPT-2 stores it."""
    if not takes(inputs, weight):
        return functional.linear(inputs, weight.T if transposed else weight, bias)
    # Whatever the shapes, the graph is the same: ZeRO needs the gradients in one order on all ranks.
    rows = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_grad_enabled():
        outputs: Tensor = _Linear.apply(rows, weight, bias, transposed)  # type: ignore[no-untyped-call]
    else:
        outputs = matmul(rows, weight if transposed else weight.T, bias)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _swapped(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = contiguous(torch.ops.mkldnn._linear_pointwise.default(weight, rows, None, "none", [], "").T)
    return outputs if bias is None else outputs.add_(bias)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight, columns = right.T, right.shape[1]
    # oneDNN reads a contiguous `right` in place, unless its width is a power of two. Rows that are a multiple of 2 KiB
    # apart fall into few sets of the cache, which can halve its speed. It copies a transposed one into panels.
    if columns % 512 == 0 and columns.bit_count() > 1:
        weight = contiguous(weight)
    bias = None if bias is None else bias.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")
    return product


def contiguous(matrix: Tensor) -> Tensor:
    """`matrix.contiguous()`, which for a transposed matrix would copy one element at a time, in one thread.

    A channel shuffle transposes each pixel of an image with vector instructions, so each thread gets a pixel.
    """
    rows, columns = matrix.shape
    if matrix.is_contiguous() or matrix.stride() != (1, rows):
        return matrix.contiguous()
    pixels = math.gcd(rows, torch.get_num_threads())
    size = matrix.numel() // pixels
    bands = matrix.T.view(columns, pixels, -1).transpose(0, 1).contiguous()
    image = bands.as_strided((pixels, size, 1, 1), (size, 1, size, size))
    return functional.channel_shuffle(image, columns).view(rows, columns).detach()


class _Linear(torch.autograd.Function):
    """It saves the weight as its layer stores it, because a saved view would keep a weight that ZeRO-3 has freed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed = transposed
        return matmul(rows, weight if transposed else weight.T, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        upstream = upstream.contiguous()
        grad_rows = matmul(upstream, weight.T if ctx.transposed else weight) if wanted[0] else None
        grad_weight = None
        if wanted[1]:
            grad_weight = matmul(rows.T, upstream) if ctx.transposed else matmul(upstream.T, rows.contiguous())
        return grad_rows, grad_weight, upstream.sum(0) if wanted[2] else None, None
