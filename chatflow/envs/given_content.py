"""Finds the text and the images in what environments, tools and servers give. It decodes nothing."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from chatflow.data.image_values import held_image, is_embedded, is_image_part, is_pil_image
from chatflow.envs.content import Content, Part, joined

_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_KEYS = {"type", "image", "image_url", "file_id", "detail", "source", "data", "mimeType", "annotations", "_meta"}
_IMAGE_MARKER = uuid.uuid4().hex  # stands for an image in JSON text, and no text can guess it
_PART_IN_JSON = re.compile(r'"type": "(image|image_url|input_image|resource)"')


def image_content(value: Any) -> list[Part] | None:
    """The content that is just this image, if `value` is a PIL image or an image's part in any API's form.

    The part's `image` is whatever was given: a PIL image, bytes, base64, something unusable such as a URL, or None.
    """
    if is_pil_image(value):
        return [{"type": "image", "image": value}]
    if is_image_part(part := _as_mapping(value)):
        return [{"type": "image", "image": held_image(part)}]
    resource = part.get("resource") if isinstance(part, Mapping) and part.get("type") == "resource" else None  # MCP's
    if isinstance(resource, Mapping) and str(resource.get("mimeType")).startswith("image/") and resource.get("blob"):
        return [{"type": "image", "image": resource["blob"]}]
    return None


def given_content(value: Any, separator: str = "\n") -> Content | None:
    """Text, an image, a part or a list of those, as content. None if it is anything else."""
    contents = list(map(_one_content, value if isinstance(value, list | tuple) else [value]))
    return None if None in contents else joined((each for each in contents if each is not None), separator)


def server_content(parts: Sequence[Any]) -> Content:
    """A server's list of content blocks, as content. A block such as audio is only named, as `[audio]`."""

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
    text = json.dumps(
        result, ensure_ascii=False, default=lambda each: _IMAGE_MARKER if image_content(each) else str(each)
    )
    return json_content(result) if _IMAGE_MARKER in text or _PART_IN_JSON.search(text) else text


def json_content(value: Any, in_strings: bool = False) -> Content:
    """`value` as JSON text, with each image as a part where its value would stand.

    With `in_strings`, a string that is a data URL or a file's base64 counts as an image too.
    """
    images: list[Content] = []

    def marked(each: Any) -> Any:
        if _is_result_image(each) or (in_strings and is_image_text(each)):
            images.append(image_content(each) or [{"type": "image", "image": each}])
            return _IMAGE_MARKER
        if isinstance(each, dict):
            return {key: marked(inner) for key, inner in each.items()}
        return list(map(marked, each)) if isinstance(each, list | tuple) else each

    texts = json.dumps(marked(value), ensure_ascii=False, default=str).split(f'"{_IMAGE_MARKER}"')
    return joined(each for pair in zip(texts, [*images, ""], strict=True) for each in pair)


def is_image_text(value: Any) -> bool:
    """Whether this is a string that holds an image's file: a data URL, or bare base64."""
    if not isinstance(value, str):
        return False
    return value[:11].lower() == "data:image/" if value[:5].lower() == "data:" else is_embedded(value)


def _is_result_image(value: Any) -> bool:
    """Whether a tool returned this as an image: it has pixels, or only the keys that an image's part has.

    A search's hit such as `{"type": "image", "url": ...}` is data.
    """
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
    """Converts a block of the mcp package, which is a pydantic model, to a dict. Other values stay as they are."""
    is_block = type(value).__module__.startswith(("mcp.", "mcp_types.")) and hasattr(value, "model_dump")
    return value.model_dump(mode="json", by_alias=True) if is_block else value
