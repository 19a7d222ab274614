"""Counts the cores that a process may use. It needs no Ray, since `chatflow plan` asks too."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, within its container's limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A quota and its period, in cgroup v2 and in v1. Without a limit the quota is "max" or -1.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                allowed = min(allowed, quota // period)
    return max(allowed, 1)
