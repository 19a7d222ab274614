"""What the modules that interpret a row share: its types, its error, and tests of a single value."""

import ast
import json
import warnings
from collections.abc import Callable
from typing import Any

DataRow = dict[str, Any]
Message = dict[str, Any]
Messages = list[Message]
Warn = Callable[[str], None]
"""Takes a warning about the row that is being read. The dataset reports each text once, with its first row."""
MAX_LITERAL_PARTS = 250_000  # Python's parser takes about a kilobyte for each
JSON_CONTENT = "content_is_json"
"""The field that marks a tool's result which the data gave as an object or a list. Its `content` is the JSON text."""


class BadRow(Exception):
    """An error in one row. The dataset catches it, and adds the row's file and line to the message."""


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip("\x1a").strip())


def is_empty(value: Any) -> bool:
    """Whether `value` is blank, or a list or an object that holds only blanks."""
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return is_blank(value)


def shown(value: Any) -> str:
    return "missing" if value is None else repr(value)[:80]


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _python_literal(text: str) -> Any:
    if len(text) > MAX_LITERAL_PARTS and sum(map(text.count, ",[{(+-")) > MAX_LITERAL_PARTS:
        raise ValueError("too many parts to parse")
    with warnings.catch_warnings(action="ignore"):  # of escapes such as \d, which Python keeps as they are
        return ast.literal_eval(text)


def parsed(value: Any) -> Any:
    """The list or object that `value` spells, as JSON or, as pandas writes it, in Python's notation. Else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value
