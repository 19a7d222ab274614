import asyncio
import itertools
import signal
import sys
import threading
import time
from functools import partial
from unittest import mock

from chatflow.envs.bridge import EpisodeBridge
from chatflow.user_code import EventLoop


def test_a_wait_for_events_ends_although_its_thread_was_held_up_past_the_deadline():
    """A slow signal handler stands in for preemption, which no test can time. A second alarm ends a hang."""
    alarms = []

    def hold_up(number, frame):
        assert not alarms, "the wait has no end"
        alarms.append(number)
        time.sleep(0.3)

    bridge, before = EpisodeBridge(None, None, None), signal.signal(signal.SIGALRM, hold_up)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 10)
    try:
        assert bridge.take_events(0.2) == []
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class Host:
    loop = EventLoop("episodes")


class Endless:
    host = Host()

    async def play(self, sample, context, max_new_tokens):
        await asyncio.Event().wait()


def is_interrupted(call, moment):
    """Runs `call`, and raises KeyboardInterrupt at its trace event number `moment`. False if it ends before that."""
    moments, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if next(moments) == moment:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_the_episodes_can_be_ended_wherever_ctrl_c_interrupts_a_wait_for_events():
    for moment in itertools.count():
        bridge = EpisodeBridge(None, None, None)
        bridge.add(mock.Mock(), Endless())
        bridge.take_events(0)
        interrupted = is_interrupted(partial(bridge.take_events, 0), moment)
        (closing := threading.Thread(target=bridge.close, daemon=True)).start()
        closing.join(10)
        assert not closing.is_alive()
        if not interrupted:
            break
    assert moment > 5
