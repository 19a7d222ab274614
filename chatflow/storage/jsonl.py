"""Writes and reads rows as strict JSON Lines. A number that is not finite is written as null."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

MOST_REPORTED_LINES = 5  # of one file
T = TypeVar("T")
_log = logging.getLogger("chatflow")


def encode_rows(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(to_json(row, inf_nan_mode="null", bytes_mode="hex", fallback=_plain) + b"\n" for row in rows)


def decode_rows(data: bytes) -> list[dict[str, Any]]:
    """A last line without a newline is left out: it is still being written, or a kill cut it short."""
    return [json.loads(line) for line in data.split(b"\n")[:-1] if line.strip()]


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return "not JSON"
    return ": ".join([*(str(key)[:80] for key in problem["loc"][:1]), problem["msg"]])


class RowReader:
    """A parser for the lines of one file, which warns once of each line that is damaged."""

    def __init__(self, file: object, warn: Callable[[str], object] = _log.warning) -> None:
        self._file, self._warn = file, warn
        self._reported: set[int] = set()  # offsets

    def parse(
        self, lines: Iterable[tuple[int, bytes]], kind: TypeAdapter[T], *, ended: bool = False
    ) -> Iterator[tuple[int, bytes, T | None]]:
        """Adds its row to each offset and line, or None if the line is blank or damaged.

        Unless the file has `ended`, a last line without its newline may be cut short, which is no damage.
        """
        from_start = False
        for number, (offset, line) in enumerate(lines, 1):
            from_start |= offset == 0
            try:
                row = kind.validate_json(line)
            except ValidationError as error:
                row = None
                if line.strip() and (ended or line.endswith(b"\n")):
                    self._report(offset, f"line {number}" if from_start else f"the line at byte {offset}", error)
            yield offset, line, row

    def rows(self, lines: Iterable[tuple[int, bytes]], kind: TypeAdapter[T], *, ended: bool = False) -> Iterator[T]:
        return (row for _, _, row in self.parse(lines, kind, ended=ended) if row is not None)

    def _report(self, offset: int, place: str, error: ValidationError) -> None:
        if offset in self._reported or len(self._reported) > MOST_REPORTED_LINES:
            return
        self._reported.add(offset)
        if len(self._reported) > MOST_REPORTED_LINES:
            self._warn(f"{self._file} has more damaged lines, which are passed over too")
        else:
            self._warn(f"{self._file}, {place}: damaged ({first_problem(error)}), and passed over")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
