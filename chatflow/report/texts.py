"""Writes prompts and messages as text of a bounded length."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from chatflow.report.images import referenced_digest

LETTERS = 2400
LEAST_LETTERS = 200  # of one turn or reason
_LABEL_LETTERS = 80


class MessageParts(NamedTuple):
    """What a message says, and who says it."""

    speaker: str
    asides: list[str]  # its reasoning, and whatever else it has under keys of its own
    content: str
    calls: list[Any]


def message_parts(message: Mapping[str, Any]) -> MessageParts:
    known, calls = ("role", "name", "content", "tool_calls", "tool_call_id"), message.get("tool_calls")
    calls = calls if isinstance(calls, list) else []
    return MessageParts(
        label(" ".join(str(message[key]) for key in ("role", "name") if message.get(key))),
        [f"{key}: {plain_text(value)}" for key, value in message.items() if value and key not in known],
        plain_text(message.get("content") or ""),
        [call.get("function", call) if isinstance(call, dict) else call for call in calls],
    )


def plain_text(value: Any) -> str:
    """A text, a message or a list of messages."""
    if isinstance(value, list):
        return "\n".join(map(plain_text, value))
    if isinstance(value, dict) and "role" in value:
        speaker, asides, content, calls = message_parts(value)
        lines = [*asides, content, *(f"calls {plain_text(call)}" for call in calls)]
        return f"{speaker}: " + "\n".join(filter(None, lines))
    if referenced_digest(value):
        return "[image]"
    if isinstance(value, dict) and value.keys() == {"type", "text"}:
        return plain_text(value["text"])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shorten(text: str, letters: int = LETTERS) -> str:
    """Keeps both ends, since a question or an answer stands at the end."""
    if len(text) <= letters:
        return text
    return f"{text[: letters // 2]} [… {len(text) - letters:,} more characters …] {text[-letters // 2 :]}"


def label(value: Any) -> str:
    return shorten(str(value), _LABEL_LETTERS)
