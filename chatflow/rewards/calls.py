"""Runs many calls of sync or async code, with a limit on how many at once, a timeout and retries."""

import asyncio
import bdb
import heapq
import inspect
import math
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from functools import cached_property
from typing import Any

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds before a retry, which double each time


class TimedOut(Exception):
    """A call did not end in time."""


class EventLoop:
    """One loop for a whole run, since a function's async client is tied to the loop that first used it."""

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def serve() -> None:
            loop.run_forever()
            loop.close()

        threading.Thread(target=serve, name="chatflow-rewards", daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        return loop

    def submit(self, awaitable: Any) -> Future[Any]:
        async def awaited() -> Any:
            try:
                return await awaitable
            except SystemExit as error:  # it would end the loop, and every later call would hang
                raise RuntimeError(f"the function called exit({error.code!r})") from error

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop)


def run_calls(
    calls: Sequence[Callable[[], Any]], loop: EventLoop, threaded: bool, limit: int, timeout: float | None, retries: int
) -> Generator[tuple[int, Any, BaseException | None], None, None]:
    """Yields each call's index, and its result or its last error, as they end.

    Unless `threaded`, sync code runs on the calling thread, where debuggers and signals work.
    """
    due = [(0.0, index, 0) for index in range(len(calls))]  # a heap of (not before, index, attempt)
    running: dict[Future[Any], tuple[int, int, float]] = {}  # index, attempt, deadline
    try:
        while due or running:
            while due and len(running) < limit and due[0][0] <= time.monotonic():
                _, index, attempt = heapq.heappop(due)
                deadline = time.monotonic() + (timeout or math.inf)
                running[_start(calls[index], threaded)] = index, attempt, deadline
            wake = min((deadline for *_, deadline in running.values()), default=math.inf)
            wake = min(wake, due[0][0]) if due and len(running) < limit else wake
            pause = None if wake == math.inf else max(0.0, wake - time.monotonic())
            if running:
                wait(running, pause, FIRST_COMPLETED)
            else:
                time.sleep(pause or 0.0)
            for future, (index, attempt, deadline) in list(running.items()):
                if not future.done() and time.monotonic() < deadline:
                    continue
                del running[future]
                # Cancelling ends a coroutine. A thread cannot be ended, and is left behind.
                error = TimedOut(f"took over {timeout:g} s") if timeout and future.cancel() else _error(future)
                if error is None and inspect.isawaitable(future.result()):
                    running[loop.submit(future.result())] = index, attempt, deadline
                elif error is not None and attempt < retries:
                    later = time.monotonic() + min(_FIRST_PAUSE * 2 ** min(attempt, 10), _LONGEST_PAUSE)
                    heapq.heappush(due, (later, index, attempt + 1))
                else:
                    yield index, None if error else future.result(), error
    finally:
        for future in running:
            if not future.cancel() and not _error(future) and inspect.iscoroutine(future.result()):
                future.result().close()


def _error(future: Future[Any]) -> BaseException | None:
    return RuntimeError("the call was cancelled") if future.cancelled() else future.exception()


def _start(call: Callable[[], Any], threaded: bool) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        with suppress(InvalidStateError):  # it timed out meanwhile
            try:
                result = call()
            except BaseException as error:
                if not threaded and isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
                    raise
                future.set_exception(error)
            else:
                future.set_result(result)

    if threaded:
        threading.Thread(target=run, name="chatflow-reward-call", daemon=True).start()
    else:
        run()
    return future
