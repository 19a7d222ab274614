"""Finds and replaces values of one type inside nested lists, tuples and dicts."""

from collections.abc import Callable
from typing import Any


def find_leaves(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    replace_leaves(value, kind, found.append)
    return found


def replace_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with `change(leaf)` for each leaf of that kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: replace_leaves(item, kind, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replace_leaves(item, kind, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(replace_leaves(item, kind, change) for item in value))
    return value
