"""Runs a user's sync or async code, such as reward functions and environments, on threads and under timeouts."""

import asyncio
import contextvars
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from queue import SimpleQueue
from typing import Any, TypeVar

from chatflow.flow.call import log
from chatflow.records.errors import RunFailed

T = TypeVar("T")
Job = Callable[[], None]

GRACE_SECONDS = 1.0  # for a thread to end, or an event loop to answer, before it counts as stuck


class TimedOut(Exception):
    """The user's code did not end in time."""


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
            await asyncio.sleep(GRACE_SECONDS)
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
    job, result = as_job(call)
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
        job, result = as_job(call)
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


def as_job(call: Callable[[], T], reraise: tuple[type[BaseException], ...] = ()) -> tuple[Job, Future[T]]:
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
