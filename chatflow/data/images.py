"""`ImageRef`, which stands for an image wherever rows and messages go."""

import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import xxhash

from chatflow.flow.leaves import find_leaves
from chatflow.records.errors import RunFailed

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageSource(Protocol):
    """Where any worker can read an image's file. It is pickled with its reference."""

    def read(self) -> bytes: ...


@dataclass(frozen=True)
class InlineBytes:
    """An image's file itself, for one that an environment or an agent has made."""

    data: bytes = field(repr=False)

    def read(self) -> bytes:
        return self.data


@dataclass(frozen=True)
class ImageRef:
    """An image that has been checked. Two are equal if their files are, wherever those lie.

    In a message it is the part `{"type": "image", "image": ref}` of a list of content.
    """

    digest: str
    """The hash of the file's bytes: 32 hexadecimal digits."""
    width: int
    height: int
    """As a person sees it, after any rotation by EXIF."""
    source: ImageSource = field(compare=False, repr=False)

    @classmethod
    def of_size(cls, width: int, height: int) -> "ImageRef":
        """A reference without pixels, by which to ask a chat template or a processor what it would write."""
        return cls("0" * 32, width, height, InlineBytes(b""))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ImageRef":
        return self

    def read(self) -> bytes:
        """The image's file. Raises `RunFailed` if that is gone, or is no longer the one that was checked."""
        try:
            data = self.source.read()
        except OSError as error:
            raise RunFailed(
                f"cannot read an image in {self.source} on {socket.gethostname()}: {error.strerror or error}. "
                "Images must stay in place during a run, on storage that every node sees."
            ) from None
        if digest_of(data) != self.digest:
            raise RunFailed(
                f"the image in {self.source} has changed since the job began; undo that, or resume with --allow-changes"
            )
        return data

    def open(self) -> "Image":
        """The image in RGB, as a person sees it."""
        from chatflow.data.image_decoding import decode  # with Pillow, which a run on text need not load

        return decode(self.read())

    def lazy(self) -> "Image":
        """As `open`, but it is decoded only once its pixels are used."""
        from chatflow.data.lazy_images import LazyImage  # with Pillow too

        return LazyImage(self)


@dataclass(frozen=True)
class ImageSlot:
    """Stands for an image in a row that a dataset stores. A row that is fetched has an `ImageRef` in its place."""

    number: int


OPEN_SLOT = ImageSlot(-1)
"""In a part that names no image, until one of the row's is put there."""


IMAGE_NAME = "[image]"
"""What stands for an image where only text can go, such as in a judge's request."""


def digest_of(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(image: ImageRef | ImageSlot) -> dict[str, Any]:
    return {"type": "image", "image": image}


def parts_of(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's content as a list of parts."""
    return content if isinstance(content, list) else [text_part(content)] if content else []


def text_of(content: str | list[dict[str, Any]]) -> str:
    """A message's content without its images."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def is_parts(value: Any) -> bool:
    """Whether this is a list of just what `text_part` and `image_part` make, as opposed to other data."""
    return isinstance(value, list) and bool(value) and all(map(_is_part, value))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict) or len(value) != 2:
        return False
    kind = value.get("type")
    return (kind == "text" and isinstance(value.get("text"), str)) or (kind == "image" and "image" in value)


def naming_images(content: str | list[dict[str, Any]]) -> str:
    """A message's content as text, with `IMAGE_NAME` in the place of each image."""
    return content if isinstance(content, str) else "".join(part.get("text", IMAGE_NAME) for part in content)


def images_within(value: Any) -> list[ImageRef]:
    """The distinct images anywhere in `value`'s lists, tuples and dicts, in order."""
    return list(dict.fromkeys(find_leaves(value, ImageRef)))


def image_of(part: Any) -> ImageRef | None:
    """The image of a part of a message's content, if it is one."""
    image = part.get("image") if isinstance(part, Mapping) else None
    return image if isinstance(image, ImageRef) else None


def images_in(prompt: Any) -> Iterator[ImageRef]:
    """The images of a list of messages, in order. Text has none."""
    for message in prompt if isinstance(prompt, list | tuple) else ():
        content = message.get("content")
        yield from filter(None, map(image_of, content if isinstance(content, list | tuple) else ()))
