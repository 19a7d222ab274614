"""Files and folders in an object store: whole reads and writes, listings and removal, made of a bucket's requests."""

import functools
import importlib
import io
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from chatflow.config.addresses import scrubbed, without_credentials
from chatflow.records.errors import Refused, RunFailed
from chatflow.storage.buckets.base import RETRY_OPTION, Address, Bucket, Chunk, Page
from chatflow.storage.outages import OUTAGE_SECONDS, Outages, is_repeating
from chatflow.storage.threads import in_parallel

PART_BYTES = 16 << 20  # a larger file travels in parts of this size, several at a time
_HEAD_BYTES = 128 << 10  # what opening a file reads of it, and the least that a later request reads
_PAGE_ENTRIES = 1000
_S3, _GCS, _AZURE = ("s3", "S3Bucket"), ("gcs", "GcsBucket"), ("azure", "AzureContainer")
_BUCKETS = {"s3": _S3, "gs": _GCS, "gcs": _GCS, "abfs": _AZURE, "abfss": _AZURE}  # by scheme: the module and class

_Result = TypeVar("_Result")


class Fence(Protocol):
    """The right to change a folder. It pickles."""

    def check(self) -> None:
        """Raises `RunFailed` if the right has been lost."""


class _Replaced(RunFailed):
    """An object changed between two requests that each read a range of it."""


class _Connection:
    """A store's client, made on first use."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._lock = threading.Lock()
        self._opened: tuple[Bucket, float] | None = None

    def open(self) -> tuple[Bucket, float]:
        """The bucket, and how many seconds an outage of it may last."""
        with self._lock:
            if self._opened is None:
                module, name = _BUCKETS[self._uri.partition(":")[0]]
                try:
                    address = Address.parse(self._uri)
                    patience = _patience(address)
                    bucket = getattr(importlib.import_module(f"chatflow.storage.buckets.{module}"), name)(address)
                except (ValueError, ImportError) as error:
                    advice = "percent-encode special characters in a URI"
                    if isinstance(error, ImportError):
                        advice = "install chatflow again, with its dependencies"
                    reason = scrubbed(str(error), self._uri)
                    raise Refused(f"cannot use {without_credentials(self._uri)}: {reason}; {advice}") from None
                self._opened = bucket, patience
            return self._opened


class ObjectStore:
    """The folder at a URI. A key is the whole name of an object in the bucket, as `locate` gives it.

    A folder is any prefix of keys that ends in a slash. Empty objects that other programs write to mark folders
    are understood, and none is written.
    """

    def __init__(self, uri: str) -> None:
        if (scheme := uri.partition(":")[0]) not in _BUCKETS:
            raise Refused(
                f"cannot use {without_credentials(uri)}: chatflow does not support {scheme}://; give s3://, gs:// "
                "or abfs://, or mount that storage on every node and give its path"
            )
        self.uri = uri
        self.fence: Fence | None = None
        """Checked before each attempt to change an object, since an outage may have outlasted the lease."""
        self._connection = _Connection(uri)

    def __getstate__(self) -> tuple[str, Fence | None, bool]:
        return self.uri, self.fence, _outages(self.uri).has_answered

    def __setstate__(self, state: tuple[str, Fence | None, bool]) -> None:
        self.uri, self.fence, has_answered = state
        self._connection = _shared_connection(self.uri, os.getpid())  # a worker gets a copy with each task
        _outages(self.uri).has_answered |= has_answered

    def locate(self, path: str) -> str:
        return f"{self._bucket.root}/{path}".strip("/")

    def ride_out(self, attempt: Callable[[], _Result], patience: float | None = None) -> _Result:
        """`Outages.ride_out`, with this store's patience by default."""
        return _outages(self.uri).ride_out(attempt, self._connection.open()[1] if patience is None else patience)

    def get(self, key: str, start: int, length: int) -> Chunk:
        return self.ride_out(lambda: self._bucket.get(key, start, length))

    def open(self, key: str) -> BinaryIO:
        return io.BufferedReader(_ObjectReader(self, key, self.get(key, 0, _HEAD_BYTES)), _HEAD_BYTES)

    def read(self, key: str) -> bytes:
        """One version of an object, even if it is replaced meanwhile."""
        head = self.get(key, 0, PART_BYTES)
        if len(head.data) < head.size and head.version:
            with suppress(_Replaced):
                return _ObjectReader(self, key, head).readall()
        while len(head.data) < head.size:  # one request sees one version
            head = self.get(key, 0, head.size)
        return head.data

    def size(self, key: str) -> int:
        return self.get(key, 0, 1).size

    def exists(self, key: str) -> bool:
        if key:
            with suppress(FileNotFoundError):
                return self.size(key) >= 0
        return self._is_folder(key) or not key

    def names(self, key: str) -> list[str]:
        """The files and folders directly in a folder. The store does not walk what lies deeper."""
        keys = (each for page in self._pages(key, recursive=False) for each in (*page.objects, *page.folders))
        return list({each.removeprefix(_prefix(key)).rstrip("/") for each in keys} - {""})

    def sizes(self, key: str) -> dict[str, int]:
        """The size of each file at any depth in a folder, by its name there."""
        objects = self._tree(key).items()
        return {name.removeprefix(_prefix(key)): size for name, size in objects if not name.endswith("/")}

    def write(self, key: str, blocks: Iterable[bytes | memoryview], on_progress: Callable[[], object]) -> None:
        """Replaces an object atomically."""
        parts = _in_parts(blocks)
        first, second = next(parts, b""), next(parts, None)
        if second is None:
            self._change(lambda: self._bucket.put(key, first))
            on_progress()
        else:
            self._write_parts(key, itertools.chain([first, second], parts), on_progress)

    def upload(self, tree: Path, key: str, on_progress: Callable[[], object]) -> None:
        """Copies a local folder. Its JSON files, which make a model loadable, appear once the weights are there."""

        def send(file: Path) -> None:
            with file.open("rb") as source:
                blocks = iter(lambda: source.read(PART_BYTES), b"")
                self.write(f"{key}/{file.relative_to(tree).as_posix()}", blocks, on_progress)

        files = sorted(filter(Path.is_file, tree.rglob("*")))
        content = [file for file in files if file.suffix != ".json"]
        # Each large file has threads of its own. With two at a time, one sends while the other finishes.
        in_parallel(send, [file for file in content if file.stat().st_size > PART_BYTES], threads=2)
        in_parallel(send, [file for file in content if file.stat().st_size <= PART_BYTES])
        in_parallel(send, [file for file in files if file.suffix == ".json"])

    def remove(self, key: str) -> None:
        """Removes an object, or a folder with all that it holds."""
        if self._is_folder(key):
            keys = self._tree(key)
            # In an Azure account with a hierarchical namespace, a folder is listed like an empty file.
            parents = {each.rpartition("/")[0] for each in keys}
            in_parallel(self._delete, [each for each in keys if each not in parents and not each.endswith("/")])
            self._remove_folders(key)
        if key:
            self._delete(key)

    @property
    def _bucket(self) -> Bucket:
        return self._connection.open()[0]

    def _change(self, request: Callable[[], _Result]) -> _Result:
        fence = None if is_repeating() else self.fence  # the lease repeats its own writes, and needs no fence

        def attempt() -> _Result:
            if fence:
                fence.check()
            return request()

        return self.ride_out(attempt)

    def _delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda: self._bucket.delete(key))

    def _is_folder(self, key: str) -> bool:
        return any(page.objects or page.folders for page in self._pages(key, recursive=False, limit=1))

    def _remove_folders(self, key: str) -> None:
        """Removes what outlasts a folder's files: markers, and the real folders that some servers have."""
        pages = list(self._pages(key, recursive=False))
        for folder in (each for page in pages for each in page.folders):
            self._remove_folders(folder[:-1])
            self._delete(folder[:-1])
        if key:
            self._delete(f"{key}/")

    def _write_parts(self, key: str, parts: Iterable[bytes], on_progress: Callable[[], object]) -> None:
        bucket, finished = self._bucket, False
        upload = self._change(lambda: bucket.begin_upload(key))

        def send(numbered: tuple[int, bytes]) -> str:
            part = self.ride_out(lambda: bucket.put_part(key, upload, *numbered))
            on_progress()
            return part

        try:
            sent = in_parallel(send, enumerate(parts, 1))
            self._change(lambda: bucket.finish_upload(key, upload, sent))
            finished = True
        finally:
            with suppress(OSError, RunFailed):  # parts that stay behind are never read
                self.ride_out(lambda: bucket.discard_upload(key, upload, finished=finished), None if finished else 0)

    def _pages(self, key: str, *, recursive: bool, limit: int | None = None) -> Iterator[Page]:
        request = functools.partial(self._bucket.page, _prefix(key), recursive=recursive, limit=limit or _PAGE_ENTRIES)
        token = None
        while True:
            yield (page := self.ride_out(functools.partial(request, token=token)))
            if not (token := page.token):
                return

    def _tree(self, key: str) -> dict[str, int]:
        return {name: size for page in self._pages(key, recursive=True) for name, size in page.objects.items()}


class _ObjectReader(io.RawIOBase):
    """A seekable view of one version of an object, whose first bytes are `head`. A long read goes in parallel."""

    def __init__(self, store: ObjectStore, key: str, head: Chunk) -> None:
        self._store, self._key, self._head, self._position = store, key, head, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._head.size}[whence]
        return self._position

    def readall(self) -> bytes:
        self.readinto(buffer := bytearray(max(self._head.size - self._position, 0)))
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        target, start, head = memoryview(buffer).cast("B"), self._position, self._head
        end = max(start, min(start + len(target), head.size))
        known = head.data[start:end]
        target[: len(known)] = known

        def fetch(offset: int) -> None:
            length = min(PART_BYTES, end - offset)
            chunk = self._store.get(self._key, offset, length)
            if (chunk.size, chunk.version) != (head.size, head.version):
                raise _Replaced(f"{self._key} was replaced while it was being read; try again")
            target[offset - start : offset - start + length] = chunk.data

        in_parallel(fetch, range(start + len(known), end, PART_BYTES))
        self._position = end
        return end - start


@functools.cache
def _outages(uri: str) -> Outages:
    return Outages(uri)


@functools.cache
def _shared_connection(uri: str, pid: int) -> _Connection:
    """`pid` keeps a forked process from using its parent's sockets."""
    return _Connection(uri)


def _patience(address: Address) -> float:
    with suppress(ValueError):
        if (seconds := float(address.options.get(RETRY_OPTION, OUTAGE_SECONDS))) >= 0:
            return seconds
    raise ValueError(f"the option {RETRY_OPTION} must be a number of seconds")


def _prefix(key: str) -> str:
    return f"{key}/" if key else ""


def _in_parts(blocks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes, in parts of `PART_BYTES` and a shorter last one."""
    pieces: list[memoryview] = []
    room = PART_BYTES
    for block in filter(len, blocks):
        rest = memoryview(block).cast("B")
        while len(rest) >= room:
            yield b"".join([*pieces, rest[:room]])
            pieces, rest, room = [], rest[room:], PART_BYTES
        pieces.append(rest)
        room -= len(rest)
    if room < PART_BYTES:
        yield b"".join(pieces)
