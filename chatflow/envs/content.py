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


def naming_images(content: Content) -> str:
    """The content as text, with a name in the place of each image."""
    return content if isinstance(content, str) else "".join(part.get("text", "[image]") for part in content)


def outlined(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message with a stand-in for its text. Its images stay, since some templates number them."""
    return {**message, "content": joined([image_parts(message["content"]), "."])}
