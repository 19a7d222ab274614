"""Hands out the training data step by step, and says which of it a checkpoint has not trained on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chatflow.compiler.splits import DataSplit
from chatflow.data.batch import Batch


class Position(NamedTuple):
    """A place in the order of the training data: an epoch, and how many of its rows have been drawn."""

    epoch: int = 0
    offset: int = 0


class Cursor:
    """The run's position in the training data.

    Each draw takes the next `count` rows. One that reaches the end of an epoch goes on into the next.
    """

    def __init__(self, split: DataSplit, seed: int, count: int) -> None:
        self._split, self._seed, self._count = split, seed, count
        self._cached: tuple[int, NDArray[np.int64]] | None = None
        self._position = Position()
        self._pending: list[Position] = []  # where the draws begin that were in flight at the checkpoint
        self._drawn: dict[int, list[Position]] = defaultdict(list)  # by step

    def draw(self, step: int, first_group: int = 0) -> Batch:
        """The next prompts, as groups from `first_group` on. That is above 0 in a step's further rounds."""
        start = self._pending.pop(0) if self._pending else self._position
        picks, end = self._picks(start)
        self._position = max(self._position, end)
        self._drawn[step].append(start)
        return self._split.batch(picks, first_group)

    def forget(self, step: int) -> None:
        self._drawn.pop(step, None)

    def state(self, step: int) -> dict[str, Any]:
        """The position that the checkpoint of `step` stores.

        The draws of later steps are put back. Where this step drew a further round after them, they are listed as
        `pending`, and a resumed run draws those first.
        """
        later = [start for other, starts in self._drawn.items() if other > step for start in starts]
        position, pending = self._position, sorted(later + self._pending)
        while pending and self._picks(pending[-1])[1] == position:
            position = pending.pop()
        return position._asdict() | {"pending": [list(start) for start in pending]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._position = Position(state["epoch"], state["offset"])
        self._pending = [Position(*start) for start in state.get("pending", ())]

    def _picks(self, start: Position) -> tuple[list[tuple[int, int]], Position]:
        """A draw's rows as (epoch, index), and the position after them."""
        epoch, offset = start
        picks: list[tuple[int, int]] = []
        while len(picks) < self._count:
            taken = self._order(epoch)[offset : offset + self._count - len(picks)].tolist()
            picks += [(epoch, index) for index in taken]
            offset += len(taken)
            if offset >= len(self._order(epoch)):
                epoch, offset = epoch + 1, 0
        return picks, Position(epoch, offset)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if self._cached is None or self._cached[0] != epoch:
            order = self._split.dataset.epoch(epoch, self._seed)
            self._cached = epoch, order[~np.isin(order, list(self._split.dropped))]
        return self._cached[1]
