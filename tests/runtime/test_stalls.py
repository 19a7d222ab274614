import logging
import re
import signal
import threading
import time

import pytest

from chatflow.runtime.stalls import StallWatch


@pytest.fixture
def warned():
    """An event that the warning sets."""
    event = threading.Event()

    def note(record):
        event.message = record.getMessage()
        event.set()

    logging.getLogger("chatflow").addFilter(note)
    yield event
    logging.getLogger("chatflow").removeFilter(note)


def test_a_task_that_waits_is_reported_with_its_place(warned):
    with StallWatch(0.05).watching("ops", "slow of step 2"):
        assert warned.wait(60)
    assert "no progress in slow of step 2 for 0.05 s" in warned.message and "test_stalls.py" in warned.message


def test_a_task_that_computes_is_reported_although_no_thread_can_run(warned, monkeypatch):
    """So it is while a regular expression holds the GIL."""
    monkeypatch.setattr(threading.Thread, "start", lambda _: None)
    deadline = time.monotonic() + 30
    with StallWatch(0.05).watching("ops", "slow"):
        while not warned.is_set() and time.monotonic() < deadline:
            re.match(r"(a+)+$", "a" * 16 + "b")
    assert "test_stalls.py" in warned.message
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL and signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_long_task_that_makes_progress_is_not(warned, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("chatflow.runtime.stalls.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    watch = StallWatch(0.02)
    with watch.watching("ops", "slow"):
        for _ in range(10):
            now[0] += 0.015
            watch.progress()
            time.sleep(0.01)
    assert not warned.is_set()
