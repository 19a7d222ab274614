"""Attention over the paged KV cache in plain torch operations, which first gather the keys that a pass reads."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chatflow.models.hooks import AttentionOptions
from chatflow.models.packed.attention import attend_after, attention_weights
from chatflow.models.precision import float32_product
from chatflow.rollout.builtin.kv_cache import CachedAttend
from chatflow.rollout.builtin.layout import PassLayout, upload

# The tokens that a decode step gathers at once, unless one row has more. On a CPU they then stay in its cache.
_GATHERED_ON_CPUS, _GATHERED_ON_GPUS = 2**12, 2**17


def eager_attention(layout: PassLayout, device: torch.device) -> CachedAttend:
    decoding = layout.sizes.max() == 1 and (layout.lengths > layout.prompt_lengths).all()
    return _decode_attention(layout, device) if decoding else _span_attention(layout, device)


def _span_attention(layout: PassLayout, device: torch.device) -> CachedAttend:
    """Any spans, with one call for each."""
    places = [layout.places(span, np.arange(length)) for span, length in enumerate(layout.lengths)]
    of_spans = upload(np.concatenate(places, axis=1), device).split_with_sizes(layout.lengths.tolist(), 1)

    def attend(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        outputs = []
        for queries, (blocks, offsets) in zip(query.split_with_sizes(layout.sizes.tolist(), 2), of_spans, strict=True):
            key, value = (cached[blocks, :, offsets].transpose(0, 1)[None] for cached in (keys, values))
            outputs.append(attend_after(queries, key, value, options))
        return torch.cat(outputs, dim=1)

    return attend


def _decode_attention(layout: PassLayout, device: torch.device) -> CachedAttend:
    """One new token for each row, in as few groups of adjacent rows as the bound on gathered tokens allows."""
    bound = _GATHERED_ON_CPUS if device.type == "cpu" else _GATHERED_ON_GPUS
    prompt_blocks = -(-layout.prompt_lengths // layout.block_size)
    last_blocks = layout.blocks[np.arange(len(prompt_blocks)), prompt_blocks - 1]  # no two prompts have the same
    edges, prompts, longest_prompt, longest_own = [0], set(), 0, 0
    rows = zip(last_blocks.tolist(), layout.prompt_lengths.tolist(), layout.lengths.tolist(), strict=True)
    for row, (prompt, prompt_length, length) in enumerate(rows):
        prompts.add(prompt)
        longest_prompt, longest_own = max(longest_prompt, prompt_length), max(longest_own, length - prompt_length)
        gathered = len(prompts) * longest_prompt + (row + 1 - edges[-1]) * longest_own
        # Another row of a prompt that alone exceeds the bound adds little, and would gather it again elsewhere.
        if row > edges[-1] and gathered > bound + longest_prompt:
            edges.append(row)
            prompts, longest_prompt, longest_own = {prompt}, prompt_length, length - prompt_length
    edges.append(len(last_blocks))
    groups = [_DecodeGroup(layout, slice(*pair), device) for pair in itertools.pairwise(edges)]
    if len(groups) == 1:
        return groups[0]

    def attend(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        parts = zip(groups, query.split_with_sizes(np.diff(edges).tolist(), 2), strict=True)
        return torch.cat([group(queries, keys, values, options) for group, queries in parts], dim=1)

    return attend


class _Indices(NamedTuple):
    """What a decode group looks up in layers with one number of heads."""

    key_blocks: Tensor
    """Into [blocks, KV heads]: the prompts' keys, and then the rows' own."""
    to_prompts: Tensor
    """From [rows, KV heads] into [prompts, KV heads, rows of a prompt]. Padding repeats the first."""
    to_rows: Tensor
    """And back."""
    value_slots: Tensor
    """Into [blocks, KV heads, block size], as [rows * heads, keys]."""


class _DecodeGroup:
    """Attention for rows that each have one new token.

    The queries of all the rows of a prompt meet its keys in one product, so those are gathered once. The values are
    not gathered at all: `embedding_bag` weighs and sums them where they are.
    """

    def __init__(self, layout: PassLayout, rows: slice, device: torch.device) -> None:
        self._device, self._block_size = device, layout.block_size
        blocks, prompt_lengths = layout.blocks[rows], layout.prompt_lengths[rows]
        own_lengths, prompt_blocks = layout.lengths[rows] - prompt_lengths, -(-prompt_lengths // self._block_size)
        last_blocks = blocks[np.arange(len(blocks)), prompt_blocks - 1]
        _, firsts, self._prompt_of = np.unique(last_blocks, return_index=True, return_inverse=True)
        own_columns = prompt_blocks[:, None] + np.arange(-(-own_lengths.max() // self._block_size))
        own = np.take_along_axis(blocks, own_columns.clip(max=blocks.shape[1] - 1), 1)
        self._tables = blocks[firsts, : prompt_blocks.max()], own
        # How far each gathered token lies behind each row's new one, or a negative number if it is not the row's.
        past, later = (np.arange(table.shape[1] * self._block_size) for table in self._tables)
        behind_in_prompt = np.where(past < prompt_lengths[:, None], layout.lengths[rows, None] - 1 - past, -1)
        self._behind = np.concatenate([behind_in_prompt, own_lengths[:, None] - 1 - later], 1)
        self._indices: dict[tuple[int, int], _Indices] = {}
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        (_, heads, rows, width), kv_heads = query.shape, keys.shape[1]
        index, (prompts, own) = self._index(heads, kv_heads), self._tables
        gathered = keys.view(-1, self._block_size * width).index_select(0, index.key_blocks)
        prompt_keys, own_keys = gathered.split_with_sizes([prompts.size * kv_heads, own.size * kv_heads])
        # The query heads that share a key head stand where a sequence's tokens would.
        query = query.transpose(1, 2).reshape(rows * kv_heads, -1, width)
        by_prompt = query.index_select(0, index.to_prompts).view(len(prompts) * kv_heads, -1, width)
        of_prompts = float32_product(by_prompt, prompt_keys.view(len(by_prompt), -1, width).mT)
        of_prompts = of_prompts.view(-1, query.shape[1], of_prompts.shape[2]).index_select(0, index.to_rows)
        logits = torch.cat([of_prompts, float32_product(query, own_keys.view(len(query), -1, width).mT)], dim=2)
        scale = options.scale
        if options.softcap is not None:
            logits, scale = logits.mul_(scale / options.softcap).tanh_(), options.softcap
        logits = self._bias(options.window).add(logits.view(rows, heads, -1), alpha=scale)
        weights = attention_weights(logits, options.sinks).to(values.dtype).view(rows * heads, -1)
        mixed = functional.embedding_bag(
            index.value_slots, values.view(-1, values.shape[3]), mode="sum", per_sample_weights=weights
        )
        return mixed.view(1, rows, heads, -1)

    def _index(self, heads: int, kv_heads: int) -> _Indices:
        if (heads, kv_heads) not in self._indices:
            each_head, prompt_of = np.arange(kv_heads, dtype=np.int32), self._prompt_of
            prompts, own = (table[:, None] * kv_heads + each_head[:, None] for table in self._tables)
            counts = np.bincount(prompt_of)
            ranks = prompt_of.argsort(kind="stable").argsort() - (counts.cumsum() - counts)[prompt_of]
            to_rows = ((prompt_of[:, None] * kv_heads + each_head) * counts.max() + ranks[:, None]).ravel()
            to_prompts = np.zeros(len(counts) * kv_heads * counts.max(), np.int64)
            to_prompts[to_rows] = np.arange(len(to_rows))
            first_slots = np.concatenate([prompts[prompt_of], own], 2) * self._block_size
            slots = np.stack([first_slots + offset for offset in range(self._block_size)], 3)
            of_heads = slots.reshape(len(own) * kv_heads, -1).repeat(heads // kv_heads, 0)
            arrays = np.append(prompts, own), to_prompts, to_rows, of_heads
            self._indices[heads, kv_heads] = _Indices(*(upload(each, self._device) for each in arrays))
        return self._indices[heads, kv_heads]

    def _bias(self, window: int | None) -> Tensor:
        """[rows, 1, keys]: minus infinity at the keys that a row does not see."""
        if window not in self._biases:
            seen = (self._behind >= 0) & (self._behind < (window or np.inf))
            self._biases[window] = upload(np.where(seen, 0, -np.inf).astype(np.float32)[:, None], self._device)
        return self._biases[window]
