"""Checks the images that environments and agents give, away from the event loops on which episodes run."""

import asyncio
import base64
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from chatflow.data.image_values import embedded_file, is_embedded, is_pil_image
from chatflow.data.images import ImageRef
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Tokenizer

_THREADS = 4  # Pillow's codecs release the GIL
_LOCKS = 64
_WEB_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}


class UnusableImage(Exception):
    """An image cannot be given to the model. The message can follow "cannot be used:"."""


class ImageReader:
    """The checker of the images that one replica's episodes give, which turns them into `ImageRef`s.

    For as long as any episode holds an image's reference, an equal image gets the same one, and is only hashed.
    """

    def __init__(self, tokenizer: Tokenizer, max_pixels: int) -> None:
        self._tokenizer, self._max_pixels = tokenizer, max_pixels
        self._threads = ThreadPoolExecutor(_THREADS, "chatflow-images")
        self._known: WeakValueDictionary[bytes, ImageRef] = WeakValueDictionary()
        self._locks = [threading.Lock() for _ in range(_LOCKS)]  # by key, so that equal images wait for the first
        self._copying = threading.Lock()  # episodes may share a PIL image, which loads its file when it is first used

    async def read(self, given: Any, own: Sequence[ImageRef] = ()) -> ImageRef:
        """Checks a PIL image, a file's bytes or base64, or a data URL. Raises `UnusableImage`.

        A PIL image with the same pixels as one of `own`, the images of the episode's row, gets that one's reference.
        """
        if why := self._tokenizer.why_no_images:
            raise UnusableImage(f"the model reads no images, because {why}")
        if isinstance(given, ImageRef):
            return given
        return await asyncio.wrap_future(self._threads.submit(self._read, given, own))

    async def data_url(self, image: ImageRef) -> str:
        """The image as any API takes it. Its own file is kept if that is a PNG, a JPEG or a GIF."""
        return await asyncio.wrap_future(self._threads.submit(self._data_url, image))

    def _read(self, given: Any, own: Sequence[ImageRef]) -> ImageRef:
        from chatflow.data.image_decoding import BadImage  # with Pillow, which a run on text need not load
        from chatflow.data.image_files import inline_image
        from chatflow.data.lazy_images import LazyImage

        unread: ImageRef | None = given.unread if isinstance(given, LazyImage) else None
        if unread:
            return unread
        try:
            if is_pil_image(given):
                image = self._as_seen(given)
                pixels = image.tobytes()
                same = (each for each in own if (each.width, each.height) == image.size)
                if found := next((each for each in same if each.open().tobytes() == pixels), None):
                    return found
                return self._once(_key(f"{image.size}", pixels), lambda: inline_image(image, self._max_pixels))
            if isinstance(given, bytes | bytearray):
                return self._once(_key("file", given), lambda: inline_image(given, self._max_pixels))
            return self._once(_text_key(given), lambda: inline_image(_file_in(given), self._max_pixels))
        except (BadImage, Refused) as error:
            raise UnusableImage(str(error)) from None

    def _as_seen(self, given: Any) -> Any:
        from chatflow.data.image_decoding import as_seen, check_pixels

        check_pixels(given.width, given.height, self._max_pixels)
        try:
            with self._copying:
                return as_seen(given)
        except Exception as error:  # Pillow's decoders raise many kinds
            raise UnusableImage(f"it is damaged, cut short or closed ({error}); replace it") from None

    def _once(self, key: bytes, make: Callable[[], ImageRef]) -> ImageRef:
        """The image with this key, which `make` makes only if no episode holds it yet."""
        with self._locks[key[-1] % _LOCKS]:
            if (image := self._known.get(key)) is None:
                self._tokenizer.image_tokens(image := make())  # which refuses a shape that the processor cannot take
                self._known[key] = image
            return image

    def _data_url(self, image: ImageRef) -> str:
        from chatflow.data.image_files import as_png

        data = image.read()
        kind = next((name for start, name in _WEB_FORMATS.items() if data.startswith(start)), None)
        url = f"data:image/{kind or 'png'};base64,{base64.b64encode(data if kind else as_png(image.open())).decode()}"
        if kind:
            self._known.setdefault(_text_key(url), image)
        return url


def _key(kind: str, data: bytes | bytearray) -> bytes:
    return kind.encode() + xxhash.xxh3_128_digest(data)


def _text_key(text: Any) -> bytes:
    """The key of an image in base64, which is the same with and without the head of a data URL."""
    if text is None:
        raise UnusableImage('its part holds none; write {"type": "image", "image": a PIL image}')
    if not isinstance(text, str):
        raise UnusableImage(f"it is of the type {type(text).__name__}; give a PIL image, its file's bytes or base64")
    start = text.find(";base64,", 0, 256)
    return _key("text", text[start + len(";base64,") if start >= 0 else 0 :].encode(errors="replace"))


def _file_in(text: str) -> bytes:
    """The file that a text embeds. No URL is fetched and no path is read, since the model may have chosen it."""
    if not is_embedded(text):
        raise UnusableImage(
            "it is neither a data URL nor the base64 of a PNG, JPEG, GIF or WebP file, and an episode fetches no URL "
            "and reads no path; give the image itself"
        )
    if not isinstance(data := embedded_file(text), bytes):
        raise UnusableImage(data.why)
    return data
