"""Calls a reward function on batches of rows, within its limits: in this process, or in a pool of processes."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from chatflow.flow.call import add_metrics, stop
from chatflow.records.errors import RunFailed
from chatflow.rewards.call_runner import CallRunner, RunsOn
from chatflow.rewards.kinds import RewardFunction
from chatflow.rewards.main_thread import MathVerifyRunner
from chatflow.rewards.pool import ProcessPool
from chatflow.rewards.pool_process import Reply, Request
from chatflow.rewards.results import BadResult, CallLog, RowScore, read_result
from chatflow.rewards.signatures import Getter, Row, argument_values
from chatflow.user_code import AbandonedThreads, EventLoop

Outcome = list[RowScore] | BaseException
"""How a call ended: with a score for each of its rows, or with the error of its last attempt."""

_USE_PROCESSES = "Set processes on its entry, as in {function: ..., processes: 4}, so that a timeout kills the call."
_FIX_THE_SERVER = "Make the server finish its replies, or raise the timeout."


class Caller(Protocol):
    """What makes the calls of one reward function."""

    def call_each(
        self, rows: Sequence[Row], getters: Mapping[str, Getter], batches: list[list[int]], state: Any, retries: int
    ) -> Iterator[tuple[list[int], Outcome]]:
        """Makes one call for each batch of indices into `rows`, and yields the batch and its outcome as it ends.

        `getters` is from `Signature.bind`, and `state` is passed as TRL's `trainer_state`.
        """

    def report_abandoned_threads(self) -> None:
        """Logs the threads that timeouts have left running since the last report."""

    def close(self) -> None:
        """Ends any processes, in the middle of a call too. Later calls start new ones."""


def caller_for(function: RewardFunction, loop: EventLoop, env: Mapping[str, str], max_abandoned: int) -> Caller:
    """Async functions run on `loop`, and a pool's processes get the further variables `env`."""
    if processes := function.entry.processes:
        return _PoolCaller(function, processes, loop, env)
    return _InProcessCaller(function, loop, max_abandoned)


class _InProcessCaller:
    """A `Caller` that runs the function on the calling thread, on other threads or on an event loop."""

    def __init__(self, function: RewardFunction, loop: EventLoop, max_abandoned: int) -> None:
        self._function = function
        remedy = _FIX_THE_SERVER if function.is_remote else _USE_PROCESSES
        self._abandoned = AbandonedThreads(function.label, remedy, max_abandoned)
        needs_threads = function.timeout is not None or function.concurrency > 1
        runs_on: RunsOn = "loop" if function.is_async else "thread" if needs_threads else "caller"
        runner = CallRunner if function.is_remote else MathVerifyRunner
        self._runner = runner(loop, runs_on, function.concurrency, function.timeout, self._abandoned)

    def call_each(
        self, rows: Sequence[Row], getters: Mapping[str, Getter], batches: list[list[int]], state: Any, retries: int
    ) -> Iterator[tuple[list[int], Outcome]]:
        logs: dict[int, CallLog] = {}

        def call(number: int) -> Any:
            values = argument_values(getters, [rows[index] for index in batches[number]])
            log = logs[number] = CallLog()  # a new one for each attempt
            positional, keywords = self._function.signature.arguments(values, state, log)
            return self._function.call(*positional, **keywords)

        with closing(self._runner.run([partial(call, number) for number in range(len(batches))], retries)) as ends:
            for number, result, error in ends:
                batch = batches[number]
                yield batch, self._read(result, len(batch), logs[number]) if error is None else error

    def report_abandoned_threads(self) -> None:
        if not self._function.is_remote:
            self._abandoned.report()

    def close(self) -> None:
        pass

    def _read(self, result: Any, count: int, log: CallLog) -> Outcome:
        try:
            return read_result(result, count, log, self._function.signature.per_sample)
        except BadResult as bad:
            return bad


class _PoolCaller:
    """A `Caller` that runs the function in a `ProcessPool`."""

    def __init__(self, function: RewardFunction, processes: int, loop: EventLoop, env: Mapping[str, str]) -> None:
        self._new_pool = partial(ProcessPool, function.pool_setup(), env, function.timeout)
        self._pool = self._new_pool()
        # Each thread only waits for a process. The pool enforces the timeout, since a process's start does not count.
        self._runner = CallRunner(loop, "thread", min(processes, function.entry.concurrency or processes), None)

    def call_each(
        self, rows: Sequence[Row], getters: Mapping[str, Getter], batches: list[list[int]], state: Any, retries: int
    ) -> Iterator[tuple[list[int], Outcome]]:
        pool, attempts = self._pool, [0] * len(batches)
        # The worker seeds its generator for each task, so a pool's calls repeat too, whichever process takes them.
        task_seed = hash(random.getstate()[1])

        def call(number: int) -> Reply:
            batch = batches[number]
            values = argument_values(getters, [rows[index] for index in batch])
            attempts[number] += 1
            return pool.call(Request(values, len(batch), state, hash((task_seed, attempts[number], *batch)) % 2**32))

        with closing(self._runner.run([partial(call, number) for number in range(len(batches))], retries)) as ends:
            for number, reply, error in ends:
                if isinstance(error, RunFailed):  # no process can start, which is no row's fault
                    raise error
                yield batches[number], _forward_reports(reply) if error is None else error

    def report_abandoned_threads(self) -> None:
        pass  # a timeout kills the call's process

    def close(self) -> None:
        self._pool.close()
        self._pool = self._new_pool()


def _forward_reports(reply: Reply) -> Outcome:
    """Repeats in this process what the call passed to `cf.log` and `cf.stop` in its own, and returns its outcome."""
    add_metrics(reply.metrics)
    for reason in reply.stop_reasons:
        stop(reason)
    return reply.outcome
