"""`silu(gate) * up` and its gradients, each as one Triton kernel. Importing this module needs Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS = 1024  # that a program takes


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """For two tensors of one shape and dtype. It keeps only those two for the backward pass."""
    if gate.shape != up.shape or gate.dtype != up.dtype:
        raise ValueError(
            f"SwiGLU needs halves of one shape and dtype, but they are {tuple(gate.shape)} in {gate.dtype} "
            f"and {tuple(up.shape)} in {up.dtype}"
        )
    output: Tensor = _SwiGLU.apply(gate.contiguous(), up.contiguous())  # type: ignore[no-untyped-call]
    return output


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        output = torch.empty_like(gate)
        _launch(_forward, gate, up, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        _launch(_backward, gate, up, upstream.contiguous(), grad_gate, grad_up)
        return grad_gate, grad_up


def _launch(kernel: Any, *tensors: Tensor) -> None:
    count = tensors[0].numel()
    with torch.cuda.device_of(tensors[0]):
        kernel[(-(-count // _ELEMENTS),)](*tensors, count, ELEMENTS=_ELEMENTS)


@triton.jit
def _forward(gate: tl.tensor, up: tl.tensor, output: tl.tensor, count: tl.tensor, ELEMENTS: tl.constexpr) -> None:
    indices = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    real = indices < count
    x = tl.load(gate + indices, mask=real).to(tl.float32)
    # Rounded where torch rounds it, so that the trainer stays as near as it can to a sampler that uses torch.
    activated = (x * tl.sigmoid(x)).to(output.dtype.element_ty).to(tl.float32)
    tl.store(output + indices, activated * tl.load(up + indices, mask=real).to(tl.float32), mask=real)


@triton.jit
def _backward(
    gate: tl.tensor,
    up: tl.tensor,
    upstream: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    count: tl.tensor,
    ELEMENTS: tl.constexpr,
) -> None:
    indices = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    real = indices < count
    x = tl.load(gate + indices, mask=real).to(tl.float32)
    y = tl.load(up + indices, mask=real).to(tl.float32)
    grad = tl.load(upstream + indices, mask=real).to(tl.float32)
    sigmoid = tl.sigmoid(x)
    tl.store(grad_gate + indices, grad * y * sigmoid * (1 + x * (1 - sigmoid)), mask=real)
    tl.store(grad_up + indices, grad * x * sigmoid, mask=real)
