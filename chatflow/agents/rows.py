"""The copy of a row of the data that an agent gets, with images that it can send as they are."""

import copy
from collections.abc import Mapping
from typing import Any

from chatflow.data.images import ImageRef, image_of, images_within
from chatflow.envs.image_reader import ImageReader


async def agents_row(row: Mapping[str, Any], reader: ImageReader) -> dict[str, Any]:
    """Copies a row. An image in a message becomes OpenAI's `image_url` part, and any other a data URL."""
    urls = {image: await reader.data_url(image) for image in images_within(dict(row))}

    def sendable(value: Any) -> Any:
        if isinstance(value, ImageRef):
            return urls[value]
        if type(value) in (list, tuple):
            return type(value)(map(sendable, value))
        if type(value) is not dict:
            return value
        if (image := image_of(value)) and value.get("type") == "image":
            return {"type": "image_url", "image_url": {"url": urls[image]}}
        return {key: sendable(each) for key, each in value.items()}

    return copy.deepcopy({name: sendable(value) if urls else value for name, value in row.items()})
