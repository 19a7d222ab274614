"""Writes and reads rows as strict JSON Lines. A number that is not finite is written as null."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import to_json


def encode_rows(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(to_json(row, inf_nan_mode="null", bytes_mode="hex", fallback=_plain) + b"\n" for row in rows)


def complete_lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is not blank, with its number from 1.

    A last line without a newline is left out: it is still being written, or a kill cut it short.
    """
    return ((number, line) for number, line in enumerate(data.split(b"\n")[:-1], 1) if line.strip())


def decode_rows(data: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in complete_lines(data)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
