"""Decodes an image's file as a person sees it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, UnidentifiedImageError

from chatflow.config.schema import MOST_IMAGE_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # of Pillow's others, EPS would start a program
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF's orientation. `ImageOps.exif_transpose` also writes the tags again, and fails on some cameras' tags."""
_SIDEWAYS = (5, 6, 7, 8)


class BadImage(ValueError):
    """An image cannot be used. The message says why, and its reader adds where the image came from."""


def decode(data: bytes, at_least: int | None = None) -> Image.Image:
    """A file's first frame in RGB. Given `at_least`, a JPEG is decoded faster, at a size whose sides are no less."""
    with _opened(data, MOST_IMAGE_PIXELS) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        return as_seen(image)


def checked_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and height that `decode` gives. The whole file is decoded, since only that shows it to be whole."""
    with _opened(data, max_pixels) as image:
        width, height = image.size
        image.draft(None, (1, 1))
        image.load()
        # A TIFF has its upright size from the start, and loses its tag as it loads.
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def is_image(data: bytes) -> bool:
    """Whether the bytes begin as an image's file does."""
    Image.init()
    return any(accept and accept(data[:16]) is True for _, accept in filter(None, map(Image.OPEN.get, FORMATS)))


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        remedy = "scale it down" + (", or raise the limit" if width * height <= MOST_IMAGE_PIXELS else "")
        raise BadImage(f"it has {width:,} × {height:,} pixels, over data.max_image_pixels ({max_pixels:,}); {remedy}")
    if not width * height:
        raise BadImage("it has no pixels")


def as_seen(image: Image.Image) -> Image.Image:
    """A copy in RGB: upright, with 8 bits a channel, and on white where it is transparent."""
    image.load()
    turn = _TO_UPRIGHT.get(_orientation(image))
    if image.mode.startswith("I"):  # `convert` would clip 16 bits, and not scale them
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    elif image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda value: value * 255 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image = image if turn is None else image.transpose(turn)
    image.info = {}  # or whoever reads the orientation would turn it again
    return image


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows an image with damaged tags as it is stored
        return 1
    return orientation if isinstance(orientation, int) else 1


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """The file with only its header read. Whatever goes wrong in the block is a `BadImage`."""
    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            check_pixels(*image.size, max_pixels)
            yield image
    except (BadImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImage(_why_unknown(data)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"it has more pixels than data.max_image_pixels ({max_pixels:,}); scale it down") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"it is damaged or cut short ({error}); replace it") from None


def _why_unknown(data: bytes) -> str:
    if not data:
        return "it is empty; replace it"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
        return "it is in the HEIC format, which cannot be read; convert it to JPEG, as with heif-convert"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the image with git lfs pull"
    if is_image(data):
        return "it is damaged or cut short; replace it"
    return f"it cannot be read as an image; save it as one of {', '.join(FORMATS)}"
