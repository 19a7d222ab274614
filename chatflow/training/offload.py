"""Frees a device of tensors and brings them back, in a way that every view of them survives."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from chatflow.flow.call import show_progress

CHUNK_BYTES = 64 << 20
"""A power of two, because torch rounds each block of pinned memory up to one, and then keeps it."""


@dataclass(frozen=True)
class _Offloaded:
    """A storage that has given up its memory."""

    held: Tensor  # all its bytes
    size: int
    pieces: list[Tensor]  # their copy on the host, in order. A storage of zeros has none


class Offload:
    """The host's copy of what one model keeps on its device, packed into chunks of one size.

    DeepSpeed's `offload_states` needs stage 1 in float32, stage 2, or its own compiled optimizer.
    """

    def __init__(self) -> None:
        self._offloaded: list[_Offloaded] = []

    def to_host(self, tensors: Iterable[Tensor]) -> None:
        """Until `to_device`, these tensors have no memory, and nothing may touch them."""
        free = torch.empty(0, dtype=torch.uint8, device="cpu")  # what is left of the latest chunk
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if not storage.nbytes() or not _on_accelerator(tensor):
                continue
            held = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            pieces = []
            rest = held if held.any() else held[:0]  # gradients are zeros between updates
            while len(rest):
                if not len(free):
                    free = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda)
                size = min(len(rest), len(free))
                pieces.append(free[:size].copy_(rest[:size]))
                free, rest = free[size:], rest[size:]
                show_progress()
            self._offloaded.append(_Offloaded(held, len(held), pieces))
            storage.resize_(0)

    def to_device(self) -> None:
        while self._offloaded:
            offloaded, start = self._offloaded[-1], 0
            offloaded.held.untyped_storage().resize_(offloaded.size)
            for piece in offloaded.pieces:
                offloaded.held[start : start + len(piece)].copy_(piece)
                start += len(piece)
                show_progress()
            if not offloaded.pieces:
                offloaded.held.zero_()
            self._offloaded.pop()


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _on_accelerator(tensor: Tensor) -> bool:
    return tensor.is_cuda
