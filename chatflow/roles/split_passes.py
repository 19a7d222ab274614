"""Trains on an episode whose branches do not fit one forward pass, although its loss must see all of it at once.

Passes without gradients give the whole output, and the loss gives its gradient there. Each pass then runs again, and
carries its own part of that gradient back. The update is the same, for the price of one more forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.models.rows import TokenRow
from chatflow.records.shortage import Shortage
from chatflow.roles.loaded_model import LoadedModel
from chatflow.training.accumulate import AtFault, MicroBatch, forward_only


@dataclass(frozen=True)
class SplitPass:
    """Some branches as a micro-batch of `optimizer_step`, with the loss's gradient at their output."""

    arguments: Sequence[Any]
    gradient: Tensor | None
    """Only a pipeline's last stage has it."""

    def loss(self, output: Tensor) -> Tensor:
        assert self.gradient is not None
        return (output * self.gradient).sum()


def split_large(
    model: LoadedModel,
    batches: Sequence[MicroBatch],
    has_branches: Sequence[bool],
    dummy: MicroBatch,
    at_fault: AtFault,
) -> tuple[list[MicroBatch], AtFault]:
    """Replaces each micro-batch that `has_branches` and is over the budget by several. All ranks call it together.

    In an evaluation nothing takes its place, since its loss has by then been computed and logged.
    """
    rows: list[TokenRow] = []  # of all that are split
    kept, split = list[int](), list[tuple[MicroBatch, range, list[list[int]]]]()
    for index, batch in enumerate(batches):
        own = batch.arguments[0]
        if has_branches[index] and len(passes := model.micro_batches(own)) > 1:
            split.append((batch, range(len(rows), len(rows) + len(own)), passes))
            rows += own
        else:
            kept.append(index)
    parts = [[span[at] for at in each] for _, span, passes in split for each in passes]
    arguments = [([rows[at] for at in part], *dummy.arguments[1:]) for part in parts]
    of_parts = partial(model.at_fault, rows, None, parts)
    outputs = iter(forward_only(model.backend, arguments, dummy.arguments, of_parts))

    gradients: list[Tensor | None] = [] if model.backend.pipeline_stage.last else [None] * len(parts)
    for batch, _, passes in split if model.backend.pipeline_stage.last else ():
        gradients += _output_gradients(batch.arguments[0], passes, [next(outputs) for _ in passes], batch.loss)

    def at_fault_now(under_way: Sequence[int]) -> Shortage:
        if later := [index - len(kept) for index in under_way if index >= len(kept)]:
            return of_parts(later)
        return at_fault([kept[index] for index in under_way])

    again = list(map(SplitPass, arguments, gradients)) if torch.is_grad_enabled() else []
    return [*(batches[index] for index in kept), *again], at_fault_now


def _output_gradients(
    rows: Sequence[TokenRow],
    passes: Sequence[Sequence[int]],
    outputs: Sequence[Tensor],
    loss: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """The gradient of `loss` at each output. That is of a pass over some of `rows`, and `loss` takes that of all."""
    leaves = [output.detach().clone().requires_grad_() for output in outputs]
    sizes = [[int(rows[at].mask.sum()) for at in positions] for positions in passes]
    by_row = [each for leaf, own in zip(leaves, sizes, strict=True) for each in leaf.split_with_sizes(own, -1)]
    total = loss(torch.cat([by_row[at] for at in np.argsort(np.concatenate(passes))], -1))
    if not total.requires_grad:
        return list(map(torch.zeros_like, leaves))
    return list(torch.autograd.grad(total, leaves, materialize_grads=True))
