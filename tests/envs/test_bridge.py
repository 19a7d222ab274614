import signal
import time

from chatflow.envs.bridge import EpisodeBridge


def test_a_wait_for_events_ends_although_its_thread_was_held_up_past_the_deadline():
    """A slow signal handler stands for the loss of the core, which no test can time. The next alarm ends a hang."""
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
