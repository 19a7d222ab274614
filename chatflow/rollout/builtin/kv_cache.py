"""The tensors of the paged KV cache."""

import itertools
from collections.abc import Callable

from torch import Tensor

from chatflow.models.hooks import Attend, AttentionOptions
from chatflow.rollout.builtin.layout import PassInputs

CachedAttend = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""A query as [1, heads, tokens, width], and one layer's cached keys and values -> [1, tokens, heads, width]."""


class KVCache:
    """Each layer's keys and values as [blocks, heads, block size, width], made when the layer first runs."""

    def __init__(self, block_size: int) -> None:
        self.block_size, self.blocks = block_size, 0
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.allocating = False
        """True while a pass makes a layer's tensors, and so after it has failed to."""

    def grow(self, blocks: int) -> None:
        """Keeps what the blocks hold. Only one layer at a time exists twice."""
        for layer, (keys, values) in enumerate(self.layers):
            self.layers[layer] = grown = self._zeros(keys, blocks), self._zeros(values, blocks)
            grown[0][: self.blocks], grown[1][: self.blocks] = keys, values
        self.blocks = blocks

    def attention(self, inputs: PassInputs, attend: CachedAttend) -> Attend:
        """The attention of one pass: each layer stores its new keys and values, and then attends over the cache."""
        layers, blocks, offsets = itertools.count(), inputs.write_blocks, inputs.write_offsets

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            if layer == len(self.layers):
                self.allocating = True
                self.layers.append((self._zeros(key, self.blocks), self._zeros(value, self.blocks)))
                self.allocating = False
            keys, values = self.layers[layer]
            keys[blocks, :, offsets] = key[0].transpose(0, 1)
            values[blocks, :, offsets] = value[0].transpose(0, 1)
            return attend(query, keys, values, options)

        return store_and_attend

    def _zeros(self, like: Tensor, blocks: int) -> Tensor:
        """Zeros, because a hidden key's weight of 0 would not cancel a NaN in unwritten memory."""
        return like.new_zeros(blocks, like.shape[1], self.block_size, like.shape[3])
