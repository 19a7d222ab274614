"""Brings one raw row into chatflow's columns."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from chatflow.data.formats import COMPLETIONS, CONVERSATIONS, EXTRAS, PROMPTS, STARTS, RowReader
from chatflow.data.image_rows import IMAGE_COLUMNS, RowImages
from chatflow.data.mapping import ColumnMapping
from chatflow.data.messages import MEDIA, UnreadImage, is_chat, read_messages
from chatflow.data.shortcuts import SHORTCUTS, Shortcut
from chatflow.data.unused import conversation_part, is_question, unused_warning
from chatflow.data.values import BadRow, DataRow, Messages, Warn, is_blank, is_empty, shown

_STANDARD = frozenset((*STARTS, *COMPLETIONS, "rejected", "label", "instruction", "prompt_index"))
_MAX_HEADERS = 1000
MAX_COLUMNS = 1000
TOO_WIDE = f"over {MAX_COLUMNS} columns; nest the rest inside one"


@dataclass
class _Header:
    """What follows from the names of a row's columns. It is cached, because most rows of a file have the same ones."""

    renames: dict[str, str]
    shortcut: Shortcut | None
    unfilled: list[str]
    """The columns that have had no value yet to show whether they hold messages."""


@dataclass
class _MappedHeader:
    """The same for the columns that a row has after `data.columns`."""

    aliases: dict[str, str]
    """The lower-case name for a column such as `System`, which keeps its own name too, for rewards."""
    images: list[str]
    media: list[str]
    """The columns of video and audio."""
    suspects: list[str]
    """The columns that may belong to the conversation, and that no warning has named yet."""


class RowNormaliser:
    """A converter from one source's raw rows to chatflow's columns."""

    def __init__(self, mapping: ColumnMapping, warn: Warn, images: RowImages | None = None) -> None:
        """Without `images`, a column of images is data like any other."""
        self._mapping, self._warn, self._images = mapping, warn, images
        self._headers: dict[tuple[str, ...], _Header] = {}
        self._mapped_headers: dict[tuple[str, ...], _MappedHeader] = {}
        self._chats: set[str] = set()  # the columns that have held messages
        self.unless_examples: set[str] = set()
        """The warnings that do not hold where the rows are used for supervised training."""
        self.read_columns = {"prompt", *mapping.used}
        """The lower-case names of the columns that reading has used or made so far."""

    def normalise(self, raw: Any) -> DataRow | None:
        """The row with its `prompt` and any `completion`, `chosen`, `rejected` and `tools`; None if it is blank."""
        row = raw if type(raw) is dict else as_row(raw)
        if not row:
            return None
        if len(row) > MAX_COLUMNS and len(row) > 2 * MAX_COLUMNS + len(self._mapping.columns):
            raise BadRow(TOO_WIDE)  # without looking at each name. The dataset counts the columns that are kept
        names = tuple(row)
        if twins := _twins(names):  # as Arrow makes of rows with `Prompt` and others with `prompt`
            row = {name: value for name, value in row.items() if value is not None or name not in twins}
            names = tuple(row)
        header = self._headers.get(names) or self._inspect_header(row, list(row))
        for name in header.unfilled:
            if row[name]:
                self._mapped_headers.clear()
                header = self._inspect_header(row, header.unfilled)
                break
        if header.renames:
            row = {header.renames.get(name, name): value for name, value in row.items()}
        try:
            if header.shortcut and header.shortcut(row, self._warn):
                return row
        except UnreadImage:
            pass
        if all(map(is_blank, row.values())):
            return None
        return self._read(self._mapping.apply(row))

    def _read(self, given: DataRow) -> DataRow:
        header = self._mapped_headers.get(tuple(given)) or self._inspect_mapped_header(given)
        for name in header.media:
            if isinstance(given[name], str | bytes | list | dict) and not is_empty(given[name]):
                raise BadRow(
                    f'the column "{name}" is not empty, but chatflow trains on text and images only, without video or '
                    f"audio. To train on the rest of the row, set data.columns: {{{name}: null}}"
                )
        if not (self._images and header.images):
            try:
                return self._read_text(header, given)
            except UnreadImage:
                if self._images is None:
                    raise
        return self._images.read(given, header.images, partial(self._read_text, header))

    def _read_text(self, header: _MappedHeader, given: DataRow) -> DataRow:
        for alias, name in header.aliases.items():
            given[alias] = given[name]
        reader = RowReader(given, self._warn, self._mapping.fields)
        row = reader.read()
        self.read_columns.update(reader.used, reader.made, filter(None, [reader.for_examples]))
        has_prompt = not reader.used.isdisjoint((*PROMPTS, *CONVERSATIONS, "instruction"))
        for name in header.suspects:
            if has_prompt and is_question(name) and name not in self._chats:
                continue
            if name.strip().lower() not in reader.used and (warning := unused_warning(name, given[name], row)):
                self._warn(warning)
                if name == reader.for_examples:
                    self.unless_examples.add(warning)
                else:
                    self.unless_examples.discard(warning)
                    header.suspects = [other for other in header.suspects if other != name]
        return row

    def _inspect_header(self, row: DataRow, unfilled: list[str]) -> _Header:
        renames = standard_spellings(tuple(row))
        folded = {name.strip().lower() for name in row}
        special = {name for name in folded if name in _STANDARD or name in MEDIA or conversation_part(name)} - {"label"}
        special -= {name for name in special if is_question(name)}  # every shortcut is for rows with a prompt
        self._chats.update(name for name, value in row.items() if is_chat(value))
        chats = {renames.get(name, name) for name in row if name in self._chats}
        unfilled = [name for name in unfilled if row[name] is None or row[name] == []]
        shortcut = None
        if not self._mapping and special == {
            renames.get(name, name) for name in row if name.strip().lower() in special
        }:
            shortcut = SHORTCUTS.get(frozenset(special | chats))
        if shortcut:
            self.read_columns |= special | ({"completion"} if "prompt" not in special else set())
        header = _Header(renames, shortcut, unfilled)
        if len(self._headers) < _MAX_HEADERS or tuple(row) in self._headers:
            self._headers[tuple(row)] = header
        return header

    def _inspect_mapped_header(self, row: DataRow) -> _MappedHeader:
        folded = {name: name.strip().lower() for name in row}
        unnamed = {name: low for name, low in folded.items() if low not in self._mapping.used}
        media = {name: low for name, low in folded.items() if low in MEDIA and low not in self._mapping.fields}
        header = _MappedHeader(
            aliases={low: name for name, low in folded.items() if low in EXTRAS and low not in row},
            images=[name for name, low in media.items() if low in IMAGE_COLUMNS],
            media=[name for name, low in media.items() if low not in IMAGE_COLUMNS],
            suspects=[
                name
                for name, low in unnamed.items()
                if conversation_part(name) or (name in self._chats and low not in ("prompt", "chosen", "rejected"))
            ],
        )
        if len(self._mapped_headers) < _MAX_HEADERS:
            self._mapped_headers[tuple(row)] = header
        return header


@lru_cache(maxsize=_MAX_HEADERS)
def _twins(names: tuple[str, ...]) -> frozenset[str]:
    """Those of `names` that differ from another only in their letter case."""
    counts = Counter(name.strip().lower() for name in names)
    return frozenset(name for name in names if counts[name.strip().lower()] > 1)


def text_or_messages(row: DataRow, name: str) -> str | Messages:
    """A column of any name as an answer. Raises `BadRow` if it is neither text nor messages."""
    value = row.get(name)
    return value if isinstance(value, str) else read_messages(value, name, lambda _: None)


def as_row(raw: Any) -> DataRow:
    """A file's row as an object. Text alone is a prompt."""
    if raw is not None and not isinstance(raw, str | dict):
        raise BadRow(f'a row must be an object such as {{"prompt": "..."}}, but is {shown(raw)}')
    return raw if isinstance(raw, dict) else {"prompt": raw}


def standard_spellings(names: tuple[str, ...]) -> dict[str, str]:
    """The standard spelling of each of `names` that differs from it, such as `prompt` for `Prompt`."""
    folded = {name: name.strip().lower() for name in names}
    renames = {name: low for name, low in folded.items() if low in _STANDARD and low not in names}
    if len(set(renames.values())) < len(renames):
        raise BadRow(f"some of the columns {', '.join(renames)} differ in letter case only; keep one")
    return renames
