"""Scores sampled rows by a model's reward functions, and sums the parts by weight."""

import functools
import importlib.util
import inspect
import itertools
import logging
import math
import os
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from chatflow.config.objects import is_in_memory
from chatflow.config.pickling import pickle_whole
from chatflow.config.schema import FaultConfig, ModelConfig, RewardFunctionConfig
from chatflow.config.scrubbing import scrub
from chatflow.config.source import load_object, user_traceback
from chatflow.data.names import aside
from chatflow.envs import snapshots
from chatflow.flow.call import add_metrics, log, stop
from chatflow.records.errors import Refused, RunFailed, SandboxFailed
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range
from chatflow.rewards import maths
from chatflow.rewards.endpoint import ServerError
from chatflow.rewards.judge import Judge
from chatflow.rewards.main_thread import MathVerifyRunner
from chatflow.rewards.pool import Crashed, ProcessPool
from chatflow.rewards.pool_process import FailedInPool, Reply, Request, Setup
from chatflow.rewards.server import RewardServer
from chatflow.rewards.signatures import (
    BadResult,
    CallLog,
    Getter,
    Row,
    RowScore,
    Signature,
    argument_values,
    data_columns,
    environment_of,
)
from chatflow.user_code import AbandonedThreads, CallRunner, EventLoop, RunsOn, TimedOut

CLASSIFIER = "classifier"
_SERVER_TIMEOUT, _SERVER_RETRIES = 60.0, 2
_JUDGE_TIMEOUT, _JUDGE_RETRIES, _JUDGE_CONCURRENCY = 120.0, 6, 16
_ASYNC_CONCURRENCY, _CODE_CONCURRENCY = 32, 16
_REFERENCE_WARNINGS = 5  # from one worker, so that a dataset full of them does not flood the log
MAX_REASON = 16_000  # characters
_USE_PROCESSES = "Set processes on its entry, as in {function: ..., processes: 4}, so that a timeout kills the call."


@dataclass
class Scores:
    """The rewards of a batch. Every list of floats has a value for each row, and NaN means unscored."""

    total: list[float]
    parts: dict[str, list[float]] = field(default_factory=dict)
    """Before weighting, by function name, and `classifier`."""
    weights: dict[str, float] = field(default_factory=dict)
    """The weight of each of `parts`."""
    extras: dict[str, list[float]] = field(default_factory=dict)
    """Further numbers that functions reported, as `FUNCTION/NAME`."""
    failures: list[str] = field(default_factory=list)
    """A message for each failed call that left its rows unscored."""
    reasons: dict[str, dict[int, str]] = field(default_factory=dict)
    """Texts that functions reported, as `FUNCTION/NAME`, each for the rows that have one."""

    def numbers_of(self, row: int) -> dict[str, float]:
        """Every part, and the further numbers that this row has, whichever rows it was scored with."""
        extras = {name: values[row] for name, values in self.extras.items() if not math.isnan(values[row])}
        return {name: values[row] for name, values in self.parts.items()} | extras

    def reasons_of(self, row: int) -> dict[str, str]:
        return {name: texts[row] for name, texts in self.reasons.items() if row in texts}


class RewardFunctions:
    """The loaded reward functions of one model, which score rows together. `key` is the model's place in the config."""

    def __init__(self, config: ModelConfig, key: str, faults: FaultConfig | None = None) -> None:
        self._key, self._classifier_weight = key, config.classifier_weight
        max_abandoned = (faults or FaultConfig()).max_abandoned_threads
        self._functions: dict[str, _Function] = {}
        self.warnings: list[str] = []
        loop = EventLoop("chatflow-rewards")
        for index, entry in enumerate(config.functions):
            function = _Function(entry, f"{key}.functions.{index}", loop, config.env, max_abandoned)
            if function.name in self._functions or (function.name == CLASSIFIER and config.path):
                raise Refused(
                    f'{key}.functions.{index}: two parts would be logged as "{function.name}"; '
                    "write this entry as {function: ..., name: another_name}"
                )
            self._functions[function.name] = function
            if idle := _idle_setting(entry, function.signature.per_sample):
                self.warnings.append(f"{key}.functions.{index}: {idle}")

    def close(self) -> None:
        """Ends the processes of the functions that have any. A later `score` starts new ones."""
        for function in self._functions.values():
            function.close()

    def check(self, columns: Collection[str]) -> None:
        """Refuses a function that requires an argument which neither the run nor these data columns give."""
        renames = aside(columns)
        names = data_columns([renames.get(name, name) for name in columns])
        for function in self._functions.values():
            function.check(names)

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
        weights = scores.weights = {name: function.weight for name, function in self._functions.items()}
        if classifier is not None:
            scores.parts[CLASSIFIER] = [float(value) for value in classifier]
            weights[CLASSIFIER] = self._classifier_weight
            check_classifier(self._key, scores.parts[CLASSIFIER], self._classifier_weight)
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps)
        for function in self._functions.values():
            lost = function.score(rows, scores, state, on_progress or (lambda: None))
            failed |= lost if function.weight else set()
        counted = {name: weight for name, weight in weights.items() if weight} or weights
        for index in range(len(rows)):
            terms = {name: weight * scores.parts[name][index] for name, weight in counted.items()}
            terms = {name: term for name, term in terms.items() if not math.isnan(term)}
            total = math.fsum(terms.values()) if terms and index not in failed else math.nan
            if is_out_of_range(total):
                largest = max((name for name in terms if name in self._functions), key=lambda name: abs(terms[name]))
                error = BadResult(f"brought the sum of the parts to {total:g}, which must be {WITHIN_RANGE}")
                scores.failures.append(self._functions[largest].fail([rows[index]], error))
                total = math.nan
            scores.total.append(total)
        return scores


def check_classifier(key: str, scores: Iterable[float], weight: float) -> None:
    """Raises `RunFailed` if a classifier's score is out of range, before or after weighting."""
    for score in scores:
        if is_out_of_range(score) or is_out_of_range(weight * score):
            raise RunFailed(
                f"{key}: its classifier gave {score:g} and classifier_weight is {weight:g}, but their product must be "
                f"{WITHIN_RANGE}; lower the weight, or check the classifier's weights and dtype"
            )


def _idle_setting(entry: RewardFunctionConfig, per_sample: bool) -> str | None:
    """A warning of a setting that asks for more calls at once than there can be."""
    if entry.function == "judge" and (entry.batch_size or 1) > 1:
        return "batch_size has no effect, since a judge gets one sample in each request; set concurrency instead"
    if not (entry.batch_size or per_sample):
        if (entry.processes or 1) > 1:
            return "only one of its processes works while one call scores a whole batch; set batch_size too"
        if (entry.concurrency or 1) > 1:
            return "concurrency has no effect while one call scores a whole batch; set batch_size too"
    if entry.processes and entry.concurrency and entry.processes != entry.concurrency:
        calls = min(entry.processes, entry.concurrency)
        return f"each process runs one call at a time, so {calls} run at once; set only processes, and not concurrency"
    return None


class _Function:
    """One entry of a model's `functions`, with its signature, its limits and its handling of errors."""

    def __init__(
        self, entry: RewardFunctionConfig, key: str, loop: EventLoop, env: Mapping[str, str], max_abandoned: int
    ) -> None:
        self.weight, self._entry = entry.weight, entry
        timeout, self._retries = entry.timeout, entry.retries or 0
        params, concurrency = entry.params, entry.concurrency
        self._call: Callable[..., Any]
        name = shown = entry.function.rpartition(":")[2]
        if "://" in entry.function:
            timeout = entry.timeout or _SERVER_TIMEOUT
            self._retries = _SERVER_RETRIES if entry.retries is None else entry.retries
            self._call = server = RewardServer(entry.function, timeout, key)
            name, shown = "server", server.address
        elif entry.function == "judge":
            timeout = entry.timeout or _JUDGE_TIMEOUT
            self._retries = _JUDGE_RETRIES if entry.retries is None else entry.retries
            self._call = judge = Judge(entry.params, timeout, key)
            shown, params, concurrency = f"the judge at {judge.address}", {}, entry.concurrency or _JUDGE_CONCURRENCY
        elif entry.function == "code":
            from chatflow.rewards.code import CodeReward

            # The sandbox keeps the time, since a timeout is the completion's failure and not the function's.
            self._call = CodeReward(({"timeout": timeout} if timeout else {}) | entry.params, key)
            timeout, params = None, {}
            concurrency = entry.concurrency or min(len(os.sched_getaffinity(0)), _CODE_CONCURRENCY)
        elif entry.function == "math":
            if importlib.util.find_spec("math_verify") is None:
                absent = ModuleNotFoundError(name="math_verify")
                raise Refused(f"{key}: the math reward needs: pip install math-verify") from absent
            self._call = maths.math
        else:
            self._call = load_object(entry.function, key)
        self.name, self._what = entry.name or name, f"{key}: {shown}"
        if inspect.isclass(self._call) or not callable(self._call):
            raise Refused(f"{self._what} is not a function; name a function, or an instance that can be called")
        self.signature = Signature(self._call, params, self._what)
        self._batch_size = 1 if self.signature.per_sample else entry.batch_size
        self._warned: set[int] = set()
        self._pool: ProcessPool | None = None
        self._abandoned: AbandonedThreads | None = None
        if entry.processes:
            self._new_pool = functools.partial(ProcessPool, _pool_setup(entry, key), env, timeout)
            self._pool = self._new_pool()
            # Each thread only waits for a process. The pool keeps the time, since a process's start does not count.
            self._runner = CallRunner(loop, "thread", min(entry.processes, entry.concurrency or entry.processes), None)
            return
        is_server = isinstance(self._call, RewardServer | Judge)
        remedy = "Make the server finish its replies, or raise the timeout." if is_server else _USE_PROCESSES
        abandoned = AbandonedThreads(self._what, remedy, max_abandoned)
        self._abandoned = None if is_server else abandoned  # a request has a timeout of its own, and ends by itself
        is_async = any(map(inspect.iscoroutinefunction, (self._call, type(self._call).__call__)))
        concurrency = concurrency or (_ASYNC_CONCURRENCY if is_async else 1)
        runs_on: RunsOn = "loop" if is_async else "thread" if timeout is not None or concurrency > 1 else "caller"
        self._runner = (CallRunner if is_server else MathVerifyRunner)(loop, runs_on, concurrency, timeout, abandoned)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = self._new_pool()

    def check(self, columns: Mapping[str, str]) -> None:
        getters = self.signature.bind(columns)
        if isinstance(self._call, Judge):
            self._call.require(getters)

    def fail(self, rows: Sequence[Row], error: BaseException) -> str:
        """Raises `RunFailed`, unless the entry leaves such rows unscored. Then it returns the message."""
        message = self._failure(rows, error)
        if self._entry.on_error != "stop" or _kind(error) == SandboxFailed.__name__:
            return message
        if not (isinstance(error, BadResult) and len(rows) > 1):  # such a function would score no row at all
            message += "\nTo go on without such rows, set on_error: unscored."
        raise RunFailed(message) from error

    def score(self, rows: Sequence[Row], scores: Scores, state: Any, progress: Callable[[], object]) -> set[int]:
        """Adds this function's part to `scores`. Returns the rows on which it failed."""
        values = scores.parts[self.name] = [math.nan] * len(rows)
        failed: set[int] = set()
        if not rows:
            return failed
        getters = self.signature.bind(data_columns(dict.fromkeys(name for row in rows for name in row)))
        extras: dict[str, list[float]] = {}
        reasons: defaultdict[str, dict[int, str]] = defaultdict(dict)
        failures: list[tuple[int, str]] = []

        def fail(batch: list[int], error: BaseException) -> None:
            failures.append((batch[0], self.fail([rows[index] for index in batch], error)))
            failed.update(batch)
            reasons["failure"] |= dict.fromkeys(batch, _as_reason(_cause(error)))

        def record(index: int, score: RowScore) -> None:
            if isinstance(score, BadResult):
                fail([index], score)
                return
            if is_out_of_range(self.weight * score[0]):
                problem = f"returned {score[0]:g} and its weight is {self.weight:g}"
                fail([index], BadResult(f"{problem}, but their product must be {WITHIN_RANGE}"))
                return
            values[index] = score[0]
            for name, extra in score[1].items():
                if isinstance(extra, str):
                    reasons[name][index] = _as_reason(extra)
                    continue
                if name not in extras:
                    extras[name] = [math.nan] * len(rows)
                extras[name][index] = extra

        def run(batches: list[list[int]], whole: tuple[list[int], BaseException] | None = None) -> None:
            """Makes one call for each batch. If they are pieces of a failed call, `whole` has its rows and error."""
            raised = []
            for batch, outcome in self._outcomes(rows, getters, batches, state, 0 if whole else self._retries):
                progress()
                if not isinstance(outcome, BaseException):
                    for index, score in zip(batch, outcome, strict=True):
                        record(index, score)
                elif whole and _kind(outcome) != _kind(whole[1]) and self._entry.on_error == "stop":
                    fail(*whole)  # this error may come from the splitting itself
                elif len(batch) == 1 or isinstance(outcome, BadResult | ServerError | TimedOut):
                    fail(batch, outcome)
                else:
                    raised.append((batch, outcome))  # looked into once the others have ended, to keep to `concurrency`
            for batch, error in sorted(raised, key=lambda each: each[0]):
                # Which row raised? Whole groups go first, for functions that compare a prompt's samples.
                groups, known = _groups(rows, batch), len(failed)
                run(groups if len(groups) > 1 else [[index] for index in batch], (batch, error))
                if len(failed) == known:  # no row is to blame alone
                    fail(batch, error)

        if getters.get("environments") is environment_of:  # an episode that failed has left none
            failed |= {index for index, row in enumerate(rows) if not row[snapshots.COLUMN]}
        batches = _batches(rows, self._batch_size or len(rows))
        try:
            run([kept for batch in batches if (kept := [index for index in batch if index not in failed])])
        except BaseException:
            self.close()  # other calls may be under way
            raise
        if self._abandoned:
            self._abandoned.report()
        if isinstance(self._call, Judge):
            # Whatever `on_error` says. Were its part only dropped, the sum would count the judge's silence as 0.
            unparsed = [index for index, value in enumerate(values) if math.isnan(value) and index not in failed]
            log(f"{self.name}/unparsed", len(unparsed), reduce="sum")
            for index in unparsed:
                problem = f"{reasons['failure'][index].removeprefix('it ')}: {reasons['reason'][index][-200:]!r}"
                failures.append((index, self._failure([rows[index]], BadResult(problem))))
            failed.update(unparsed)
        for index in failed:
            values[index] = math.nan
        # Calls end in any order, which must not show in the result.
        scores.extras |= {f"{self.name}/{name}": extras[name] for name in sorted(extras)}
        scores.reasons |= {f"{self.name}/{name}": reasons[name] for name in sorted(reasons)}
        scores.failures += [message for _, message in sorted(failures)]
        if self._call is maths.math and "ground_truth" in getters:
            self._warn_of_references(rows, getters["ground_truth"])
        return failed

    def _warn_of_references(self, rows: Sequence[Row], reference: Getter) -> None:
        for index, row in {row["prompt_index"]: row for row in rows}.items():
            may_warn = index not in self._warned and len(self._warned) < _REFERENCE_WARNINGS
            if may_warn and (problem := maths.reference_problem(reference(row), parse=True)):
                self._warned.add(index)
                more = " Further such rows are not reported." if len(self._warned) == _REFERENCE_WARNINGS else ""
                logging.getLogger("chatflow").warning("%s, at prompt_index %d, %s%s", self._what, index, problem, more)

    def _outcomes(
        self, rows: Sequence[Row], getters: Mapping[str, Getter], batches: list[list[int]], state: Any, retries: int
    ) -> Iterator[tuple[list[int], list[RowScore] | BaseException]]:
        logs: dict[int, CallLog] = {}
        pool, attempts = self._pool, [0] * len(batches)
        # The worker seeds its generator for each task, so a pool's calls repeat too, whichever process takes them.
        task_seed = hash(random.getstate()[1]) if pool else 0

        def call(number: int) -> Any:
            values = argument_values(getters, [rows[index] for index in batches[number]])
            if pool:
                attempts[number] += 1
                seed = hash((task_seed, attempts[number], *batches[number])) % 2**32
                return pool.call(Request(values, len(batches[number]), state, seed))
            log = logs[number] = CallLog()  # a new one for each attempt
            positional, keywords = self.signature.arguments(values, state, log)
            return self._call(*positional, **keywords)

        calls = [functools.partial(call, number) for number in range(len(batches))]
        with closing(self._runner.run(calls, retries)) as ends:
            for number, result, error in ends:
                batch = batches[number]
                if error is None:
                    yield batch, self._read(result, len(batch), logs.get(number))
                elif pool and isinstance(error, RunFailed):  # no process can start, which is no row's fault
                    raise error
                else:
                    yield batch, error

    def _read(self, result: Any, count: int, log: CallLog | None) -> list[RowScore] | BaseException:
        """Without a `log`, the call ran in a pool, which has read its result already."""
        if log is None:
            assert isinstance(result, Reply)
            add_metrics(result.metrics)
            for reason in result.stop_reasons:
                stop(reason)
            return result.outcome
        try:
            return self.signature.read(result, count, log)
        except BadResult as bad:
            return bad

    def _failure(self, rows: Sequence[Mapping[str, Any]], error: BaseException) -> str:
        indices = list(dict.fromkeys(str(row["prompt_index"]) for row in rows))
        where = f"prompt_index {', '.join(indices[:8])}{', ...' if len(indices) > 8 else ''}"
        if len(rows) == 1:
            where += f" (completion {rows[0]['text'][:80]!r})"
        if isinstance(error, BadResult | Crashed | ServerError | TimedOut):
            return f"{self._what} failed on {where}: it {error}"
        if isinstance(error, SandboxFailed):
            return f"{self._what} failed on {where}: {error}"
        traceback = error.traceback if isinstance(error, FailedInPool) else user_traceback(error)
        return f"{self._what} failed on {where}:\n{traceback}"


def _pool_setup(entry: RewardFunctionConfig, key: str) -> Setup:
    """Refuses an entry that cannot run in another process."""
    if "://" in entry.function or entry.function == "judge":
        raise Refused(f"{key}.processes: a server runs its own code; set concurrency for more requests at once")
    if entry.function == "code":
        raise Refused(f"{key}.processes: each sample has a sandbox of its own; set concurrency for more at once")
    try:
        pickle.dumps(entry.params)
    except Exception as error:  # pickling raises whatever an object's own code does
        raise Refused(f"{key}.params cannot be sent to the function's processes: {error}; pass plain values") from None
    is_sent = is_in_memory(entry.function)
    pickled = pickle_whole(load_object(entry.function, key), key).data if is_sent else None
    return Setup(entry.function, entry.params, key, pickled)


def _as_reason(text: str) -> str:
    """A text as it may be stored: without secrets, and within the limit. A verdict stands at either end."""
    text, half = scrub(text), MAX_REASON // 2
    if len(text) <= MAX_REASON:
        return text
    return f"{text[:half]} [… {len(text) - MAX_REASON:,} more characters …] {text[-half:]}"


def _cause(error: BaseException) -> str:
    """Why a call failed, without the traceback, whose paths differ from one machine to the next."""
    if isinstance(error, BadResult | Crashed | ServerError | TimedOut):
        cause = f"it {error}"
    else:
        cause = (error.traceback if isinstance(error, FailedInPool) else user_traceback(error)).splitlines()[-1]
    return cause.encode(errors="backslashreplace").decode()


def _kind(error: BaseException) -> str:
    return error.kind if isinstance(error, FailedInPool) else type(error).__qualname__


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
