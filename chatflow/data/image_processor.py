"""A model's own image processor, on its Pillow backend."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from chatflow.data.images import ImageRef
from chatflow.records.errors import Refused, suggest

if TYPE_CHECKING:
    from torch import Tensor


class ImageProcessor:
    """A wrapper around a transformers image processor, `hf`, which turns an image into a vision tower's inputs."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf

    @classmethod
    def load(cls, folder: str, kwargs: Mapping[str, Any]) -> Self:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        hf = AutoImageProcessor.from_pretrained(folder, backend="pil", **kwargs)
        known = list(hf.valid_kwargs.__annotations__)
        if unknown := [name for name in kwargs if name not in known]:  # which transformers would ignore
            name = unknown[0]
            raise Refused(
                f'data.image_processor_kwargs: {type(hf).__name__} has no setting "{name}"; {suggest(name, known)}'
            )
        return cls(hf)

    def inputs(self, image: ImageRef) -> "dict[str, Tensor]":
        return dict(self.hf([[image.open()]], return_tensors="pt"))

    def tiles(self, image: ImageRef) -> tuple[int, int]:
        """The rows and columns of an image's tiles in a SmolVLM, from its size alone. An image left whole has none."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        # The processor's `get_number_of_image_patches` skips a rounding, and so miscounts some shapes.
        hf, sides = self.hf, (image.height, image.width)
        if not hf.do_image_splitting:
            return 0, 0
        if hf.do_resize and hf.size.longest_edge:
            sides = get_resize_output_image_size(np.empty((0, *sides)), hf.size.longest_edge)
        elif hf.do_resize:
            sides = hf.size.height, hf.size.width
        (height, width), tile = sides, hf.max_image_size["longest_edge"]
        along = math.ceil(max(sides) / tile)
        if width >= height:
            rows, columns = math.ceil(int(along * tile / (width / height)) / tile), along
        else:
            rows, columns = along, math.ceil(int(along * tile * (width / height)) / tile)
        return (rows, columns) if along > 1 else (0, 0)

    def grid(self, image: ImageRef) -> tuple[int, int]:
        """The rows and columns of an image's tokens in a Qwen model, from its size alone."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, limits = self.hf.patch_size * self.hf.merge_size, self.hf.size
        height, width = smart_resize(image.height, image.width, side, limits.shortest_edge, limits.longest_edge)
        return height // side, width // side
