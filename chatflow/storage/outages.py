"""Rides out an object store's outages, by repeating requests."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from chatflow.config.addresses import scrubbed, without_credentials
from chatflow.flow.call import show_progress
from chatflow.storage.buckets.base import RETRY_OPTION, Unavailable
from chatflow.storage.threads import stop_if_cancelled

OUTAGE_SECONDS = 600.0
FIRST_CONTACT_SECONDS = 10.0  # an address that has never answered is more likely wrong than down
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0
_WARN_EVERY_SECONDS = 60.0
_WIND_DOWN_SECONDS = 30.0
_PROGRESS_EVERY_SECONDS = 0.5

interrupted = threading.Event()
"""While it is set, no thread waits for a store that is away."""

_Result = TypeVar("_Result")
_repeating: ContextVar[bool] = ContextVar("chatflow_repeating", default=False)
_pauses = random.Random()  # not the global generator, which a run seeds
_log = logging.getLogger(__name__)


class Outages:
    """What this process knows of the health of the store at one URI."""

    def __init__(self, uri: str) -> None:
        self.has_answered = False
        self._uri = uri
        self._gave_up = self._warned = -math.inf
        self._down_since: float | None = None  # of an outage that has been warned of

    def ride_out(self, attempt: Callable[[], _Result], patience: float) -> _Result:
        """Calls `attempt` until it raises no `Unavailable`, for up to `patience` seconds.

        Only the outermost call repeats, so that a caller may have several requests repeated as one.
        """
        if is_repeating():
            return attempt()
        outer = _repeating.set(True)
        try:
            with _showing_progress():
                return self._repeat(attempt, patience)
        finally:
            _repeating.reset(outer)

    def _repeat(self, attempt: Callable[[], _Result], patience: float) -> _Result:
        start, pause, failures = time.monotonic(), _FIRST_PAUSE, 0
        while True:
            stop_if_cancelled()
            try:
                result = attempt()
            except Unavailable as error:
                failures += 1
                self.has_answered |= error.answered
                limit = patience if self.has_answered else min(patience, FIRST_CONTACT_SECONDS)
                # A job that has just given up, or was interrupted, must not wait again for each file that it clears up.
                winding_down = interrupted.is_set() or start - self._gave_up < _WIND_DOWN_SECONDS
                if (waited := time.monotonic() - start) >= limit or winding_down:
                    if limit and not winding_down:
                        self._gave_up = time.monotonic()
                    raise Unavailable(f"{error}, for {waited:.0f} s; {self._advice()}") from None
                if failures > 1:  # one failure is routine, as when the server has closed an idle connection
                    self._warn(error, start, limit)
                time.sleep(min(_pauses.uniform(pause / 2, pause), limit - waited))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.has_answered = True
                if failures:
                    self._note_recovery()
                return result

    def _advice(self) -> str:
        if self.has_answered:
            return f"run the command again when the store is back (the URI's {RETRY_OPTION} sets how long to wait)"
        return "check the address, and that the store is up"

    def _warn(self, error: Unavailable, start: float, limit: float) -> None:
        if (now := time.monotonic()) - self._warned >= _WARN_EVERY_SECONDS:
            self._warned, self._down_since = now, self._down_since or start
            _log.warning(
                "%s is unavailable: %s; trying again for up to %.0f s",
                *(without_credentials(self._uri), scrubbed(str(error), self._uri), limit - (now - start)),
            )

    def _note_recovery(self) -> None:
        since, self._down_since = self._down_since, None
        if since is not None:
            _log.info("%s is back after %.0f s.", without_credentials(self._uri), time.monotonic() - since)


def is_repeating() -> bool:
    """Whether this code runs within an attempt of `Outages.ride_out`."""
    return _repeating.get()


@contextmanager
def _showing_progress() -> Iterator[None]:
    """Keeps a worker that waits for the store from counting as hung. The wait has its own time limits."""
    done = threading.Event()

    def show() -> None:
        while not done.wait(_PROGRESS_EVERY_SECONDS):
            show_progress()

    threading.Thread(target=copy_context().run, args=(show,), name="chatflow-storage-wait", daemon=True).start()
    try:
        yield
    finally:
        done.set()
