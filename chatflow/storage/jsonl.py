"""Rows as strict JSON Lines, in which a number that is not finite is null."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_json


def encode_rows(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(to_json(row, inf_nan_mode="null", bytes_mode="hex", fallback=_plain) + b"\n" for row in rows)


def decode_rows(data: bytes) -> list[dict[str, Any]]:
    """A last line without its end was cut short by a kill, and is left out."""
    return [json.loads(line) for line in data.split(b"\n")[:-1] if line.strip()]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
