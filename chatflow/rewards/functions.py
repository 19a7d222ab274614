"""Scores sampled rows by a model's reward functions, and sums the parts by weight."""

import functools
import importlib.util
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from chatflow.config.schema import ModelConfig, RewardFunctionConfig
from chatflow.config.source import load_object, user_traceback
from chatflow.records.errors import Refused, RunFailed
from chatflow.rewards import maths
from chatflow.rewards.server import RewardServer, ServerError
from chatflow.rewards.signatures import BadResult, Row, RowScore, Signature, data_columns
from chatflow.user_code import CallRunner, EventLoop, RunsOn, TimedOut

CLASSIFIER = "classifier"
_SERVER_TIMEOUT, _SERVER_RETRIES = 60.0, 2
_ASYNC_CONCURRENCY = 32


@dataclass
class Scores:
    """The rewards of a batch. Every list of floats has a value for each row, and NaN means unscored."""

    total: list[float]
    parts: dict[str, list[float]] = field(default_factory=dict)
    """Before weighting, by function name, and `classifier`."""
    extras: dict[str, list[float]] = field(default_factory=dict)
    """Further numbers that functions reported, as `FUNCTION/NAME`."""
    failures: list[str] = field(default_factory=list)
    """A message for each failed call that left its rows unscored."""


class RewardFunctions:
    """The loaded reward functions of one model, which score rows together. `key` is the model's place in the config."""

    def __init__(self, config: ModelConfig, key: str) -> None:
        self._classifier_weight = config.classifier_weight
        self._functions: dict[str, _Function] = {}
        loop = EventLoop("chatflow-rewards")
        for index, entry in enumerate(config.functions):
            function = _Function(entry, f"{key}.functions.{index}", loop)
            if function.name in self._functions or (function.name == CLASSIFIER and config.path):
                raise Refused(
                    f'{key}.functions.{index}: two parts would be logged as "{function.name}"; '
                    "write this entry as {function: ..., name: another_name}"
                )
            self._functions[function.name] = function

    def check(self, columns: Collection[str]) -> None:
        """Refuses a function that requires an argument which neither the run nor these data columns give."""
        names = {*columns, *data_columns(columns)}
        for function in self._functions.values():
            function.signature.bind(names)

    def score(
        self,
        rows: Sequence[Row],
        classifier: Sequence[float] | None = None,
        on_progress: Callable[[], object] | None = None,
        step: int = 0,
        steps: int = 0,
    ) -> Scores:
        """Scores `rows` by every function, and adds the `classifier`'s scores if there are any.

        `on_progress` is called on this thread whenever a call ends. `step` counts from 1.
        A part that is None or NaN drops out of its row's sum. A row with no part left, or with a part
        that failed, is unscored.
        """
        scores, failed = Scores([]), set[int]()
        weights = {name: function.weight for name, function in self._functions.items()}
        if classifier is not None:
            scores.parts[CLASSIFIER] = [float(value) for value in classifier]
            weights[CLASSIFIER] = self._classifier_weight
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps)
        for function in self._functions.values():
            lost = function.score(rows, scores, state, on_progress or (lambda: None))
            failed |= lost if function.weight else set()
        counted = {name: weight for name, weight in weights.items() if weight} or weights
        for index in range(len(rows)):
            terms = [weight * scores.parts[name][index] for name, weight in counted.items()]
            terms = [term for term in terms if not math.isnan(term)]
            scores.total.append(math.fsum(terms) if terms and index not in failed else math.nan)
        return scores


class _Function:
    """One entry of a model's `functions`, with its signature, its limits and its handling of errors."""

    def __init__(self, entry: RewardFunctionConfig, key: str, loop: EventLoop) -> None:
        self.weight, self._entry = entry.weight, entry
        timeout, self._retries = entry.timeout, entry.retries or 0
        self._call: Callable[..., Any]
        name = shown = entry.function.rpartition(":")[2]
        if "://" in entry.function:
            timeout = entry.timeout or _SERVER_TIMEOUT
            self._retries = _SERVER_RETRIES if entry.retries is None else entry.retries
            self._call = server = RewardServer(entry.function, timeout, key)
            name, shown = "server", server.address
        elif entry.function == "math":
            if importlib.util.find_spec("math_verify") is None:
                raise Refused(f"{key}: the math reward needs: pip install math-verify")
            if entry.timeout or entry.concurrency:
                raise Refused(f"{key}: math limits its own time, on one thread; remove timeout and concurrency")
            self._call = maths.math
        else:
            self._call = load_object(entry.function, key)
        self.name, self._what = entry.name or name, f"{key}: {shown}"
        if inspect.isclass(self._call) or not callable(self._call):
            raise Refused(f"{self._what} is not a function; name a function, or an object that can be called")
        self.signature = Signature(self._call, entry.params, self._what)
        if entry.concurrency and not self.signature.per_sample:
            raise Refused(f"{self._what} scores a whole batch in one call; remove concurrency")
        is_async = any(map(inspect.iscoroutinefunction, (self._call, type(self._call).__call__)))
        concurrency = entry.concurrency or (_ASYNC_CONCURRENCY if is_async else 1)
        runs_on: RunsOn = "loop" if is_async else "thread" if timeout is not None or concurrency > 1 else "caller"
        self._runner = CallRunner(loop, runs_on, concurrency, timeout)

    def score(self, rows: Sequence[Row], scores: Scores, state: Any, progress: Callable[[], object]) -> set[int]:
        """Adds this function's part to `scores`. Returns the rows on which it failed."""
        values = scores.parts[self.name] = [math.nan] * len(rows)
        failed: set[int] = set()
        everything = list(range(len(rows)))
        batches = [[index] for index in everything] if self.signature.per_sample or not rows else [everything]

        def fail(batch: list[int], error: BaseException) -> None:
            message = self._failure([rows[index] for index in batch], error)
            if self._entry.on_error == "stop":
                if not (isinstance(error, BadResult) and len(batch) > 1):  # such a function would score no row at all
                    message += "\nTo go on without such rows, set on_error: unscored."
                raise RunFailed(message) from error
            scores.failures.append(message)
            failed.update(batch)

        def record(index: int, score: RowScore) -> None:
            if isinstance(score, BadResult):
                fail([index], score)
                return
            values[index] = score[0]
            for name, extra in score[1].items():
                if (key := f"{self.name}/{name}") not in scores.extras:
                    scores.extras[key] = [math.nan] * len(rows)
                scores.extras[key][index] = extra

        def run(batches: list[list[int]], whole: tuple[list[int], BaseException] | None = None) -> None:
            """Makes one call for each batch. If they are pieces of a failed call, `whole` has its rows and error."""
            for batch, outcome in self._outcomes(rows, batches, state, 0 if whole else self._retries):
                progress()
                if not isinstance(outcome, BaseException):
                    for index, score in zip(batch, outcome, strict=True):
                        record(index, score)
                elif whole and type(outcome) is not type(whole[1]) and self._entry.on_error == "stop":
                    fail(*whole)  # this error may come from the splitting itself
                elif len(batch) == 1 or isinstance(outcome, BadResult | ServerError | TimedOut):
                    fail(batch, outcome)
                else:
                    # Which row raised? Whole groups go first, for functions that compare a prompt's samples.
                    groups = [list(g) for _, g in itertools.groupby(batch, lambda i: rows[i]["prompt_index"])]
                    known = len(failed)
                    run(groups if len(groups) > 1 else [[index] for index in batch], (batch, outcome))
                    if len(failed) == known:  # no row is to blame alone
                        fail(batch, outcome)

        run(batches)
        for index in failed:
            values[index] = math.nan
        return failed

    def _outcomes(
        self, rows: Sequence[Row], batches: list[list[int]], state: Any, retries: int
    ) -> Iterator[tuple[list[int], list[RowScore] | BaseException]]:
        if not batches:
            return
        getters = self.signature.bind(data_columns(dict.fromkeys(name for row in rows for name in row)))
        logs: list[dict[str, Any]] = [{} for _ in batches]

        def call(number: int) -> Any:
            def log(name: str, value: Any) -> None:
                logs[number][name] = value

            run = {"trainer_state": state, "log_metric": log, "log_extra": log}
            positional, keywords = self.signature.arguments(getters, [rows[i] for i in batches[number]], run)
            return self._call(*positional, **keywords)

        calls = [functools.partial(call, number) for number in range(len(batches))]
        with closing(self._runner.run(calls, retries)) as ends:
            for number, result, error in ends:
                batch = batches[number]
                try:
                    outcome = error or self.signature.read(result, len(batch), logs[number])
                except BadResult as bad:
                    outcome = bad
                yield batch, outcome

    def _failure(self, rows: Sequence[Mapping[str, Any]], error: BaseException) -> str:
        indices = list(dict.fromkeys(str(row["prompt_index"]) for row in rows))
        where = f"prompt_index {', '.join(indices[:8])}{', ...' if len(indices) > 8 else ''}"
        if len(rows) == 1:
            where += f" (completion {rows[0]['text'][:80]!r})"
        if isinstance(error, BadResult | ServerError | TimedOut):
            return f"{self._what} failed on {where}: it {error}"
        return f"{self._what} failed on {where}:\n{user_traceback(error)}"
