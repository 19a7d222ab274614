"""The paged attention kernel, against float64 attention over each sequence's own keys."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch

from chatflow.kernels.block_tables import BlockTables
from tests.kernels.conftest import moved
from tests.kernels.without_gpu import SHARED_BYTES, compiled_for

pytestmark = pytest.mark.needs("triton")
# Weights and results are each rounded once to the dtype.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def attention(*args):
    from chatflow.kernels.paged_attention import paged_attention

    return paged_attention(*args)


class Shape(NamedTuple):
    dtype: torch.dtype = torch.float32
    kv_heads: int = 2
    group: int = 3
    width: int = 24
    value_width: int = 24
    block_size: int = 4


def make_case(shape, spans, seed=0, table_width=0, window=None, softcap=None, offset=0.0, sinks=None):
    """The kernel's arguments and the right result. Each span is (prompt length, length, size).

    Blocks are shuffled, and every slot that no query sees holds NaN.
    """
    dtype, kv_heads, group, width, value_width, block_size = shape
    generator, scale = torch.Generator().manual_seed(seed), width**-0.5
    count = 1 + sum(length // block_size + 2 for _, length, _ in spans)
    free = (torch.randperm(count - 1, generator=generator) + 1).tolist()
    keys, values = (torch.full((count, kv_heads, block_size, w), torch.nan, dtype=dtype) for w in (width, value_width))
    queries, tables, expected = [], [], []
    for prompt_length, length, size in spans:
        query = 2 * torch.randn(size, kv_heads * group, width, generator=generator)
        key, value = (torch.randn(length, kv_heads, w, generator=generator) for w in (width, value_width))
        query[..., :2] += offset / 3
        key[..., :2] += offset
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        table = []
        for position in range(length):
            slot = (position if position < prompt_length else position - prompt_length) % block_size
            if slot == 0:
                table.append(free.pop())
            if window is None or position > length - size - window:
                keys[table[-1], :, slot], values[table[-1], :, slot] = key[position], value[position]
        key, value = (one.double().repeat_interleave(group, 1) for one in (key, value))
        for token, position in enumerate(range(length - size, length)):
            seen = slice(0 if window is None else max(position + 1 - window, 0), position + 1)
            scores = torch.einsum("hc,khc->hk", query[token].double(), key[seen]) * scale
            scores = scores if softcap is None else softcap * (scores / softcap).tanh()
            weights = scores.softmax(1) if sinks is None else torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
            expected.append(torch.einsum("hk,khc->hc", weights, value[seen]))
        queries.append(query)
        tables.append(table)
    table_width = max(table_width, *map(len, tables))
    prompt_lengths, lengths, sizes = zip(*spans, strict=True)
    padded = [table + [0] * (table_width - len(table)) for table in tables]
    columns = (padded, prompt_lengths, lengths, [0, *itertools.accumulate(sizes)])
    layout = BlockTables(*(torch.tensor(column, dtype=torch.int32) for column in columns), max(sizes))
    query = torch.cat(queries)
    if seed % 2:
        query = query.transpose(0, 1).contiguous().transpose(0, 1)
    return (query, keys, values, layout, scale, window, softcap, sinks), torch.stack(expected)


def assert_close(actual, expected, dtype):
    assert (actual.shape, actual.dtype, actual.is_contiguous()) == (expected.shape, dtype, True)
    assert (actual - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("decoding", [True, False])
def test_random_layouts_give_plain_attention(run, decoding, seed):
    rng = random.Random(seed)
    widths = [(8, 8), (64, 64), (80, 80), (192, 128), (256, 256), (20, 36)][seed // 2]
    shape = Shape(list(TOLERANCES)[seed % 3], rng.choice([1, 2]), rng.choice([1, 2, 7]), *widths, rng.choice([4, 16]))
    lengths = [rng.randint(1, 100) for _ in range(rng.randint(1, 4))]
    spans = [(rng.randint(1, n + 5), n, 1 if decoding else rng.choice([1, n, rng.randint(1, n)])) for n in lengths]
    options = rng.choice([0, 70]), rng.choice([None, None, 1, 9, 40]), rng.choice([None, 3.0, 50.0])
    arguments, expected = make_case(shape, spans, seed, *options)
    assert_close(run(attention, *arguments), expected, shape.dtype)


@pytest.mark.parametrize("window", [None, 300])
def test_long_sequences_are_split_and_merged_the_same_way_each_time(run, window):
    arguments, expected = make_case(Shape(kv_heads=1), [(301, 700, 1), (2, 3, 1)], table_width=2000, window=window)
    first = run(attention, *arguments)
    assert_close(first, expected, torch.float32)
    assert torch.equal(first, run(attention, *arguments))


@pytest.mark.parametrize(("size", "table_width"), [(1, 0), (1, 100), (7, 0)])
def test_a_sink_takes_its_share_once_however_the_keys_are_split(run, size, table_width):
    spans, sinks = [(30, 140, size), (2, 7, size)], torch.linspace(-2, 8, 3)
    arguments, expected = make_case(Shape(kv_heads=1), spans, table_width=table_width, sinks=sinks)
    assert_close(run(attention, *arguments), expected, torch.float32)


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("group", [20, 71])
def test_large_groups_and_empty_spans(run, group, size):
    spans = [(0, 0, 0), (3, 9, size), (4, 4, 0), (4, 4, 0), (8, 8, 1), (1, 1, 0)]
    arguments, expected = make_case(Shape(kv_heads=1, group=group), spans, table_width=64)
    assert_close(run(attention, *arguments), expected, torch.float32)


@pytest.mark.parametrize("size", [1, 20])
def test_scores_in_the_thousands_keep_their_precision_in_bfloat16(run, size):
    shape = Shape(torch.bfloat16, width=64, value_width=64, block_size=16)
    arguments, expected = make_case(shape, [(30, 150, size)], table_width=32, offset=170.0)
    assert_close(run(attention, *arguments), expected, torch.bfloat16)


def attention_in_far_blocks(query, keys, values, tables, *options):
    """Moves the blocks beyond element 2³¹ of a cache. A CPU gives memory only to the pages that are written."""
    first = 2**31 // keys[0].numel()
    cache = keys.new_empty(first + 2 * len(keys), *keys.shape[1:])
    cache[first:] = torch.cat([keys, values])
    far = tables._replace(blocks=tables.blocks + first)
    return attention(query, cache[: -len(keys)], cache[len(keys) :], far, *options)


def test_offsets_into_the_cache_have_64_bits(run):
    arguments, expected = make_case(Shape(torch.float16), [(5, 11, 2)])
    assert_close(run(attention_in_far_blocks, *arguments), expected, torch.float16)


def test_what_the_kernel_cannot_take_is_refused():
    (query, keys, values, *rest), _ = make_case(Shape(), [(2, 3, 1)])
    with pytest.raises(ValueError, match="all bfloat16, all float16 or all float32"):
        attention(query.bfloat16(), keys, values, *rest)
    with pytest.raises(ValueError, match=r"a query of shape \(1, 5, 24\) cannot attend"):
        attention(query[:, :5], keys, values, *rest)
    with pytest.raises(ValueError, match="contiguous"):
        attention(query, keys, values[..., :8], *rest)
    with pytest.raises(ValueError, match="up to 256, but these have width 264"):
        attention(query, keys, values.repeat(1, 1, 1, 11), *rest)


@pytest.mark.parametrize(
    ("capability", "shape", "softcap"),
    [
        (90, Shape(torch.bfloat16, 2, 7, 64, 64, 16), None),
        (90, Shape(torch.float32, 2, 2, 16, 16, 4), 30.0),
        (86, Shape(torch.float16, 8, 4, 128, 128, 16), None),
        (89, Shape(torch.bfloat16, 4, 2, 256, 256, 16), 50.0),
    ],
)
def test_a_model_compiles_three_kernels_that_fit_the_gpu(capability, shape, softcap):
    sinks = torch.zeros(shape.kv_heads * shape.group, dtype=shape.dtype) if capability == 86 else None
    with compiled_for(capability) as kernels:
        for count, size, table_width, window in itertools.product([1, 16], [1, 3], [1, 64, 67], [None, 1, 512]):
            attention(*make_case(shape, [(3, 3, size)] * count, count, table_width, window, softcap, sinks=sinks)[0])
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    assert sorted(kernel.name for kernel in distinct) == ["_attend", "_attend", "_merge"]
    for kernel in distinct:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability]
        uses_tensor_cores = "mma." in kernel.asm["ptx"]
        assert uses_tensor_cores == (kernel.name == "_attend" and shape.dtype != torch.float32)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_lengths():
    shape = Shape(torch.bfloat16, 2, 7, 64, 64, 16)
    captured = moved(make_case(shape, [(40, 900, 1), (5, 6, 1)], table_width=256)[0], "cuda")
    attention(*captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attention(*captured)
    later, expected = make_case(shape, [(5, 6, 1), (70, 900, 1)], seed=2, table_width=256)
    for static, new in zip([*captured[:3], *captured[3][:4]], [*later[:3], *later[3][:4]], strict=True):
        static.copy_(new)
    graph.replay()
    assert_close(output.cpu(), expected, torch.bfloat16)
