"""Lays rows end to end with no padding, so that each needed token appears once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chatflow.models.rows import TokenRow


@dataclass(frozen=True)
class Tree:
    """Adjacent spans of a packing. A branch sees the whole trunk and itself, never another branch."""

    trunk: range
    branches: tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Packing:
    """The rows of one forward pass as a single sequence, with each shared prompt once."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    """Each token's position in its own row."""
    trees: tuple[Tree, ...]
    reads: NDArray[np.int64]
    """Where the wanted states are, concatenated over rows."""


def pack(rows: Sequence[TokenRow], reads: Sequence[NDArray[np.int64]]) -> Packing:
    """Packs what is needed for the states at `reads`: for each row, positions in ascending order."""
    tokens: list[NDArray[np.int64]] = []
    positions: list[NDArray[np.int64]] = []
    places = [np.empty(0, np.int64)]
    trees = []
    size = 0

    def append(row: TokenRow, start: int, stop: int) -> range:
        nonlocal size
        tokens.append(row.tokens[start:stop])
        positions.append(np.arange(start, stop))
        size += stop - start
        return range(size - (stop - start), size)

    wanted = [(row, read) for row, read in zip(rows, reads, strict=True) if len(read)]
    for _, group in itertools.groupby(wanted, key=lambda pair: pair[0].prompt.tobytes()):
        members = list(group)
        first, needed = members[0][0], max(int(read[-1]) + 1 for _, read in members)
        trunk = append(first, 0, needed if len(members) == 1 else min(needed, len(first.prompt)))
        branches = []
        for row, read in members:
            places.append(np.where(read < len(trunk), trunk.start + read, size + read - len(trunk)))
            if read[-1] >= len(trunk):
                branches.append(append(row, len(trunk), int(read[-1]) + 1))
        trees.append(Tree(trunk, tuple(branches)))
    if not trees:
        # Sharded ranks gather weights together, so a call that wants nothing must still run the model.
        trees.append(Tree(append(rows[0], 0, 1), ()))
    return Packing(np.concatenate(tokens), np.concatenate(positions), tuple(trees), np.concatenate(places))
