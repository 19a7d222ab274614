"""Describes an Arrow type by what storing JSON in it changes, and decodes the values of its JSON type."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["struct", "list", "map", "json", "null", "float", "time", "exact"]

_TEXT_COLUMNS = frozenset(
    "prompt input completion output response chosen rejected text instruction system".split()  # noqa: SIM905
)
_PART_KEYS = frozenset(("text", "refusal", "image", "image_url", "video", "audio", "input_audio", "file"))


@dataclass(eq=False)
class Shape:
    """An Arrow type. A struct's has `fields`, and a list's or a map's has the `item` type of its values."""

    kind: Kind
    fields: dict[str, "Shape"] = field(default_factory=dict)
    item: "Shape | None" = None

    def __post_init__(self) -> None:
        inner = [self.item] if self.item else list(self.fields.values())
        self.inner_kinds: set[Kind] = {kind for each in inner for kind in (each.kind, *each.inner_kinds)}
        """The kinds of all types inside this one."""
        self.has_json = self.kind == "json" or "json" in self.inner_kinds
        self.is_message = bool(
            {"role", "from"} & self.fields.keys() and {"content", "value", "tool_calls"} & self.fields.keys()
        )

    def of(self, key: Any) -> "Shape":
        """The type of the field `key` of a struct, or of any value of a list or a map."""
        return self.item or self.fields[key]


def shape_of(arrow_type: Any) -> Shape:
    import pyarrow.types as types

    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return Shape("json")
    if types.is_struct(arrow_type):
        return Shape("struct", {each.name: shape_of(each.type) for each in arrow_type})
    if types.is_map(arrow_type):
        return Shape("map", item=shape_of(arrow_type.item_type))
    if types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):
        return Shape("list", item=shape_of(arrow_type.value_type))
    if types.is_timestamp(arrow_type) or types.is_date(arrow_type):
        return Shape("time")
    return Shape("null" if types.is_null(arrow_type) else "float" if types.is_floating(arrow_type) else "exact")


def decode_json(row: dict[str, Any], columns: Shape, quoted: Collection[str]) -> None:
    """Replaces the text of each value of Arrow's JSON type, which is the datasets library's `Json`, by that value.

    A list or an object stays text in the columns `quoted`, which `data.template` writes into the prompt.
    """
    for name, shape in columns.fields.items():
        if shape.has_json:
            folded = name.strip().lower()
            value = _decoded(row[name], shape, folded in _TEXT_COLUMNS)
            if not (folded in quoted and isinstance(value, list | dict)):
                row[name] = value


def _decoded(value: Any, shape: Shape, is_text: bool = False) -> Any:
    """`is_text` says that the value is text unless it is messages, or a message's parts."""
    if value is None or not shape.has_json:
        return value
    if shape.kind == "list":
        return [_decoded(each, shape.of(0)) for each in value]
    if shape.kind != "json":
        texts = ("content", "value") if shape.is_message else ()
        return {key: _decoded(each, shape.of(key), key in texts) for key, each in value.items()}
    try:
        decoded = json.loads(value)
    except (ValueError, RecursionError):
        return value
    # The library stores text that happens to be valid JSON, such as the answer 42, without quotation marks.
    return value if is_text and not isinstance(decoded, str) and not _is_conversation(decoded) else decoded


def _is_conversation(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(each, dict) and (_is_part(each) or _is_conversation(each)) for each in value
        )
    return isinstance(value, dict) and (
        "messages" in value
        or bool({"role", "from"} & value.keys() and {"content", "value", "tool_calls"} & value.keys())
    )


def _is_part(value: dict[str, Any]) -> bool:
    return (
        isinstance(value.get("type"), str)
        and value["type"].removeprefix("input_").removeprefix("output_") in _PART_KEYS
    )
