"""Stores the images of a recording as tensors and JSON. It holds their files, so a replay needs no other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chatflow.data.image_tokens import PlacedImage, PlacedImages
from chatflow.data.images import ImageRef, InlineBytes
from chatflow.flow.leaves import replace_leaves

_IMAGE, _PLACED = "$image", "$placed_images"


def storable_images(value: Any, files: dict[str, Any]) -> Any:
    """`value` with plain values for its images, whose files are added to `files` by their digests."""

    def plain(image: ImageRef) -> dict[str, Any]:
        if image.digest not in files:
            files[image.digest] = np.frombuffer(image.read(), np.uint8).copy()
        return {_IMAGE: [image.digest, image.width, image.height]}

    value = replace_leaves(value, PlacedImages, lambda placed: {_PLACED: [(at.image, at.places) for at in placed.each]})
    return replace_leaves(value, ImageRef, plain)


def restored_images(value: Any, files: Mapping[str, Any]) -> Any:
    """Undoes `storable_images`."""
    sources = {digest: InlineBytes(np.asarray(file).tobytes()) for digest, file in files.items()}

    def restored(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(restored, value))
        if not isinstance(value, dict):
            return value
        if value.keys() == {_IMAGE}:
            digest, width, height = value[_IMAGE]
            return ImageRef(digest, width, height, sources[digest])
        if value.keys() == {_PLACED}:
            return PlacedImages(tuple(PlacedImage(restored(image), np.asarray(at)) for image, at in value[_PLACED]))
        return {key: restored(each) for key, each in value.items()}

    return restored(value)
