"""The mean of paired differences, with a bootstrap interval, and whether it can be told from noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEVEL, RESAMPLES = 0.95, 10_000
# Below these the interval is too narrow. `scripts/simulate_comparison.py` measures by how much.
FEW_PROMPTS, FEW_CHANGES = 30, 10
_DRAWS_AT_ONCE = 1 << 20
_Array = NDArray[np.float64]


@dataclass(frozen=True)
class PairedDifference:
    """The mean difference between two runs on the same prompts."""

    mean: float
    low: float
    high: float
    prompts: int
    higher: int
    lower: int
    # The p-value of the sign-flip permutation test. None if the interval includes 0, since no test is then needed.
    p_value: float | None

    @property
    def is_within_noise(self) -> bool:
        """The permutation test overrules an interval that is too narrow, since it is valid with few prompts too."""
        return self.p_value is None or self.p_value >= 1 - LEVEL

    @property
    def has_spread(self) -> bool:
        """If all differences are equal, so is every resample, and the interval says nothing."""
        return not np.isclose(self.low, self.high, rtol=1e-9, atol=0)


def paired_difference(differences: Sequence[float], seed: int = 0) -> PairedDifference:
    """The percentile bootstrap over at least one prompt. Their order does not matter, and negating them mirrors it."""
    given = np.asarray(differences, dtype=float)
    mean = math.fsum(given / len(given))
    sign = -1.0 if mean < 0 else 1.0
    values, random = np.sort(sign * given) / len(given), np.random.default_rng(seed)
    tails = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    ends = np.quantile(np.concatenate(list(_resampled_sums(values, random))), tails, method="inverted_cdf")
    ends[np.abs(ends) < 1e-9 * np.abs(values).sum()] = 0  # as where three thirds cancel a one
    low, high = sorted(float(sign * end) + 0.0 for end in ends)
    p_value = None if low <= 0 <= high else _p_value(values[values != 0], random)
    return PairedDifference(mean, low, high, len(given), int((given > 0).sum()), int((given < 0).sum()), p_value)


def _resampled_sums(values: _Array, random: np.random.Generator) -> Iterator[_Array]:
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) * 10 < len(values):  # as for right and wrong answers. Only how often each is drawn matters
        for rows in _blocks(len(distinct)):
            yield random.multinomial(len(values), counts / len(values), rows) @ distinct
    else:
        for rows in _blocks(len(values)):
            yield values[random.integers(len(values), size=(rows, len(values)))].sum(axis=1)


def _p_value(values: _Array, random: np.random.Generator) -> float:
    """The two-sided p-value of the sign-flip permutation test."""
    total, as_far = values.sum(), 1  # the order that was seen is one of the possible ones
    for rows in _blocks(len(values)):
        flipped = random.integers(2, size=(rows, len(values)), dtype=np.bool_) @ values
        as_far += int((np.abs(total - 2 * flipped) >= abs(total) * (1 - 1e-9)).sum())
    return as_far / (RESAMPLES + 1)


def _blocks(width: int) -> Iterator[int]:
    """Numbers of resamples that add up to all of them, and whose draws take little memory."""
    rows = max(_DRAWS_AT_ONCE // width, 1)
    return (min(rows, RESAMPLES - start) for start in range(0, RESAMPLES, rows))
