"""Checksums of files of any size, computed in parallel and not again while a large file is untouched."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_hexdigest

# Stored runs hold checksums that depend on the size of a block.
_BLOCK_BYTES = 64 * 2**20
_READ_BYTES = 2**18  # stays in a core's cache
_THREADS = 16  # a network file system needs many reads in flight
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems

Stamp = tuple[int, int, int]
"""A file's size, modification time and change time. No program can set the last of these."""


@dataclass(frozen=True)
class Checksum:
    """The checksum of every byte of a file."""

    value: str
    stamp: Stamp | None = None
    """While the file has this stamp, it has the same bytes. None if it must be read to know."""


def checksums(
    files: Iterable[Path], known: Mapping[Path, Checksum], progress: Callable[[], None] = lambda: None
) -> dict[Path, Checksum]:
    """The checksum of each file. One that still has the stamp of its `known` checksum is not read."""
    settled = time.time_ns() - _CLOCK_TICK_NS  # a file that is newer could be written again within the same tick
    stamps = {file: _stamp(file) for file in files}
    found = {file: known[file] for file, stamp in stamps.items() if file in known and known[file].stamp == stamp}
    totals = {file: xxh3_64() for file in stamps if file not in found}
    blocks = [(file, start) for file in totals for start in range(0, stamps[file][0], _BLOCK_BYTES)]
    large = sum(stamps[file][0] for file in totals) > _BLOCK_BYTES
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(_block_digest, blocks) if large else map(_block_digest, blocks)
        try:
            for (file, _), digest in zip(blocks, digests, strict=True):
                totals[file].update(digest)
                progress()
        finally:
            pool.shutdown(cancel_futures=True)
    for file, total in totals.items():
        size, _, changed = stamps[file]
        trusted = size >= _BLOCK_BYTES and changed < settled
        found[file] = Checksum(total.hexdigest(), stamps[file] if trusted else None)
    return found


def text_checksum(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="surrogatepass"))


def _stamp(file: Path) -> Stamp:
    with file.open("rb") as opened:  # NFS fetches a file's attributes anew only when it is opened
        status = os.fstat(opened.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _block_digest(block: tuple[Path, int]) -> bytes:
    file, start = block
    digest, left = xxh3_64(), _BLOCK_BYTES
    with file.open("rb", buffering=0) as opened:
        opened.seek(start)
        while left and (data := opened.read(min(left, _READ_BYTES))):
            digest.update(data)
            left -= len(data)
    return digest.digest()
