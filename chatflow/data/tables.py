"""Reads rows from CSV and TSV."""

import csv
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from chatflow.data.rows import TOO_WIDE
from chatflow.data.text_files import (
    MAX_ROW,
    MAX_ROW_LINES,
    NumberedRows,
    TextFile,
    bounded_lines,
    check_row_size,
    skip_blank,
    too_long,
)
from chatflow.data.values import parsed
from chatflow.records.errors import Refused

_HEADER_LINES = 50  # how far down a table's header may be
_HEADER_CHARACTERS = 1 << 20  # of a line, in which the name of the prompt's column is looked for
_HEADER_CELLS = 20_000  # a spreadsheet may export 16,384 columns, most of them empty
_CHAT_CELL = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_FIELD_LIMIT_LOCK = threading.Lock()


def table_rows(file: TextFile, quoted: bool) -> NumberedRows:
    """The rows of a CSV or TSV file, with lower-case column names. A cell is text, unless it holds a chat."""
    lines = bounded_lines(file)
    head = _head(lines)
    start, delimiter = _find_header(file, head)
    file.skipped["line above the header"] += start
    number = last = start + 1  # the first line of the row that is being read, and the last line that was read
    prefix, blanks = f"{file.name}:", f"{delimiter} \n"

    def within_limits() -> Iterator[str]:
        nonlocal number, last
        size = 0
        for last, line in enumerate(itertools.chain(head[start:], lines), start + 1):
            if last == number and not line.strip(blanks):  # which is faster than parsing it
                skip_blank(file.skipped, prefix, number)
                number += 1
                continue
            size = len(line) if last == number else size + len(line)
            if size > MAX_ROW or last - number >= MAX_ROW_LINES:
                check_row_size(f"{prefix}{number}", size, last - number + 1)
            yield line

    reader = csv.reader(
        within_limits(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # If the header has a space after a delimiter, such spaces in the rows are no part of the cells either.
        skipinitialspace=delimiter != "\t" and f"{delimiter} " in head[start],
        strict=True,
    )
    try:
        header = _next_cells(reader) or []
        if len(header) > _HEADER_CELLS:
            raise Refused(f"{file.name}:{number}: {TOO_WIDE}")
        names = [cell.strip().lower() for cell in header]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise Refused(f'{file.name}:{number}: two columns are named "{twice[0]}"; rename one')
        width = max(index for index, name in enumerate(names) if name) + 1
        number = last + 1
        while (cells := _next_cells(reader)) is not None:
            if not "".join(cells).strip("\x1a \t\xa0"):
                skip_blank(file.skipped, prefix, number)
            elif cells == header and width > 1:
                file.skipped["repeated header"] += 1
            elif len(cells) < width or (len(cells) > len(names) and any(cells[len(names) :])):
                raise Refused(
                    f"{file.name}:{number}: this row has {len(cells)} cells and the header has {width}; "
                    f"give every column a cell, and put text that holds {delimiter!r} in double quotes"
                )
            else:
                yield number, _table_row(names, cells)
            number = last + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{file.name}:{number}") from None
        raise Refused(
            f"{file.name}:{number}: a quoted cell in this row does not end properly; double each quotation "
            "mark inside a cell, or set data.quoted to false if the file does not quote its cells"
        ) from None


def _head(lines: Iterator[str]) -> list[str]:
    """The first lines, among which the header is looked for. They end early if they are very long."""
    head, size = [], 0
    for line in itertools.islice(lines, _HEADER_LINES):
        head.append(line)
        if (size := size + len(line)) > MAX_ROW // 2:
            break
    return head


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """The next row of a CSV reader, whose cells may be as long as `MAX_ROW`. None at the end of the file.

    The csv module has one limit for the whole process, so it is raised only while this row is parsed.
    """
    with _FIELD_LIMIT_LOCK:
        callers_limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(callers_limit)


def _split(line: str, delimiter: str) -> list[str]:
    return _next_cells(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t")) or []


def _find_header(file: TextFile, head: list[str]) -> tuple[int, str]:
    """The header's index in `head`, and its delimiter.

    The header is the line that names a prompt column when it is split at one of the usual delimiters. `csv.Sniffer`
    does not know those names, so it picks the comma in `prompt;price, net`, and fails on a table of one column.
    """
    best: tuple[int, str] | None = None
    best_rank = len(file.prompt_columns)
    for index, line in enumerate(head):
        splits = {delimiter: _split(line[:_HEADER_CHARACTERS], delimiter) for delimiter in ",\t;|"}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [cell.strip().lower() for cell in cells]
            rank = min((file.prompt_columns.index(name) for name in names if name in file.prompt_columns), default=None)
            if rank is None or rank > best_rank:
                continue
            if sum(map(bool, names)) > 1:
                return index, delimiter
            # A lone name may be a title, so keep looking. If it is the header, the table has one column and
            # its commas are text, so the delimiter is NUL, which no decoded line holds.
            if rank < best_rank:
                best, best_rank = (index, delimiter if len(cells) > 1 else "\0"), rank
    if best:
        return best
    first = next((line.strip() for line in head if line.strip()), None)
    if first is None:
        raise Refused(f"{file.name}: there are no rows")
    raise Refused(
        f'{file.name}:1: no header names a column "{file.prompt_columns[0]}" (the file starts '
        f"{first[:80]!r}); add a header, or name the column, as in data.columns: {{prompt: question}}"
    )


def _table_row(names: list[str], cells: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
        if name or cell:
            row[name or f"column_{index + 1}"] = parsed(cell) if _CHAT_CELL.match(cell) else cell
    return row
