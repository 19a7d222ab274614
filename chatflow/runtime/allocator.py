"""Settings that reduce the time a process spends on managing memory: on page faults, and on garbage collection."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# GLIBC_TUNABLES for a process that is yet to start. Its allocator keeps freed memory, so that the next large CPU
# tensor reuses those pages and causes no page faults. Huge pages reduce TLB misses. glibc's caches of small blocks
# are off, because a cached block keeps the free space around it from merging, and so from being reused.
TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", "mmap_max=0", f"trim_threshold={2**34}", "tcache_count=0", "mxfast=0")
)
# The label of a Ray node that was started with these settings, so that its workers inherit them.
INHERITS_TUNABLES = {"chatflow-allocator": "inherited"}
# oneDNN and MKL cache kernels and buffers for every shape that they see, and packed batches keep bringing new shapes.
BOUNDED_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "MKL_DISABLE_FAST_MM": "1"}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_keeping_freed_memory = False  # glibc has no call that reads its settings


def keep_freed_memory() -> None:
    """Makes this process's allocator keep freed memory: the part of `TUNABLES` that a running process can set."""
    global _keeping_freed_memory
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _keeping_freed_memory = True


def release_freed_memory() -> None:
    """Undoes `keep_freed_memory`, if it was called, and returns the memory that was kept to the system.

    By default glibc raises its two thresholds as it sees large blocks freed, and after any `mallopt` it never does
    so again. They are therefore set to the values at which that rise ends.
    """
    global _keeping_freed_memory
    if _keeping_freed_memory:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 65536)  # glibc's default
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
        _keeping_freed_memory = False


def trim_heap() -> None:
    """Returns the memory that is free now to the system, and leaves the allocator's settings as they are."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Runs the garbage collector less often, for work that makes many objects and little garbage.

    A large import spends an eighth of its time in the collector, and a driver of a thousand ranks over a third.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
