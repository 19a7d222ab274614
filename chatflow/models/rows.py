"""Token rows, and their split into micro-batches."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatflow.data.image_tokens import PlacedImage, sharing_keys
from chatflow.models.prefixes import Tokens, common_prefix, prefix_order

Reads = Sequence[NDArray[np.int64]]
"""For each row, the positions whose states are wanted, in ascending order."""

# The samples of a prompt often begin with the same few tokens. On a CPU, the attention calls for one more fork in the
# prefix tree cost as much as computing several tokens twice.
_FEWEST_SHARED_AFTER_PROMPT = 8


@dataclass(frozen=True, eq=False)
class TokenRow:
    """One sequence as a network takes it: its tokens, and which of them are scored."""

    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]
    """True at the tokens that the loss looks at. May have gaps, or be all False."""
    ids: NDArray[np.int64] | None = None
    """[scored tokens, k]: further ids whose log-probs a language model is to give, at each scored token's position."""
    top: int = 0
    """How many of the likeliest tokens a language model is to give there."""
    branches: tuple["TokenRow", ...] = ()
    """For an episode that forked, the rows that stand for it. A network takes only what `unbranched` makes of them."""
    routing: NDArray[Any] | None = None
    """[positions, layers, k]: the experts that a mixture must choose at the first positions."""
    uncounted: int = 0
    """So many first tokens count neither in the experts' load nor in their balancing loss. Another branch has them."""
    whole: bool = False
    """Whether all its tokens are run, and not only those that a wanted state depends on."""
    images: tuple[PlacedImage, ...] = ()

    def __post_init__(self) -> None:
        if self.tokens.ndim != 1 or self.tokens.shape != self.mask.shape or not len(self.tokens):
            raise ValueError(f"a row has tokens of shape {self.tokens.shape} and a mask of {self.mask.shape}")
        if self.mask[0]:
            raise ValueError("a row's first token cannot be scored, because nothing comes before it")

    @property
    def prompt(self) -> NDArray[np.int64]:
        """The tokens before the first scored one."""
        return self.tokens[: int(self.mask.argmax()) or None]

    @cached_property
    def keys(self) -> Tokens:
        """For each token, a number that rows must agree in to share its state: its id, its image and its `routing`."""
        keys = sharing_keys(self.tokens, self.images)
        if self.routing is None:
            return keys
        choices = self.routing.reshape(len(self.routing), -1).astype(np.uint64)
        factors = np.random.default_rng(0).integers(2**64, size=choices.shape[1], dtype=np.uint64)
        hashes = ((choices + 1) @ factors >> 33).astype(np.int64)
        return keys ^ np.pad(hashes << 32, (0, len(self.tokens) - len(hashes)))

    @property
    def predictors(self) -> NDArray[np.int64]:
        """The position before each scored token."""
        return np.flatnonzero(self.mask) - 1


def unbranched(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """The rows with each episode that forked as its branches. Their scored tokens are in the episode's order."""
    return [each for row in rows for each in (_branches(row) if row.branches else [row])]


def _branches(row: TokenRow) -> list[TokenRow]:
    if row.ids is None:
        return [replace(branch, top=row.top) for branch in row.branches]
    ends = np.cumsum([branch.mask.sum() for branch in row.branches])
    pairs = zip(row.branches, np.split(row.ids, ends[:-1]), strict=True)
    return [replace(branch, top=row.top, ids=ids) for branch, ids in pairs]


def needed_tokens(rows: Sequence[TokenRow], reads: Reads) -> list[Tokens]:
    """The `keys` of each row up to its last read. No wanted state depends on a later token."""
    pairs = zip(rows, reads, strict=True)
    return [row.keys if row.whole else row.keys[: read[-1] + 1 if len(read) else 0] for row, read in pairs]


def shared_with_previous(rows: Sequence[TokenRow], needed: Sequence[Tokens], order: Sequence[int]) -> list[int]:
    """For each row in `order`, how many of its `needed` tokens it shares with the row before it.

    That is their whole common prefix, unless it goes only a few tokens beyond their prompts. Then it ends with those.
    """
    shared = [0]
    for previous, index in itertools.pairwise(order):
        common = common_prefix(needed[previous], needed[index])
        prompt = max(len(rows[previous].prompt), len(rows[index].prompt))
        shared.append(prompt if prompt < common < prompt + _FEWEST_SHARED_AFTER_PROMPT else common)
    return shared


def micro_batches(
    rows: Sequence[TokenRow],
    budget: int,
    together: Sequence[int] | None = None,
    *,
    packed: bool = True,
    reads: Reads | None = None,
) -> list[list[int]]:
    """The row indices of each forward pass, ascending: few and evenly sized passes of at most `budget` tokens.

    Adjacent rows with equal `together` keys are never parted, and exceed the budget if they must.

    With `packed`, rows that begin alike go into the same pass, which counts the tokens that it computes for `reads`,
    by default the rows' predictors. Rows can share scored tokens too, and the head still takes memory for each, so
    a pass counts its reads if those are more. Without `packed`, as a model that is not `packed` needs, the rows keep
    their order, and every row counts as much as the longest in its pass.
    """
    if not rows:
        return []
    units, cost = _units(rows, together, packed, reads)
    edges = _even_cuts(len(units), cost, budget)
    return [sorted(itertools.chain(*units[first:last])) for first, last in itertools.pairwise(edges)]


def pass_tokens(
    rows: Sequence[TokenRow], together: Sequence[int] | None = None, *, packed: bool = True, reads: Reads | None = None
) -> int:
    """The tokens of one pass over all of `rows`, as `micro_batches` counts them against its budget."""
    units, cost = _units(rows, together, packed, reads)
    return cost(0, len(units))


_Units = Sequence[Sequence[int]]  # the indices of rows that stay together
_Cost = Callable[[int, int], int]  # the tokens of a pass over the units from the first index to before the second


def _units(
    rows: Sequence[TokenRow], together: Sequence[int] | None, packed: bool, reads: Reads | None
) -> tuple[_Units, _Cost]:
    keys = range(len(rows)) if together is None else together
    units = [list(unit) for _, unit in itertools.groupby(range(len(rows)), key=keys.__getitem__)]
    if not packed:
        return units, _padded_cost(units, rows)
    reads = [row.predictors for row in rows] if reads is None else reads
    needed = needed_tokens(rows, reads)
    units = _in_prefix_order(units, needed)
    return units, _packed_cost(units, rows, needed, reads)


def _in_prefix_order(units: _Units, needed: Sequence[Tokens]) -> list[list[int]]:
    """The rows of each unit in prefix order, and the units in the order of their first rows."""
    rank = {index: rank for rank, index in enumerate(prefix_order(needed))}
    return sorted((sorted(unit, key=rank.__getitem__) for unit in units), key=lambda unit: rank[unit[0]])


def _packed_cost(units: _Units, rows: Sequence[TokenRow], needed: Sequence[Tokens], reads: Reads) -> _Cost:
    """It is exact, unless the rows of two units interleave in prefix order. Then it may count too many tokens."""
    order, starts = list(itertools.chain(*units)), [0, *itertools.accumulate(map(len, units))]
    shared = shared_with_previous(rows, needed, order)
    tokens = [0, *itertools.accumulate(len(needed[index]) - saved for index, saved in zip(order, shared, strict=True))]
    states = [0, *itertools.accumulate(len(reads[index]) for index in order)]

    def cost(first: int, last: int) -> int:
        start, stop = starts[first], starts[last]
        return max(tokens[stop] - tokens[start] + shared[start], states[stop] - states[start])

    return cost


def _padded_cost(units: _Units, rows: Sequence[TokenRow]) -> _Cost:
    lengths, starts = [len(row.tokens) for row in rows], [0, *itertools.accumulate(map(len, units))]
    return lambda first, last: (starts[last] - starts[first]) * max(lengths[starts[first] : starts[last]])


def _even_cuts(units: int, cost: _Cost, budget: int) -> list[int]:
    """The edges of the fewest runs of units within `budget`, evenly sized."""

    def fill(limit: int) -> list[int]:
        edges = [0]
        for boundary in range(1, units):
            if cost(edges[-1], boundary + 1) > limit:
                edges.append(boundary)
        return [*edges, units]

    fewest = len(fill(budget))
    edges = fill(bisect.bisect_left(range(min(budget, 2**62)), True, key=lambda limit: len(fill(limit)) <= fewest))
    # Filling from the left leaves all the slack in the last run; hand it back.
    for i in reversed(range(1, len(edges) - 1)):
        while edges[i] - 1 > edges[i - 1] and (
            cost(edges[i] - 1, edges[i + 1]) < min(cost(edges[i - 1], edges[i]), budget + 1)
        ):
            edges[i] -= 1
    return edges
