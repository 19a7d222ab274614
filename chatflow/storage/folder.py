"""One handle for a run's files, whether they lie in a folder or in an object store."""

import copy
import errno
import itertools
import os
import random
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypedDict, TypeVar
from urllib.parse import unquote

from chatflow.config.addresses import is_uri, scrubbed, without_credentials
from chatflow.records.errors import RunFailed
from chatflow.storage import disk
from chatflow.storage.buckets.base import Unavailable
from chatflow.storage.object_store import Fence, ObjectStore
from chatflow.storage.threads import stop_if_cancelled

_MARK = "exclusive"
_Result = TypeVar("_Result")


class Missing(RunFailed, FileNotFoundError):
    """A file does not exist. Storage that cannot be reached raises a plain `RunFailed`."""


class FileRecord(TypedDict):
    """A file's size and checksum, which a checkpoint's manifest keeps to detect damage."""

    size: int
    crc32: int


def record_of(data: bytes) -> FileRecord:
    return {"size": len(data), "crc32": zlib.crc32(data)}


def no_progress() -> None:
    """The default of every `on_progress`."""


class Folder:
    """A local or shared folder, or one in S3, Google Cloud Storage or Azure. It need not exist, and it pickles.

    Names may hold slashes. A failure is a `RunFailed` that names the place, and `str()` has no credentials.
    Every method waits out an object store's outage.
    """

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        place = os.fspath(uri)
        if place.startswith("file://"):
            place = unquote(place.removeprefix("file://"))
        self._store = ObjectStore(place) if is_uri(place) else None
        self._path = "" if self._store else os.path.abspath(place)  # in a store: relative to its URI

    @property
    def is_local(self) -> bool:
        return self._store is None

    @property
    def name(self) -> str:
        """The last part of a folder that was reached with `/`."""
        return self._path.rpartition("/")[2]

    @property
    def place(self) -> str:
        """Where it is, without links or a store's options, so that two names of one folder give the same."""
        return os.path.realpath(self._path) if self.is_local else str(self).partition("?")[0]

    def __truediv__(self, name: str) -> "Folder":
        if name.startswith("/") or ".." in name.split("/"):
            raise RunFailed(f'{self}: "{name}" lies outside this folder')
        child = copy.copy(self)
        child._path = "/".join(part for part in (self._path, name.rstrip("/")) if part)
        return child

    def __str__(self) -> str:
        if self._store is None:
            return self._path
        address, mark, query = without_credentials(self._store.uri).partition("?")
        return f"{address.rstrip('/')}/{self._path}".rstrip("/") + mark + query

    def __repr__(self) -> str:
        return f"Folder({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Folder) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A seekable file to read. Raises `Missing` where there is none."""
        store = self._store
        with self._at(name, "read") as path, store.open(path) if store else open(path, "rb") as file:
            yield file

    def read(self, name: str) -> bytes:
        """A whole file. Raises `Missing` where there is none."""
        if self._store:
            with self._at(name, "read") as path:
                return self._store.read(path)
        with self.open(name) as file:
            return file.read()

    def read_range(self, name: str, start: int, length: int) -> bytearray:
        """These bytes of a file, or fewer at its end. It reads nothing ahead."""
        with self._at(name, "read") as path:
            if self._store:
                return bytearray(self._store.get(path, start, length).data)
            return disk.read_range(Path(path), start, length)

    def record(self, name: str, on_progress: Callable[[], object] = no_progress) -> FileRecord:
        """The size and checksum of a file as it is now."""
        size = crc32 = 0
        with self.open(name) as file:
            while block := file.read(disk.BLOCK_BYTES):
                size, crc32 = size + len(block), zlib.crc32(block, crc32)
                on_progress()
                stop_if_cancelled()
        return {"size": size, "crc32": crc32}

    def size(self, name: str) -> int:
        """A file's length in bytes. Raises `Missing` where there is none."""
        if self._store:
            with self._at(name, "read") as path:
                return self._store.size(path)
        with self.open(name) as file:
            return file.seek(0, os.SEEK_END)

    def sizes(self) -> dict[str, int]:
        """The length of each file at any depth, by its name. An object store gives them all in one listing."""
        with self._at("", "list") as path:
            return self._store.sizes(path) if self._store else disk.sizes(Path(path))

    def write(self, name: str, data: bytes | memoryview, on_progress: Callable[[], object] = no_progress) -> None:
        """Replaces a file durably. A reader sees the old content or the new, never a part."""
        with self._at(name, "write") as path:
            if self._store:
                return self._store.write(path, [data], on_progress)
            disk.replace_file(Path(path), data, on_progress)

    def write_blocks(
        self, name: str, blocks: Iterable[bytes | memoryview], on_progress: Callable[[], object] = no_progress
    ) -> None:
        """As `write`, for a file that is not in memory as a whole. `on_progress` follows an upload."""
        with self._at(name, "write") as path:
            if self._store:
                return self._store.write(path, blocks, on_progress)
            disk.replace_file_by_blocks(Path(path), blocks)

    def truncate(self, name: str, size: int) -> None:
        """Cuts a local file back to `size` bytes."""
        assert self.is_local, "object stores cannot truncate"
        with self._at(name, "write") as path:
            os.truncate(path, size)

    def ride_out(self, attempt: Callable[[], _Result], patience: float | None = None) -> _Result:
        """Calls `attempt`. In an outage it repeats the whole call, and not only the request that failed."""
        return self._store.ride_out(attempt, patience) if self._store else attempt()

    def set_fence(self, fence: Fence | None) -> None:
        """Has `fence` checked before each change in an object store, here and in every folder reached with `/`."""
        if self._store:
            self._store.fence = fence

    @contextmanager
    def exclusive(self, patience: float) -> Iterator[None]:
        """A lock on this folder across hosts, for a short section. A rival's lock is broken after `patience` seconds.

        Not every storage has a conditional write. So each contender writes a marker file and then lists the folder:
        of two that overlap, at least one sees the other's marker, removes its own and tries again.
        """
        mark = disk.temporary(Path(_MARK)).name
        first_seen: dict[str, float] = {}
        pauses = random.Random()  # not the global generator, which a run seeds
        for attempt in itertools.count():
            self.write(mark, b"1")
            try:
                rivals = [name for name in self._entries() if name.startswith(f".{_MARK}.") and name != mark]
                if not rivals:
                    yield
                    return
            finally:
                self.remove(mark)
            for rival in rivals:
                if time.monotonic() - first_seen.setdefault(rival, time.monotonic()) > patience:
                    self.remove(rival)
            time.sleep(pauses.uniform(0, 0.02 * 2 ** min(attempt, 6)))

    def append(self, name: str, data: bytes) -> None:
        """Adds to a local file, which a failed write leaves as it was. `AppendLog` does this in any storage."""
        assert self.is_local, "object stores cannot append"
        with self._at(name, "write") as path:
            disk.append_file(Path(path), data)

    def exists(self, name: str = "") -> bool:
        with self._at(name, "look for") as path:
            if self._store:
                return self._store.exists(path)
            with suppress(FileNotFoundError, NotADirectoryError):
                return bool(os.stat(path))
            return False

    def names(self) -> list[str]:
        """The sorted entries directly inside, without temporary files. A missing folder has none."""
        return sorted(name for name in self._entries() if not disk.TEMPORARY.fullmatch(name))

    def remove(self, name: str) -> None:
        """Removes a file or a tree, if it exists."""
        with self._at(name, "remove") as path, suppress(FileNotFoundError):
            if self._store:
                return self._store.remove(path)
            disk.remove(Path(path))

    def rename(self, name: str, new_name: str) -> None:
        """Moves a tree within a local folder, in place of any `new_name`."""
        assert self.is_local, "object stores cannot rename"
        with self._at(new_name, "write") as path:
            disk.swap_in(Path((self / name)._path), Path(path))

    def tidy(self) -> None:
        """Clears up after writers that were killed in this folder. Call it only while none is at work."""
        if self._store:
            for name in filter(disk.TEMPORARY.fullmatch, self._entries()):
                self.remove(name)
            return
        with self._at("", "tidy") as path:
            for name in self._entries():
                replaced = disk.REPLACED.fullmatch(name)
                if replaced and not self.exists(replaced[1]):
                    Path(path, name).rename(Path(path, replaced[1]))
                elif replaced or disk.TEMPORARY.fullmatch(name):
                    disk.remove(Path(path, name))

    @contextmanager
    def staged(self, name: str, on_progress: Callable[[], object] = no_progress) -> Iterator[Path]:
        """An empty local folder to fill, which then replaces `name` as a whole. On an error it is dropped."""
        with self._at(name, "write") as path:
            if self._store:
                with tempfile.TemporaryDirectory(prefix="chatflow-") as scratch:
                    yield Path(scratch)
                    self.remove(name)
                    self._store.upload(Path(scratch), path, on_progress)
                return
            with disk.staged(Path(path), on_progress) as stage:
                yield stage

    def _entries(self) -> list[str]:
        with self._at("", "list") as path, suppress(FileNotFoundError):
            return self._store.names(path) if self._store else os.listdir(path)
        return []

    @contextmanager
    def _at(self, name: str, verb: str) -> Iterator[str]:
        """The path of `name` as the storage spells it, with the storage's errors turned into ours."""
        place = self / name
        try:
            yield self._store.locate(place._path) if self._store else place._path
        except Unavailable as error:
            reason = scrubbed(str(error), self._store.uri if self._store else "")
            raise Unavailable(f"cannot {verb} {place}: {reason}", answered=error.answered) from None
        except RunFailed:
            raise
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
                raise Missing(f"cannot read {place}: there is no such file") from None
            if self._store:
                reason = f"{scrubbed(str(error), self._store.uri)}; check the address, the bucket and the credentials"
            elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                reason = f"{error.strerror}; free some space there, or lower checkpoint.keep"
            else:
                reason = f"{error.strerror or error}; check that this node can use that folder"
            raise RunFailed(f"cannot {verb} {place}: {reason}") from None  # the cause may quote a secret
