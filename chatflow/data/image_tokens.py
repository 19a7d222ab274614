"""Where the images of a sequence stand among its tokens.

A tokenizer gives a list of ids in which each of an image's placeholders is an `ImageToken`. Such a list can be sliced,
joined and pickled as any other. Where it becomes an array, `placed_images` keeps what the array loses.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chatflow.data.images import ImageRef

IMAGES = "_images"
"""The column in which a sequence has its `PlacedImages`. Where the data has one of this name, it ends in more `_`."""


class ImageToken(int):
    """The id of a placeholder, which the model replaces by the feature of this `index` of an `image`."""

    image: ImageRef
    index: int

    def __new__(cls, token: int, image: ImageRef, index: int) -> Self:
        self = super().__new__(cls, token)
        self.image, self.index = image, index
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.index)


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """One image of a sequence."""

    image: ImageRef
    places: NDArray[np.int64]
    """The position of each of its features, ascending. Other tokens may stand between them, as between tiles."""


@dataclass(frozen=True, eq=False)
class PlacedImages:
    """All images of one sequence, in order."""

    each: tuple[PlacedImage, ...]


def placed_images(ids: Iterable[int], start: int = 0) -> tuple[PlacedImage, ...]:
    """The images among `ids`, the first of which stands at the position `start`."""
    found: list[tuple[ImageRef, list[int]]] = []
    for position, token in enumerate(ids, start):
        if type(token) is ImageToken:
            if token.index == 0:
                found.append((token.image, []))
            found[-1][1].append(position)
    return tuple(PlacedImage(image, np.array(places, np.int64)) for image, places in found)


def with_placed_images(row: Mapping[Any, Any], images: tuple[PlacedImage, ...]) -> dict[Any, Any]:
    """The row with these images in place of any that it had. A row without images needs no column for them."""
    rest, name = without_placed_images(row), IMAGES
    while rest.get(name) is not None:
        name += "_"
    return rest | {name: PlacedImages(images)} if images else rest


def without_placed_images(row: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in row.items() if not isinstance(value, PlacedImages)}


def sharing_keys(tokens: NDArray[np.int64], images: Sequence[PlacedImage]) -> NDArray[np.int64]:
    """`tokens` with a negative number from its image's digest at each placeholder.

    Whatever shares a prefix compares these, so that equal text with other images is another prefix.
    """
    if not images:
        return tokens
    keys = tokens.copy()
    for placed in images:
        keys[placed.places] = -1 - (int(placed.image.digest[:16], 16) >> 2)
    return keys
