"""Standard errors over prompts and pass@k, from the rewards of held-out samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Figures = dict[str, float | None]
STDERR = "_stderr"
_Ratio = tuple[NDArray[np.float64], NDArray[np.int64]]  # a mean's numerator and denominator, prompt by prompt


@dataclass(frozen=True)
class PromptScores:
    """The scores of a held-out set. For each prompt, it counts all, scored and passing samples, and sums rewards."""

    samples: NDArray[np.int64]
    scored: NDArray[np.int64]
    passed: NDArray[np.int64]
    total: NDArray[np.float64]

    @classmethod
    def of(cls, prompts: Sequence[int], rewards: Sequence[float | None], pass_reward: float) -> "PromptScores":
        """`prompts` has the prompt of each sample. An unscored sample, whose reward is None or NaN, does not pass."""
        _, prompt = np.unique(np.array(prompts, dtype=np.int64), return_inverse=True)
        values = np.array(rewards, dtype=np.float64)
        is_scored = ~np.isnan(values)
        with np.errstate(over="ignore"):  # rewards travel as float32, in which 0.7 is below a float64's 0.7
            passes = values.astype(np.float32) >= np.float32(pass_reward)
        samples = np.bincount(prompt)
        scored, passed = (np.bincount(prompt[chosen], minlength=len(samples)) for chosen in (is_scored, passes))
        return cls(samples, scored, passed, np.bincount(prompt, np.where(is_scored, values, 0)).astype(np.float64))

    def pass_at(self, k: int, drawn: int) -> NDArray[np.float64]:
        """Each prompt's estimate. Samples that a filter took from the `drawn` count as failures."""
        counts = zip(self.samples.tolist(), self.passed.tolist(), strict=True)
        return np.array([pass_at_k(max(samples, drawn), passed, k) for samples, passed in counts])


@cache
def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def estimate_names(pass_at: Sequence[int]) -> list[str]:
    passes = [f"pass@{k}{suffix}" for k in sorted(set(pass_at)) for suffix in ("", STDERR)]
    return [f"reward{STDERR}", *passes, "samples", "scored"]


def estimates(
    sets: Sequence[PromptScores], weights: Sequence[float] | None, pass_at: Sequence[int], drawn: int
) -> Figures:
    """The figures of `estimate_names` for the prompts of all `sets`. With `weights`, each set has that share."""
    scored = sum(int(each.scored.sum()) for each in sets)
    figures: Figures = dict.fromkeys(estimate_names(pass_at))
    if scored:
        figures[f"reward{STDERR}"] = _pooled([(each.total, each.scored) for each in sets], weights)[1]
        for k in set(pass_at):
            ratios = [(each.pass_at(k, drawn), np.ones_like(each.samples)) for each in sets]
            figures[f"pass@{k}"], figures[f"pass@{k}{STDERR}"] = _pooled(ratios, weights)
    return figures | {"samples": sum(int(each.samples.sum()) for each in sets), "scored": scored}


def _pooled(ratios: Sequence[_Ratio], weights: Sequence[float] | None) -> tuple[float, float | None]:
    if weights is None:
        totals, counts = zip(*ratios, strict=True)
        return _mean_and_error(np.concatenate(totals), np.concatenate(counts))
    parts = [(weight, *_mean_and_error(*each)) for weight, each in zip(weights, ratios, strict=True) if each[1].any()]
    whole = sum(weight for weight, _, _ in parts)
    errors = [weight / whole * error for weight, _, error in parts if error is not None]
    mean = sum(weight / whole * own for weight, own, _ in parts)
    return mean, math.hypot(*errors) if len(errors) == len(parts) else None


def _mean_and_error(totals: NDArray[np.float64], counts: NDArray[np.int64]) -> tuple[float, float | None]:
    """The mean over samples, and its standard error with each prompt as one cluster. One prompt gives no error.

    With equal counts, that is the standard deviation of the prompts' means over the root of their number.
    """
    prompts, mean = int(np.count_nonzero(counts)), float(totals.sum() / counts.sum())
    if prompts < 2 or not math.isfinite(mean):
        return mean, None
    squares = float(np.square(totals - mean * counts).sum())
    return mean, math.sqrt(squares * prompts / (prompts - 1)) / int(counts.sum())
