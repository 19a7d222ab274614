"""Reads rows from JSON Lines and JSON."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from chatflow.data.messages import is_chat
from chatflow.data.text_files import (
    MAX_BLANK_ROWS,
    MAX_ROW,
    MAX_ROW_LINES,
    NumberedRows,
    TextFile,
    check_row_size,
    skip_blank,
    too_long,
    too_many_blank,
)
from chatflow.records.errors import Refused

_SPACE = re.compile(r"\s*")


def json_rows(file: TextFile) -> NumberedRows:
    """The rows of JSON Lines or of a JSON document. The first line decides which, since people name both `.json`."""
    head = []
    for line in file.lines:
        head.append(line)
        if line.strip() or len(head) > 1000 or len(line) > 1000:
            break
    file.lines = itertools.chain(head, file.lines)
    first = head[-1].strip() if head else ""
    one_a_line = first.endswith(("}", '"')) and not first.startswith("[") and len(head[-1]) <= MAX_ROW
    rows = _json_lines(file) if one_a_line else _JsonStream(file).rows()
    start = list(itertools.islice(rows, 2))
    if len(start) == 1 and (inner := _unwrapped(start[0][1], file.prompt_columns)):
        start = [(start[0][0], row) for row in inner]
    return itertools.chain(start, rows)


def _unwrapped(value: Any, prompt_columns: Sequence[str]) -> list[Any] | None:
    """The rows of a file's only object, if it is `{"data": [rows]}` or `{"prompt": [texts], ...}`."""
    if not isinstance(value, dict):
        return None
    if all(isinstance(item, dict) and "0" in item for item in value.values()):  # pandas' default
        value = {name: list(item.values()) for name, item in value.items()}
    lists = [item for item in value.values() if isinstance(item, list) and item]
    named = [item for name, item in value.items() if name.lower() in prompt_columns]
    if not named and any(map(is_chat, lists)):
        return None  # one row, whose conversation has another name
    if not named:
        return lists[0] if len(lists) == 1 and (len(value) == 1 or isinstance(lists[0][0], dict)) else None
    columnar = len(lists) == len(value) and len(set(map(len, lists))) == 1
    if columnar and not any(isinstance(item[0], dict) for item in named):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    return None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'the key "{name}" appears twice; keep one of them')
    return value


def _decoder() -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_without_duplicates)


def _bad_json(place: str, error: Exception) -> Refused:
    if isinstance(error, RecursionError):
        return Refused(f"{place}: this row is nested too deeply; flatten it")
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return Refused(f"{place}: not valid JSON near {near!r}: {cause}; correct or remove this row")
    return Refused(f"{place}: {error}")


def _json_lines(file: TextFile) -> NumberedRows:
    decode = _decoder().raw_decode
    for number, line in enumerate(file.lines, 1):
        if len(line) > MAX_ROW:
            raise too_long(f"{file.name}:{number}")
        line = line.strip()
        if not line or line == "\x1a":
            skip_blank(file.skipped, f"{file.name}:", number)
            continue
        try:
            row, end = decode(line)
            if end < len(line) and line[end:] != ",":
                raise json.JSONDecodeError("Expecting one row a line", line, end)
        except (ValueError, RecursionError) as error:
            raise _bad_json(f"{file.name}:{number}", error) from None
        yield number, row


class _JsonStream:
    """A reader for a JSON list of rows, or for rows that span lines, which holds about one row in memory.

    The json module parses each row, and this class only steps over the brackets and commas between rows. ijson cannot
    take its place: it gives no line numbers, refuses the NaN that Python writes, and turns half of a surrogate pair
    into "?".
    """

    def __init__(self, file: TextFile) -> None:
        self.file, self.decode = file, _decoder().raw_decode
        self.text, self.at, self.line = "", 0, 1

    def rows(self) -> NumberedRows:
        while first := self._peek():
            if first != "[":
                yield self.line, self._value()
                self._take(",")
                continue
            self._take("[")
            while not self._take("]"):
                if not self._peek():
                    raise Refused(f'{self._place()}: the file ends before its closing "]"; is it cut short?')
                yield self.line, self._value()
                if not self._take(",") and self._peek() not in ("]", ""):
                    raise Refused(f"{self._place()}: not valid JSON; put a comma before this row")

    def _place(self, ahead: int = 0) -> str:
        return f"{self.file.name}:{self.line + ahead}"

    def _fill(self) -> bool:
        """Drops the text that is already parsed and reads more. Returns False at the end of the file."""
        pieces, size = [self.text[self.at :]], 0
        # Doubling, so that a long row is parsed few times, but no further than shows that it is too long.
        wanted = max(1 << 16, min(len(pieces[0]), MAX_ROW - len(pieces[0])))
        for line in itertools.islice(self.file.lines, MAX_ROW_LINES // 4):
            pieces.append(line)
            size += len(line)
            if size > wanted:
                break
        if size:
            self.text, self.at = "".join(pieces), 0
        return size > 0

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        first_line = self.line
        while True:
            if self.line - first_line > MAX_BLANK_ROWS:
                raise too_many_blank(self._place())
            space = _SPACE.match(self.text, self.at)
            self._advance(space.end() if space else self.at)
            if self.at < len(self.text) or not self._fill():
                return self.text[self.at : self.at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self.at += found
        return found

    def _value(self) -> Any:
        while True:
            try:
                value, end = self.decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # An error in the buffer's last line may only mean that the rest of the row is not read yet.
                cut = self.text.find("\n", error.pos) < 0
                if cut:
                    check_row_size(self._place(), len(self.text) - self.at, self.text.count("\n", self.at))
                if cut and self._fill():
                    continue
                raise _bad_json(self._place(self.text.count("\n", self.at, error.pos)), error) from None
            except (ValueError, RecursionError) as error:
                raise _bad_json(self._place(), error) from None
            if end - self.at > MAX_ROW:
                raise too_long(self._place())
            self._advance(end)
            return value
