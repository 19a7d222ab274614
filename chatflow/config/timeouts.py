"""Time limits that follow from a config's `faults`."""

from chatflow.config.schema import Config

LONGEST_WAIT = 1e8  # seconds, or three years. A longer limit overflows the clocks of sockets, locks and torch


def collective_seconds(config: Config) -> float:
    """A backstop only. A rank may wait long for a healthy peer, so hangs are found by heartbeats instead."""
    return min(max(1800.0, 6 * config.faults.hang_seconds), LONGEST_WAIT)


def heartbeat_seconds(config: Config) -> float:
    return min(config.faults.hang_seconds / 8, 5.0)
