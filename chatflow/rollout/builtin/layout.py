"""The tokens of one forward pass, and their places in the paged KV cache."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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


def prefill_passes(spans: Sequence[Span], budget: int) -> Iterator[tuple[list[Span], int]]:
    """The spans in order, cut into the fewest passes of at most `budget` tokens, and how many of them end in each."""
    total = sum(len(span.tokens) for span in spans)
    size = -(-total // max(-(-total // budget), 1))  # even passes
    parts: list[Span] = []
    room, ended = size, 0
    for span in spans:
        done = 0
        while done < len(span.tokens):
            tokens = span.tokens[done : done + room]
            parts.append(span._replace(tokens=tokens, start=span.start + done))
            done, room = done + len(tokens), room - len(tokens)
            ended += done == len(span.tokens)
            if not room:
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
        tokens, starts, prompt_lengths, blocks, *_ = zip(*spans, strict=True)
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
        for_tokens = self.tokens, positions, *self.places(spans, positions)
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
