"""Turns Ctrl-C and SIGTERM into a request to stop, so that a run can save first."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chatflow.records.errors import Stopped
from chatflow.storage import outages

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """Whether a signal has asked the run to save and stop."""

    def __init__(self) -> None:
        self.requested = False
        self.can_save = False  # while this is False, a signal stops the run at once

    def listen(self) -> None:
        """Call it again after connecting to Ray, which sets a handler of its own."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        if self.requested or not self.can_save:
            outages.interrupted.set()
            raise KeyboardInterrupt  # which passes through Ray's waits and every `except Exception`
        self.requested = True
        with suppress(OSError):
            os.write(2, b"\nStopping after a checkpoint. A second signal stops at once.\n")


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request, before = StopRequest(), {number: signal.getsignal(number) for number in _SIGNALS}
    request.listen()
    try:
        yield request
    except KeyboardInterrupt:
        raise Stopped(
            "The run was stopped by a signal. "
            "The same command goes on from the last checkpoint, or without one starts again."
        ) from None
    finally:
        outages.interrupted.clear()
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
