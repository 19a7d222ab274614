"""Settings that spare a process the cost of managing memory: glibc's page faults, and Python's collections."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# For a process that is yet to start. It keeps freed memory, so that a large CPU tensor faults in no fresh pages.
# Huge pages spare the TLB, and without glibc's caches of small blocks a freed tensor's space is found again.
TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", "mmap_max=0", f"trim_threshold={2**34}", "tcache_count=0", "mxfast=0")
)
# The label of a Ray node that was started with these settings, so that its workers inherit them.
INHERITS_TUNABLES = {"chatflow-allocator": "inherited"}
# oneDNN and MKL keep kernels and buffers for each shape that they have met, and packed rows bring ever new ones.
BOUNDED_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "MKL_DISABLE_FAST_MM": "1"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """As much of that as a running process can still set."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For large imports, in which the garbage collector spends an eighth of the time on objects that never die."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
