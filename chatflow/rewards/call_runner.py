"""Makes many calls of one reward function, under a concurrency limit and with timeouts and retries."""

import asyncio
import bdb
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from chatflow.flow.call import show_progress
from chatflow.user_code import (
    GRACE_SECONDS,
    AbandonedThreads,
    EventLoop,
    Job,
    Raised,
    TimedOut,
    as_job,
    in_thread,
    with_timeout,
)

T = TypeVar("T")
RunsOn = Literal["caller", "thread", "loop"]
"""Where a call runs: on the calling thread, where debuggers and signals work, on a new thread, or on an event loop."""

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 10.0  # seconds before a retry
_PAUSE_SECONDS = 1.0  # between signs of life while a server is waited for


class RetryAdvice(Exception):
    """An error that may say whether, and when, its call is worth making again."""

    is_final = False
    retry_after: float | None = None
    """The seconds for which no call of the function should begin."""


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
            await asyncio.wait([asyncio.wrap_future(ping)], timeout=GRACE_SECONDS)
            self._abandoned.add(ping)
        await self._abandoned.require_room()

    async def _call(self, call: Callable[[], Any], to_caller: Callable[[Job], None]) -> Any:
        if self._runs_on == "loop":
            return await self._on_loop(call)
        if self._runs_on == "thread":
            result = await in_thread(call, self._abandoned)
        else:
            job, pending = as_job(call, reraise=(KeyboardInterrupt, bdb.BdbQuit))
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
