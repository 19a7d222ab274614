"""The images that vLLM's process holds, as the run's own processor has prepared them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from chatflow.data.image_processor import ImageProcessor
from chatflow.data.image_tokens import PlacedImage
from chatflow.data.images import ImageRef
from chatflow.models.vision.families import TOWER_INPUTS, VisionFamily
from chatflow.rollout.engine import Rollout

RawTensor = tuple[bytes, str, tuple[int, ...]]
"""A tensor's bytes, dtype and shape. vLLM's process may have other versions of torch and NumPy."""
RawPlaces = tuple[str, int, list[bool]]
"""An image's digest, the position of its first token, and which of the tokens from there to its last are its own."""


class SentImages:
    """The record of the images in vLLM's process. Each is sent once, and stays there until its rows have finished."""

    def __init__(self, processor: ImageProcessor, family: VisionFamily, dtype: torch.dtype) -> None:
        self._processor, self.family, self._dtype = processor, family, dtype
        self._sent: set[ImageRef] = set()

    def take_unused(self, rows: Iterable[Rollout]) -> list[str]:
        """The digests of the images that none of these rows has, which the process must now forget."""
        unused = self._sent - {placed.image for row in rows for placed in row.images}
        self._sent -= unused
        return [image.digest for image in unused]

    def take_new(self, rows: Sequence[Rollout]) -> Iterator[tuple[str, dict[str, RawTensor]]]:
        """The digest and the tower's inputs of each image that the process lacks, prepared one at a time."""
        for image in (placed.image for row in rows for placed in row.images):
            if image not in self._sent:
                yield image.digest, {name: self._raw(value) for name, value in self._inputs(image).items()}
                self._sent.add(image)

    def _inputs(self, image: ImageRef) -> dict[str, Tensor]:
        """In vLLM's layout, where tiles and crops are the first dimension and are counted."""
        inputs = {name: value for name, value in self._processor.inputs(image).items() if name in TOWER_INPUTS}
        if self.family.grid_positions:
            return inputs
        tiles = {name: value.flatten(0, self.family.batch_dimension) for name, value in inputs.items()}
        return tiles | {"num_patches": torch.tensor([len(tiles["pixel_values"])])}

    def _raw(self, value: Tensor) -> RawTensor:
        value = value.to(self._dtype) if value.is_floating_point() else value
        data = value.contiguous().view(torch.uint8).numpy().tobytes()
        return data, str(value.dtype).removeprefix("torch."), tuple(value.shape)


def raw_places(placed: PlacedImage) -> RawPlaces:
    first, own = int(placed.places[0]), np.zeros(placed.places[-1] + 1 - placed.places[0], np.bool_)
    own[placed.places - first] = True
    return placed.image.digest, first, own.tolist()
