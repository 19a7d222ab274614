"""The temporary file in which a dataset keeps its rows."""

import bisect
import hashlib
import itertools
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from pydantic_core import to_json

from chatflow.data.rows import MAX_COLUMNS, TOO_WIDE
from chatflow.data.sources import SourcePart
from chatflow.data.text_files import MAX_ROW, too_long
from chatflow.data.values import BadRow, DataRow
from chatflow.records.errors import Refused

MAX_NESTING = 254  # levels, counting the row itself, which is as deep as `to_json` goes
MAX_EMPTY_ROWS = 250_000  # of one file, whose values are all null or blank

Normalise = Callable[[Any], DataRow | None]
"""Brings a raw row into chatflow's columns. It gives None for a blank row, and raises `BadRow` for a broken one."""


class RowFile:
    """A list of rows on disk, with the file and line that each came from. Memory holds only 16 bytes a row."""

    def __init__(self, key: str) -> None:
        """`key` is the config key for messages."""
        self._key = key
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._offsets, self._numbers = array("q", [0]), array("q")
        self._parts: list[tuple[int, str]] = []  # each part's first row index, and its prefix such as "a.csv:"
        self.names: dict[str, Any] = {"prompt": None}
        """Its keys are the columns of all rows, in the order in which they first came."""
        self.digest = hashlib.sha256()
        """Of all rows as JSON."""
        self.has_dual_rows = False

    def __len__(self) -> int:
        return len(self._numbers)

    def read(self, index: int) -> DataRow:
        if not 0 <= index < len(self._numbers):
            raise IndexError(f"row {index} of {len(self)}")
        start, end = self._offsets[index], self._offsets[index + 1]
        # Unpickling is safe here, because the file has no name and only this process has written to it.
        row: DataRow = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row

    def where(self, index: int) -> str:
        part = bisect.bisect_right(self._parts, index, key=lambda entry: entry[0]) - 1
        return f"{self._parts[part][1]}{self._numbers[index]}"

    def store(self, part: SourcePart, normalise: Normalise) -> list[str]:
        """Appends the rows of `part`, and refuses the first that is bad. Returns notes on the lines that it skipped."""
        prefix = f"{part.name}:" if part.has_lines else f"{part.name}, row "
        self._parts.append((len(self), prefix))
        offset, names, empty = self._offsets[-1], self.names, 0
        for number, raw in part.rows:
            try:
                row = normalise(raw)
            except BadRow as error:
                raise Refused(f"{prefix}{number}: {error}") from None
            except RecursionError:
                raise Refused(f"{prefix}{number}: this row is nested too deeply; flatten it") from None
            if type(row) is not dict:
                if row is None:
                    part.skipped["blank row"] += 1
                    if (empty := empty + 1) > MAX_EMPTY_ROWS:
                        raise Refused(f"{prefix}{number}: over the limit of {MAX_EMPTY_ROWS:,} empty rows; remove them")
                    continue
                self.has_dual_rows = True
            try:
                # A pickle's bytes depend on object identity, so it cannot serve as the fingerprint.
                content, stored = to_json(row, bytes_mode="hex", fallback=str), pickle.dumps(row)
            except (ValueError, RecursionError) as error:
                too_deep = f"too deep a nesting, of over {MAX_NESTING} levels"
                cause = "half of a \\u surrogate pair" if "surrogate" in str(error) else too_deep
                raise Refused(f"{prefix}{number}: this row holds {cause}; correct or remove it") from None
            if not part.has_lines and len(stored) > MAX_ROW:
                raise too_long(f"{prefix}{number}")
            if not row.keys() <= names.keys():
                names.update(zip(row, itertools.repeat(None)))
                if len(names) > MAX_COLUMNS:
                    raise Refused(f"{prefix}{number}: {TOO_WIDE}")
            self.digest.update(content)
            try:
                offset += self._file.write(stored)
            except OSError as error:
                raise self._no_room(error) from None
            self._offsets.append(offset)
            self._numbers.append(number)
        try:
            self._file.flush()
        except OSError as error:
            raise self._no_room(error) from None
        notes = []
        for what, count in (+part.skipped).items():
            noun = what if count == 1 else what.replace("line", "lines") if "line" in what else f"{what}s"
            notes.append(f"{part.name}: skipped {count:,} {noun}")
        return notes

    def _no_room(self, error: OSError) -> Refused:
        return Refused(
            f"{self._key}: cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with room"
        )


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries once more to write what a full disk has refused
        file.close()
