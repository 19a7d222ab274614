"""One rank's share of a role's state, copied to host memory, and the files that it becomes."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.records.writes import WrittenFiles
from chatflow.storage.checkpoints import ITEMS
from chatflow.storage.folder import Folder, record_of
from chatflow.storage.piece_files import write_pieces
from chatflow.storage.pieces import Distribution, Piece, ShardedTensor, whole_box
from chatflow.storage.tensors import SHARD_BYTES, as_tensor, checking_item, copy_json

STRIPS = 8
"""A matrix that tensor parallelism would cut by columns is stored in so many strips, for a rank to read its own."""
PIECE_BYTES = 32 << 20
_SMALL_BYTES = 128 << 10  # a smaller piece has half as many strips, whose entries in the header would weigh more
_TINY_BYTES = 8 << 10  # and one below this has none
_PIECES_A_FILE = 4096  # safetensors refuses a huge header


@dataclass
class HostCopy:
    """What one rank writes of one role."""

    rank: int
    items: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By key, a value, or a whole tensor's dtype and shape. Rank 0's are written."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)

    def write(self, folder: Folder, on_progress: Callable[[], object]) -> WrittenFiles:
        """Writes the rank's files, and frees the pieces of each once it is written."""
        written, waiting, self.pieces = WrittenFiles(), deque(self.pieces), []
        for number in count():
            if not waiting:
                break
            name = f"rank-{self.rank:05}-{number:03}.safetensors"
            record, header = write_pieces(folder, name, _take_file(waiting), self.shapes, on_progress)
            written.records[name], written.headers[name] = dict(record), list(header)
        if self.rank == 0:
            folder.write(ITEMS, data := json.dumps(self.items, separators=(",", ":")).encode(), on_progress)
            written.records[ITEMS] = dict(record_of(data))
        return written


def copy_to_host(
    items: Iterable[tuple[str, Any]], rank: int, folder: Folder, on_progress: Callable[[], object], *, borrow: bool
) -> HostCopy:
    """Takes this rank's pieces of each `ShardedTensor`, and on rank 0 all else. `folder` is for errors.

    A value is copied as it arrives, so `items` may free or reuse it afterwards. With `borrow`, sharded tensors stay
    as they are until they are written, and so need no copy if they are on the host.
    """
    copy = HostCopy(rank)
    for key, value in items:
        on_progress()
        if isinstance(value, ShardedTensor) and value.gathered is not None:
            value = value.gathered
        if rank and not isinstance(value, ShardedTensor):
            continue
        with checking_item(key, copy.items, folder):
            if not isinstance(value, Tensor | np.ndarray):
                copy.items[key] = {"value": copy_json(value)}
                continue
            tensor = value.distribution if isinstance(value, ShardedTensor) else _undivided(as_tensor(value))
        kind = "numpy" if isinstance(value, np.ndarray) else "torch"
        copy.items[key] = {kind: [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]}
        copy.shapes[key] = list(tensor.shape)
        stays_unchanged = isinstance(value, ShardedTensor) and (borrow or tensor.is_copy)
        for box, values in tensor.own():
            for piece in _as_stored(Piece(key, box, values), tensor):
                if stays_unchanged and values.is_cpu and values.dtype == tensor.dtype:
                    copy.pieces.append(piece)
                else:
                    on_host = torch.empty(piece.values.shape, dtype=tensor.dtype, device="cpu")
                    copy.pieces.append(piece._replace(values=on_host.copy_(piece.values)))
                on_progress()
    return copy


def _undivided(tensor: Tensor) -> Distribution:
    own = [(whole_box(tensor.shape), tensor)] if tensor.numel() else []
    return Distribution(tensor.shape, tensor.dtype, lambda: own, lambda: tensor)


def _as_stored(piece: Piece, tensor: Distribution) -> Iterator[Piece]:
    """Cuts a piece into strips where another layout would want those, and then into rows of a bounded size."""
    strips, along = [piece], tensor.cut_along
    if along and len(piece.values) > 1 and piece.values.nbytes >= _TINY_BYTES:
        number = STRIPS if piece.values.nbytes >= _SMALL_BYTES else STRIPS // 2
        own, edges = piece.box[along], (tensor.shape[along] * index // number for index in range(number))
        cuts = sorted({own.start, own.stop, *(edge for edge in edges if edge in own)})
        strips = [piece.narrow(along, range(*ends)) for ends in pairwise(cuts)]
    for strip in strips:
        if strip.values.nbytes <= PIECE_BYTES:
            yield strip
            continue
        rows, step = strip.box[0], max(len(strip.values) * PIECE_BYTES // strip.values.nbytes, 1)
        yield from (strip.narrow(0, rows[start : start + step]) for start in range(0, len(rows), step))


def _take_file(waiting: deque[Piece]) -> list[Piece]:
    taken = [waiting.popleft()]
    size = taken[0].values.nbytes
    while waiting and len(taken) < _PIECES_A_FILE and (size := size + waiting[0].values.nbytes) <= SHARD_BYTES:
        taken.append(waiting.popleft())
    return taken
