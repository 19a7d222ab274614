"""Matrix products whose results stay in float32, whatever the dtype of their operands.

bfloat16 has eight significant bits, so it rounds a number near 100 to the nearest half. A softmax depends on the
differences between its inputs, and a trained model's attention scores and logits can be that large or larger.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.kernels import cpu_matmul
from chatflow.parallel.forwards import Replacer, replaced_forwards

_UPCAST_ELEMENTS = 2**19  # of a weight at a time on a CPU, so that the float32 copy stays in the cache


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, or of two batches of matrices, in float32."""
    if left.dtype != torch.float32 and torch.is_grad_enabled():
        output: Tensor = _Float32Product.apply(left, right.mT)  # type: ignore[no-untyped-call]
        return output
    return _product(left, right)


def float32_linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, with its result in float32."""
    if weight.dtype == torch.float32:
        return cpu_matmul.linear(states, weight, bias)
    rows = states.flatten(0, -2).to(weight.dtype)  # Mamba's states are float32 in any model
    output: Tensor = _Float32Product.apply(rows, weight)  # type: ignore[no-untyped-call]
    if bias is not None:
        output = output + bias
    return torch.unflatten(output, 0, states.shape[:-1])


def float32_output(linear: Any) -> AbstractContextManager[None]:
    """Inside, this layer gives float32. Anything but a plain linear layer is left as it is."""
    if type(linear) is not nn.Linear or linear.weight.dtype == torch.float32:
        return nullcontext()
    return replaced_forwards(
        {linear: lambda states: float32_linear(states, linear.weight, linear.bias)}, Replacer.FLOAT32_OUTPUT
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    if left.dtype == torch.float32:
        return multiply(left, right)
    if left.is_cuda:
        return multiply(left, right, out_dtype=torch.float32)
    # Other devices have no such kernel.
    left = left.float()
    if left.ndim == 2 and right.numel() > _UPCAST_ELEMENTS:
        columns = max(_UPCAST_ELEMENTS // len(right), 1)
        return torch.cat([left @ part.float() for part in right.split(columns, 1)], 1)
    return multiply(left, right.float())


class _Float32Product(torch.autograd.Function):
    """`left @ right.mT` in float32, with a backward pass in the operands' dtype, which torch's `out_dtype` lacks.

    It takes `right` as a linear layer stores it, because a saved view would keep a weight that ZeRO-3 has freed.
    """

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _product(left, right.mT)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        upstream = upstream.to(left.dtype)
        grad_left = upstream @ right if ctx.needs_input_grad[0] else None
        grad_right = upstream.mT @ left if ctx.needs_input_grad[1] else None
        return grad_left, grad_right
