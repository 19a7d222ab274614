"""What the readers of all text formats share, and the reader for plain text with one prompt a line."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatflow.records.errors import Refused

MAX_ROW = 16 << 20  # characters

NumberedRows = Iterator[tuple[int, Any]]  # each raw row with its line, or its position where there are no lines


@dataclass
class TextFile:
    """An open, decoded data file, as the JSON, table and plain text readers receive it."""

    name: str
    lines: Iterator[str]
    """A line longer than `MAX_ROW` comes in pieces of `MAX_ROW + 1` characters, so its first piece shows that."""
    prompt_columns: Sequence[str]
    """Lower-case names of the columns that a prompt can come from, the likeliest first."""
    skipped: Counter[str] = field(default_factory=Counter)
    """How many lines of each kind the reader has skipped, such as "blank row"."""


def too_long(place: str) -> Refused:
    return Refused(f"{place}: this row is over the limit of {MAX_ROW >> 20} MiB; shorten or remove it")


def text_rows(file: TextFile) -> NumberedRows:
    for number, line in enumerate(bounded_lines(file), 1):
        yield (number, {"prompt": line.rstrip().rstrip("\x1a")})  # trailing spaces would change the tokens


def bounded_lines(file: TextFile) -> Iterator[str]:
    """The lines of `file`, refusing one that is longer than `MAX_ROW`."""
    for number, line in enumerate(file.lines, 1):
        if len(line) > MAX_ROW:
            raise too_long(f"{file.name}:{number}")
        yield line
