"""What the readers of all text formats share, and the reader for plain text with one prompt a line."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatflow.records.errors import Refused

MAX_ROW = 16 << 20  # characters
MAX_ROW_LINES = 2_000_000
MAX_BLANK_ROWS = 1_100_000  # of one file. A spreadsheet may export all of its 1,048,576 rows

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


def check_row_size(place: str, characters: int, lines: int) -> None:
    """For a row that spans lines."""
    if characters > MAX_ROW:
        raise too_long(place)
    if lines > MAX_ROW_LINES:
        raise Refused(f"{place}: this row is over the limit of {MAX_ROW_LINES:,} lines; shorten or remove it")


def too_many_blank(place: str) -> Refused:
    return Refused(f"{place}: over the limit of {MAX_BLANK_ROWS:,} blank rows; remove them")


def skip_blank(skipped: Counter[str], prefix: str, number: int) -> None:
    """Counts the blank row at the place `prefix` and `number`. A file may have one after every line."""
    skipped["blank row"] = blank = skipped["blank row"] + 1
    if blank > MAX_BLANK_ROWS + (number - blank):
        raise too_many_blank(f"{prefix}{number}")


def text_rows(file: TextFile) -> NumberedRows:
    for number, line in enumerate(bounded_lines(file), 1):
        if prompt := line.rstrip().rstrip("\x1a"):  # trailing spaces would change the tokens
            yield number, {"prompt": prompt}
        else:
            skip_blank(file.skipped, f"{file.name}:", number)


def bounded_lines(file: TextFile) -> Iterator[str]:
    """The lines of `file`, refusing one that is longer than `MAX_ROW`."""
    for number, line in enumerate(file.lines, 1):
        if len(line) > MAX_ROW:
            raise too_long(f"{file.name}:{number}")
        yield line
