"""The experts that an engine has chosen for the tokens of one rollout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from chatflow.parallel.mesh import Axis


def choice_dtype(experts: int) -> torch.dtype:
    """The smallest dtype that can hold the index of each of so many experts."""
    return torch.uint8 if experts <= 256 else torch.int16


class RoutingLog:
    """The experts that were chosen at a rollout's positions so far, as [positions, layers, k].

    A position keeps the choice that it first had. The token after it was drawn with that one, whatever a later
    computation of the cache chooses, after a preemption or with newer weights.
    """

    def __init__(self) -> None:
        self._chunks: list[NDArray[Any]] = []
        self.length = 0

    def add(self, choice: NDArray[Any]) -> None:
        """Takes the positions from `length` on. Their order of experts is of no account, so it is made ascending."""
        if len(choice):
            self._chunks.append(np.sort(choice))
            self.length += len(choice)

    def truncate(self, positions: int) -> None:
        """Keeps only the first `positions`."""
        if positions < self.length:
            self._chunks, self.length = [self.first(positions)], positions

    def first(self, positions: int) -> NDArray[Any]:
        """The choice at the first `positions`, or at as many of them as it has."""
        if len(self._chunks) > 1:
            self._chunks = [np.concatenate(self._chunks)]
        return self._chunks[0][:positions] if self._chunks else np.zeros((0, 0, 0), np.uint8)


def join_stages(choices: Sequence[NDArray[Any]], replica: Axis) -> None:
    """Fills in, in place, the layers of a pipeline's other stages, for which a rank has zeros. A collective."""
    if replica.size == 1 or not choices:
        return
    parts = [choice.reshape(-1).view(np.uint8) for choice in choices]  # gloo has no 16-bit integers
    joined = np.concatenate(parts)
    dist.all_reduce(torch.from_numpy(joined), dist.ReduceOp.MAX, replica.group)
    for part, whole in zip(
        parts, np.split(joined, np.cumsum([len(part) for part in parts[:-1]], dtype=int)), strict=True
    ):
        part[:] = whole
