"""Reads what a reward function returns and logs, in the forms of TRL, verl and OpenRLHF."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from chatflow.records.scores import WITHIN_RANGE, is_out_of_range, quoted


class BadResult(Exception):
    """A function returned something that is no score."""


RowScore = tuple[float, dict[str, float | str]] | BadResult
"""A row's score with any further numbers and texts, or what is wrong with them."""


class CallLog:
    """What one call passes to TRL's `log_metric` and `log_extra`. A function may call them once, or for each sample."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[Any]] = {}
        self._columns: dict[str, list[Any]] = {}

    def metric(self, name: str, value: Any) -> None:
        self._metrics.setdefault(name, []).append(_unwrapped(value))

    def extra(self, name: str, values: Any) -> None:
        values = _listed(values)
        self._columns.setdefault(name, []).extend(values if isinstance(values, list | tuple) else [values])

    def values(self) -> dict[str, Any]:
        """Each name's column, or the mean of its numbers."""
        logged: dict[str, Any] = dict(self._columns)
        for name, values in self._metrics.items():
            known = [_float(value) for value in values if isinstance(value, numbers.Real)]
            known = [value for value in known if not math.isnan(value)]
            logged[name] = sum(known) / len(known) if known else values[-1]
        return logged


def read_result(result: Any, count: int, log: CallLog, per_sample: bool) -> list[RowScore]:
    """Turns a call's result into a score for each of `count` rows, with the values that it put in `log`.

    `per_sample` says that the function scores one sample in each call. Raises `BadResult` if the whole result is
    unusable.
    """
    try:
        return _read([result] if per_sample else result, count, log.values())
    except BadResult:
        raise
    except Exception as error:  # of an object's own methods, such as `tolist`
        raise BadResult(f"returned {quoted(result)}, which cannot be read: {quoted(error)}") from None


def _read(result: Any, count: int, logs: Mapping[str, Any]) -> list[RowScore]:
    if isinstance(result, Mapping):
        if "rewards" not in result:
            raise BadResult(f'returned a dict without "rewards" (it has {_keys(result)})')
        if not isinstance(extra_logs := _listed(result.get("extra_logs")) or {}, Mapping):
            raise BadResult(f"returned {quoted(extra_logs)} as extra_logs; return a dict of numbers by name")
        result, logs = result["rewards"], {**logs, **extra_logs}
    result = _listed(result)
    if isinstance(result, numbers.Real):
        if count > 1:
            raise BadResult(
                f"returned one number for {count} completions; return a list with a score for each, "
                "or set batch_size: 1 if it scores one sample at a time"
            )
        result = [result]
    if not isinstance(result, list | tuple):
        raise BadResult(f"returned {quoted(result)}; return a list with a score for each completion")
    if len(result) != count:
        raise BadResult(f"returned {len(result)} scores for {count} completions; return one for each")
    scores = [_row_score(value) for value in result]
    for name, logged in logs.items():
        logged = _unwrapped(logged)
        values = logged if isinstance(logged, list | tuple) and len(logged) == count else [logged] * count
        for score, value in zip(scores, values, strict=True):
            if not isinstance(score, BadResult):
                score[1].update(_extras_in({name: value}))
    return scores


def _extras_in(values: Mapping[str, Any]) -> dict[str, float | str]:
    """The numbers and the texts among `values`."""
    listed = {_storable(name): _unwrapped(value) for name, value in values.items()}
    kept = {name: value for name, value in listed.items() if isinstance(value, numbers.Real | str)}
    return {name: _storable(value) if isinstance(value, str) else _float(value) for name, value in kept.items()}


def _float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # an integer or a fraction beyond float64
        return math.inf if number > 0 else -math.inf


def _storable(value: Any) -> str:
    """A key or a reason as text that any file can hold."""
    return str(value).encode(errors="backslashreplace").decode()


def _keys(result: Mapping[Any, Any]) -> str:
    return ", ".join(map(_storable, result))[:200]


def _listed(value: Any) -> Any:
    """Converts a tensor or an array to Python values, and leaves anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _unwrapped(value: Any) -> Any:
    """Converts as `_listed` does, and then replaces a list of one value by that value."""
    value = _listed(value)
    return _listed(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def _row_score(value: Any) -> RowScore:
    try:
        return _read_score(value)
    except Exception:  # of an object's own methods, such as `__float__`
        return _no_score(value)


def _no_score(value: Any) -> BadResult:
    return BadResult(f"returned {quoted(value)} as a score; return {WITHIN_RANGE}, or None")


def _read_score(value: Any) -> RowScore:
    extras: dict[str, float | str] = {}
    if isinstance(value, Mapping):
        if "score" not in value:
            return BadResult(f'returned a dict without "score" (it has {_keys(value)})')
        value, extras = value["score"], _extras_in({k: v for k, v in value.items() if k != "score"})
    value = _unwrapped(value)
    if value is None:
        return math.nan, extras
    if not hasattr(value, "__float__") or is_out_of_range(score := _float(value)):
        return _no_score(value)
    return score, extras
