"""Warns of an op or a reward function that makes no progress in this process, as heartbeats do for workers on Ray."""

import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ADVICE = "A reward function that may never end needs a timeout and processes. If the work is only slow, let it run."
_FRAMES = 6
_LONGEST_TIMER = 1e8  # seconds; the system refuses a far longer one


def innermost_frames(frame: FrameType) -> list[str]:
    """Where a thread is, from the inside out."""
    frames = traceback.StackSummary.extract(traceback.walk_stack(frame), limit=_FRAMES, lookup_lines=False)
    return [f"{each.name} ({each.filename}:{each.lineno})" for each in frames]


def warn_of_stall(who: object, what: object, seconds: float, where: str) -> None:
    logging.getLogger("chatflow").warning(
        "%s has made no progress in %s for %g s (faults.hang_seconds):\n%s\n%s", who, what, seconds, where, _ADVICE
    )


class StallWatch:
    """A watch on the tasks that this thread runs. It warns once of a task that shows no progress for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._progressed = seconds, time.monotonic()

    def progress(self) -> None:
        self._progressed = time.monotonic()

    @contextmanager
    def watching(self, who: object, what: object) -> Iterator[None]:
        watched, ended, once = threading.get_ident(), threading.Event(), threading.Lock()
        interval = min(self._seconds / 4, 5.0)

        def look(frame: FrameType | None) -> None:
            if frame and time.monotonic() - self._progressed > self._seconds and once.acquire(blocking=False):
                warn_of_stall(who, what, self._seconds, f"  it is in {', called by '.join(innermost_frames(frame))}")

        def keep_looking() -> None:
            while not ended.wait(interval):
                look(sys._current_frames().get(watched))

        self.progress()
        threading.Thread(target=keep_looking, name="chatflow-stall-watch", daemon=True).start()
        try:
            with _on_cpu_time(look, self._seconds, interval):
                yield
        finally:
            ended.set()


@contextmanager
def _on_cpu_time(look: Callable[[FrameType | None], None], first: float, interval: float) -> Iterator[None]:
    """Calls `look` from a signal handler, once the block has computed for `first` seconds and then at each interval.

    No other thread runs while a regular expression holds the GIL, but a signal's handler does. A program that uses
    this signal itself keeps it.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGVTALRM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGVTALRM, lambda _, frame: look(frame))
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, min(first, _LONGEST_TIMER), interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
