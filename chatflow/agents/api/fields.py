"""Reads a request's JSON, so that a fault in it is a `BadRequest` that names its place."""

import json
import math
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from pydantic_core import from_json

from chatflow.agents.api import limits
from chatflow.agents.chat import BadRequest

Json = dict[str, Any]
T = TypeVar("T")
KINDS = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "an array", dict: "an object"}


def parse_object(text: bytes | str, place: str = "") -> Json:
    """Parses a JSON object that any tokenizer and template can take: no lone surrogate, NaN or deep nesting."""
    name = f"`{place}`" if place else "The body"
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(name, place) from None
        raise BadRequest(f"{name} is not valid JSON in UTF-8: {error}.", place or None) from None
    if not isinstance(parsed, dict):
        raise BadRequest(f"{name} must be a JSON object.", place or None)
    level: list[Any] = [parsed]
    count = 0
    for _ in range(limits.MAX_NESTING):
        count += sum(map(len, level))
        if count > limits.MAX_VALUES:
            raise BadRequest(f"{name} holds more than {limits.MAX_VALUES:,} JSON values.", place or None)
        inside = []
        for container in level:
            for value in container.values() if type(container) is dict else container:
                if type(value) is dict or type(value) is list:
                    inside.append(value)
                elif type(value) is float and not math.isfinite(value):
                    raise BadRequest(f"{name} holds a number that is too large for a float.", place or None)
        if not (level := inside):
            return parsed
    raise _too_deep(name, place)


def _too_deep(name: str, place: str) -> BadRequest:
    return BadRequest(f"{name} is nested more than {limits.MAX_NESTING} levels deep.", place or None)


def shown(value: Any) -> str:
    """A value as an error quotes it."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


class Fields:
    """A JSON object and its place in the request. A field that is null counts as absent."""

    __slots__ = ("place", "values")

    def __init__(self, values: Json, place: str = "") -> None:
        self.values, self.place = values, place

    def place_of(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name

    def fail(self, name: str, fault: str, code: str = "invalid_value") -> NoReturn:
        place = self.place_of(name)
        raise BadRequest(f"`{place}` {fault}", place, code)

    def refuse(self, name: str, reason: str) -> NoReturn:
        """For a value that the provider would take, and that the endpoint cannot honour."""
        self.fail(name, f"cannot be {shown(self.values[name])}: {reason}.", "unsupported_value")

    def get(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(name)
        if value is not None and type(value) is not kind and (kind, type(value)) != (float, int):
            self.fail(name, f"must be {KINDS[kind]}, not {shown(value)}.", "invalid_type")
        return value  # type: ignore[no-any-return]

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            self.fail(name, "is required.", "missing_required_parameter")
        return value

    def one_of(self, name: str, choices: Collection[str]) -> str:
        if (value := self.require(name, str)) not in choices:
            self.fail(name, f"must be one of {', '.join(choices)}, not {shown(value)}.")
        return value

    def positive(self, name: str, most: float = math.inf) -> int | None:
        if (value := self.get(name, int)) is not None and not 1 <= value <= most:
            self.fail(name, "must be at least 1." if value < 1 else f"must be at most {most}.")
        return value

    def child(self, name: str) -> "Fields":
        """The object in a field, which is empty if the field is absent."""
        return Fields(self.get(name, dict) or {}, self.place_of(name))

    def children(self, name: str, most: float = math.inf) -> list["Fields"]:
        """The objects in an array."""
        values = self.get(name, list) or []
        if len(values) > most:
            self.fail(name, f"has {len(values):,} entries, and the limit is {most:,}.", "array_above_max_length")
        for index, value in enumerate(values):
            if type(value) is not dict:
                self.fail(f"{name}[{index}]", f"must be an object, not {shown(value)}.", "invalid_type")
        place = self.place_of(name)
        return [Fields(value, f"{place}[{index}]") for index, value in enumerate(values)]

    def parts(self, name: str, text_type: str = "text") -> list["Fields"]:
        """The parts of some content. Every API lets a string stand for one part of text."""
        value = self.values.get(name)
        if type(value) is str:
            return [Fields({"type": text_type, "text": value}, self.place_of(name))]
        if value is not None and type(value) is not list:
            self.fail(name, f"must be a string or an array, not {shown(value)}.", "invalid_type")
        return self.children(name)
