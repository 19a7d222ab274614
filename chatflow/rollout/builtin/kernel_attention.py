"""Attention over the paged KV cache by the Triton kernel, for the layers on which that has passed its self-check."""

from array import array
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chatflow.kernels.block_tables import BlockTables
from chatflow.kernels.self_check import passes_self_check
from chatflow.models.hooks import AttentionOptions
from chatflow.rollout.builtin.eager_attention import eager_attention
from chatflow.rollout.builtin.layout import PassLayout, Span

# The prompt's length, the span's start and its size. Each kind of pass may compile to a kernel of its own.
_CHECKED_PASSES = (
    [(37, 37, 1), (5, 300, 1), (64, 1100, 1)],
    [(3, 10, 1), (20, 150, 1)],  # too short for the kernel to split their keys, as in a large batch
    [(70, 0, 70), (90, 32, 20), (21, 50, 150), (9, 9, 1)],
)
_CHECKED_WINDOW = 100  # in place of a larger one, which those rows would not reach


class LayerShape(NamedTuple):
    """All that the kernel is compiled for."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    key_block: torch.Size
    value_block: torch.Size
    options: AttentionOptions
    has_sinks: bool


def kernel_attention(
    tables: BlockTables, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
) -> Tensor:
    """With `tables` bound, a `CachedAttend` that needs nothing from the host."""
    from chatflow.kernels.paged_attention import paged_attention  # imports Triton, which only GPUs have

    queries = query[0].transpose(0, 1)
    scoring = options.scale, options.window, options.softcap, options.sinks
    return paged_attention(queries, keys, values, tables, *scoring)[None]


def kernel_is_right(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> bool:
    """Whether the kernel agrees with the eager path for a layer like this one. It is checked once in a process."""
    sizes = query.shape[1], keys.shape[1:], values.shape[1:]
    return _check(
        LayerShape(query.device, query.dtype, *sizes, replace(options, sinks=None), options.sinks is not None)
    )


@cache
def _check(layer: LayerShape) -> bool:
    block_size, numbers = layer.key_block[1], np.random.default_rng(0)
    options = AttentionOptions(layer.options.scale, layer.options.window and _CHECKED_WINDOW, layer.options.softcap)
    table_width = 2 + max(start + size for spans in _CHECKED_PASSES for _, start, size in spans) // block_size
    blocks = table_width * max(map(len, _CHECKED_PASSES))

    def noise(*shape: int) -> Tensor:
        return torch.from_numpy(numbers.standard_normal(shape, np.float32)).to(layer.device, layer.dtype)

    keys, values = noise(blocks, *layer.key_block), noise(blocks, *layer.value_block)
    if layer.has_sinks:  # about as heavy as all of a row's keys
        options = replace(options, sinks=5 + noise(layer.query_heads))
    passes = []
    for shapes in _CHECKED_PASSES:
        tables = numbers.permutation(blocks).reshape(-1, table_width).tolist()
        spans = [
            Span([0] * size, start, prompt_length, array("i", table[: 2 + (start + size) // block_size]))
            for (prompt_length, start, size), table in zip(shapes, tables, strict=False)
        ]
        layout, width = PassLayout(spans, block_size), layer.key_block[2]
        # Scores that spread by about 2, so that a wrong key or a wrong scale shows.
        query = noise(1, len(layout.tokens), layer.query_heads, width).transpose(1, 2) * (
            2 / options.scale / width**0.5
        )
        passes.append((layout, layout.inputs(layout.buffer().to(layer.device)).tables, query))
    return passes_self_check(
        "The kernel for paged attention",
        lambda: [kernel_attention(tables, query, keys, values, options) for _, tables, query in passes],
        lambda: [eager_attention(layout, layer.device)(query, keys, values, options) for layout, _, query in passes],
        1e-4 if layer.dtype == torch.float32 else 3e-2,
    )
