"""Gives a user's code PIL images, which are decoded only once their pixels are used."""

from typing import Any, Generic, Protocol, TypeVar

from PIL import Image


class Unopened(Protocol):
    """An image of a known size, such as an `ImageRef`."""

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    def open(self) -> Image.Image: ...


_Ref = TypeVar("_Ref", bound=Unopened)


class LazyImage(Image.Image, Generic[_Ref]):
    """An image in RGB that has its size from the start, as one from `Image.open` has."""

    def __init__(self, ref: _Ref) -> None:
        super().__init__()
        self._mode, self._size = "RGB", (ref.width, ref.height)
        self.unread: _Ref | None = ref
        """The image, until its pixels are first used."""

    def load(self) -> Any:
        if ref := self.unread:
            self.im, self.unread = ref.open().im, None
        return super().load()

    def __eq__(self, other: object) -> bool:
        """Pillow takes images of two classes for different."""
        return self.copy() == other.copy() if isinstance(other, Image.Image) else NotImplemented

    def __reduce__(self) -> Any:
        """Until it is decoded, it is copied and sent without its pixels."""
        return (LazyImage, (self.unread,)) if self.unread else (Image.Image, (), self.__getstate__())
