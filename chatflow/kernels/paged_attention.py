"""Causal attention over a paged KV cache, as a Triton kernel. Importing this module needs Triton.

A program takes one KV head and one tile of a span's queries. A tile's rows are pairs of a token and a query head, so
the heads of a group share each read of the keys. The softmax is online, as in FlashAttention. In a decode step of few
sequences, several programs split each sequence's keys, and a second kernel merges their results in a fixed order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chatflow.kernels.block_tables import BlockTables
from chatflow.kernels.functions import tanh

MAX_WIDTH = 256
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BUSY_PROGRAMS = 512  # about four for each multiprocessor of an H100
_MOST_SPLITS = 32
_LEAST_SPLIT_KEYS = 128
_NO_WINDOW = 2**30


class _Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: BlockTables,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each token's attention to its sequence so far, as [tokens, heads, value width] in the query's dtype.

    `query` is [tokens, heads, width]. `keys` and `values` are [blocks, KV heads, block size, their width], and already
    hold the new tokens. `window` counts the query's own token. Only the slots that some query sees are read.
    `sinks` is [heads]: the score of one more key, whose value is 0.

    A CUDA graph can capture the call, because the launches depend on shapes alone. A model whose width is a multiple
    of 16 compiles three kernels, whatever its batches: for decode steps, to merge their splits, and for longer spans.
    """
    _check(query, keys, values)
    tokens, heads, width = query.shape
    _, kv_heads, block_size, value_width = values.shape
    spans, group = len(tables.lengths), heads // kv_heads
    output = query.new_empty(tokens, heads, value_width)
    if tokens == 0:
        return output
    if query.stride(2) != 1:
        query = query.contiguous()
    blocks = tables.blocks if tables.blocks.stride(1) == 1 else tables.blocks.contiguous()

    padded_width, padded_value_width = _padded(width), _padded(value_width)
    decoding = tables.longest_query == 1 and group <= 32
    tiling = _tiling(max(padded_width, padded_value_width), query.dtype, _padded(group) if decoding else None)
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    tiles = spans if decoding else tokens * group // tiling.rows + spans
    splits = _splits(spans * kv_heads, min(blocks.shape[1] * block_size, window)) if decoding else 1
    parts = tokens * heads * splits if splits > 1 else 1
    part_sums = query.new_empty(parts, value_width, dtype=torch.float32)
    part_softmaxes = query.new_empty(parts, 2, dtype=torch.float32)

    with torch.cuda.device_of(query):
        _attend[tiles, kv_heads, splits](
            query,
            keys,
            values,
            query if sinks is None else sinks.contiguous(),
            output,
            part_sums,
            part_softmaxes,
            blocks,
            tables.prompt_lengths.contiguous(),
            tables.lengths.contiguous(),
            tables.query_starts.contiguous(),
            query.stride(0),
            query.stride(1),
            blocks.stride(0),
            spans,
            window,
            # The kernel's scores are in base 2.
            scale / softcap if softcap else scale * math.log2(math.e),
            (softcap or 0.0) * math.log2(math.e),
            CAPPED=bool(softcap),
            SINKS=sinks is not None,
            DECODING=decoding,
            KV_HEADS=kv_heads,
            GROUP=group,
            BLOCK_SIZE=block_size,
            WIDTH=width,
            VALUE_WIDTH=value_width,
            PADDED_WIDTH=padded_width,
            PADDED_VALUE_WIDTH=padded_value_width,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            _merge[(tokens * heads,)](
                part_sums,
                part_softmaxes,
                output,
                splits,
                MOST_SPLITS=_MOST_SPLITS,
                VALUE_WIDTH=value_width,
                PADDED_VALUE_WIDTH=padded_value_width,
                num_warps=2,
            )
    return output


def _check(query: Tensor, keys: Tensor, values: Tensor) -> None:
    if query.dtype not in _DTYPES or not query.dtype == keys.dtype == values.dtype:
        raise ValueError(
            "paged attention needs a query, keys and values that are all bfloat16, all float16 or all float32, "
            f"but they are {query.dtype}, {keys.dtype} and {values.dtype}"
        )
    if keys.shape[:3] != values.shape[:3] or query.shape[2] != keys.shape[3] or query.shape[1] % keys.shape[1]:
        raise ValueError(
            f"a query of shape {tuple(query.shape)} cannot attend to blocks of keys of shape {tuple(keys.shape)} "
            f"and of values of shape {tuple(values.shape)}"
        )
    if (width := max(keys.shape[3], values.shape[3])) > MAX_WIDTH:
        raise ValueError(f"paged attention takes heads of width up to {MAX_WIDTH}, but these have width {width}")
    if not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError("paged attention needs contiguous blocks of keys and values")


def _padded(size: int) -> int:
    """A tile's side is a power of two, and tensor cores multiply sides of at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def _tiling(width: int, dtype: torch.dtype, decode_rows: int | None) -> _Tiling:
    """Tiles that fit the registers, and the 99 KiB of shared memory that a program has on sm_86 and sm_89."""
    if dtype == torch.float32:  # multiplied without tensor cores
        return _Tiling(decode_rows or 32, 32 if width <= 64 else 16, 4 if width <= 128 else 8, 2)
    if decode_rows:  # five stages keep two tiles of keys in flight, because each waits for its block numbers
        return _Tiling(decode_rows, 64 if width <= 128 else 32, 4, 5)
    return _Tiling(128, 64, 8, 3) if width <= 128 else _Tiling(64, 32, 8, 2)


def _splits(programs: int, most_keys: int) -> int:
    """How many programs share a sequence's keys, so that few sequences still occupy the whole device."""
    return max(min(_BUSY_PROGRAMS // programs, most_keys // _LEAST_SPLIT_KEYS, _MOST_SPLITS), 1)


@triton.jit
def _first_tile(query_starts: tl.tensor, span: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Each span gets one tile more than its share, so that tiles are numbered without a running sum of their counts."""
    return tl.load(query_starts + span) * GROUP // ROWS + span


# Triton would otherwise compile again whenever one of these became 1, or a multiple of 16.
@triton.jit(
    do_not_specialize=[
        "sinks",
        "blocks",
        "prompt_lengths",
        "lengths",
        "query_starts",
        "table_stride",
        "spans",
        "window",
    ]
)
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    part_sums: tl.tensor,
    part_softmaxes: tl.tensor,
    blocks: tl.tensor,
    prompt_lengths: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    spans: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    DECODING: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if DECODING:
        span = tl.program_id(0)
        first_row = 0
    else:
        tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a span's last tiles see the most keys, so they start first
        span = tl.zeros_like(tile)
        beyond = spans
        while beyond - span > 1:
            middle = (span + beyond) // 2
            reached = _first_tile(query_starts, middle, GROUP, ROWS) <= tile
            span = tl.where(reached, middle, span)
            beyond = tl.where(reached, beyond, middle)
        first_row = (tile - _first_tile(query_starts, span, GROUP, ROWS)) * ROWS
    first_token = tl.load(query_starts + span)
    size = tl.load(query_starts + span + 1) - first_token
    if first_row >= size * GROUP:
        return

    length = tl.load(lengths + span)
    prompt_length = tl.load(prompt_lengths + span)
    gap = (BLOCK_SIZE - prompt_length % BLOCK_SIZE) % BLOCK_SIZE
    table = blocks + span.to(tl.int64) * table_stride
    rows = first_row + tl.arange(0, ROWS)
    real_rows = rows < size * GROUP
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = (kv_head * GROUP + rows % GROUP).to(tl.int64)
    query_positions = length - size + rows // GROUP
    channels, value_channels = tl.arange(0, PADDED_WIDTH)[None, :], tl.arange(0, PADDED_VALUE_WIDTH)[None, :]
    queries = tl.load(
        query + (tokens * token_stride + heads * head_stride)[:, None] + channels,
        mask=real_rows[:, None] & (channels < WIDTH),
        other=0.0,
    )

    # The positions that some row of the tile sees, and then this program's share of them.
    start = tl.maximum(length - size + first_row // GROUP - window + 1, 0)
    stop = tl.minimum(length - size + (first_row + ROWS - 1) // GROUP + 1, length)
    if DECODING:
        share = tl.cdiv(stop - start, splits * KEYS) * KEYS
        start += split * share
        stop = tl.minimum(start + share, stop)

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that has seen no key yet makes no NaN
    mass = tl.zeros([ROWS], tl.float32)
    if SINKS:  # the first split counts it
        peak = tl.load(sinks + heads).to(tl.float32) * 1.4426950408889634  # in base 2
        mass += tl.where(split == 0, 1.0, 0.0)
    sums = tl.zeros([ROWS, PADDED_VALUE_WIDTH], tl.float32)
    for first_key in range(start, stop, KEYS):
        positions = first_key + tl.arange(0, KEYS)
        real_keys = positions < stop
        indices = positions + tl.where(positions >= prompt_length, gap, 0)
        block = tl.load(table + indices // BLOCK_SIZE, mask=real_keys, other=0).to(tl.int64)
        slots = ((block * KV_HEADS + kv_head) * BLOCK_SIZE + indices % BLOCK_SIZE)[:, None]
        key = tl.load(keys + slots * WIDTH + channels, mask=real_keys[:, None] & (channels < WIDTH), other=0.0)
        value = tl.load(
            values + slots * VALUE_WIDTH + value_channels,
            mask=real_keys[:, None] & (value_channels < VALUE_WIDTH),
            other=0.0,
        )
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * tanh(scores)
        if DECODING:
            seen = real_keys[None, :]
        else:
            distances = query_positions[:, None] - positions[None, :]
            seen = (distances >= 0) & (distances < window)
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
        peak = new_peak

    results = tokens * (KV_HEADS * GROUP) + heads
    stored = real_rows[:, None] & (value_channels < VALUE_WIDTH)
    if DECODING and splits > 1:
        parts = results * splits + split
        tl.store(part_sums + parts[:, None] * VALUE_WIDTH + value_channels, sums, mask=stored)
        tl.store(part_softmaxes + 2 * parts, peak, mask=real_rows)
        tl.store(part_softmaxes + 2 * parts + 1, mass, mask=real_rows)
    else:
        attended = sums / tl.maximum(mass, 1e-30)[:, None]
        tl.store(output + results[:, None] * VALUE_WIDTH + value_channels, attended, mask=stored)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    part_sums: tl.tensor,
    part_softmaxes: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    MOST_SPLITS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
) -> None:
    """Joins the splits of one token and head. Each has its weighted sum of values, its peak score and its mass."""
    result = tl.program_id(0).to(tl.int64)
    real = tl.arange(0, MOST_SPLITS) < splits
    parts = result * splits + tl.arange(0, MOST_SPLITS)
    channels = tl.arange(0, PADDED_VALUE_WIDTH)
    peaks = tl.load(part_softmaxes + 2 * parts, mask=real, other=float("-inf"))
    masses = tl.load(part_softmaxes + 2 * parts + 1, mask=real, other=0.0)
    sums = tl.load(
        part_sums + parts[:, None] * VALUE_WIDTH + channels[None, :],
        mask=real[:, None] & (channels < VALUE_WIDTH)[None, :],
        other=0.0,
    )
    decays = tl.exp2(peaks - tl.max(peaks, 0))
    attended = tl.sum(sums * decays[:, None], 0) / tl.maximum(tl.sum(masses * decays, 0), 1e-30)
    tl.store(output + result * VALUE_WIDTH + channels, attended, mask=channels < VALUE_WIDTH)
