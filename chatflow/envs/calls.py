"""Calls one environment's code: on its own thread or on the event loop, and within its episode's time."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Protocol

from chatflow.config.source import user_traceback
from chatflow.envs.host import EnvHost
from chatflow.records.errors import SandboxFailed
from chatflow.user_code import OwnThread, Raised, TimedOut, with_timeout

_POLL_SECONDS = 0.05
_LAST_SECONDS = 2.0  # for a call that is under way at the run's end to return


class EpisodeFailed(Exception):
    """An error that ends one episode, unscored, even if a tool raises it. Its message becomes the `env_error`."""


class OutOfTime(EpisodeFailed):
    """The environment has used up `episodes.max_seconds`."""


class CodeRaised(EpisodeFailed):
    """The user's code raised the exception that is this one's cause. If it was a tool, the model reads that."""


class Resource(Protocol):
    """Something that an episode has opened for its environment, such as a session on a server."""

    async def close(self) -> None: ...


class EnvCalls:
    """The caller of one environment. All of its sync code runs on one thread, as sqlite and others require."""

    def __init__(self, host: EnvHost) -> None:
        self.host, self._number = host, host.next_number()
        self.resources: dict[Hashable, Resource] = {}
        """These are closed after the environment."""
        self._max_seconds = self._seconds_left = host.config.episodes.max_seconds
        self._thread = OwnThread()

    @property
    def is_paused(self) -> bool:
        """Whether the model gives this episode no turn until other episodes have ended."""
        return self.host.is_paused(self._number)

    async def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the user's code in what is left of `episodes.max_seconds`. A wait for a free thread is not counted."""
        call, name = partial(function, *args, **kwargs), getattr(function, "__name__", "its environment")
        if inspect.iscoroutinefunction(function):
            return await self.timed(call, name)
        context = contextvars.copy_context()  # so that the thread can call `cf.log`
        async with self.host.threads:
            result = await self.timed(lambda: self._thread.run(partial(context.run, call), self.host.abandoned), name)
        return await self.timed(lambda: result, name) if inspect.isawaitable(result) else result

    async def timed(self, begin: Callable[[], Awaitable[Any]], name: str) -> Any:
        """Awaits `begin()`, and counts that towards `episodes.max_seconds`. A timeout's message has `name`."""
        started = time.monotonic()
        try:
            return await with_timeout(begin, self._seconds_left)
        except TimedOut:
            raise OutOfTime(
                f"it was still waiting for {name} after {self._max_seconds:g} s in all (episodes.max_seconds)"
            ) from None
        except Raised as raised:
            if isinstance(raised.error, EpisodeFailed):
                raise raised.error from raised.error.__cause__
            if isinstance(raised.error, SandboxFailed):  # no mistake of the model's
                raise EpisodeFailed(str(raised.error)) from raised.error
            raise CodeRaised(user_traceback(raised.error)) from raised.error
        finally:
            self._seconds_left -= time.monotonic() - started

    def restart_clock(self, least_seconds: float = 0.0) -> None:
        self._seconds_left = max(self._max_seconds, least_seconds)

    @property
    def is_busy(self) -> bool:
        """Whether the thread is in a call, which may be one that the episode has given up on."""
        return self._thread.is_busy

    async def wait_for_thread(self) -> None:
        """Waits for a call that has timed out to return. If the run ends first, later calls get another thread."""
        while self.is_busy and not self.host.is_ending:
            await asyncio.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _LAST_SECONDS
        while self.is_busy and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self.is_busy:
            self.release_thread()

    def release_thread(self) -> None:
        """Lets the thread end. A later call starts another."""
        self._thread.release()
        self._thread = OwnThread()


current_calls: contextvars.ContextVar[EnvCalls] = contextvars.ContextVar("chatflow_env_calls")
"""The `EnvCalls` of the episode whose environment is running."""
