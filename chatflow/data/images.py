"""`ImageRef`, which stands for an image wherever rows and messages go."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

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
    """Of the file's bytes: 32 hexadecimal digits."""
    width: int
    height: int
    """As a person sees it, after any rotation by EXIF."""
    source: ImageSource = field(compare=False, repr=False)

    def open(self) -> "Image":
        """The image in RGB, as a person sees it."""
        from chatflow.data.image_files import decode  # with Pillow, which a run on text need not load

        return decode(self.source.read())


def image_of(part: Any) -> ImageRef | None:
    """The image of a part of a message's content, if it is one."""
    image = part.get("image") if isinstance(part, Mapping) else None
    return image if isinstance(image, ImageRef) else None


def images_in(prompt: Any) -> Iterator[ImageRef]:
    """The images of a list of messages, in order. Text has none."""
    for message in prompt if isinstance(prompt, list | tuple) else ():
        content = message.get("content")
        yield from filter(None, map(image_of, content if isinstance(content, list | tuple) else ()))
