"""Puts a row's images into its conversation: into empty parts, in place of tags, or before the user's first words."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from chatflow.data.formats import DualRow
from chatflow.data.images import OPEN_SLOT, ImageSlot, image_part, parts_of, text_part
from chatflow.data.messages import as_answer, as_chat
from chatflow.data.values import BadRow, DataRow, Message, Messages

IMAGE_TAG = "<image>"
"""What stands for an image in the text of a row for verl or LLaMA-Factory."""
_ANSWERS = ("completion", "chosen", "rejected")


def open_places(row: DataRow, by_tags: bool) -> int:
    """How many empty parts wait for an image in the row's conversation. With `by_tags`, each `IMAGE_TAG` counts too."""
    return max(_count(each, by_tags) for each in _readings(row))


def place(row: DataRow, slots: Sequence[ImageSlot], *, are_named: bool, by_tags: bool) -> None:
    """Puts `slots` into `row`. If it says where they go (`are_named`), it must have as many `open_places`."""
    for each in (row, *([row.example] if isinstance(row, DualRow) else [])):
        prompt, left = as_chat(each["prompt"]), iter(slots)
        each["prompt"] = _filled(prompt, left, by_tags) if are_named else _with_images_first(prompt, slots)
        rest = list(left)
        for name in _answers(each):
            each[name] = _filled(as_answer(each[name]), iter(rest), by_tags)
    if isinstance(row, DualRow) and not _slots_in(row["prompt"]) and (first := _slots_in(row.example["prompt"])):
        row["prompt"] = _with_images_first(row["prompt"], first)  # a prompt that repeats the conversation's text


def placed_slots(row: DataRow) -> list[ImageSlot]:
    """The slots in the row's conversation, in order."""
    return max(map(_slots_in, _readings(row)), key=len)


def make_chat(row: DataRow) -> None:
    """Turns a row's text prompt, and its answers, into messages."""
    if isinstance(row["prompt"], str):
        row.update({name: as_answer(row[name]) for name in _answers(row)}, prompt=as_chat(row["prompt"]))


def _answers(row: DataRow) -> list[str]:
    is_pair = row.get("chosen") is not None and row.get("rejected") is not None
    return [name for name in _ANSWERS[: 3 if is_pair else 1] if row.get(name) is not None]


def _readings(row: DataRow) -> list[Messages]:
    """Each whole conversation that a flow can make of a row."""
    rows = [row, row.example] if isinstance(row, DualRow) else [row]
    return [
        as_chat(each["prompt"]) + answer
        for each in rows
        for answer in [as_answer(each[name]) for name in _answers(each)] or [[]]
    ]


def _pieces(message: Message, by_tags: bool) -> list[dict[str, Any]]:
    content = message["content"]
    if not by_tags or message["role"] == "assistant" or not isinstance(content, str):
        return parts_of(content)
    pieces = filter(None, re.split(f"({IMAGE_TAG})", content))
    return [image_part(OPEN_SLOT) if piece == IMAGE_TAG else text_part(piece) for piece in pieces]


def _count(messages: Messages, by_tags: bool) -> int:
    """How many places wait for an image."""
    return sum(part.get("image") == OPEN_SLOT for message in messages for part in _pieces(message, by_tags))


def _slots_in(messages: Messages) -> list[ImageSlot]:
    return [part["image"] for message in messages for part in parts_of(message["content"]) if "image" in part]


def _filled(messages: Messages, slots: Iterator[ImageSlot], by_tags: bool) -> Messages:
    def fill(part: dict[str, Any]) -> dict[str, Any]:
        return image_part(next(slots)) if part.get("image") == OPEN_SLOT else part

    return [
        each | {"content": list(map(fill, _pieces(each, by_tags)))} if _count([each], by_tags) else each
        for each in messages
    ]


def _with_images_first(prompt: Messages, slots: Sequence[ImageSlot]) -> Messages:
    """As in TRL, images without a place of their own open the user's first message."""
    at = next((at for at, message in enumerate(prompt) if message["role"] == "user"), None)
    if at is None:
        raise BadRow("the prompt has no message of the user, to which its images could go; add one")
    content = [*map(image_part, slots), *parts_of(prompt[at]["content"])]
    return [*prompt[:at], prompt[at] | {"content": content}, *prompt[at + 1 :]]
