"""Reduces a run's metrics to the points that the page draws, and finds those that stopped having values."""

import math
import re
from collections.abc import Sequence
from itertools import compress, pairwise
from typing import Any

from chatflow.report.bottlenecks import Advice
from chatflow.report.stored import StoredRun

_CURVES, _POINTS = 120, 300
_MAIN = re.compile(r"reward|kl|(?!time/)(.+/loss|eval/([^/]+/)?(reward|pass@\d+))")
_NEED_SAMPLES = ("reward", "kl", "logprob_gap", "completion_tokens")
_Point = list[float | None]


def curves(run: StoredRun) -> dict[str, Any]:
    keys = [key for key in run.metric_names() if run.column(key)[0]]
    # The cap drops the most specific first, such as each node's time.
    keys.sort(key=lambda key: (not _MAIN.fullmatch(key), key.startswith("time/"), key.count("/")))
    return {
        "curves": {key: _curve(*_expected(run, key)) for key in keys[:_CURVES]},
        "curves_left_out": len(keys[_CURVES:]),
    }


def lost_values(run: StoredRun) -> list[Advice]:
    """Warns of each main metric whose last value is older than its last row, and so is not the run's result."""
    found = []
    for key in filter(_MAIN.fullmatch, run.metric_names()):
        steps, values = run.column(key)
        if steps and _expected(run, key)[1][-1] is None:
            cause = "No sample was scored" if re.search(r"reward$|pass@", key) else "It was not a finite number"
            found.append(
                Advice(
                    f"`{key}` has no value after step {steps[-1]:,}, although the run reached step {run.last_step:,}.",
                    f"{cause} since then, so {values[-1]:.3g} is not a final figure. Look for the cause in `run.log`.",
                )
            )
    unscored = (any(run.column(key)[1]) for key in run.metric_names() if re.fullmatch(r"[^/]+/unscored", key))
    if not run.column("reward")[0] and any(unscored):
        found.append(Advice("No step has a `reward`.", "Samples were left unscored. Look for the cause in `run.log`."))
    return found


def _expected(run: StoredRun, key: str) -> tuple[Sequence[int], Sequence[float | None]]:
    """The steps that should have a value, and their values. A step that samples nothing has no reward to lose."""
    steps, values = run.logged(key)
    if key == "kl" and (fork := run.forked_from) and max(run.column(key)[0], default=0) <= fork.step:
        return run.column(key)  # the fork's flow has no reference, and these values are its parent's
    if key in _NEED_SAMPLES and (sampled := set(run.column("completion_tokens")[0])):
        expected = [value is not None or step in sampled for step, value in zip(steps, values, strict=True)]
        return list(compress(steps, expected)), list(compress(values, expected))
    return steps, values


def _curve(steps: Sequence[int], values: Sequence[float | None]) -> list[_Point]:
    """The first and the last value are points of their own, since readers take them for the start and the result."""
    size = 1 if len(values) <= _POINTS else math.ceil(len(values) / (_POINTS - 4))
    first = next(index for index, value in enumerate(values) if value is not None)
    last = next(index for index in reversed(range(len(values))) if values[index] is not None)
    cuts = range(len(values)) if size == 1 else (0, first, *range(first + 1, last, size), last, last + 1)
    starts = sorted({*cuts, len(values)})
    return [_point(steps[start:stop], values[start:stop]) for start, stop in pairwise(starts)]


def _point(steps: Sequence[int], values: Sequence[float | None]) -> _Point:
    """`[step, value]`, where null breaks the line. Several values give `[last step, mean, least, most, first step]`."""
    numbers = [value for value in values if value is not None]
    if not numbers:
        return [steps[-1], None]
    own = [step for step, value in zip(steps, values, strict=True) if value is not None]
    if len(numbers) == 1:
        return [own[0], _rounded(numbers[0])]
    mean = sum(number / len(numbers) for number in numbers)
    return [own[-1], *map(_rounded, (mean, min(numbers), max(numbers))), own[0]]


def _rounded(value: float) -> float:
    rounded = float(f"{value:.5g}")
    return rounded if math.isfinite(rounded) else value
