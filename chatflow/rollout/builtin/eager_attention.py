"""Attention over the paged KV cache in plain torch operations, which first gather the blocks that a pass reads."""

import itertools

import numpy as np
import torch
from torch import Tensor

from chatflow.models.hooks import AttentionOptions
from chatflow.models.packed.attention import attend_after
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


class _DecodeGroup:
    """Attention for rows that each have one new token.

    The queries of all the rows of a prompt meet its keys in one product, so those are read once.
    """

    def __init__(self, layout: PassLayout, rows: slice, device: torch.device) -> None:
        self._device, size = device, layout.block_size
        blocks, prompt_lengths = layout.blocks[rows], layout.prompt_lengths[rows]
        own_lengths, prompt_blocks = layout.lengths[rows] - prompt_lengths, -(-prompt_lengths // size)
        last_blocks = blocks[np.arange(len(blocks)), prompt_blocks - 1]
        _, firsts, self._prompt_of = np.unique(last_blocks, return_index=True, return_inverse=True)
        own_columns = prompt_blocks[:, None] + np.arange(-(-own_lengths.max() // size))
        own = np.take_along_axis(blocks, own_columns.clip(max=blocks.shape[1] - 1), 1)
        self._tables = blocks[firsts, : prompt_blocks.max()], own
        self._extents = [table.shape[1] * size for table in self._tables]
        # How far each gathered token lies behind each row's new one, or a negative number if it is not the row's.
        past, later = (np.arange(extent) for extent in self._extents)
        behind_in_prompt = np.where(past < prompt_lengths[:, None], layout.lengths[rows, None] - 1 - past, -1)
        self._behind = np.concatenate([behind_in_prompt, own_lengths[:, None] - 1 - later], 1)
        self._indices: dict[int, list[Tensor]] = {}
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        heads, rows = keys.shape[1], query.shape[2]
        gathered, to_groups, to_rows = self._index(heads)
        past_keys, own_keys = self._gather(keys, gathered)
        past_values, own_values = self._gather(values, gathered)
        # The query heads that share a key head stand where a sequence's tokens would.
        query = query.transpose(1, 2).reshape(rows * heads, -1, keys.shape[3])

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
        if values.dtype == torch.float32:
            mixed.baddbmm_(own, own_values)
        else:
            mixed = mixed.add_(float32_product(own, own_values)).to(values.dtype)
        return mixed.view(1, rows, -1, values.shape[3])

    def _gather(self, cached: Tensor, index: Tensor) -> list[Tensor]:
        """The prompts' part as [prompts * heads, tokens, width], and the rows' own as [rows * heads, tokens, width]."""
        _, heads, size, width = cached.shape
        whole = cached.view(-1, size * width).index_select(0, index)
        parts = whole.split_with_sizes([table.size * heads for table in self._tables])
        return [part.view(-1, extent, width) for part, extent in zip(parts, self._extents, strict=True)]

    def _index(self, heads: int) -> list[Tensor]:
        """Indices into [blocks, heads] to gather, from [rows, heads] into [prompts, heads, their rows], and back."""
        if heads not in self._indices:
            each_head, prompts = np.arange(heads), self._prompt_of
            gathered = np.concatenate([(table[:, None] * heads + each_head[:, None]).ravel() for table in self._tables])
            counts = np.bincount(prompts)
            ranks_in_group = prompts.argsort(kind="stable").argsort() - (counts.cumsum() - counts)[prompts]
            to_rows = ((prompts[:, None] * heads + each_head) * counts.max() + ranks_in_group[:, None]).ravel()
            to_groups = np.zeros(len(counts) * heads * counts.max(), np.int64)  # padding repeats the first query
            to_groups[to_rows] = np.arange(len(to_rows))
            self._indices[heads] = [upload(index, self._device) for index in (gathered, to_groups, to_rows)]
        return self._indices[heads]

    def _bias(self, window: int | None) -> Tensor:
        """[rows, 1, keys]: minus infinity at the keys that a row does not see."""
        if window not in self._biases:
            seen = (self._behind >= 0) & (self._behind < (window or np.inf))
            self._biases[window] = upload(np.where(seen, 0, -np.inf).astype(np.float32)[:, None], self._device)
        return self._biases[window]
