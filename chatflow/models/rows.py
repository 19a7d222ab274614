"""Token rows, the prompts that they share, and their split into micro-batches."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class TokenRow:
    """One sequence as a network takes it: its tokens, and which of them are scored."""

    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]
    """True at the tokens that the loss looks at. May have gaps, or be all False."""

    def __post_init__(self) -> None:
        if self.tokens.ndim != 1 or self.tokens.shape != self.mask.shape or not len(self.tokens):
            raise ValueError(f"a row has tokens of shape {self.tokens.shape} and a mask of {self.mask.shape}")
        if self.mask[0]:
            raise ValueError("a row's first token cannot be scored, because nothing comes before it")

    @property
    def prompt(self) -> NDArray[np.int64]:
        """The tokens before the first scored one."""
        return self.tokens[: int(self.mask.argmax()) or None]

    @property
    def predictors(self) -> NDArray[np.int64]:
        """The position before each scored token."""
        return np.flatnonzero(self.mask) - 1


def micro_batches(
    rows: Sequence[TokenRow], budget: int, together: Sequence[int] | None = None, *, packed: bool = True
) -> list[list[int]]:
    """Row indices in order, as the fewest runs of at most `budget` tokens, evenly sized.

    Adjacent rows with equal `together` keys are never parted, and exceed the budget if they must.
    With `packed`, a prompt that adjacent rows share counts once. Without it, as a model that is not
    `packed` needs, every row counts as much as the longest in its run.
    """
    if not rows:
        return []
    lengths = [len(row.tokens) for row in rows]
    shared = [0] + [len(b.prompt) * np.array_equal(a.prompt, b.prompt) for a, b in itertools.pairwise(rows)]
    totals = [0, *itertools.accumulate(n - saved for n, saved in zip(lengths, shared, strict=True))]
    boundaries = [i for i in range(len(rows)) if not i or together is None or together[i] != together[i - 1]]
    boundaries.append(len(rows))

    def cost(first: int, last: int) -> int:
        start, stop = boundaries[first], boundaries[last]
        if packed:
            return totals[stop] - totals[start] + shared[start]
        return (stop - start) * max(lengths[start:stop])

    def fill(limit: int) -> list[int]:
        edges = [0]
        for boundary in range(1, len(boundaries) - 1):
            if cost(edges[-1], boundary + 1) > limit:
                edges.append(boundary)
        return [*edges, len(boundaries) - 1]

    fewest = len(fill(budget))
    edges = fill(bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= fewest))
    # Filling from the left leaves all the slack in the last run; hand it back.
    for i in reversed(range(1, len(edges) - 1)):
        while edges[i] - 1 > edges[i - 1] and (
            cost(edges[i] - 1, edges[i + 1]) < min(cost(edges[i - 1], edges[i]), budget + 1)
        ):
            edges[i] -= 1
    return [list(range(boundaries[a], boundaries[b])) for a, b in itertools.pairwise(edges)]
