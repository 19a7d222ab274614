"""Matrix products whose results stay in float32, whatever the dtype of their operands.

bfloat16 has eight significant bits, so it rounds a number near 100 to the nearest half. A softmax depends on the
differences between its inputs, and a trained model's attention scores and logits can be that large or larger.
"""

from typing import Any

import torch
from torch import Tensor


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, or of two batches of matrices, in float32."""
    if left.dtype != torch.float32 and torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        output: Tensor = _Float32Product.apply(left, right)  # type: ignore[no-untyped-call]
        return output
    return _product(left, right)


def _product(left: Tensor, right: Tensor) -> Tensor:
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    if left.is_cuda and left.dtype != torch.float32:
        return multiply(left, right, out_dtype=torch.float32)
    return multiply(left.float(), right.float())


class _Float32Product(torch.autograd.Function):
    """A product with a float32 result, whose backward pass keeps and multiplies the operands in their own dtype."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _product(left, right)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        upstream = upstream.to(left.dtype)
        of_left = upstream @ right.mT if ctx.needs_input_grad[0] else None
        of_right = left.mT @ upstream if ctx.needs_input_grad[1] else None
        return of_left, of_right
