"""Hands out the blocks of the paged KV cache, and finds those that already hold the beginning of a prompt."""

import heapq
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_Prefix = tuple[int, bytes]
"""The block before a block, or -1, and the block's own tokens. That stands for all tokens up to its end."""


class BlockManager:
    """The bookkeeping of a pool of blocks, each with room for the keys and values of `block_size` tokens.

    A block is free once all who hold it have released it. Whoever holds a shared block also holds those before it.

    In a hybrid, each prompt and each row also holds a slot for its recurrent state, which counts as `state_blocks`.
    """

    def __init__(self, cache_tokens: int, block_size: int, state_tokens: int = 0) -> None:
        self.block_size, self.capacity = block_size, cache_tokens // block_size
        self.state_blocks = self.blocks_for(state_tokens)
        self.slots = 0
        """How many slots the cache must have, which is the most that were ever in use."""
        self._free_slots: list[int] = []  # a heap too
        self._holders: list[int] = []  # how many each block has
        self._free: list[int] = []  # a heap, so that the pool only grows when it is full
        self._by_prefix: dict[_Prefix, int] = {}
        self._prefix_of: dict[int, _Prefix] = {}

    @property
    def extent(self) -> int:
        """How many blocks the cache must have, which is the most that were ever in use."""
        return len(self._holders)

    @property
    def available(self) -> int:
        """The blocks left in the budget. It is negative while a single row needs more than all of them."""
        for_states = (self.slots - len(self._free_slots)) * self.state_blocks
        return self.capacity - len(self._holders) + len(self._free) - for_states

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self) -> int:
        """A block for one holder. The caller keeps to `available`."""
        if not self._free:
            self._holders.append(1)
            return len(self._holders) - 1
        block = heapq.heappop(self._free)
        self._holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that are in use."""
        for block in blocks:
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                heapq.heappush(self._free, block)
                if prefix := self._prefix_of.pop(block, None):
                    del self._by_prefix[prefix]

    def allocate_slot(self) -> int:
        """A slot for a recurrent state. The caller keeps to `available`."""
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        self.slots += 1
        return self.slots - 1

    def release_slot(self, slot: int) -> None:
        heapq.heappush(self._free_slots, slot)

    def hold_prefix(self, tokens: NDArray[np.int64]) -> list[int]:
        """Holds and returns the shared blocks that have the longest beginning of `tokens`."""
        blocks: list[int] = []
        for own in self._full_blocks(tokens):
            block = self._by_prefix.get((blocks[-1] if blocks else -1, own))
            if block is None:
                break
            self._holders[block] += 1
            blocks.append(block)
        return blocks

    def share(self, tokens: NDArray[np.int64], blocks: list[int]) -> None:
        """Lets `hold_prefix` find the full blocks of `tokens`, up to the first that another block already has."""
        if self.state_blocks:  # a recurrent state cannot be cut back to where another prompt would leave this one
            return
        for before, own, block in zip([-1, *blocks], self._full_blocks(tokens), blocks, strict=False):
            if self._by_prefix.setdefault((before, own), block) != block:
                break
            self._prefix_of[block] = before, own

    def _full_blocks(self, tokens: NDArray[np.int64]) -> Iterable[bytes]:
        data, size = tokens.tobytes(), self.block_size * tokens.itemsize
        return (data[start : start + size] for start in range(0, len(data) - size + 1, size))
