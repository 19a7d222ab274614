"""Runs a user's sync or async code, such as reward functions and environments, under time and concurrency limits."""

import asyncio
import bdb
import contextvars
import inspect
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from chatflow.flow.call import log, show_progress
from chatflow.records.errors import RunFailed

T = TypeVar("T")
Job = Callable[[], None]
RunsOn = Literal["caller", "thread", "loop"]
"""Where a call runs: on the calling thread, where debuggers and signals work, on a new thread, or on an event loop."""

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 10.0  # seconds before a retry
_PAUSE_SECONDS = 1.0  # between signs of life while a server is waited for
_GRACE_SECONDS = 1.0  # for a thread to end, or an event loop to answer, before it counts as stuck


class TimedOut(Exception):
    """The user's code did not end in time."""


class RetryAdvice(Exception):
    """An error that may say whether, and when, its call is worth making again."""

    is_final = False
    retry_after: float | None = None
    """The seconds for which no call of the function should begin."""


class Raised(Exception):
    """A wrapper for what the user's code raised.

    Unwrapped, `SystemExit` would end the event loop, which would also misread `StopIteration` and `CancelledError`.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error


class EventLoop:
    """An event loop on a daemon thread, which starts on first use and ends with this object.

    Keep one for a whole run: an async client is tied to the loop that first used it.
    """

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name

    def submit(self, begin: Callable[[], Awaitable[T]]) -> Future[T]:
        """Awaits `begin()` on the loop. Cancelling the future cancels that."""

        async def run() -> T:
            try:
                return await begin()
            except SystemExit as error:  # it would end the loop, and every later call would hang
                raise RuntimeError(f"the function called exit({error.code!r})") from error

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def running_task(self) -> asyncio.Task[Any] | None:
        """The task that has the loop's thread at this moment. Any thread may ask."""
        return asyncio.current_task(self._loop)

    def stack(self) -> str:
        """The innermost frames of the loop's thread, as in a traceback."""
        return "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0], limit=4)).rstrip()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        # A loop keeps the context that it was made in, and a call's would keep this object alive through its worker.
        loop = contextvars.Context().run(asyncio.new_event_loop)

        def serve() -> None:
            while not loop.is_closed():
                # From a task that the user's code has started. Whatever awaits that task gets the error too.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
                    loop.close()

        self._thread = threading.Thread(target=serve, name=self._thread_name, daemon=True)
        self._thread.start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        return loop


class AbandonedThreads:
    """The threads that still run a user's code after its timeout, because Python cannot end a thread.

    `what` names the code in messages, and `remedy` says how to be rid of such threads.
    """

    def __init__(self, what: str, remedy: str, limit: int) -> None:
        self._what, self._remedy, self._limit = what, remedy, limit
        self._running: set[Future[Any]] = set()
        self._total = self._reported = self._warned = 0

    def add(self, ends: Future[Any]) -> None:
        """Counts a thread until `ends` is done."""
        if not ends.done():
            self._total += 1
            self._running.add(ends)
            ends.add_done_callback(self._running.discard)

    async def require_room(self) -> None:
        """Raises `RunFailed` past the limit. Threads that are about to end, as after a burst of timeouts, may do so."""
        if len(self._running) > self._limit:
            await asyncio.sleep(_GRACE_SECONDS)
        if (running := len(self._running)) > self._limit:
            raise RunFailed(
                f"{self._what} has left {running} threads running after their timeouts, and "
                f"faults.max_abandoned_threads is {self._limit}. Python cannot end a thread. {self._remedy}"
            )

    def report(self) -> None:
        """Logs the threads abandoned since the last report. It warns of the first, and whenever the total doubles."""
        total = self._total
        if total > self._reported:
            log("abandoned_threads", total - self._reported, reduce="sum")
            self._reported = total
        if total >= max(2 * self._warned, 1):
            self._warned = total
            logging.getLogger("chatflow").warning(
                "%s has had %d of its threads abandoned at a timeout, since Python cannot end a thread. Still running: "
                "%d. Above %d (faults.max_abandoned_threads) the run ends. %s",
                *(self._what, total, len(self._running), self._limit, self._remedy),
            )


async def with_timeout(begin: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    """Awaits `begin()`. Raises `TimedOut` after `seconds`, and `Raised` for any error of the user's code.

    Code that blocks the event loop or holds the GIL keeps the timer from firing. Its late result is a timeout too.
    """
    limit, started, task = asyncio.timeout(seconds), time.monotonic(), asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()

    def is_late() -> bool:
        return limit.expired() or (seconds is not None and time.monotonic() - started > seconds)

    try:
        async with limit:
            result = await begin()
    except BaseException as error:
        # The count alone will not do: before Python 3.13, a TaskGroup in which a task fails leaves it raised.
        if task.cancelling() > cancellations and _follows_cancellation(error) and not limit.expired():
            raise  # this task was cancelled from outside
        if not is_late():
            raise (error if isinstance(error, Raised) else Raised(error)) from None
    else:
        if not is_late():
            return result
    raise TimedOut(f"took over {seconds:g} s")


def _follows_cancellation(error: BaseException | None) -> bool:
    """Whether it is a cancellation, or was raised while one was handled."""
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None


async def in_thread(call: Callable[[], T], abandoned: AbandonedThreads | None) -> T:
    """Runs sync code on a new thread, which a timeout leaves behind and adds to `abandoned`.

    `asyncio.to_thread` will not do: its pool would fill up with calls that hang, and would block the process's exit.
    """
    job, result = _as_job(call)
    threading.Thread(target=job, name="chatflow-user-code", daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        if abandoned and result.running():
            abandoned.add(result)


class OwnThread:
    """A thread that runs calls one after another. It starts with the first, and ends once it is released."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    async def run(self, call: Callable[[], T], abandoned: AbandonedThreads) -> T:
        """As `in_thread`."""
        if self._last is None:
            threading.Thread(target=self._serve, name="chatflow-user-code", daemon=True).start()
        job, result = _as_job(call)
        self._last = result
        self._jobs.put(job)
        try:
            return await asyncio.wrap_future(result)
        finally:
            if not result.cancel():
                abandoned.add(result)

    def release(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()


def _as_job(call: Callable[[], T], reraise: tuple[type[BaseException], ...] = ()) -> tuple[Job, Future[T]]:
    """A job that any thread can run, and its result."""
    future: Future[T] = Future()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except reraise:
                raise
            except BaseException as error:
                future.set_exception(Raised(error))

    return job, future


class CallResult(NamedTuple):
    """How one call ended: with a value, or with the error of its last attempt."""

    number: int
    value: Any
    error: BaseException | None


def _advice(error: BaseException | None) -> RetryAdvice:
    return error.error if isinstance(error, Raised) and isinstance(error.error, RetryAdvice) else RetryAdvice()


class CallRunner:
    """A runner for many calls of one function, with a concurrency limit, a timeout for each attempt, and retries.

    The user's coroutines run on `loop`. The limits are kept on a second loop, so that they also hold when such a
    coroutine blocks its own.
    """

    def __init__(
        self,
        loop: EventLoop,
        runs_on: RunsOn,
        concurrency: int,
        timeout: float | None,
        abandoned: AbandonedThreads | None = None,
    ) -> None:
        self._loop, self._runs_on, self._concurrency, self._timeout = loop, runs_on, concurrency, timeout
        self._abandoned = abandoned
        self._supervisor = EventLoop("chatflow-supervisor")
        self._ping: Future[None] | None = None
        self._paused_until = 0.0  # on the monotonic clock

    def run(self, calls: Sequence[Callable[[], Any]], retries: int) -> Generator[CallResult, None, None]:
        """Yields each call's result as it ends. Closing the generator cancels the rest."""
        inbox: SimpleQueue[CallResult | Job | None] = SimpleQueue()  # for the calling thread; None ends it
        supervised = self._supervisor.submit(partial(self._supervise, calls, retries, inbox.put))
        supervised.add_done_callback(lambda _: inbox.put(None))
        try:
            while (item := inbox.get()) is not None:
                if isinstance(item, CallResult):
                    yield item
                else:
                    item()
            supervised.result()
        finally:
            supervised.cancel()

    async def _supervise(
        self, calls: Sequence[Callable[[], Any]], retries: int, to_caller: Callable[[CallResult | Job], None]
    ) -> None:
        slots, successes = asyncio.Semaphore(self._concurrency), 0

        async def attempt(call: Callable[[], Any]) -> Any:
            nonlocal successes
            async with slots:  # not held during the pause before a retry
                while (left := self._paused_until - time.monotonic()) > 0:
                    to_caller(show_progress)
                    await asyncio.sleep(min(left, _PAUSE_SECONDS))
                try:
                    result = await with_timeout(partial(self._call, call, to_caller), self._timeout)
                except TimedOut:
                    await self._count_timeout()
                    raise
                except Raised as raised:
                    self._pause(_advice(raised))
                    raise
                successes += 1
                return result

        async def settle(number: int) -> None:
            failures, successes_before = 0, successes

            def gives_up(state: RetryCallState) -> bool:
                nonlocal failures, successes_before
                advice = _advice(state.outcome.exception() if state.outcome else None)
                # A call that is told to wait while others get through has only not had its turn.
                failures += not (retries and advice.retry_after is not None and successes > successes_before)
                successes_before = successes
                return advice.is_final or failures > retries

            retrying = AsyncRetrying(
                retry=retry_if_exception_type((Raised, TimedOut)),
                stop=gives_up,
                wait=lambda _: min(_FIRST_BACKOFF * 2 ** min(failures - 1, 20), _LONGEST_BACKOFF),
                before_sleep=lambda _: to_caller(show_progress),
                reraise=True,
            )
            try:
                to_caller(CallResult(number, await retrying(attempt, calls[number]), None))
            except Raised as raised:
                to_caller(CallResult(number, None, raised.error))
            except TimedOut as error:
                to_caller(CallResult(number, None, error))

        tasks = [asyncio.create_task(settle(number)) for number in range(len(calls))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _pause(self, advice: RetryAdvice) -> None:
        now, seconds = time.monotonic(), advice.retry_after or 0.0
        if now + seconds >= max(self._paused_until, now) + _LONGEST_BACKOFF:
            logging.getLogger("chatflow").warning("waiting %.0f s, as a reward's server asks. It %s", seconds, advice)
        self._paused_until = max(self._paused_until, now + seconds)

    async def _count_timeout(self) -> None:
        """A coroutine that blocks its event loop cannot be cancelled, so the loop's thread counts as abandoned."""
        if self._abandoned is None:
            return
        if self._runs_on == "loop" and (self._ping is None or self._ping.done()):
            self._ping = ping = self._loop.submit(partial(asyncio.sleep, 0))
            await asyncio.wait([asyncio.wrap_future(ping)], timeout=_GRACE_SECONDS)
            self._abandoned.add(ping)
        await self._abandoned.require_room()

    async def _call(self, call: Callable[[], Any], to_caller: Callable[[Job], None]) -> Any:
        if self._runs_on == "loop":
            return await self._on_loop(call)
        if self._runs_on == "thread":
            result = await in_thread(call, self._abandoned)
        else:
            job, pending = _as_job(call, reraise=(KeyboardInterrupt, bdb.BdbQuit))
            to_caller(job)
            result = await asyncio.wrap_future(pending)
        return await self._on_loop(lambda: result) if inspect.isawaitable(result) else result

    async def _on_loop(self, begin: Callable[[], Awaitable[T]]) -> T:
        wanted = True

        async def unless_timed_out() -> T:
            if not wanted:  # while another call blocked the loop. A cancellation would act only at the first `await`
                raise asyncio.CancelledError
            return await with_timeout(begin, None)

        try:
            return await asyncio.wrap_future(self._loop.submit(unless_timed_out))
        finally:
            wanted = False
