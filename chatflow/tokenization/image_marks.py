"""Writes an image into text as a mark, so that whatever searches, cuts or joins a chat's text carries its images along.

A mark holds the image's digest and size, which is enough to count its tokens. No user's text can guess one, and none
leaves the process that made it.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from chatflow.data.image_values import IMAGE_PARTS
from chatflow.data.images import ImageRef, image_of, image_part, images_in, text_of, text_part
from chatflow.records.errors import Refused

_Message = Mapping[str, Any]
_Messages = Sequence[_Message]

OPENING = f"\ufdd4{uuid.uuid4().hex[:16]}"  # after a noncharacter
IMAGE_MARK = re.compile(f"{OPENING}([0-9a-f]{{32}}):([0-9]+)x([0-9]+)\ufdd5")
"""Its groups are the digest, the width and the height."""
_WHOLE_MARK = re.compile(f"({OPENING}[0-9a-f]{{32}}:[0-9]+x[0-9]+\ufdd5)")
_HIDDEN = "\ufdd6"
_MEDIA_TYPES = (*IMAGE_PARTS, "video")


def mark_of(image: ImageRef) -> str:
    return f"{OPENING}{image.digest}:{image.width}x{image.height}\ufdd5"


def are_text(messages: _Messages) -> bool:
    """Whether no message has parts or marks. Every row of a dataset is asked this, so it is a plain loop."""
    for message in messages:  # noqa: SIM110
        if type(content := message.get("content")) is not str or OPENING in content:
            return False
    return True


def marked(messages: _Messages) -> _Messages:
    """The messages with text as the content of each that has images."""
    if are_text(messages):
        return messages
    return [{**m, "content": "".join(map(_as_text, m["content"]))} if _has_images(m) else m for m in messages]


def unmarked(messages: _Messages, images: Iterable[ImageRef]) -> list[dict[str, Any]]:
    """The reverse of `marked`, for messages whose marks are of these `images`."""
    by_mark = {mark_of(image): image for image in images}
    return [dict(_in_parts(m, lambda mark: image_part(by_mark[mark]))) for m in messages]


def without_images(messages: _Messages) -> _Messages:
    return [{**m, "content": text_of(m["content"])} if _has_images(m) else m for m in messages]


def without_first(content: Any, characters: int) -> Any:
    """A message's content without so many of the first characters of its text. All its images stay."""
    if isinstance(content, str):
        return content[characters:]
    parts = []
    for part in content:
        text = part.get("text") or ""
        if image_of(part) or text[characters:]:
            parts.append(part if image_of(part) else {**part, "text": text[characters:]})
        characters = max(characters - len(text), 0)
    return parts


def outside_marks(text: str, gaps: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """These ranges of characters, narrowed so that none has a part of a mark."""
    if OPENING not in text:
        return list(gaps)
    marks, narrowed = [mark.span() for mark in IMAGE_MARK.finditer(text)], []
    for start, stop in gaps:
        start = next((last for first, last in marks if first < start < last), start)
        stop = next((first for first, last in marks if first < stop < last), stop)
        narrowed += [(start, stop)] if start < stop else []
    return narrowed


def has_marks(messages: _Messages) -> bool:
    return any(isinstance(message.get("content"), str) and OPENING in message["content"] for message in messages)


def render_marks(render: Callable[[_Messages, Any], str], messages: _Messages, tools: Any, token: str) -> str:
    """Renders marked messages. The template gets parts, and a mark replaces the `token` that it writes for each."""
    hidden = token[0] + _HIDDEN + token[1:]  # where the text spells it
    shown = [_in_parts(message, lambda _: {"type": "image"}) for message in _replaced(messages, token, hidden)]
    first, *rest = render(shown, _replaced(tools, token, hidden)).split(token)
    contents = (message["content"] for message in messages if has_marks([message]))
    marks = [mark for content in contents for mark in _WHOLE_MARK.findall(content)]
    if len(rest) != len(marks):
        roles = ", ".join(dict.fromkeys(f'"{m["role"]}"' for m in messages if has_marks([m])))
        raise Refused(
            f"the chat template writes {token} {len(rest)} times for the {len(marks)} images in messages with the role "
            f"{roles}; put each image into a message of the user"
        )
    return "".join([first, *(mark + text for mark, text in zip(marks, rest, strict=True))]).replace(hidden, token)


def _has_images(message: _Message) -> bool:
    if not isinstance(parts := message.get("content"), list | tuple):
        return False
    for part in parts:
        if isinstance(part, Mapping) and part.get("type") in _MEDIA_TYPES and not image_of(part):
            raise Refused(
                f'a message has a part of the type "{part["type"]}" without an image that this model can read; take '
                'a part from a row\'s prompt, or write {"type": "image", "image": a PIL image}'
            )
    return any(images_in([message]))


def _as_text(part: Any) -> str:
    if image := image_of(part):
        return mark_of(image)
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise Refused(f'beside an image, a message has the part {part!r:.80}; write {{"type": "text", "text": ...}}')
    return text


def _in_parts(message: _Message, part_of: Callable[[str], dict[str, Any]]) -> _Message:
    if not has_marks([message]):
        return message
    pieces = enumerate(_WHOLE_MARK.split(message["content"]))
    parts = [part_of(piece) if at % 2 else text_part(piece) for at, piece in pieces if piece]
    return {**message, "content": parts}


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, Mapping):
        return {_replaced(key, old, new): _replaced(each, old, new) for key, each in value.items()}
    return [_replaced(each, old, new) for each in value] if isinstance(value, list | tuple) else value
