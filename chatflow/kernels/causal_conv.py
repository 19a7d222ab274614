"""A short causal convolution of each channel, over sequences that lie end to end."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def causal_conv(x: Tensor, weight: Tensor, firsts: Tensor, windows: Tensor) -> Tensor:
    """`x` is [tokens, channels], and `weight` is [channels, taps].

    The tokens at `firsts` do not follow what lies before them in `x`. Their inputs are `windows`, which is
    [firsts, taps, channels] and ends with the token itself.
    """
    replacements = conv_of_windows(windows, weight)
    output: Tensor = _CausalConv.apply(x, weight, firsts, replacements)  # type: ignore[no-untyped-call]
    return output


def conv_of_windows(windows: Tensor, weight: Tensor) -> Tensor:
    """[tokens, taps, channels] -> [tokens, channels], which is rounded only once."""
    return (windows * weight.T.float().contiguous()).sum(1).to(windows.dtype)


def _full_conv(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens + taps - 1, channels], from zeros on both sides of `x`."""
    image = x.contiguous().view(1, 1, *x.shape).permute(0, 3, 1, 2)  # with its channels last, so no copy
    padding = 0, weight.shape[1] - 1
    return functional.conv2d(image, weight[:, None, None], padding=padding, groups=len(weight))[0, :, 0].T


class _CausalConv(torch.autograd.Function):
    """On a CPU, torch's own backward pass of such a convolution takes ten times as long as its forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, firsts: Tensor, replacements: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, firsts)
        return _full_conv(x, weight)[: len(x)].index_copy_(0, firsts, replacements)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, firsts = ctx.saved_tensors
        others, taps, grad_weight = upstream.index_fill(0, firsts, 0), weight.shape[1], None
        if x is not None:
            sums = [(others[lag:] * x[: max(len(x) - lag, 0)]).sum(0) for lag in reversed(range(taps))]
            grad_weight = torch.stack(sums, 1)
        return _full_conv(others, weight.flip(1))[taps - 1 :], grad_weight, None, upstream.index_select(0, firsts)
