"""A split's rows: read and checked once, kept on disk, and fetched by their index."""

import bisect
import hashlib
import itertools
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
from pydantic_core import to_json

from chatflow.config.schema import DataConfig, ReadingConfig, SourceConfig
from chatflow.data.order import epoch_order
from chatflow.data.rows import BadRow, DataRow, RowNormaliser
from chatflow.data.sources import SourcePart, source_parts
from chatflow.data.text_files import MAX_ROW, too_long
from chatflow.records.errors import Refused, suggest

MAX_COLUMNS = 1000


def read_dataset(config: DataConfig, split: Literal["train", "eval"]) -> "Dataset":
    """Reads every row of `split`, and refuses the first that is broken."""
    sources = config.train if split == "train" else config.eval
    if not sources:
        raise Refused(f"data.{split}: names no rows; give it a file")
    if len({source.weight is None for source in sources}) > 1:
        raise Refused(f"data.{split}: only some sources have a weight; give one to all or to none")
    shared = {name: getattr(config, name) for name in ReadingConfig.model_fields}
    sources = tuple(
        source.model_copy(update={name: shared[name] for name in shared if getattr(source, name) is None})
        for source in sources
    )
    return Dataset(sources, split, config.shuffle)


class Dataset:
    """The checked rows of the training or evaluation split, which can be fetched by index.

    The rows are copied to a temporary file, so memory holds only 16 bytes a row, and editing a data file does not
    affect a run in progress.
    """

    def __init__(self, sources: Sequence[SourceConfig], split: str, shuffle: bool) -> None:
        self.notes: list[str] = []
        """Messages for the user about the lines that were skipped."""
        self._key, self._shuffle = f"data.{split}", shuffle
        self._weights = [source.weight for source in sources if source.weight is not None]
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._numbers = array("q", [0]), array("q")
        self._parts: list[tuple[int, str]] = []  # each part's first row index, and its prefix such as "a.csv:"
        self._names: dict[str, Any] = {"prompt": None}
        self._digest = hashlib.sha256()
        self._sizes = []
        read = {"tools", "chat_template_kwargs"}
        for source in sources:
            start, normaliser = len(self), RowNormaliser(source)
            for part in source_parts(source, self._key, split == "eval", normaliser.prompt_columns):
                self._store(part, normaliser)
            if len(self) == start:
                raise Refused(f"{self._key}: {source.path} has no rows")
            self._sizes.append(len(self) - start)
            read |= normaliser.read_columns
        self._file.flush()
        if len(self._weights) > 1:
            self._digest.update(to_json([self._sizes, self._weights]))
        self.columns = tuple(self._names)
        self.read_columns = {name for name in self.columns if name.strip().lower() in read}
        """Those of `columns` that reading used or made: for prompts, answers and tools, or as the config names them."""
        self.first_reread: int | None = None
        """The first row whose messages differ from what the first release read."""
        self.fingerprint = self._digest.hexdigest()[:32]
        """A hash of the rows and the sources' weights, whatever their file format. A run resumes only if it matches."""

    def __len__(self) -> int:
        return len(self._numbers)

    def rows(self, indices: Iterable[int]) -> list[DataRow]:
        """The rows at `indices`. Each has every column, with None where the data has no value."""
        return [dict.fromkeys(self.columns) | self._row(int(index)) for index in indices]

    def scan(self, columns: Sequence[str]) -> Iterator[DataRow]:
        """These columns of every row, in order."""
        for row in map(self._row, range(len(self))):
            yield {name: row.get(name) for name in columns}

    def where(self, index: int) -> str:
        """The file and line that a row came from, for messages."""
        part = bisect.bisect_right(self._parts, index, key=lambda entry: entry[0]) - 1
        return f"{self._parts[part][1]}{self._numbers[index]}"

    def require(self, columns: Sequence[str]) -> None:
        """Refuses data in which a row lacks one of `columns`."""
        for name in columns:
            if name not in self.columns:
                raise Refused(
                    f'{self._key}: there is no column "{name}"; {suggest(name, self.columns)} '
                    f"(data.columns: {{{name}: COLUMN}} maps one)"
                )
        for index, row in enumerate(self.scan(columns)):
            for name in columns:
                if row[name] is None:
                    raise Refused(f'{self.where(index)}: "{name}" is missing; add it or remove the row')

    def epoch(self, number: int, seed: int) -> npt.NDArray[np.int64]:
        """The `len(self)` row indices of epoch `number`, from 0."""
        return epoch_order(self._sizes, self._weights, self._shuffle, number, seed)

    def _row(self, index: int) -> DataRow:
        if not 0 <= index < len(self._numbers):
            raise IndexError(f"row {index} of {len(self)}")
        start, end = self._offsets[index], self._offsets[index + 1]
        # Unpickling is safe here, because the file has no name and only this process has written to it.
        row: DataRow = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row

    def _store(self, part: SourcePart, normaliser: RowNormaliser) -> None:
        prefix = f"{part.name}:" if part.has_lines else f"{part.name}, row "
        self._parts.append((len(self), prefix))
        offset, names = self._offsets[-1], self._names
        for number, raw in part.rows:
            try:
                row = normaliser.normalise(raw)
            except BadRow as error:
                raise Refused(f"{prefix}{number}: {error}") from None
            if row is None:
                part.skipped["blank row"] += 1
                continue
            try:
                # A pickle's bytes depend on object identity, so it cannot serve as the fingerprint.
                content, stored = to_json(row, bytes_mode="hex", fallback=str), pickle.dumps(row)
            except (ValueError, RecursionError) as error:
                cause = "half of a \\u surrogate pair" if "surrogate" in str(error) else "too deep a nesting"
                raise Refused(f"{prefix}{number}: this row holds {cause}; correct or remove it") from None
            if not part.has_lines and len(stored) > MAX_ROW:
                raise too_long(f"{prefix}{number}")
            if not row.keys() <= names.keys():
                names.update(zip(row, itertools.repeat(None)))
                if len(names) > MAX_COLUMNS:
                    raise Refused(f"{prefix}{number}: over {MAX_COLUMNS} columns; nest the rest inside one")
            self._digest.update(content)
            try:
                offset += self._file.write(stored)
            except OSError as error:
                raise Refused(
                    f"{self._key}: cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room"
                ) from None
            self._offsets.append(offset)
            self._numbers.append(number)
        for what, count in (+part.skipped).items():
            noun = what if count == 1 else what.replace("line", "lines") if "line" in what else f"{what}s"
            self.notes.append(f"{part.name}: skipped {count:,} {noun}")
