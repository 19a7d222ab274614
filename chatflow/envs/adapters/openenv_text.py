"""Turns a model's text into an OpenEnv action, and an observation into what the model reads."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from re import finditer
from typing import Any

from chatflow.envs.arguments import parse_unquoted, read_json, storable
from chatflow.envs.content import Content, joined
from chatflow.envs.given_content import given_content, is_image_text, json_content

_MOST_OBJECTS = 100  # openings that are tried in one turn


class ActionReader:
    """A parser that turns the text of a turn into an action, by the JSON Schema of a server's actions."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self._fields = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(self._fields)
        self._only_field: str | None = needed[0] if len(needed) == 1 else None

    @property
    def may_be_tool_call(self) -> bool:
        """Whether the server may have tools: its action is `call_tool`, `list_tools`, or their base without fields."""
        kinds = {self._fields.get("type", {}).get(key) for key in ("const", "default")}
        return not self._fields or not kinds.isdisjoint(("call_tool", "list_tools"))

    @property
    def instruction(self) -> str:
        """What the model must be told, if plain text will not do."""
        if self._only_field or not self._fields:
            return ""
        shown = {"properties": self._fields} | {k: self._schema[k] for k in ("required", "$defs") if k in self._schema}
        return f"Answer with a JSON object of this schema: {json.dumps(shown, ensure_ascii=False)}"

    def read(self, text: str) -> dict[str, Any] | None:
        """The turn's last JSON object with a field of the action, or else the turn as the only required field."""
        action, end = None, 0
        for opening in islice(finditer(r'\{\s*["}]', text), _MOST_OBJECTS):
            with suppress(ValueError):
                if opening.start() >= end:
                    value, end = read_json(text, opening.start())
                    action = storable(value) if self._is_action(value, end - opening.start() == len(text)) else action
        if action is None and self._only_field:
            return {self._only_field: parse_unquoted(text, self._fields.get(self._only_field, {}))}
        return action

    def _is_action(self, value: Mapping[str, Any], is_whole_turn: bool) -> bool:
        if self._only_field:  # the text may be code or prose that merely holds an object
            return self._only_field in value and (is_whole_turn or value.keys() <= self._fields.keys())
        return is_whole_turn or not self._fields.keys().isdisjoint(value)


def observation_content(observation: Mapping[str, Any]) -> Content:
    """What the model reads of an observation: images and a lone text field as they are, and otherwise JSON.

    Metadata is not shown, since it may hold the answer.
    """
    shown = {name: value for name, value in observation.items() if name != "metadata" and value is not None}
    bare = list(map(_bare, shown.values()))
    if None not in bare and sum(isinstance(each, str) for each in bare) <= 1:
        return joined(each for each in bare if each is not None)
    return json_content(shown, in_strings=True)


def _bare(value: Any) -> Content | None:
    """A field that needs no JSON: text, an image, or a list of parts that has an image."""
    if isinstance(value, str):
        return [{"type": "image", "image": value}] if is_image_text(value) else value
    return content if isinstance(content := given_content(value), list) else None
