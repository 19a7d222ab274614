"""Finds infinity and NaN in a flow's parameter, and reads from its annotation whether they are allowed."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from chatflow.config.document import Key


def schema_has(core_schema: Any, key: str, value: Any) -> bool:
    """Whether some part of a pydantic schema has this setting."""
    if isinstance(core_schema, dict):
        return core_schema.get(key) == value or schema_has(list(core_schema.values()), key, value)
    return isinstance(core_schema, list | tuple) and any(schema_has(part, key, value) for part in core_schema)


def not_finite(value: Any, untyped: bool, text_is_number: bool, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each number in `value` that is not finite, with the path to it.

    To YAML, `inf` is text. Where no annotation says what it is, it counts as a number in a list or mapping of numbers.
    """
    if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = dict(value) if isinstance(value, BaseModel) else dataclasses.asdict(value)
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        entries = list(value.items() if isinstance(value, Mapping) else enumerate(value))
        among_numbers = untyped and any(type(item) in (int, float) for _, item in entries)
        for name, item in entries:
            yield from not_finite(item, untyped, among_numbers, (*key, name))
    elif isinstance(value, float) or (text_is_number and isinstance(value, str)):
        with suppress(ValueError):
            if not math.isfinite(float(value)):
                yield key, value
