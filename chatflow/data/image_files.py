"""Makes the reference to an image that a program holds."""

import io
from typing import Any

from PIL import Image

from chatflow.config.schema import DEFAULT_IMAGE_PIXELS
from chatflow.data.image_decoding import BadImage, as_seen, check_pixels, checked_size
from chatflow.data.images import ImageRef, InlineBytes, digest_of


def inline_image(value: Any, max_pixels: int = DEFAULT_IMAGE_PIXELS) -> ImageRef:
    """The reference to an image that a user's code has made: a PIL image, or a file's bytes. Raises `BadImage`."""
    if not isinstance(value, Image.Image):
        data = bytes(value)
        return ImageRef(digest_of(data), *checked_size(data, max_pixels), InlineBytes(data))
    check_pixels(*value.size, max_pixels)
    data = as_png(value)
    with Image.open(io.BytesIO(data)) as upright:
        return ImageRef(digest_of(data), *upright.size, InlineBytes(data))


def as_png(image: Image.Image) -> bytes:
    """A file that loses nothing of the image as a person sees it."""
    try:
        as_seen(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    except Exception as error:  # an image that Pillow has opened is decoded only here
        raise BadImage(f"it is damaged, cut short or closed ({error}); replace it") from None
    return file.getvalue()
