"""Finds the prefixes that token sequences have in common, by sorting them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


def prefix_order(sequences: Sequence[Tokens]) -> list[int]:
    """The indices of `sequences` in lexicographic order, which is a depth-first walk of their prefix tree.

    In this order, no earlier sequence has more in common with a sequence than the one just before it.
    """
    keys = [sequence.astype(">u8").tobytes() for sequence in sequences]  # big-endian bytes compare as the ids do
    return sorted(range(len(keys)), key=keys.__getitem__)


def common_prefix(first: Tokens, second: Tokens) -> int:
    """How many tokens both sequences begin with."""
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length
