"""The images of a packing, as the inputs of its pass."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chatflow.models.packed.packing import Packing
from chatflow.models.rows import TokenRow
from chatflow.models.vision.vision import ImagePart, Vision
from chatflow.parallel.context import own_place
from chatflow.parallel.mesh import Axis


def packed_positions(vision: Vision, packing: Packing, rows: Sequence[TokenRow]) -> NDArray[np.int64]:
    """What RoPE takes for each packed token: [tokens], or [tokens, 3]."""
    if not (vision.has_grid_positions and packing.images):
        return packing.positions
    parts = [vision.positions(own.stop, rows[row].images)[:, own.start :] for row, own in packing.sources]
    return np.concatenate(parts, 1).T


def own_parts(packing: Packing, context: Axis) -> list[ImagePart]:
    """The image tokens that this one of the context-parallel ranks runs."""
    parts = []
    for image in packing.images:
        places = own_place(image.path[image.positions], context)
        indices, is_own = image.placed.places.searchsorted(image.positions), places >= 0
        if is_own.any():
            parts.append(ImagePart(image.placed.image, places[is_own], indices[is_own], len(image.placed.places)))
    return parts
