"""How messages write sizes and ranges of devices."""

from collections.abc import Sequence

from chatflow.planner.devices import GB
from chatflow.schedule.placement import Device


def device_range(devices: Sequence[Device], start: int, stop: int) -> str:
    """Such as `main:0-7`."""
    return str(devices[start]) + (f"-{devices[stop - 1].slot}" if stop - start > 1 else "")


def gigabytes(size: float) -> str:
    return f"{size / GB:,.1f} GB"
