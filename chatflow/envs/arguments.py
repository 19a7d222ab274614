"""Reads the values of a tool call's arguments from a model's text. What cannot be read raises `ValueError`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from chatflow.envs.content import valid_text

MAX_DEPTH = 50  # far beyond any real call, and shallow enough for everything that later walks a transcript
_TOO_DEEP = f"its arguments are nested more than {MAX_DEPTH} levels deep"
_JSON = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_SPACE = re.compile(r"\s*")
# In Gemma's delimiters nothing is escaped.
_STRING = re.compile(r"""<\|"\|>(.*?)<\|"\|>|"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[\\'\"/bfnrt])")
_ESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_ATOM = re.compile(r"(-?\d+)(\.\d*)?([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|None|null")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def read_json(text: str, at: int) -> tuple[Any, int]:
    """The JSON value that begins at `at`, and where it ends. The time does not depend on the text around it."""
    size = 256
    while True:
        window = text[at : at + size]
        try:
            value, end = _JSON.raw_decode(window)
            return value, at + end
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except json.JSONDecodeError as error:
            ran_out = error.pos > size - 16 or error.msg.startswith("Unterminated")
            if not ran_out or at + size >= len(text):
                raise ValueError(f"it is not valid JSON: {error}") from None
        size *= 4


def read_literal(text: str, at: int, depth: int = 0) -> tuple[Any, int]:
    """The value at `at`, and where it ends. Templates mix the notations of JSON, Python and Gemma, so all are read."""
    at = skip_space(text, at)
    if found := _STRING.match(text, at):
        return found[1] if found[1] is not None else _unescaped(found[2] or found[3] or ""), found.end()
    if found := _ATOM.match(text, at):
        number = found[1] and (float if found[2] or found[3] else int)
        return number(found[0]) if number else _CONSTANTS[found[0].lower()], found.end()
    closer = {"[": "]", "(": ")", "{": "}"}.get(text[at : at + 1])
    if closer is None:
        raise unexpected(text, at, "a value")
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    keys, values, at = [], [], skip_space(text, at + 1)
    while not text.startswith(closer, at):
        if closer == "}":
            key, at = _read_key(text, at)
            keys.append(key)
        value, at = read_literal(text, at, depth + 1)
        values.append(value)
        at = skip_comma(text, at, closer)
    return dict(zip(keys, values, strict=True)) if closer == "}" else values, at + 1


def parse_unquoted(text: str, schema: Mapping[str, Any]) -> Any:
    """The value of an argument that was written without quotes, where only its JSON schema tells 7 from "7"."""
    types = _types(schema)
    if types == {"string"}:
        return text
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    if text[end:].strip() or isinstance(value, str):
        return text
    kind = _JSON_TYPES[type(value)]
    if kind == "number" and "integer" in types and "number" not in types and value.is_integer():
        return int(value)
    if types and "string" not in types:
        return value
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return value if fits and not re.match(r"\s*-?0\d", text) else text


def storable(value: Any, depth: int = 0) -> Any:
    """A copy of a value that can be stored and tokenised: not nested too deeply, and without lone surrogates."""
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict):
        return {storable(key): storable(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [storable(each, depth + 1) for each in value]
    return valid_text(value) if isinstance(value, str) else value


def skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def skip_comma(text: str, at: int, closer: str) -> int:
    """Moves on from the end of a list's item to the next item, or to the list's `closer`."""
    at = skip_space(text, at)
    if text.startswith(",", at):
        return skip_space(text, at + 1)
    if not text.startswith(closer, at):
        raise unexpected(text, at, f"a comma or {closer}")
    return at


def unexpected(text: str, at: int, expected: str) -> ValueError:
    found = text[at : at + 40].strip()
    return ValueError(f"expected {expected}, but " + (f"found {found!r}" if found else "the turn ended"))


def _read_key(text: str, at: int) -> tuple[str, int]:
    if _STRING.match(text, at):
        key, at = read_literal(text, at)
    elif found := _BARE_KEY.match(text, at):
        key, at = found[0].strip(), found.end()
    else:
        raise unexpected(text, at, "a key")
    at = skip_space(text, at)
    if not text.startswith(":", at):
        raise unexpected(text, at, "a colon")
    return key, at + 1


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda it: chr(int(it[1][1:], 16)) if it[1][1:] else _ESCAPED.get(it[1], it[1]), text)
    with suppress(UnicodeError):  # JSON escapes a character such as an emoji as two surrogates
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    return text


def _types(schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows. The set is empty if it allows any."""
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        types |= _types(choice)
    return types | {"null"} if types and schema.get("nullable") else types
