"""The images of a dataset: where each lies, and the check that each can be used."""

import logging
import os
import tempfile
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from typing import IO

import xxhash

from chatflow.data.image_sources import DriverBytes, ImageFile, check_file
from chatflow.data.image_values import GivenImage, Unusable
from chatflow.data.images import ImageRef, ImageSlot, ImageSource, digest_of
from chatflow.records.errors import Refused

_MOST_THREADS = 16  # each holds one decoded image
_BLOCK_BYTES = 8 << 20
_LOG_SECONDS = 10.0


class _Kind(IntEnum):
    """What the store's file has of an image."""

    BYTES = 0
    PATH = 1
    PROBLEM = 2


class _Failed(Exception):
    """Says why an image cannot be used."""


class ImageStore:
    """The distinct images of a dataset, each under a number that its rows hold as an `ImageSlot`.

    An image that the data names by its path stays where it is. One that the data holds is copied to a temporary file,
    since neither Parquet nor gzip can give a single value without all those around it.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._numbers: dict[bytes, int] = {}
        self._kinds, self._offsets = bytearray(), array("q", [0])
        self._rows, self._ordinals = array("q"), array("q")  # where each image first stands
        self._sizes = array("q")  # widths and heights, in turn
        self._pid = os.getpid()
        self._copy: Callable[[int, int], ImageSource] | None = None
        self.digests = bytearray()
        """The digests of all images, end to end, once they are checked."""

    def __len__(self) -> int:
        return len(self._kinds)

    def add(self, image: GivenImage, row: int, ordinal: int) -> ImageSlot:
        """`row` is the index of the image's row, and `ordinal` its place among the row's images, from 1."""
        if isinstance(image, Unusable):
            kind, data = _Kind.PROBLEM, image.why.encode(errors="replace")
        elif isinstance(image, str):
            kind, data = _Kind.PATH, image.encode(errors="surrogatepass")
        else:
            kind, data = _Kind.BYTES, image
        number = self._numbers.setdefault(xxhash.xxh3_128_digest(data, kind), len(self))
        if number == len(self):
            self._offsets.append(self._offsets[-1] + self._write(data))
            self._kinds.append(kind)
            self._rows.append(row)
            self._ordinals.append(ordinal)
        return ImageSlot(number)

    @property
    def first_row(self) -> int:
        return min(self._rows)

    def check(self, max_pixels: int, where: Callable[[int], str]) -> None:
        """Refuses the first image that is missing, and then the first that cannot be decoded. `where` names a row."""
        self._numbers.clear()
        number = 0
        try:
            for number in range(len(self)):
                self._find(number)
            for number, outcome in enumerate(self._decoding(max_pixels)):  # noqa: B007 - the refusal names it
                digest, width, height = outcome.result()
                self.digests += bytes.fromhex(digest)
                self._sizes.extend((width, height))
        except _Failed as error:
            name = f", {self._text(number)[-300:]}" if self._kinds[number] == _Kind.PATH else ""
            raise Refused(f"{where(self._rows[number])}: image {self._ordinals[number]}{name}: {error}") from None

    def ref(self, slot: ImageSlot) -> ImageRef:
        number = slot.number
        width, height = self._sizes[2 * number : 2 * number + 2]
        return ImageRef(self.digests[16 * number : 16 * (number + 1)].hex(), width, height, self._source(number))

    def first_of_each_kind(self) -> list[ImageRef]:
        """An image that lies in a file of its own and one that the data holds, as far as there are any."""
        return [self.ref(ImageSlot(self._kinds.index(kind))) for kind in _Kind if kind in self._kinds]

    @property
    def embedded_bytes(self) -> int:
        """The size of the temporary file, or 0 if the data holds no image itself."""
        return self._offsets[-1] if _Kind.BYTES in self._kinds else 0

    def blocks(self) -> Iterator[bytes]:
        """The temporary file, a block at a time."""
        return (self._read(start, _BLOCK_BYTES) for start in range(0, self.embedded_bytes, _BLOCK_BYTES))

    def use_copy(self, source: Callable[[int, int], ImageSource] | None) -> None:
        """Makes further references point into a copy of `blocks`. `source` takes an image's offset and length."""
        self._copy = source

    def _source(self, number: int) -> ImageSource:
        if self._kinds[number] == _Kind.PATH:
            return ImageFile.at(self._text(number))
        assert self._file
        span = self._span(number)
        return self._copy(*span) if self._copy else DriverBytes(self._pid, self._file.fileno(), *span, self)

    def _find(self, number: int) -> None:
        if self._kinds[number] == _Kind.PROBLEM:
            raise _Failed(self._text(number))
        if self._kinds[number] == _Kind.PATH:
            try:
                check_file(self._text(number))
            except FileNotFoundError:
                raise _Failed("there is no such file; a relative path starts at the data file's folder") from None
            except OSError as error:
                raise _Failed(error.strerror or error) from None

    def _decoding(self, max_pixels: int) -> Iterator[Future[tuple[str, int, int]]]:
        """Each image's digest and size, in order. Threads suffice, since Pillow decodes without the GIL."""
        from chatflow.data.image_decoding import BadImage, checked_size  # a run on text need not load Pillow

        def decoded(number: int) -> tuple[str, int, int]:
            try:
                is_path = self._kinds[number] == _Kind.PATH
                data = ImageFile(self._text(number)).read() if is_path else self._read(*self._span(number))
                return digest_of(data), *checked_size(data, max_pixels)
            except (BadImage, OSError) as error:
                raise _Failed(getattr(error, "strerror", None) or error) from None

        threads, logged = min(len(os.sched_getaffinity(0)), _MOST_THREADS), time.monotonic()
        pending: deque[Future[tuple[str, int, int]]] = deque()
        with ThreadPoolExecutor(threads, "chatflow-images") as pool:
            for number in range(len(self)):
                pending.append(pool.submit(decoded, number))
                if len(pending) > 4 * threads:
                    yield pending.popleft()
                if time.monotonic() - logged > _LOG_SECONDS:
                    logging.getLogger("chatflow").info("Checked %s of %s images.", f"{number:,}", f"{len(self):,}")
                    logged = time.monotonic()
            yield from pending

    def _span(self, number: int) -> tuple[int, int]:
        return self._offsets[number], self._offsets[number + 1] - self._offsets[number]

    def _text(self, number: int) -> str:
        return self._read(*self._span(number)).decode(errors="surrogatepass")

    def _read(self, start: int, length: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), length, start)

    def _write(self, data: bytes) -> int:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise Refused(
                f"data: cannot keep the images in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from None
        return len(data)
