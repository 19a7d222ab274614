"""The KV cache: each prompt's keys once, each row's own keys apart, and attention over both."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chatflow.models.hooks import Attend, AttentionOptions
from chatflow.models.packed.attention import PackedAttention, attend_after
from chatflow.models.packed.packing import Packing
from chatflow.models.precision import float32_product


class KVCache:
    """Keys and values as [slots, heads, tokens, width], made for each layer when it first runs."""

    def __init__(self) -> None:
        self.slots = self.tokens = 0
        self.layers: list[tuple[Tensor, Tensor]] = []

    def write(self, layer: int, slots: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores keys and values that are given as [1, heads, tokens, width]."""
        if layer == len(self.layers):
            # Zeros, because a hidden key's weight of 0 would not cancel a NaN in unwritten memory.
            keys, values = (x.new_zeros(self.slots, x.shape[1], self.tokens, x.shape[3]) for x in (key, value))
            self.layers.append((keys, values))
        keys, values = self.layers[layer]
        keys[slots, :, places] = key[0].transpose(0, 1)
        values[slots, :, places] = value[0].transpose(0, 1)

    def read(self, layer: int, slots: int, tokens: int) -> list[Tensor]:
        """Views of the first slots' keys and values, as [slots * heads, tokens, width]."""
        return [x.as_strided((slots * x.shape[1], tokens, x.shape[3]), x.stride()[1:]) for x in self.layers[layer]]

    def arrange(self, order: list[int], tokens: int) -> None:
        """Gives each of the first slots the first `tokens` of the slot that `order` names."""
        moves = [(source, target) for target, source in enumerate(order) if source != target]
        if moves and self.layers:
            source, target = torch.tensor(moves, device=self.layers[0][0].device).T
            for tensor in itertools.chain(*self.layers):
                tensor[target, :, :tokens] = tensor[source, :, :tokens]

    def resize(self, slots: int, tokens: int) -> None:
        """Keeps what still fits. Only one layer at a time is held twice."""

        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros(slots, old.shape[1], tokens, old.shape[3])
            new[: self.slots, :, : self.tokens] = old[:slots, :, :tokens]
            return new

        if (slots, tokens) != (self.slots, self.tokens):
            for layer, (keys, values) in enumerate(self.layers):
                self.layers[layer] = resized(keys), resized(values)
            self.slots, self.tokens = slots, tokens


def prefill_attention(prompts: KVCache, packing: Packing, slots: Sequence[int], device: torch.device) -> Attend:
    """Attention for one pass over packed prompts, which stores the keys of each in its slot."""
    attend, layers = PackedAttention(packing, device), itertools.count()
    owners = torch.from_numpy(np.repeat(slots, [len(tree.trunk) for tree in packing.trees])).to(device)
    places = torch.from_numpy(packing.positions).to(device)

    def attend_and_store(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        prompts.write(next(layers), owners, places, key, value)
        return attend(query, key, value, options)

    return attend_and_store


class Span(NamedTuple):
    """New tokens of a row, and where its earlier ones are."""

    prompt_slot: int
    prompt_tokens: int
    slot: int
    places: range
    """Among the row's own tokens."""


def extend_attention(prompts: KVCache, own: KVCache, spans: Sequence[Span], device: torch.device) -> Attend:
    """Attention for one pass over spans that lie end to end, which stores their keys."""
    layers, sizes = itertools.count(), [len(span.places) for span in spans]
    owners = torch.from_numpy(np.repeat([span.slot for span in spans], sizes)).to(device)
    places = torch.from_numpy(np.concatenate([np.array(span.places) for span in spans])).to(device)

    def attend_and_store(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer, outputs = next(layers), []
        own.write(layer, owners, places, key, value)
        for span, queries in zip(spans, query.split_with_sizes(sizes, 2), strict=True):
            keys, values = (
                torch.cat([past[span.prompt_slot, :, : span.prompt_tokens], later[span.slot, :, : span.places.stop]], 1)
                for past, later in zip(prompts.layers[layer], own.layers[layer], strict=True)
            )
            outputs.append(attend_after(queries, keys[None], values[None], options))
        return torch.cat(outputs, dim=1)

    return attend_and_store


class DecodeAttention:
    """Attention for one pass in which the rows in the first slots of `own` each get one token.

    The queries of all the rows of a prompt meet its keys in one product, so those are read once.
    """

    def __init__(
        self,
        prompts: KVCache,
        own: KVCache,
        prompt_slots: NDArray[np.int64],
        prompt_lengths: NDArray[np.int64],
        places: NDArray[np.int64],
        device: torch.device,
    ) -> None:
        """For each row: its prompt's slot and length, and how many tokens of its own it has stored."""
        self._prompts, self._own, self._layers, self._device = prompts, own, itertools.count(), device
        self._prompt_slots, self._slots = prompt_slots, int(prompt_slots.max()) + 1
        self._extents = [int(prompt_lengths.max()), int(places.max()) + 1]
        self._rows, self._places, self._lengths = (
            torch.from_numpy(array).to(device) for array in (np.arange(len(places)), places, prompt_lengths)
        )
        self._groupings: dict[int, tuple[Tensor, Tensor]] = {}
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer, (_, heads, rows, width) = next(self._layers), key.shape
        self._own.write(layer, self._rows, self._places, key, value)
        past_keys, past_values = self._prompts.read(layer, self._slots, self._extents[0])
        own_keys, own_values = self._own.read(layer, rows, self._extents[1])
        # The query heads that share a key head stand where a sequence's tokens would.
        query = query.transpose(1, 2).reshape(rows * heads, -1, width)
        to_groups, to_rows = self._grouping(heads)

        def by_prompt(left: Tensor, right: Tensor) -> Tensor:
            grouped = left.index_select(0, to_groups).view(right.shape[0], -1, left.shape[2])
            return float32_product(grouped, right).view(-1, left.shape[1], right.shape[2]).index_select(0, to_rows)

        logits = torch.cat([by_prompt(query, past_keys.mT), float32_product(query, own_keys.mT)], dim=2)
        scale = options.scale
        if options.softcap is not None:
            logits, scale = logits.mul_(scale / options.softcap).tanh_(), options.softcap
        logits = self._bias(options.window).add(logits.view(rows, -1, logits.shape[2]), alpha=scale)
        weights = logits.softmax(2).to(query.dtype).view(rows * heads, -1, logits.shape[2])
        past, own = weights.split_with_sizes(self._extents, 2)
        mixed = by_prompt(past, past_values)
        if value.dtype == torch.float32:
            mixed.baddbmm_(own, own_values)
        else:
            mixed = mixed.add_(float32_product(own, own_values)).to(value.dtype)
        return mixed.view(1, rows, -1, value.shape[3])

    def _grouping(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [rows, heads] into [prompt slots, heads, rows of a prompt], and back."""
        if heads not in self._groupings:
            slots, counts = self._prompt_slots, np.bincount(self._prompt_slots)
            ranks_in_group = slots.argsort(kind="stable").argsort() - (counts.cumsum() - counts)[slots]
            to_rows = ((slots[:, None] * heads + np.arange(heads)) * counts.max() + ranks_in_group[:, None]).ravel()
            to_groups = np.zeros(len(counts) * heads * counts.max(), np.int64)  # padding repeats the first query
            to_groups[to_rows] = np.arange(len(to_rows))
            self._groupings[heads] = torch.tensor(to_groups).to(self._device), torch.tensor(to_rows).to(self._device)
        return self._groupings[heads]

    def _bias(self, window: int | None) -> Tensor:
        """[rows, 1, keys]: minus infinity at the keys that a row does not see."""
        if window not in self._biases:
            past, own = (torch.arange(extent, device=self._device) for extent in self._extents)
            lengths, places = self._lengths[:, None], self._places[:, None]
            behind = torch.cat([torch.where(past < lengths, lengths + places - past, -1), places - own], 1)
            seen = behind >= 0 if window is None else (behind >= 0) & (behind < window)
            self._biases[window] = torch.where(seen, 0.0, -torch.inf)[:, None]
        return self._biases[window]
