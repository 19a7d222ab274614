"""What a pass needs for the images among its tokens: their features, and positions by the family's rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from chatflow.data.image_tokens import PlacedImage
from chatflow.data.images import ImageRef
from chatflow.models.hooks import PassImages
from chatflow.models.vision.families import feature_depths
from chatflow.models.vision.tower import Tower
from chatflow.parallel.decoder import find_decoder
from chatflow.parallel.pipeline import Stage
from chatflow.records.errors import RunFailed

Encode = Callable[[Sequence[ImageRef], torch.device], list[Tensor]]
"""A function like `Tower.features`, such as one that adds a cache."""


@dataclass(frozen=True, eq=False)
class ImagePart:
    """The tokens of one image that are in a pass."""

    image: ImageRef
    places: NDArray[np.int64]
    """Where among the pass's tokens they are."""
    indices: NDArray[np.int64]
    """Which of the image's features each is."""
    placeholders: int | None = None
    """How many the row has for the whole image, to compare with the tower's count."""


class Vision:
    """A network's vision tower on one rank, with the rules by which its features and positions enter a pass."""

    def __init__(self, model: Any, tower: Tower, masked_ids: tuple[int, ...]) -> None:
        decoder = find_decoder(model)
        assert decoder
        self.tower, self.masked_ids, self.decoder = tower, masked_ids, decoder
        self.has_grid_positions, self.attends_both_ways = tower.family.grid_positions, tower.family.attends_both_ways
        self._own_depths = [True] * feature_depths(tower.encoder.config)

    @property
    def tower_modules(self) -> list[nn.Module]:
        return list(self.tower.encoder.children())

    def keep_own_depths(self, stage: Stage) -> None:
        """A pipeline's stage adds only the features that belong to its embedding or to its layers."""
        layers = self.decoder.layers
        has_layer = [any(True for _ in layer.parameters()) for layer in layers]
        self._own_depths = [stage.first, *has_layer][: len(self._own_depths)]

    def positions(self, length: int, images: Sequence[PlacedImage]) -> NDArray[np.int64]:
        """What RoPE takes for a row's first tokens: [3, length] with `has_grid_positions`, and else [length].

        There, an image's tokens count rows and columns from its start, and the text goes on after the longer side.
        """
        if not self.has_grid_positions:
            return np.arange(length)
        positions = np.tile(np.arange(max([length, *(placed.places[-1] + 1 for placed in images)])), (3, 1))
        for placed in images:
            (rows, columns), start = self._grid(placed), positions[0, placed.places[0]]
            positions[:, placed.places] = start + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, placed.places[-1] + 1 :] -= rows * columns - max(rows, columns)
        return positions[:, :length]

    def position_shift(self, images: Sequence[PlacedImage]) -> int:
        """The position of a token after all of a row's images, less its index."""
        grids = map(self._grid, images if self.has_grid_positions else ())
        return sum(max(rows, columns) - rows * columns for rows, columns in grids)

    def pass_images(self, parts: Sequence[ImagePart], encode: Encode | None = None) -> PassImages | None:
        """The `images` of `run_packed`. Each image is encoded once, however many of the parts have it."""
        if not any(self._own_depths):
            return None
        device = next(self.decoder.module.parameters()).device
        images = list(dict.fromkeys(part.image for part in parts))
        if images:
            encoded = (encode or self.tower.features)(images, device)
        elif (dummy := self.tower.dummy_features(device)) is not None:
            encoded = [dummy]
        else:
            return None
        counts = [len(each) for each in encoded]
        starts = dict(zip(images, zip(np.cumsum([0, *counts]), counts, strict=False), strict=False))
        places, indices = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for part in parts:
            start, count = starts[part.image]
            _check_count(part.image, part.placeholders, count)
            places.append(part.places)
            indices.append(start + part.indices)
        order = np.concatenate(places).argsort()
        at, chosen = (torch.from_numpy(np.concatenate(each)[order]).to(device) for each in (places, indices))
        depths = torch.cat(encoded).index_select(0, chosen).unbind(1)
        own = [each if kept else torch.zeros_like(each) for each, kept in zip(depths, self._own_depths, strict=False)]
        return PassImages(self.decoder, at, own[0], own[1:])

    def _grid(self, placed: PlacedImage) -> tuple[int, int]:
        rows, columns = self.tower.processor.grid(placed.image)
        _check_count(placed.image, len(placed.places), rows * columns)
        return rows, columns


def _check_count(image: ImageRef, placeholders: int | None, features: int) -> None:
    if placeholders not in (None, features):
        raise RunFailed(
            f"a row has {placeholders} tokens for an image of {image.width} × {image.height} pixels, of which this "
            f"model makes {features}; all models that read the same rows need the same image processor"
        )
