"""An all-to-all with a backward pass, by which ranks exchange tokens under expert and context parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from chatflow.parallel.mesh import Axis


def all_to_all(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """Sends the ranks in turn so many of `rows`, and gives those that they sent. Gradients go back the same way."""
    arrived: Tensor = _AllToAll.apply(rows, sent, received, axis)  # type: ignore[no-untyped-call]
    return arrived


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
        ctx.way_back = received, sent, axis
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, axis.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(upstream, *ctx.way_back), None, None, None
