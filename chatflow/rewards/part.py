"""Computes one function's part of the reward: it batches the rows, and finds those that are to blame for an error."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatflow.config.scrubbing import scrub
from chatflow.envs import snapshots
from chatflow.flow.call import log
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range
from chatflow.rewards.callers import Caller
from chatflow.rewards.endpoint import ServerError
from chatflow.rewards.failures import error_type, failure_message, handle_failure, short_cause
from chatflow.rewards.kinds import RewardFunction
from chatflow.rewards.results import BadResult, RowScore
from chatflow.rewards.signatures import Row, data_columns, environment_of
from chatflow.user_code import TimedOut

_FailedCall = tuple[list[int], BaseException]  # its rows and its error


@dataclass
class RewardPart:
    """What one function gave for some rows. Calls end in any order, and so the keys of the dicts have none."""

    values: list[float]
    """Each row's score before weighting, or NaN."""
    failed: set[int] = field(default_factory=set)
    """The rows on which the function failed, as opposed to returning None."""
    extras: dict[str, list[float]] = field(default_factory=dict)
    """Further numbers by name, with NaN for a row that has none."""
    reasons: defaultdict[str, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    """Texts without secrets, by name and then by row."""
    failures: list[tuple[int, str]] = field(default_factory=list)
    """For each failure, its first row and its message."""


def score_part(
    function: RewardFunction, caller: Caller, rows: Sequence[Row], state: Any, on_progress: Callable[[], object]
) -> RewardPart:
    """Scores `rows` by one function. `state` is TRL's `trainer_state`. `on_progress` is called as each call ends."""
    return _Scoring(function, caller, rows, state, on_progress).run() if rows else RewardPart([])


class _Scoring:
    """One function's calls on some rows, which fill in a `RewardPart`. A batch is a list of indices of those rows."""

    def __init__(
        self,
        function: RewardFunction,
        caller: Caller,
        rows: Sequence[Row],
        state: Any,
        on_progress: Callable[[], object],
    ) -> None:
        self._function, self._caller, self._rows = function, caller, rows
        self._state, self._on_progress = state, on_progress
        self._getters = function.signature.bind(data_columns(dict.fromkeys(name for row in rows for name in row)))
        self._part = RewardPart([math.nan] * len(rows))

    def run(self) -> RewardPart:
        function, rows, part = self._function, self._rows, self._part
        if self._getters.get("environments") is environment_of:  # an episode that failed has left no environment
            part.failed |= {index for index, row in enumerate(rows) if not row[snapshots.COLUMN]}
        batches = _batches(rows, function.batch_size or len(rows))
        try:
            self._call([kept for batch in batches if (kept := [index for index in batch if index not in part.failed])])
        except BaseException:
            self._caller.close()  # other calls may be under way
            raise
        self._caller.report_abandoned_threads()
        if function.none_is_failure:
            self._fail_rows_without_score()
        for index in part.failed:
            part.values[index] = math.nan
        function.warn_about(rows, self._getters)
        return part

    def _call(self, batches: list[list[int]], split_from: _FailedCall | None = None) -> None:
        """Makes one call for each batch. If they are the pieces of a call that failed, that one is `split_from`."""
        retries = 0 if split_from else self._function.retries
        stops_on_error = self._function.entry.on_error == "stop"
        to_split: list[_FailedCall] = []
        for batch, outcome in self._caller.call_each(self._rows, self._getters, batches, self._state, retries):
            self._on_progress()
            if not isinstance(outcome, BaseException):
                for index, score in zip(batch, outcome, strict=True):
                    self._record(index, score)
            elif split_from and error_type(outcome) != error_type(split_from[1]) and stops_on_error:
                self._fail(*split_from)  # the new error may come from the splitting itself
            elif len(batch) == 1 or isinstance(outcome, BadResult | ServerError | TimedOut):
                self._fail(batch, outcome)
            else:
                to_split.append((batch, outcome))  # only once the others have ended, to keep to `concurrency`
        for batch, error in sorted(to_split, key=lambda each: each[0]):
            self._find_failing_rows(batch, error)

    def _find_failing_rows(self, batch: list[int], error: BaseException) -> None:
        """Calls the function on pieces of a batch. Whole groups go first, since it may compare a prompt's samples."""
        groups, failed_before = _groups(self._rows, batch), len(self._part.failed)
        self._call(groups if len(groups) > 1 else [[index] for index in batch], (batch, error))
        if len(self._part.failed) == failed_before:  # no piece fails alone
            self._fail(batch, error)

    def _record(self, index: int, score: RowScore) -> None:
        if isinstance(score, BadResult):
            self._fail([index], score)
            return
        (value, extras), weight, part = score, self._function.entry.weight, self._part
        if is_out_of_range(weight * value):
            problem = f"returned {value:g} and its weight is {weight:g}, but their product must be {WITHIN_RANGE}"
            self._fail([index], BadResult(problem))
            return
        part.values[index] = value
        for name, extra in extras.items():
            if isinstance(extra, str):
                part.reasons[name][index] = scrub(extra)
                continue
            if name not in part.extras:
                part.extras[name] = [math.nan] * len(self._rows)
            part.extras[name][index] = extra

    def _fail(self, batch: list[int], error: BaseException) -> None:
        message = handle_failure(self._function, [self._rows[index] for index in batch], error)
        self._part.failures.append((batch[0], message))
        self._part.failed.update(batch)
        self._part.reasons["failure"] |= dict.fromkeys(batch, scrub(short_cause(error)))

    def _fail_rows_without_score(self) -> None:
        """Leaves the rows that got None unscored. That never ends the run, whatever `on_error` says."""
        part = self._part
        unparsed = [index for index, value in enumerate(part.values) if math.isnan(value) and index not in part.failed]
        log(f"{self._function.name}/unparsed", len(unparsed), reduce="sum")
        for index in unparsed:
            why, reply = part.reasons["failure"][index], part.reasons["reason"][index]
            error = BadResult(f"{why.removeprefix('it ')}: {reply[-200:]!r}")
            part.failures.append((index, failure_message(self._function, [self._rows[index]], error)))
        part.failed.update(unparsed)


def _groups(rows: Sequence[Row], indices: Iterable[int]) -> list[list[int]]:
    return [list(group) for _, group in itertools.groupby(indices, lambda index: rows[index]["prompt_index"])]


def _batches(rows: Sequence[Row], size: int) -> list[list[int]]:
    """The rows of each call. A prompt's samples stay together if they fit, for functions that compare them."""
    batches: list[list[int]] = [[]]
    for group in _groups(rows, range(len(rows))):
        if len(group) <= size < len(batches[-1]) + len(group):
            batches.append([])
        for index in group:
            if len(batches[-1]) == size:
                batches.append([])
            batches[-1].append(index)
    return batches
