"""The content of a message in an episode: text, or a list of parts if it has an image."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from chatflow.data.images import text_part

Part = dict[str, Any]
Content = str | list[Part]
"""A list has at least one `{"type": "image", "image": ...}`, and no text that is empty or that follows other text."""


def image_parts(content: Content) -> list[Part]:
    return [] if isinstance(content, str) else [part for part in content if part["type"] == "image"]


def joined(contents: Iterable[Content], separator: str = "") -> Content:
    """The contents one after another. The `separator` stands between two texts, and never beside an image."""
    parts = [part for each in contents for part in ([text_part(each)] if isinstance(each, str) else each)]
    merged: list[Part] = []
    for is_image, run in groupby(parts, lambda part: part["type"] == "image"):
        if is_image:
            merged += run
        elif text := separator.join(part["text"] for part in run):
            merged.append(text_part(text))
    return merged if image_parts(merged) else "".join(part["text"] for part in merged)


def appended(prompt: Any, added: Content) -> Any:
    """The prompt with more at its end, or at the end of its last message. An image makes a text prompt a chat."""
    if isinstance(prompt, str):
        return prompt + added if isinstance(added, str) else [{"role": "user", "content": joined([prompt, added])}]
    content = prompt[-1].get("content") or ""
    if isinstance(content, str):
        content = joined([content, added])
    else:
        content = [*content, *([text_part(added)] if isinstance(added, str) else added)]
    return [*prompt[:-1], {**prompt[-1], "content": content}]


def outlined(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message for a chat's outline (see `ChatEncoder`), with a dot in place of its text.

    Its images stay, since some templates number them.
    """
    return {**message, "content": joined([image_parts(message["content"]), "."])}


def valid_text(text: str) -> str:
    """Replaces lone surrogates, which a model can write in JSON and which tokenizers reject."""
    return text.encode(errors="replace").decode()
