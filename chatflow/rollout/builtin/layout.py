"""The tokens of one forward pass, and their places in the paged KV cache."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chatflow.data.image_tokens import PlacedImage
from chatflow.kernels.block_tables import BlockTables


class Span(NamedTuple):
    """Consecutive tokens of a sequence, all of whose earlier tokens are cached."""

    tokens: list[int]
    start: int
    """The position of the first."""
    prompt_length: int
    blocks: "array[int]"
    """The sequence's blocks, as `BlockTables` lays them out."""
    prompt_slot: int = 0
    slot: int = 0
    """In a hybrid: where the recurrent state after the prompt is, and where that of this sequence is."""
    images: tuple[PlacedImage, ...] = ()
    """Those of the whole sequence."""
    shift: int = 0
    """What RoPE's position of each token is beyond its index."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def prefill_passes(
    spans: Sequence[Span], budget: int, indivisible: Callable[[Span], Sequence[range]] = lambda _: ()
) -> Iterator[tuple[list[Span], int]]:
    """The spans in order, cut into the fewest passes of at most `budget` tokens, and how many of them end in each.

    No pass ends inside a run of a span's `indivisible` positions. A run that exceeds the budget is a pass of its own.
    """
    total = sum(len(span.tokens) for span in spans)
    size = -(-total // max(-(-total // budget), 1))  # even passes
    parts: list[Span] = []
    room, ended = size, 0
    for span in spans:
        start, runs = span.start, indivisible(span)
        while start < span.stop:
            stop = min(start + room, span.stop)
            is_full = stop == start + room
            if run := next((run for run in runs if run.start < stop < run.stop), None):
                fits, is_first = run.stop - stop <= budget - size, not parts and run.start <= start
                stop = run.stop if fits or is_first else max(run.start, start)
            if start < stop:
                parts.append(span._replace(tokens=span.tokens[start - span.start : stop - span.start], start=start))
            start, room = stop, room - (stop - start)
            ended += stop == span.stop
            if is_full:
                yield parts, ended
                parts, room, ended = [], size, 0
    if parts:
        yield parts, ended


class PassInputs(NamedTuple):
    """All that a pass takes from the host, as views of one buffer on the device. The first four are for each token."""

    tokens: Tensor
    positions: Tensor
    write_blocks: Tensor
    write_offsets: Tensor
    tables: BlockTables


class PassLayout:
    """Spans laid end to end, as arrays on the host."""

    def __init__(self, spans: Sequence[Span], block_size: int, table_width: int | None = None) -> None:
        self.block_size = block_size
        tokens, starts, prompt_lengths, blocks, *_, shifts = zip(*spans, strict=True)
        self._shifts = np.array(shifts) if any(shifts) else None
        self.sizes, counts = (np.fromiter(map(len, each), np.int64, len(spans)) for each in (tokens, blocks))
        self.prompt_lengths, self.lengths = np.array(prompt_lengths), np.array(starts) + self.sizes
        self.tokens = np.fromiter(itertools.chain.from_iterable(tokens), np.int64)
        self.blocks = np.zeros((len(spans), table_width or counts.max()), np.int32)
        self.blocks[np.arange(self.blocks.shape[1]) < counts[:, None]] = np.frombuffer(b"".join(blocks), np.int32)

    def places(self, spans: NDArray[np.int64] | int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """[2, tokens]: the block of each of these tokens of these spans' sequences, and its offset there."""
        prompt_lengths = self.prompt_lengths[spans]
        index = positions + (positions >= prompt_lengths) * (-prompt_lengths % self.block_size)
        return np.stack([self.blocks[spans, index // self.block_size], index % self.block_size])

    def buffer(self) -> Tensor:
        """The inputs of the pass in one tensor, so that one copy takes them to the device."""
        ends, spans = self.sizes.cumsum(), np.repeat(np.arange(len(self.sizes)), self.sizes)
        positions = np.arange(len(self.tokens)) + (self.lengths - ends)[spans]
        rope = positions if self._shifts is None else positions + self._shifts[spans]
        for_tokens = self.tokens, rope, *self.places(spans, positions)
        parts = *for_tokens, self.prompt_lengths, self.lengths, np.append(0, ends), self.blocks.ravel()
        return torch.from_numpy(np.concatenate(parts, dtype=np.int32))

    def inputs(self, buffer: Tensor) -> PassInputs:
        """Unpacks a `buffer` of any layout that has this one's shapes."""
        tokens, spans = len(self.tokens), len(self.sizes)
        for_tokens, prompt_lengths, lengths, query_starts, blocks = buffer.split_with_sizes(
            [4 * tokens, spans, spans, spans + 1, self.blocks.size]
        )
        tables = BlockTables(blocks.view(spans, -1), prompt_lengths, lengths, query_starts, int(self.sizes.max()))
        ids, positions, write_blocks, write_offsets = for_tokens.long().view(4, tokens)
        return PassInputs(ids, positions, write_blocks, write_offsets, tables)


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies an array to the device without waiting for the work that is queued there."""
    return torch.from_numpy(values).to(device, non_blocking=True)
