"""A split's rows: read and checked once, kept on disk, and fetched by their index."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
from pydantic_core import to_json

from chatflow.config.schema import DataConfig, ReadingConfig, ReleasedDataConfig, SourceConfig
from chatflow.data.arrow_rows import ArrowRows
from chatflow.data.formats import DualRow
from chatflow.data.image_places import IMAGE_TAG, make_chat, open_places
from chatflow.data.image_rows import RowImages
from chatflow.data.image_store import ImageStore
from chatflow.data.images import OPEN_SLOT, ImageSlot
from chatflow.data.mapping import ColumnMapping
from chatflow.data.messages import MEDIA
from chatflow.data.names import RESERVED, free_names
from chatflow.data.order import epoch_order
from chatflow.data.released import RELEASED_COLUMNS, differs, released_row
from chatflow.data.row_file import Normalise, RowFile
from chatflow.data.rows import RowNormaliser
from chatflow.data.sources import source_parts
from chatflow.data.totals import total_word
from chatflow.data.values import BadRow, DataRow, is_empty
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import Refused, suggest

_CLOSING_ROWS = 5


def read_dataset(config: DataConfig, split: Literal["train", "eval"]) -> "Dataset":
    """Reads every row of `split` with its images, and refuses the first that is broken."""
    dataset = read_rows(config, split)
    dataset.check_images(config.max_image_pixels)
    return dataset


def read_rows(config: DataConfig, split: Literal["train", "eval"], with_images: bool = True) -> "Dataset":
    """As `read_dataset`, but leaves `check_images` to the caller. Without `with_images`, no column holds images."""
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
    kind = ReleasedDataset if isinstance(config, ReleasedDataConfig) else Dataset
    return kind(sources, split, config.shuffle, with_images)


class Dataset:
    """The checked rows of the training or evaluation split, which can be fetched by index.

    The rows are copied to a temporary file, so editing a data file does not affect a run in progress.
    """

    def __init__(self, sources: Sequence[SourceConfig], split: str, shuffle: bool, with_images: bool = True) -> None:
        self.notes: list[str] = []
        """Warnings for the user, about the lines that were skipped and about what the model will not see."""
        self.images, self._with_images = ImageStore(), with_images
        self.image_readers: list[RowImages] = []
        """One for each source."""
        self._gives_images = False
        self._sources, self._held_out = sources, split == "eval"
        self._key, self._shuffle = f"data.{split}", shuffle
        self._weights = [source.weight for source in sources if source.weight is not None]
        self._file = RowFile(self._key)
        self._sizes: list[int] = []  # the number of rows of each source
        self._as_examples = False
        self._unless_examples: tuple[str, ...] = ()  # the endings of the notes that do not hold for supervised training
        self._renames: dict[str, str] = {}
        read = set().union(*[self._read(source) for source in sources])
        self.has_images = bool(self.images)
        if self.has_images:
            self._file.names.setdefault("images")
            read |= {"images", *(name.strip().lower() for each in self.image_readers for name in each.columns)}
        self._renames = free_names(self._file.names, RESERVED)  # in fetched rows, and not in the fingerprint
        self.notes += [f'{self._key}: the column "{old}" is renamed "{new}"' for old, new in self._renames.items()]
        self.columns = tuple(self._renames.get(name, name) for name in self._file.names)
        self.read_columns = {name for name in self.columns if name.strip().lower() in read}
        """The columns that went into prompts, answers and tools, that hold those, or that the config names."""
        self.fingerprint = self._finished(self._file.digest, self._sizes)
        """A hash of the rows and the sources' weights, whatever their file format. See `had_fingerprint`."""

    def __len__(self) -> int:
        return len(self._file)

    def check_images(self, max_pixels: int) -> None:
        """Refuses an image that cannot be used. From here on rows hold `ImageRef`s, and the fingerprint covers them."""
        if not self.has_images or self._gives_images:
            return
        for reader, rows in zip(self.image_readers, self.source_rows, strict=True):
            for index in rows if reader.has_tags else ():
                if not (row := self._file.read(index)).get("images") and open_places(row, by_tags=True):
                    raise Refused(
                        f"{self.where(index)}: the conversation has an {IMAGE_TAG} tag, but the row has no images; "
                        "give one image for each, in order"
                    )
        self.images.check(max_pixels, self.where)
        self.fingerprint = hashlib.sha256(self.fingerprint.encode() + self.images.digests).hexdigest()[:32]
        self._gives_images = True

    @property
    def source_rows(self) -> list[range]:
        """The indices of each source's rows."""
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(self._sizes, initial=0))]

    @cached_property
    def source_columns(self) -> list[set[str]]:
        """The columns that some row of each source has, if only as null. Several sources are read again for this."""
        if len(self._sizes) == 1:
            return [set(self.columns)]
        return [{name for index in rows for name in self._row(index)} for rows in self.source_rows]

    def rows(self, indices: Iterable[int]) -> list[DataRow]:
        """The rows at `indices`. Each has every column, with None where the data has no value."""
        return [dict.fromkeys(self.columns) | self._row(int(index)) for index in indices]

    def scan(self, columns: Sequence[str]) -> Iterator[DataRow]:
        """These columns of every row, in order."""
        for row in map(self._row, range(len(self))):
            yield {name: row.get(name) for name in columns}

    def where(self, index: int) -> str:
        """The file and line that a row came from, for messages."""
        return self._file.where(index)

    def require(self, columns: Sequence[str]) -> None:
        """Refuses data in which a row lacks one of `columns`.

        To require `completion` is to use the data for supervised training. From then on, each conversation is divided
        at the assistant's first turn, even one that would otherwise be a prompt as a whole.
        """
        if "completion" in columns and self._file.has_dual_rows:
            self._as_examples = True
            self.columns = tuple(dict.fromkeys((*self.columns, "completion")))
            self.read_columns.add("completion")
            self.notes = [note for note in self.notes if not note.endswith(self._unless_examples)]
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

    def had_fingerprint(self, stored: str) -> bool:
        """Whether a run that stored this fingerprint began with the same rows, under this release or the first."""
        if stored == self.fingerprint or stored == self.released_fingerprint:
            return True
        # The first release let columns of images pass. To resume on them now, the config has to remove them.
        sources = [_with_media_columns(source) for source in self._sources]
        return sources != list(self._sources) and stored == self._read_as_released(sources)[0]

    @property
    def released_fingerprint(self) -> str | None:
        """The fingerprint under the first release, which read less of a row. None if it refused these rows.

        This and `first_reread` read the sources a second time, so ask for them only to resume a run.
        """
        return self._released[0]

    @property
    def first_reread(self) -> int | None:
        """The index of the first row whose prompt or answers differ from those that the first release read."""
        return self._released[1]

    @cached_property
    def _released(self) -> tuple[str | None, int | None]:
        return self._read_as_released(self._sources)

    def _read_as_released(self, sources: Sequence[SourceConfig]) -> tuple[str | None, int | None]:
        digest, sizes, index, first = hashlib.sha256(), [], 0, None
        try:
            for source in sources:
                start, mapping = index, ColumnMapping(source)
                for part in source_parts(source, self._key, self._held_out, mapping.prompt_columns, None):
                    for row in filter(None, (released_row(raw, mapping) for _, raw in part.rows)):
                        digest.update(to_json(row, bytes_mode="hex", fallback=str))
                        if first is None and index < len(self) and differs(row, self._row(index)):
                            first = index
                        index += 1
                sizes.append(index - start)
        except BadRow:
            return None, None
        return self._finished(digest, sizes), first

    def _finished(self, digest: Any, sizes: list[int]) -> str:
        if len(self._weights) > 1:
            digest.update(to_json([sizes, self._weights]))
        return str(digest.hexdigest()[:32])

    def _row(self, index: int) -> DataRow:
        row = self._file.read(index)
        if self._as_examples and isinstance(row, DualRow):
            row = row | row.example
        if self._gives_images:
            row = self._with_refs(dict(row), index)
        return {self._renames.get(name, name): value for name, value in row.items()} if self._renames else row

    def _with_refs(self, row: DataRow, index: int) -> DataRow:
        source = next(number for number, rows in enumerate(self.source_rows) if index in rows)
        if self.image_readers[source].has_text_prompts:  # so that its rows without images get the chat template too
            make_chat(row)
        if is_empty(row.get("images")):
            row["images"] = []
        return dict(replace_leaves(row, ImageSlot, lambda slot: None if slot == OPEN_SLOT else self.images.ref(slot)))

    def _read(self, source: SourceConfig) -> set[str]:
        """Stores a source's rows, and returns the lower-case names of the columns that were used for that."""
        mapping = ColumnMapping(source)
        if (warning := mapping.check_template()) and warning not in self.notes:
            self.notes.append(warning)
        first_rows: dict[str, int] = {}
        file = self._file  # the image reader keeps `warn`. A cycle through `self` would keep the dataset's files open

        def warn(text: str) -> None:
            first_rows.setdefault(text, len(file))

        self.image_readers.append(images := RowImages(self.images, file.__len__, warn))
        normaliser = RowNormaliser(mapping, warn, images if self._with_images else None)
        self._store_source(source, mapping, normaliser.normalise, ArrowRows(mapping, warn))
        images.finish()
        self.notes += [f"{self.where(min(index, len(self) - 1))}: {text}" for text, index in first_rows.items()]
        self._unless_examples += tuple(normaliser.unless_examples)
        return normaliser.read_columns

    def _store_source(
        self, source: SourceConfig, mapping: ColumnMapping, normalise: Normalise, arrow: ArrowRows | None
    ) -> None:
        start = len(self)
        for part in source_parts(source, self._key, self._held_out, mapping.prompt_columns, arrow):
            first = len(self)
            if self.image_readers:
                self.image_readers[-1].folder = part.folder
            self.notes += self._file.store(part, normalise)
            if part.is_table:
                self._note_totals(first, mapping)
        if len(self) == start:
            raise Refused(f"{self._key}: {source.path} has no rows")
        self._sizes.append(len(self) - start)

    def _note_totals(self, first: int, mapping: ColumnMapping) -> None:
        """Warns of the rows that close the table which began at the index `first`, such as a sum and an average."""
        found: list[str] = []
        for index in reversed(range(first, len(self))[-_CLOSING_ROWS:]):
            if (word := total_word(self._row(index), mapping.fields)) is None:
                break
            found.append(
                f'{self.where(index)}: the table ends in a row for "{word}", which is read as a prompt like any other; '
                "if it sums up the table, remove it"
            )
        self.notes += reversed(found)


class ReleasedDataset(Dataset):
    """The rows as the first release read them, for a run that it began on data that is now refused."""

    def _read(self, source: SourceConfig) -> set[str]:
        mapping = ColumnMapping(source)
        self._store_source(source, mapping, partial(released_row, mapping=mapping), None)
        return {*RELEASED_COLUMNS, *mapping.used}


def _with_media_columns(source: SourceConfig) -> SourceConfig:
    """`source` without the entries of its `columns` that remove or rename a column of images, video or audio."""
    columns = source.columns or {}
    kept = {new: old for new, old in columns.items() if (old or new).strip().lower() not in MEDIA}
    return source if kept == columns else source.model_copy(update={"columns": kept})
