"""A text file as its readers get it, and its lines as rows. A row comes with its line number."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatflow.records.errors import Refused

MAX_ROW = 16 << 20  # characters

NumberedRows = Iterator[tuple[int, Any]]


@dataclass
class TextFile:
    name: str
    lines: Iterator[str]
    """A line over `MAX_ROW` comes in pieces, the first of which is over `MAX_ROW` too."""
    prompt_columns: Sequence[str]
    """Lower-case names of the columns that a prompt can come from, the likeliest first."""
    skipped: Counter[str] = field(default_factory=Counter)


def too_long(place: str) -> Refused:
    return Refused(f"{place}: this row is over the limit of {MAX_ROW >> 20} MiB; shorten or remove it")


def text_rows(file: TextFile) -> NumberedRows:
    for number, line in enumerate(bounded_lines(file), 1):
        yield (number, {"prompt": line.rstrip().rstrip("\x1a")})  # spaces that nobody sees would change the tokens


def bounded_lines(file: TextFile) -> Iterator[str]:
    for number, line in enumerate(file.lines, 1):
        if len(line) > MAX_ROW:
            raise too_long(f"{file.name}:{number}")
        yield line
