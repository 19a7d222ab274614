"""Trains on an episode whose branches do not fit one forward pass, although its loss must see all of it at once.

Passes without gradients give the whole output, and the loss gives its gradient there. Each pass then runs again, and
carries its own part of that gradient back. The update is the same, for the price of one more forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.models.rows import TokenRow


@dataclass(frozen=True)
class SplitPass:
    """Some branches as a micro-batch of `optimizer_step`, with the loss's gradient at their output."""

    arguments: Sequence[Any]
    gradient: Tensor | None
    """Only a pipeline's last stage has it."""

    def loss(self, output: Tensor) -> Tensor:
        assert self.gradient is not None
        return (output * self.gradient).sum()


def output_gradients(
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
