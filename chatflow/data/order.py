"""The order of rows in an epoch, for one source or a weighted mix."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]


def epoch_order(sizes: Sequence[int], weights: Sequence[float], shuffle: bool, epoch: int, seed: int) -> Indices:
    """One epoch's `sum(sizes)` row indices, which count through all sources. Without weights, each row comes once.

    With weights, each source fills its share, spread evenly so that every step sees the mix. A source
    carries on from epoch to epoch, and repeats no row before it has used them all.
    """
    total = sum(sizes)
    if len(weights) < 2:
        return _one_pass(total, shuffle, [seed, epoch])
    rows, positions, offset = [], [], 0
    for source, (size, count) in enumerate(zip(sizes, _shares(weights, total), strict=True)):
        first, skip = divmod(epoch * count, size)
        passes = range(first, first + (skip + count - 1) // size + 1)
        walk = np.concatenate([_one_pass(size, shuffle, [seed, number, source + 1]) for number in passes])
        rows.append(offset + walk[skip : skip + count])
        positions.append((np.arange(count) + 0.5) / count)
        offset += size
    return np.concatenate(rows)[np.argsort(np.concatenate(positions), kind="stable")]


def _one_pass(size: int, shuffle: bool, seed: list[int]) -> Indices:
    return np.random.default_rng(seed).permutation(size) if shuffle else np.arange(size)


def _shares(weights: Sequence[float], total: int) -> list[int]:
    """Whole counts that sum to `total`, as near to the weights as they can be with none of them 0."""
    exact = np.array(weights) / sum(weights) * total
    counts = np.maximum(exact.astype(np.int64), 1)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(np.where(counts > 1, counts - exact, -np.inf))] -= 1
    return [int(count) for count in counts]
