"""A file is read as a person sees it, or refused with the cause."""

import copy
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from chatflow.data.image_decoding import BadImage
from chatflow.data.image_files import inline_image
from chatflow.data.images import ImageRef, InlineBytes
from chatflow.data.lazy_images import LazyImage
from tests.data.pictures import encoded, noise

UPRIGHT = np.kron(np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8), np.ones((16, 16, 1), np.uint8))
AS_STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).transpose(1, 0, 2),
    8: lambda pixels: np.rot90(pixels, -1),
}


def seen(data):
    image = (ref := inline_image(data)).open()
    assert (image.mode, image.size, image.info) == ("RGB", (ref.width, ref.height), {})
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(kind):
    for orientation, stored in AS_STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        options = {"quality": 100, "subsampling": 0} if kind in ("JPEG", "MPO") else {"lossless": True}
        options |= {"save_all": True, "append_images": [noise(1)]} if kind == "MPO" else {}
        data = encoded(Image.fromarray(stored(UPRIGHT)), kind, exif=exif, **options)
        assert np.abs(seen(data) - UPRIGHT).max() <= 3, orientation


def palette(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.info = info
    return image


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (palette(), "PNG", (10, 200, 30)),
        (palette(transparency=1), "PNG", (255, 255, 255)),
        (palette(transparency=1), "GIF", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 51)), "PNG", (255, 204, 204)),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", (204, 204, 204)),
        (Image.new("1", (4, 4), 1), "BMP", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 100 * 257, ">u2")), "TIFF", (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "TIFF", (51, 51, 51)),
    ],
)
def test_every_mode_has_its_colour(image, kind, colour):
    assert (seen(encoded(image, kind)) == colour).all()
    assert (np.asarray(inline_image(image).open()) == colour).all()


def header_only(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((encoded(noise(0, 64, 64), kind)[:-900], "damaged or cut short") for kind in ("JPEG", "PNG", "WEBP", "GIF")),
        (b"", "it is empty"),
        (b"<html>404</html>", "cannot be read as an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "cannot be read as an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC .* convert it to JPEG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (header_only(9000, 8000), r"9,000 × 8,000 pixels, over data.max_image_pixels \(64,000,000\)"),
        (header_only(60_000, 60_000), "more pixels than data.max_image_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(data, message):
    with pytest.raises(BadImage, match=message):
        inline_image(data)


def test_the_limit_on_pixels_is_exact():
    for value in (noise(0), encoded(noise(0))):
        assert inline_image(value, 96).width == 12
        with pytest.raises(BadImage, match="12 × 8 pixels"):
            inline_image(value, 95)


def test_a_lazy_image_reads_nothing_until_its_pixels_are_used():
    ref = inline_image(noise(0))
    unreadable = LazyImage(ImageRef(ref.digest, 12, 8, InlineBytes(b"")))
    assert pickle.loads(pickle.dumps(copy.deepcopy(unreadable))).size == (12, 8)
    for use in (
        np.asarray,
        encoded,
        lambda image: image.convert("L").tobytes(),
        lambda image: image.resize((3, 3)).tobytes(),
        lambda image: image.crop((1, 1, 4, 4)).tobytes(),
        lambda image: image.getpixel((2, 3)),
        lambda image: image.histogram(),
        lambda image: (image.thumbnail((6, 6)), pickle.loads(pickle.dumps(image)).tobytes()),
        lambda image: (image.paste((1, 2, 3), (0, 0, 4, 4)), copy.deepcopy(image).tobytes()),
    ):
        assert np.array_equal(*(np.array(use(image), object) for image in (LazyImage(ref), noise(0))))
    assert LazyImage(ref) == noise(0) == LazyImage(ref) != noise(1)
