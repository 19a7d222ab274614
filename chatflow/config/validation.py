"""Checks a document against the config's types, and says where it is wrong and what to write instead."""

import re
import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from chatflow.config.bounds import check_bounds
from chatflow.config.document import NUMBER, Document, Key, dotted
from chatflow.config.held_out import check_held_out
from chatflow.config.redaction import hidden
from chatflow.config.schema import Config
from chatflow.records.errors import Refused, suggest

_SECTION_ERRORS = ("dict_type", "model_type")
_NAMED = (("models",), ("pools",))  # the sections whose keys are names that the user chooses
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "tuple_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "string_pattern_mismatch": "a name of letters, digits and _ that starts with a letter",
}


def validate(document: Document) -> Config:
    """The config that `document` holds. Refuses it with up to ten mistakes, each with its place."""
    _refuse_ambiguous_parameters(document)
    while True:
        try:
            config = Config.model_validate(document.value)
        except ValidationError as failure:
            errors = failure.errors()
        else:
            _check_length(config, document)
            check_bounds(config, document)
            check_held_out(config, document)
            return config
        if not sum(_coerce(document, error) for error in errors):
            break
    # Each mistake is reported once. Pydantic also reports a misspelt key as missing under its right name, and
    # reports a union once for each of its types.
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    mistakes: dict[Key, ErrorDetails] = {}
    for error in errors:
        if error["type"] != "missing" or error["loc"][:-1] not in misspelt:
            mistakes.setdefault(_locate(document, error)[0], error)
    outer = {key[:depth] for key in mistakes for depth in range(len(key))}
    shown = [key for key in mistakes if key not in outer][:10]
    raise Refused("\n".join(document.message(key, _describe(mistakes[key], document)) for key in shown))


def _check_length(config: Config, document: Document) -> None:
    if not (config.has_steps or config.data.epochs):
        raise Refused(document.message(("steps",), "this key is required; add it, or data.epochs in its place"))
    if config.has_steps and config.data.epochs:
        problem = "steps gives the run's length too; remove one of them, or pass steps=null or data.epochs=null"
        raise Refused(document.message(("data", "epochs"), problem))


def _refuse_ambiguous_parameters(document: Document) -> None:
    """Refuses `no` or `0,5` in `params`, where no declared type shows whether text was meant."""
    for key, origin in document.origins.items():
        word = (origin.spelling or "").lower()
        if "params" in key[:-1] and word in ("yes", "no", "on", "off"):
            meant = "true" if word in ("yes", "on") else "false"
            problem = f'{origin.spelling} is ambiguous; write {meant}, or "{origin.spelling}" for the text'
            raise Refused(document.message(key, problem))
        if "params" in key[:-1] and re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d+)?", word):
            problem = f"{word} is ambiguous; write a number without a comma, a list in [ ], or text in quotes"
            raise Refused(document.message(key, problem))


def _locate(document: Document, error: ErrorDetails) -> tuple[Key, Any]:
    """The key that `error` is about, and the mapping or list that holds its value.

    Pydantic's location also names union members and expanded shorthands, which the user did not write.
    """
    key: Key = ()
    holder, value = None, document.value
    for part in error["loc"]:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            key, holder, value = (*key, part), value, value[part]
    return ((*key, error["loc"][-1]), None) if error["type"] == "missing" else (key, holder)


def _coerce(document: Document, error: ErrorDetails) -> bool:
    """Converts the value that caused `error` to its key's type if that is unambiguous, and returns whether it did.

    Pydantic's lax mode is no substitute: it takes `true` for 1, and would turn the version `1.10` into "1.1".
    """
    key, holder = _locate(document, error)
    if holder is None or key[-1] not in (holder if isinstance(holder, dict) else range(len(holder))):
        return False
    value, kind = holder[key[-1]], error["type"]
    spelling = document.origins[key].spelling if key in document.origins else None
    if kind in _SECTION_ERRORS and value is None and isinstance(holder, dict) and key[:-1] not in _NAMED:
        del holder[key[-1]]  # a section whose lines are all commented out
    elif kind == "string_type" and isinstance(value, bool | int | float):
        holder[key[-1]] = spelling or str(value)
    elif kind == "int_type" and isinstance(value, float) and value.is_integer():
        holder[key[-1]] = int(value)
    elif kind in ("int_type", "float_type") and isinstance(value, str) and len(value) < 100:
        if not NUMBER.match(re.sub(r"^0+(?=\d)", "", value)):
            return False
        holder[key[-1]] = int(value) if value.isdecimal() else float(value)
    else:
        return False
    return True


def _describe(error: ErrorDetails, document: Document) -> str:
    kind, value = error["type"], error["input"]
    if kind == "extra_forbidden":
        name = str(error["loc"][-1])
        if ":" in name or "=" in name:
            return 'unknown key; write "key: value", with a space after the colon'
        if name.isdecimal():
            return "unknown key; write a number with a decimal point, not a comma"
        return f"unknown key; {_instead_of(error['loc'], document)}"
    if kind == "invalid_key":
        return f"the key {value!r:.80}: must be text; put it in quotes"
    if kind == "missing":
        return "this key is required; add it"
    found = "nothing" if value is None else _quotable(value, error["loc"])
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"{found} is no choice here; {suggest(str(value).lower(), choices)}"
    expected = _EXPECTED.get(kind) or re.sub("^Input should be ", "", error["msg"])
    if kind == "string_type" and isinstance(value, dict):
        return f'must be text, but is {found}; put text that holds "{{" or ": " in quotes'
    if expected == error["msg"]:
        return f"{expected.removeprefix('Value error, ')}; found {found}"
    return f"must be {expected}, but is {found}"


def _quotable(value: Any, key: Key) -> str:
    """The beginning of a wrong value, without the secrets that its place or its own keys point to."""
    return repr(hidden(hidden(value, key=key), key=("params",)))[:80]


def _instead_of(unknown: Key, document: Document) -> str:
    """Advice on an unknown key: a key of that name in a section further down, or else a similar one beside it."""
    outer, name = unknown[:-1], str(unknown[-1]).lower()
    section, written = _section_at(outer), [key for key in document.origins if key[: len(unknown)] != unknown]
    entries: defaultdict[Key, list[Key]] = defaultdict(list)
    for key in written:
        entries[key[:-1]].append(key)
    for keys in (written, _keys_below(section, outer, entries)):
        below = [key for key in keys if key[: len(outer)] == outer and key[len(outer) + 1 :][-1:] == (name,)]
        if below and name not in section.model_fields:
            return "did you mean " + " or ".join(f'"{dotted(key)}"' for key in below[:3]) + "?"
    advice = suggest(name, section.model_fields)
    return advice if outer or advice.endswith("?") else f"{advice}. An argument of the flow is params.{name}"


def _keys_below(section: type[BaseModel], key: Key, entries: Mapping[Key, list[Key]]) -> Iterator[Key]:
    """The keys in `section` at any depth. `entries` has the keys that the config wrote in `models` and the like."""
    for name, field in section.model_fields.items():
        yield (own := (*key, name))
        if inner := _section_in(field.annotation):
            if typing.get_origin(field.annotation) is dict:
                for entry in entries.get(own, ()):
                    yield from _keys_below(inner, entry, entries)
            elif field.annotation in (inner, inner | None):
                yield from _keys_below(inner, own, entries)


def _section_at(location: Key) -> type[BaseModel]:
    section: type[BaseModel] = Config
    named = False  # whether the next step is a name that the user chose, such as a model's
    for part in location:
        if named:
            named = False
        elif part in section.model_fields:
            annotation = section.model_fields[str(part)].annotation
            named = typing.get_origin(annotation) is dict
            section = _section_in(annotation) or section
    return section


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)
