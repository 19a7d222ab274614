"""Small stand-ins for large tensors, so that every rank can report its gradients and weights."""

import zlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Sketches = dict[str, NDArray[np.float32]]
"""By the tensor's name."""

_BUCKETS = 1021  # a prime, so that folding a matrix lines up neither its rows nor its columns


def sketch(tensor: Tensor) -> NDArray[np.float32]:
    """A count sketch: the tensor's numbers, summed with fixed random signs into about a thousand buckets.

    It is linear, and keeps norms to within a few percent. So the distance between two sketches is that between
    their tensors.
    """
    flat = tensor.detach().flatten().float()
    rows = len(flat) // _BUCKETS
    signs = torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rows)).to(flat.device)
    buckets = signs @ flat[: rows * _BUCKETS].view(rows, _BUCKETS)
    buckets[: len(flat) % _BUCKETS] += flat[rows * _BUCKETS :]
    return buckets[: len(flat)].cpu().numpy()


def sketch_all(tensors: Iterable[tuple[str, Tensor]]) -> Sketches:
    return {name: sketch(tensor) for name, tensor in tensors}


def checksum(value: object) -> int:
    """Equal for two tensors with the same bits, and for two plain values that print alike."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return zlib.crc32(np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode())
