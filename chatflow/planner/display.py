"""How messages write sizes and ranges of devices."""

from collections.abc import Sequence

from chatflow.planner.devices import GB
from chatflow.schedule.placement import Device


def device_range(devices: Sequence[Device], start: int, stop: int) -> str:
    """Such as `main:0-7`."""
    return str(devices[start]) + (f"-{devices[stop - 1].slot}" if stop - start > 1 else "")


def gigabytes(size: float) -> str:
    return f"{size / GB:,.1f} GB"


def disk_size(size: float) -> str:
    """In the largest unit of which there is at least one."""
    unit, name = next((each for each in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= each[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"
