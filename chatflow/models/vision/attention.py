"""Gemma 3's attention, in which the tokens of an image see each other in both directions."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from chatflow.models.hooks import Attend, AttentionOptions, Unsupported
from chatflow.models.packed.packing import PackedImage


def image_blocks(places: NDArray[np.int64]) -> list[slice]:
    """The runs of adjacent positions among an image's `places`. An image that was cropped has one for each crop."""
    edges = [0, *(np.flatnonzero(np.diff(places) > 1) + 1).tolist(), len(places)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def attend_within_image(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """An `Attend` for one block of a row, whose keys end with the block. A window hides only earlier tokens."""
    if options.softcap is not None or options.sinks is not None:
        raise Unsupported("its attention among image tokens has a soft cap or sinks")
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    seen = None
    if options.window is not None and options.window < key.shape[2]:
        seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=key.device)
        seen = seen.triu(key.shape[2] - query.shape[2] - options.window + 1)
    return functional.scaled_dot_product_attention(query, key, value, seen, scale=options.scale).transpose(1, 2)


class BidirectionalAttention:
    """The `Attend` of a packing with images: the causal one, with the outputs of the image tokens computed anew."""

    def __init__(self, causal: Attend, images: Sequence[PackedImage], device: torch.device) -> None:
        self._causal = causal
        self._blocks = [
            (torch.from_numpy(image.path[: image.positions[block][-1] + 1]).to(device), block.stop - block.start)
            for image in images
            for block in image_blocks(image.positions)
        ]
        self._places = torch.cat([path[-length:] for path, length in self._blocks])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        queries = query.index_select(2, self._places).split([length for _, length in self._blocks], 2)
        outputs = []
        for own, (path, length) in zip(queries, self._blocks, strict=True):
            seen = path if options.window is None else path[-(length + options.window - 1) :]
            outputs.append(attend_within_image(own, key.index_select(2, seen), value.index_select(2, seen), options))
        return self._causal(query, key, value, options).index_copy(1, self._places, torch.cat(outputs, 1))
