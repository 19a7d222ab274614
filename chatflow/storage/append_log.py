"""A log of lines that only grows at its end, in a folder or in an object store.

In a folder the log is one file, `NAME`. An object cannot grow, so in an object store every change is a new small
object, a part, under `NAME.parts/`. The part `NUMBER-START-END` says: cut the log at byte START, and add these bytes.
The log is `NAME` with the parts applied in the order of their numbers. A change is one atomic write, and a part is
removed only when a later write has replaced it, so a kill at any moment leaves a whole log.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from chatflow.storage.folder import Folder, Missing

PARTS_SUFFIX = ".parts"
# New parts go to `recent/`. When it has this many parts or bytes, one part in `merged/` replaces them.
_RECENT, _MERGED = "recent", "merged"
_RECENT_PARTS, _RECENT_BYTES = 64, 1 << 20
_JOINED = "joined"  # says that `NAME` holds the whole log, while the parts are being removed
_PART = re.compile(r"([0-9]+)-([0-9]+)-([0-9]+)")
_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class _Piece:
    """The bytes `start` to `end` of the log, which lie at the beginning of the file `name`."""

    name: str
    start: int
    end: int
    number: int = 0


@dataclass
class _Recent:
    """What the parts in `recent/` add up to: the end of the log, from `start` on."""

    start: int
    data: bytes
    count: int
    last_number: int


class AppendLog:
    """The log `name` in `folder`. It need not exist. One object may write it, from any thread, and any may read it.

    The writer calls `join` when it is done. Failures are those of `Folder`.
    """

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._parts = folder, name, name + PARTS_SUFFIX
        self._writing = threading.RLock()
        self._is_open = False
        self._lacks_newline = False
        self._recent = _Recent(0, b"", 0, 0)

    def __str__(self) -> str:
        return str(self._folder / self._name)

    def size(self) -> int:
        return self._pieces()[-1].end

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Streams the lines that begin at byte `start` or later, each with its offset and its newline.

        The last line lacks the newline if it is still being written, or if a kill cut it short.
        """
        offset, rest = max(start - 1, 0), b""  # the byte before `start` tells whether a line begins there
        for block in self._blocks(offset):
            *whole, rest = (rest + block).split(b"\n")
            for line in whole:
                if offset >= start:
                    yield offset, line + b"\n"
                offset += len(line) + 1
        if rest and offset >= start:
            yield offset, rest

    def tail(self, size: int) -> Iterator[tuple[int, bytes]]:
        """Streams the lines that begin in the last `size` bytes."""
        return self.lines(max(self.size() - size, 0))

    def create(self) -> None:
        """Makes sure that the file `name` exists, for programs that expect it."""
        with self._writing:
            if not self._folder.exists(self._name):
                self._folder.write(self._name, b"")

    def append(self, data: bytes) -> None:
        """Adds whole lines durably. They begin on a new line, also after one that a kill cut short."""
        with self._writing:
            self._open()
            if not data:
                return
            if self._lacks_newline:
                data = b"\n" + data
            if self._folder.is_local:
                self._folder.append(self._name, data)
            else:
                self._add_part(self._recent.start + len(self._recent.data), data)
            self._lacks_newline = False

    def cut(self, size: int) -> None:
        """Keeps only the first `size` bytes."""
        with self._writing:
            self._open()
            if size >= self.size():
                return
            if self._folder.is_local:
                self._folder.truncate(self._name, size)
            else:
                self._add_part(size, b"")
            self._is_open = False

    def join(self) -> None:
        """Makes the file `name` hold the whole log, for programs that read only that. It copies the log once."""
        with self._writing:
            self._is_open = False
            if not (names := (self._folder / self._parts).names()):
                return
            if _JOINED not in names:
                self._folder.write_blocks(self._name, self._blocks(0, fill=False))
                self._folder.write(f"{self._parts}/{_JOINED}", b"1")
            for name in (f"{self._parts}/{_RECENT}", f"{self._parts}/{_MERGED}", self._parts):
                self._folder.remove(name)

    def _open(self) -> None:
        """Finds out where the log stands, before this object's first change to it."""
        if self._is_open:
            return
        # A folder has parts if it is a copy of an object store's.
        if self._folder.is_local or self._folder.exists(f"{self._parts}/{_JOINED}"):
            self.join()
        parts, size = self._listed_parts(), self.size()
        recent = [part for part in parts if part.name.startswith(f"{self._parts}/{_RECENT}/")]
        start = min([size, *(part.start for part in recent)])
        before = max(start - 1, 0)
        end = b"".join(self._blocks(before))
        self._recent = _Recent(start, end[start - before :], len(recent), parts[-1].number if parts else 0)
        self._lacks_newline = end[-1:] not in (b"", b"\n")
        self._is_open = True

    def _add_part(self, start: int, data: bytes) -> None:
        self._is_open = False  # a write that fails may have been stored all the same
        old, first = self._recent, min(self._recent.start, start)
        new = _Recent(first, old.data[: start - first] + data, old.count + 1, old.last_number + 1)
        end = start + len(data)
        if new.count < _RECENT_PARTS and len(new.data) < _RECENT_BYTES:
            # Never empty, since some stores take an empty object for a folder. Its name has the true length.
            self._folder.write(f"{self._parts}/{_RECENT}/{new.last_number:09d}-{start}-{end}", data or b"\n")
        else:
            self._folder.write(f"{self._parts}/{_MERGED}/{new.last_number:09d}-{first}-{end}", new.data or b"\n")
            self._folder.remove(f"{self._parts}/{_RECENT}")
            new = _Recent(end, b"", 0, new.last_number)
        self._recent, self._is_open = new, True

    def _listed_parts(self) -> list[_Piece]:
        names = (self._folder / self._parts).names()
        if not names or _JOINED in names:
            return []
        parts = [
            _Piece(f"{self._parts}/{kind}/{name}", int(found[2]), int(found[3]), int(found[1]))
            for kind in (_RECENT, _MERGED)  # in this order, a merge between the two listings hides nothing
            for name in (self._folder / self._parts / kind).names()
            if (found := _PART.fullmatch(name))
        ]
        return sorted(parts, key=lambda part: part.number)

    def _pieces(self) -> list[_Piece]:
        """Where the log's bytes lie, in order. Each piece begins where the one before it ends."""
        parts, size = self._listed_parts(), 0
        if not parts:
            with suppress(Missing):
                size = self._folder.size(self._name)
        pieces = [_Piece(self._name, 0, size)]
        for part in parts:
            while pieces and pieces[-1].start >= part.start:
                pieces.pop()
            if pieces:
                pieces[-1] = replace(pieces[-1], end=part.start)
            pieces.append(part)
        return pieces

    def _blocks(self, offset: int, fill: bool = True) -> Iterator[bytes]:
        """The bytes from `offset` on. With `fill`, those of a lost file read as a line of zeros, to keep offsets."""
        pieces = self._pieces()
        for piece in pieces:
            if offset >= piece.end:
                continue
            try:
                with self._folder.open(piece.name) as file:
                    file.seek(min(offset - piece.start, file.seek(0, 2)))
                    while offset < piece.end and (block := file.read(min(piece.end - offset, _BLOCK_BYTES))):
                        offset += len(block)
                        yield block
            except Missing:
                if piece not in self._pieces():  # the writer has merged or joined the parts since they were listed
                    yield from self._blocks(offset, fill)
                    return
            if fill and offset < piece.end and piece is not pieces[-1]:
                yield bytes(piece.end - offset - 1) + b"\n"
            offset = piece.end
