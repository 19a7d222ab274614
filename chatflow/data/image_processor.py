"""A model's own image processor, on its Pillow backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from chatflow.data.images import ImageRef

if TYPE_CHECKING:
    from torch import Tensor


class ImageProcessor:
    """Turns an image into the inputs of a vision tower."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf

    @classmethod
    def load(cls, folder: str, kwargs: Mapping[str, Any]) -> Self:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return cls(AutoImageProcessor.from_pretrained(folder, backend="pil", **kwargs))

    def inputs(self, image: ImageRef) -> "dict[str, Tensor]":
        return dict(self.hf([[image.open()]], return_tensors="pt"))

    def grid(self, image: ImageRef) -> tuple[int, int]:
        """The rows and columns of an image's tokens in a Qwen model, from its size alone."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, limits = self.hf.patch_size * self.hf.merge_size, self.hf.size
        height, width = smart_resize(image.height, image.width, side, limits.shortest_edge, limits.longest_edge)
        return height // side, width // side
