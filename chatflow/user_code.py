"""Runs a user's sync or async code, such as reward functions and environments, under time and concurrency limits."""

import asyncio
import bdb
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

T = TypeVar("T")
Job = Callable[[], None]
RunsOn = Literal["caller", "thread", "loop"]
"""Where a call runs: on the calling thread, where debuggers and signals work, on a new thread, or on an event loop."""

_BACKOFF = wait_exponential(multiplier=0.1, max=10)  # seconds before a retry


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

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def serve() -> None:
            loop.run_forever()
            loop.close()

        threading.Thread(target=serve, name=self._thread_name, daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        return loop


async def with_timeout(begin: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    """Awaits `begin()`. Raises `TimedOut` after `seconds`, and `Raised` for any error of the user's code."""
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return await begin()
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise  # this task was cancelled from outside
        if limit.expired():
            raise TimedOut(f"took over {seconds:g} s") from None
        raise (error if isinstance(error, Raised) else Raised(error)) from None


def in_thread(call: Callable[[], T]) -> Awaitable[T]:
    """Runs sync code on a new thread, which a timeout leaves behind.

    `asyncio.to_thread` will not do: its pool would fill up with calls that hang, and would block the process's exit.
    """
    job, result = _as_job(call)
    threading.Thread(target=job, name="chatflow-user-code", daemon=True).start()
    return result


def _as_job(call: Callable[[], T], reraise: tuple[type[BaseException], ...] = ()) -> tuple[Job, Awaitable[T]]:
    """A job that any thread can run, and its result for the current event loop."""
    future: Future[T] = Future()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except reraise:
                raise
            except BaseException as error:
                future.set_exception(Raised(error))

    return job, asyncio.wrap_future(future)


class CallResult(NamedTuple):
    """How one call ended: with a value, or with the error of its last attempt."""

    number: int
    value: Any
    error: BaseException | None


class CallRunner:
    """A runner for many calls of one function, with a concurrency limit, a timeout for each attempt, and retries.

    The user's coroutines run on `loop`. The limits are kept on a second loop, so that they also hold when such a
    coroutine blocks its own.
    """

    def __init__(self, loop: EventLoop, runs_on: RunsOn, concurrency: int, timeout: float | None) -> None:
        self._loop, self._runs_on, self._concurrency, self._timeout = loop, runs_on, concurrency, timeout
        self._supervisor = EventLoop("chatflow-supervisor")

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
        slots = asyncio.Semaphore(self._concurrency)

        async def attempt(call: Callable[[], Any]) -> Any:
            async with slots:  # not held during the pause before a retry
                return await with_timeout(partial(self._call, call, to_caller), self._timeout)

        async def settle(number: int) -> None:
            retrying = AsyncRetrying(
                retry=retry_if_exception_type((Raised, TimedOut)),
                stop=stop_after_attempt(retries + 1),
                wait=_BACKOFF,
                reraise=True,
            )
            try:
                to_caller(CallResult(number, await retrying(attempt, calls[number]), None))
            except Raised as raised:
                to_caller(CallResult(number, None, raised.error))
            except TimedOut as error:
                to_caller(CallResult(number, None, error))

        await asyncio.gather(*map(settle, range(len(calls))))

    async def _call(self, call: Callable[[], Any], to_caller: Callable[[Job], None]) -> Any:
        if self._runs_on == "loop":
            return await self._on_loop(call)
        if self._runs_on == "thread":
            result = await in_thread(call)
        else:
            job, pending = _as_job(call, reraise=(KeyboardInterrupt, bdb.BdbQuit))
            to_caller(job)
            result = await pending
        return await self._on_loop(lambda: result) if inspect.isawaitable(result) else result

    def _on_loop(self, begin: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return asyncio.wrap_future(self._loop.submit(partial(with_timeout, begin, None)))
