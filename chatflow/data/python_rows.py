"""Reads rows that a program holds as Python objects."""

import os
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from chatflow.data.image_values import is_pil_image
from chatflow.data.text_files import NumberedRows
from chatflow.data.values import BadRow
from chatflow.records.errors import Refused

_PLAIN = (type(None), bool, int, float, str, bytes)


def python_rows(rows: Iterable[Any], name: str) -> NumberedRows:
    """Copies of `rows` in the types that a data file gives, so that both forms of the same rows count as equal."""
    for number, row in enumerate(rows, 1):
        try:
            if isinstance(row, Mapping) and (odd := [column for column in row if not isinstance(column, str)]):
                raise BadRow(f"the column {odd[0]!r:.80} has no text as its name; rename it")
            yield number, _plain(row, "the row")
        except BadRow as error:
            raise Refused(f"{name}, row {number}: {error}") from None
        except RecursionError:
            raise Refused(f"{name}, row {number}: this row is nested too deeply, or holds itself; flatten it") from None


def _plain(value: Any, where: str) -> Any:
    if type(value) in _PLAIN or isinstance(value, date | time | timedelta | Decimal):
        return value
    if isinstance(value, Mapping):
        return {_key(key, where): _plain(item, f'"{key}"') for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where) for item in value]
    if isinstance(value, Enum):
        return _plain(value.value, where)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if is_pil_image(value):
        return _as_stored(value, where)
    if hasattr(value, "tolist"):  # of NumPy or torch
        return _plain(value.tolist(), where)
    if base := next((kind for kind in (int, float, str) if isinstance(value, kind)), None):
        return base(value)
    raise BadRow(f"{where} holds a {type(value).__name__}; use text, numbers, lists, dicts and PIL images")


def _as_stored(image: Any, where: str) -> dict[str, Any]:
    """A PIL image as the datasets library stores one. Decoding it here would leave the caller's copy decoded too."""
    from chatflow.data.image_decoding import BadImage
    from chatflow.data.image_files import as_png

    try:
        if getattr(image, "tile", None) and image.fp and not image.decoderconfig and image.tell() == 0:
            position = image.fp.tell()  # of an image that is opened and no more, whose file is all there is to it
            image.fp.seek(0)
            data = image.fp.read()
            image.fp.seek(position)
            return {"bytes": data, "path": None}
        return {"bytes": as_png(image), "path": None}
    except (BadImage, OSError, ValueError) as error:
        raise BadRow(f"{where} holds an image that cannot be read: {error}") from None


def _key(key: Any, where: str) -> Any:
    if not isinstance(plain := _plain(key, where), str | int):
        raise BadRow(f"{where} has the key {key!r:.80}; use text or whole numbers as keys")
    return plain
