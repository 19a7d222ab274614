"""Undoes what Arrow did to a row's tool calls, tools and template variables, which reach the model as they are spelled.

Arrow gives all objects in one place the same struct type. So each gains the others' keys as nulls, its keys take the
order in which any object first had them, and its integers become floats if another has a float there.
"""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from chatflow.data.arrow_types import Shape, decode_json, shape_of
from chatflow.data.formats import CHATS
from chatflow.data.mapping import ColumnMapping
from chatflow.data.values import DataRow, Warn, parsed, without_nulls

Path = tuple[str, ...]
JsonSchema = dict[str, Any]

_TOOLS = ("tools", "functions")
_USUAL_ORDER = ("type", "function", "name", "parameters", "properties", "required", "return")
_FUNCTION_ORDER = ("type", "name", "description", "parameters", "return")
_INSTANCES = ("default", "const", "example", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


class ArrowRows:
    """A converter from the rows of one source's Arrow tables to the rows that JSON Lines would have given."""

    def __init__(self, mapping: ColumnMapping, warn: Warn) -> None:
        self._mapping, self._warn = mapping, warn
        self._schema: Any = None
        # For each struct: which object first had each key, as its number and the name of its function.
        self._origins: defaultdict[Shape, dict[str, tuple[int, str | None]]] = defaultdict(dict)

    def begin(self, schema: Any) -> bool:
        """Prepares for rows of this Arrow schema. Returns whether they need `restore`."""
        if self._schema is None or not schema.equals(self._schema):
            self._schema = schema
            self._columns = Shape("struct", {each.name: shape_of(each.type) for each in schema})
            self._chats = [(path, shape) for path, shape in self._find(CHATS) if _has_nested_objects(shape)]
            self._tool_lists = self._find([*_TOOLS, *(f"input.{name}" for name in _TOOLS)])
            self._variables = self._find(["chat_template_kwargs"])
        return bool(self._columns.has_json or self._chats or self._tool_lists or self._variables)

    def restore(self, row: DataRow) -> DataRow:
        decode_json(row, self._columns, self._mapping.fields)
        parameters: dict[str, JsonSchema] = {}
        for path, shape in self._tool_lists:
            if (parent := _parent(row, path)) is not None:
                parent[path[-1]] = self._tools(parent[path[-1]], shape)
                parameters |= _parameters_by_name(parent[path[-1]])
        for path, shape in self._chats:
            if (parent := _parent(row, path)) is not None:
                parent[path[-1]] = self._chat(parent[path[-1]], shape, parameters, False)
        for path, shape in self._variables:
            if (parent := _parent(row, path)) is not None:
                value = parent[path[-1]]
                # A template takes its variables by name, so their own order does not matter.
                is_struct = value is not None and shape.kind == "struct"
                parent[path[-1]] = (
                    self._fields(value, shape, {}, None) if is_struct else self._value(value, shape, {}, None)
                )
        return row

    def _find(self, names: Iterable[str]) -> list[tuple[Path, Shape]]:
        """Where the columns that have these names after `data.columns` are in a raw row."""
        found = {}
        for name in names:
            outer, dot, inner = name.partition(".")
            if (source := self._mapping.columns.get(outer, outer)) is None:
                continue
            path: Path = ()
            shape, rest = self._columns, (source + dot + inner).lower()
            while rest:
                keys = {key.strip().lower(): key for key in shape.fields}
                step, _, rest = (rest, "", "") if rest in keys else rest.partition(".")
                if step not in keys:
                    break
                path, shape = (*path, keys[step]), shape.fields[keys[step]]
            else:
                found[path] = shape
        return list(found.items())

    def _chat(self, value: Any, shape: Shape, parameters: dict[str, JsonSchema], in_message: bool) -> Any:
        if value is None or shape.kind not in ("list", "struct"):
            return value
        if shape.kind == "list":
            return [self._chat(each, shape.of(0), parameters, in_message) for each in value]
        for key, inner in shape.fields.items():
            if value.get(key) is None:
                continue
            if key in ("arguments", "parameters", "args") and isinstance(name := value.get("name"), str):
                value[key] = self._value(value[key], inner, parameters.get(name, {}), name)
            elif in_message or shape.is_message or key == "messages":
                value[key] = self._chat(value[key], inner, parameters, in_message or shape.is_message)
        return without_nulls(value) if in_message else value

    def _tools(self, value: Any, shape: Shape) -> Any:
        if value is not None and shape.kind == "list":
            return [self._tools(tool, shape.of(0)) for tool in value]
        if value is None or not {"function", "name"} & shape.fields.keys():
            return value
        function = value.get("function")
        name = (function if isinstance(function, dict) else value).get("name")
        return self._json_schema(value, shape, str(name), False)

    def _json_schema(self, node: Any, shape: Shape, owner: str, required: bool) -> Any:
        """A tool, or a part of its schema. `required` says that it describes a required property."""
        if node is not None and shape.kind == "list":
            return [self._json_schema(each, shape.of(0), owner, False) for each in node]
        if node is None or shape.kind not in ("struct", "map"):
            return self._value(node, shape, {}, owner)
        restored: dict[str, Any] = {}
        for key, value in node.items():
            inner = shape.of(key)
            if value is None:
                # A field of the null type exists only because some object had a real null there.
                if shape.kind == "map" or (inner.kind == "null" and not (key == "default" and required)):
                    restored[key] = None
            elif key in ("properties", "$defs", "definitions") and inner.kind in ("struct", "map"):
                needed = node.get("required") if key == "properties" else None
                restored[key] = self._properties(value, inner, owner, needed if isinstance(needed, list) else [])
            elif key in _INSTANCES:
                restored[key] = self._value(value, inner, node, owner)
            elif key in ("enum", "examples"):
                restored[key] = self._value(value, inner, {"items": node}, owner)
            elif key in _COUNTS:
                restored[key] = self._value(value, inner, {"type": "integer"}, owner)
            else:
                restored[key] = self._json_schema(value, inner, owner, False)
        restored = self._ordered(restored, shape, owner, _FUNCTION_ORDER if "name" in restored else _USUAL_ORDER, False)
        if shape.kind == "struct" and any(
            value is None and self._origins[shape].get(key, (0, None))[1] != owner for key, value in restored.items()
        ):
            self._lost("which tools' schemas have a null")
        return restored

    def _properties(self, properties: dict[str, Any], shape: Shape, owner: str, required: list[Any]) -> dict[str, Any]:
        restored = {
            name: self._json_schema(value, shape.of(name), owner, name in required)
            for name, value in without_nulls(properties).items()
        }
        return self._ordered(restored, shape, owner, required, True)

    def _value(self, value: Any, shape: Shape, schema: Any, owner: str | None) -> Any:
        """A value of which the JSON `schema` may tell the type."""
        if value is None or shape.kind in ("exact", "json"):
            return value
        schema = _simplified(schema)
        if shape.kind == "list":
            return [self._value(each, shape.of(0), schema.get("items"), owner) for each in value]
        if shape.kind in ("struct", "map"):
            return self._ordered(self._fields(value, shape, schema, owner), shape, owner, _properties_of(schema), True)
        if shape.kind == "time":
            self._lost("how a date was written")
            is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
            return (value.date() if is_day else value).isoformat()
        if value.is_integer():
            if schema.get("type") in ("integer", "int"):
                return int(value)
            self._lost("whether a whole number was written as 2 or as 2.0")
        return value

    def _fields(self, value: dict[str, Any], shape: Shape, schema: JsonSchema, owner: str | None) -> dict[str, Any]:
        properties, required = _properties_of(schema), schema.get("required")
        filled = any(each is None and shape.of(key).kind != "null" for key, each in value.items())
        restored = {}
        for key, each in value.items():
            if each is not None or shape.kind == "map" or (isinstance(required, list) and key in required):
                restored[key] = self._value(each, shape.of(key), properties.get(key), owner)
            elif shape.of(key).kind == "null":
                self._lost("whether a key was null or absent")
                if key in properties if properties else not filled:
                    restored[key] = None
        return restored

    def _ordered(
        self, value: dict[str, Any], shape: Shape, owner: str | None, hint: Iterable[Any], hint_first: bool
    ) -> dict[str, Any]:
        """`value` with its keys in their original order, or as near to it as the order of the keys in `hint` tells.

        The struct's own order is right for the keys that one object brought into it together.
        """
        if shape.kind != "struct":
            return value
        origins = self._origins[shape]
        if new := [key for key in value if key not in origins]:
            origins |= dict.fromkeys(new, (len(origins), owner))
        sources = {origins[key] for key in value}
        if len(value) < 2 or (len(sources) == 1 and next(iter(sources))[1] == owner):
            return value
        hinted = dict.fromkeys(key for key in hint if isinstance(key, str) and key in value)
        others = [key for key in value if key not in hinted]
        if len(sources) > 1 and len(others) > hint_first:
            self._lost("the order of an object's keys")
        if len(sources) > 1 and hint_first:
            return {key: value[key] for key in (*hinted, *others)}
        waiting = iter(hinted)  # these keys change places among themselves
        return {key: value[key] for key in [next(waiting) if key in hinted else key for key in value]}

    def _lost(self, what: str) -> None:
        self._warn(
            f"in tool calls, tools or chat_template_kwargs, Arrow has not kept {what}, so the text may differ from "
            "the original's. To avoid that, use JSON Lines, or store those values as JSON text"
        )


def _has_nested_objects(shape: Shape) -> bool:
    """Whether `shape` holds messages with structs or maps inside them."""
    if shape.is_message:
        return bool(shape.inner_kinds & {"struct", "map"})
    inner = shape.item or shape.fields.get("messages")
    return inner is not None and _has_nested_objects(inner)


def _parent(row: DataRow, path: Path) -> dict[str, Any] | None:
    """The object that holds the value at `path`."""
    parent: Any = row
    for key in path[:-1]:
        parent = parent and parent[key]
    return parent or None


def _parameters_by_name(tools: Any) -> dict[str, JsonSchema]:
    tools = parsed(tools)
    found = {}
    for tool in map(parsed, tools if isinstance(tools, list) else [tools]):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(name := function.get("name"), str):
            found[name] = parsed(function.get("parameters") or function.get("input_schema"))
    return found


def _properties_of(schema: JsonSchema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _simplified(schema: Any) -> JsonSchema:
    """A JSON schema without the alternative that its value is null."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(options := schema.get("anyOf"), list):
        options = [each for each in options if isinstance(each, dict) and each.get("type") != "null"]
        return options[0] if len(options) == 1 else schema
    if isinstance(types := schema.get("type"), list) and len(kept := [each for each in types if each != "null"]) == 1:
        return schema | {"type": kept[0]}
    return schema
