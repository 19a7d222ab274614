"""Finds the text and the images in what environments, tools and servers give. It decodes nothing."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from chatflow.data.image_values import IMAGE_PARTS, held_image, is_embedded, is_pil_image
from chatflow.envs.content import Content, Part, joined

_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_KEYS = {"type", "image", "image_url", "file_id", "detail", "source", "data", "mimeType", "annotations", "meta"}
_HERE = uuid.uuid4().hex  # stands for an image in JSON text, and no text can guess it
_PART_IN_JSON = re.compile(r'"type": "(image|image_url|input_image|resource)"')


def image_content(value: Any) -> list[Part] | None:
    """The content that is just this image, if `value` is a PIL image or an image's part in any API's form.

    The part's `image` is whatever was given: a PIL image, bytes, base64, something unusable such as a URL, or None.
    """
    if is_pil_image(value):
        return [{"type": "image", "image": value}]
    if not isinstance(part := _as_mapping(value), Mapping) or not isinstance(kind := part.get("type"), str):
        return None
    inner = part.get("resource")
    if kind == "resource" and isinstance(inner, Mapping) and str(inner.get("mimeType")).startswith("image/"):
        return [{"type": "image", "image": inner["blob"]}] if inner.get("blob") else None
    return [{"type": "image", "image": held_image(part)}] if kind in IMAGE_PARTS else None


def given_content(value: Any, separator: str = "\n") -> Content | None:
    """Text, an image, a part or a list of those, as content. None if it is anything else."""
    contents = list(map(_one_content, value if isinstance(value, list | tuple) else [value]))
    return None if None in contents else joined((each for each in contents if each is not None), separator)


def server_content(parts: Sequence[Any]) -> Content:
    """A list of content blocks. One that is neither text nor an image, such as audio, is only named."""

    def text(part: Any) -> str:
        if not isinstance(part, Mapping):
            return str(part)
        inner = part["resource"] if isinstance(part.get("resource"), Mapping) else part
        return str(inner["text"]) if inner.get("text") is not None else f"[{part.get('type', 'content')}]"

    return joined((image_content(part) or text(part) for part in parts), "\n")


def result_content(result: Any) -> Content:
    """A tool's result: text as it is, images with any text beside them as parts, and anything else as JSON."""
    if isinstance(result, str):
        return result
    if any(map(_is_result_image, result if isinstance(result, list | tuple) else [result])):
        return given_content(result) or json_content(result)
    text = json.dumps(result, ensure_ascii=False, default=lambda each: _HERE if image_content(each) else str(each))
    return json_content(result) if _HERE in text or _PART_IN_JSON.search(text) else text


def json_content(value: Any, in_strings: bool = False) -> Content:
    """JSON, with each image standing where its value would. `in_strings`, a data URL or a file's base64 is one too."""
    images: list[Content] = []

    def marked(each: Any) -> Any:
        if _is_result_image(each) or (in_strings and is_image_text(each)):
            images.append(image_content(each) or [{"type": "image", "image": each}])
            return _HERE
        if isinstance(each, dict):
            return {key: marked(inner) for key, inner in each.items()}
        return list(map(marked, each)) if isinstance(each, list | tuple) else each

    texts = json.dumps(marked(value), ensure_ascii=False, default=str).split(f'"{_HERE}"')
    return joined(each for pair in zip(texts, [*images, ""], strict=True) for each in pair)


def is_image_text(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return value[:11].lower() == "data:image/" if value[:5].lower() == "data:" else is_embedded(value)


def _is_result_image(value: Any) -> bool:
    """A search's hit such as `{"type": "image", "url": ...}` is data. A part has pixels, or only a part's keys."""
    if not (found := image_content(value)):
        return False
    if is_pil_image(held := found[0]["image"]) or is_embedded(held):
        return True
    return held is not None and _as_mapping(value).keys() <= _PART_KEYS


def _one_content(value: Any) -> Content | None:
    if isinstance(value, str):
        return value
    if isinstance(part := _as_mapping(value), Mapping) and part.get("type") in _TEXT_PARTS:
        return text if isinstance(text := part.get("text"), str) else None
    return image_content(value)


def _as_mapping(value: Any) -> Any:
    """The mcp package's blocks are pydantic models."""
    is_block = type(value).__module__.startswith("mcp.") and hasattr(value, "model_dump")
    return value.model_dump(mode="json") if is_block else value
