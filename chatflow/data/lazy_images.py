"""Gives a user's code PIL images, which are decoded only once their pixels are used."""

from typing import TYPE_CHECKING, Any

from PIL import Image

from chatflow.data.images import ImageRef, replacing

if TYPE_CHECKING:
    from PIL.Image import core


class LazyImage(Image.Image):
    """An image in RGB that has its size from the start, as one from `Image.open` has."""

    def __init__(self, ref: ImageRef) -> None:
        super().__init__()
        self._mode, self._size = "RGB", (ref.width, ref.height)
        self._unread: ImageRef | None = ref

    def load(self) -> "core.PixelAccess | None":
        if ref := self._unread:
            self.im, self._unread = ref.open().im, None
        return super().load()

    def __eq__(self, other: object) -> bool:
        """Pillow takes images of two classes for different."""
        return self.copy() == other.copy() if isinstance(other, Image.Image) else NotImplemented

    def __reduce__(self) -> Any:
        """Until it is decoded, it is copied and sent without its pixels."""
        return (LazyImage, (self._unread,)) if self._unread else (Image.Image, (), self.__getstate__())


def with_pil_images(value: Any) -> Any:
    """A copy of `value` with a PIL image in place of each `ImageRef`."""
    return replacing(value, ImageRef, LazyImage)
