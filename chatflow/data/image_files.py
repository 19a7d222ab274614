"""Checks and decodes the files of images."""

import io
from typing import Any

import xxhash
from PIL import Image, ImageOps

from chatflow.data.images import ImageRef, ImageSource, InlineBytes


class BadImage(ValueError):
    """An image cannot be used. The message says why, and its reader adds where the image came from."""


def decode(data: bytes) -> Image.Image:
    """An image's file in RGB, as a person sees it."""
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"it cannot be read as an image: {error}") from None


def checked(data: bytes, source: ImageSource | None = None) -> ImageRef:
    """The reference to an image's file, which has been decoded once. Without a `source` it holds the file."""
    width, height = decode(data).size
    return ImageRef(xxhash.xxh3_128_hexdigest(data), width, height, source or InlineBytes(data))


def inline_image(value: Any) -> ImageRef:
    """The reference to an image that a user's code has made: a PIL image, or a file's bytes."""
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    return checked(value)
