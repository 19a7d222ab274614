"""One table for the gradient of a weight that is both the embedding and the head."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from chatflow.models.fused import is_cpu_linear
from chatflow.parallel.forwards import Replacer, replaced_by, replaced_forwards


class TiedGradient:
    """The gradient of a tied weight in one pass. The head hands its own to the embedding, which adds a few rows.

    Autograd alone would fill a second table with zeros for those rows, and add the two tables. That is left as it is
    on a GPU, where the rows of a repeated token would be added in a varying order.
    """

    def __init__(self, embedding: Any, head: Any) -> None:
        self._embedding, self._looked_up = embedding, False
        self._tied = is_cpu_linear(head) and type(embedding) is nn.Embedding and embedding.weight is head.weight
        self._from_head: list[Tensor] = []

    def embedding(self) -> AbstractContextManager[None]:
        """Surrounds the forward pass of the layers, to record its lookup."""
        table = self._embedding
        if not self._tied or replaced_by(table) or table.max_norm or table.scale_grad_by_freq:
            return nullcontext()
        return replaced_forwards({table: self._look_up}, Replacer.FUSED_KERNEL)

    def divert(self, scores: Tensor) -> None:
        """Sends the weight's gradient to the lookup. `scores` are a function of the states and then of that weight."""
        if self._looked_up and scores.grad_fn:
            scores.grad_fn.register_hook(self._take)

    def _look_up(self, ids: Tensor) -> Tensor:
        inputs = self._embedding.weight, ids, self._embedding.padding_idx, self._from_head
        rows: Tensor = _Lookup.apply(*inputs)  # type: ignore[no-untyped-call]
        self._looked_up = rows.requires_grad
        return rows

    def _take(self, gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        grad_states, grad_weight, *others = gradients
        if grad_weight is not None:
            self._from_head.append(grad_weight)
        return grad_states, None, *others


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None, from_head: list[Tensor]) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.from_head = weight.shape, padding, from_head
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ids, rows = ctx.saved_tensors[0].flatten(), upstream.flatten(0, -2)
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        total = ctx.from_head.pop() if ctx.from_head else rows.new_zeros(ctx.shape)
        return total.index_add_(0, ids, rows), None, None, None
