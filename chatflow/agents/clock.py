"""Measures the time that an agent takes itself, which `episodes.max_seconds` limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class AgentClock:
    """A clock that stands still while any request waits for the policy. One thread stops it, and any may read it."""

    def __init__(self) -> None:
        self._requests = 0
        self._state: tuple[float, float | None] = 0.0, None  # the seconds so far, and since when it has run again

    def start(self) -> None:
        self._state = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        counted, since = self._state
        return counted if since is None else counted + time.monotonic() - since

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._requests += 1
        self._state = self.seconds, None
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._state = self.seconds, time.monotonic()
