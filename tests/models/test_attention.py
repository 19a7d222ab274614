"""Packed attention against its definition. The CUDA kernel is simulated, with each torch version's signature."""

import itertools

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.nn.attention import varlen

from chatflow.models.hooks import AttentionOptions
from chatflow.models.language import LanguageModel
from chatflow.models.packed import attention
from chatflow.models.packed.attention import PackedAttention, attend_after
from chatflow.models.packed.packing import pack
from scripts.harness.families import save_family
from scripts.harness.tiny import save_tiny_lm
from tests.models.operations import Operations
from tests.models.reference import (
    CPU,
    assert_close,
    assert_same_gradients,
    count_fed_tokens,
    distinct_prefixes,
    mixed_rows,
    plain_lm,
    plain_scores,
    row,
    share_every_prefix,
    tree_rows,
    weighted,
)


def by_definition(q, k, v, query_starts, key_starts, scale, window_size):
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        seen = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
        heads_first = (x.float().transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        output = functional.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


class Kernel(torch.autograd.Function):
    """A simulated FlashAttention, which like the real one computes in float32 and saves its inputs and output."""

    @staticmethod
    def forward(ctx, q, k, v, *layout):
        output = by_definition(q, k, v, *layout)
        ctx.save_for_backward(q, k, v, output)
        ctx.layout = layout
        return output

    @staticmethod
    def backward(ctx, upstream):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors[:3]]
        with torch.enable_grad():
            return *torch.autograd.grad(by_definition(*inputs, *ctx.layout), inputs, upstream), *[None] * 4


def use_kernel(monkeypatch, version="2.13"):
    """Sends attention to the simulated kernel. Returns a list that gets the number of keys in each call."""
    calls = []

    def new(q, k, v, query_starts, key_starts, max_q, max_k, *, scale, window_size, enable_gqa=False):
        assert enable_gqa or q.shape[1] == k.shape[1] == v.shape[1]
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert all(x.is_contiguous() for x in (q, k, v, query_starts, key_starts))
        assert query_starts.diff().max() <= max_q and key_starts.diff().max() <= max_k
        assert (query_starts[-1], key_starts[-1]) == (len(q), len(k))
        calls.append(len(k))
        return Kernel.apply(q, k, v, query_starts, key_starts, scale, window_size)

    def old(q, k, v, query_starts, key_starts, max_q, max_k, *, scale, window_size):
        return new(q, k, v, query_starts, key_starts, max_q, max_k, scale=scale, window_size=window_size)

    monkeypatch.setattr(varlen, "varlen_attn", {"2.11": old, "2.13": new}[version])
    monkeypatch.setattr(attention, "_has_varlen_kernel", lambda _: True)
    return calls


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Without the CUDA kernel, attention then takes one call for each span."""
    monkeypatch.setattr(attention, "_has_cpu_kernel", lambda _: False)


def one_tree(prompt, samples, length=2):
    """Attention over samples of one prompt, and the tokens that it packs."""
    rows = [row(range(prompt), [i] * length) for i in range(samples)]
    packing = pack(rows, [np.arange(prompt + length)] * samples)
    return PackedAttention(packing, torch.device("cpu")), len(packing.tokens)


def random_inputs(tokens, width=16):
    """A query, key and value in bfloat16, with two query heads for each key head."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, heads, tokens, width, generator=generator).bfloat16() for heads in (4, 2, 2)]


def error(ours, exact):
    return (ours.double() - exact).norm() / exact.norm()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("version", ["2.11", "2.13"])
@pytest.mark.parametrize("arch", ["llama", "mistral"])
def test_the_layout_for_the_cuda_kernel_is_right_by_the_kernels_definition(
    tmp_path, monkeypatch, arch, version, checkpointing
):
    path = save_tiny_lm(tmp_path, arch)
    model, plain = LanguageModel.load(path, **CPU, activation_checkpointing=checkpointing), plain_lm(path)
    calls = use_kernel(monkeypatch, version)
    ours, theirs = model(mixed_rows(), 1.0)[0], plain_scores(plain, mixed_rows())[0]
    assert len(calls) == 2
    weighted(ours).backward()
    weighted(theirs).backward()
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("arch", "kernel"), [("llama", None), ("mistral", None), ("gemma2", None), ("llama", "2.11"), ("mistral", "2.13")]
)
def test_random_prefix_trees_are_computed_once_and_match_plain_transformers(
    tmp_path, monkeypatch, arch, kernel, checkpointing
):
    """Without the kernel, a soft cap takes one call for each span, and the others the CPU's flash kernel."""
    path = save_tiny_lm(tmp_path, arch)
    model, plain = LanguageModel.load(path, **CPU, activation_checkpointing=checkpointing), plain_lm(path)
    fed = count_fed_tokens(model.model)
    share_every_prefix(monkeypatch)
    if kernel:
        use_kernel(monkeypatch, kernel)
    for seed in range(4):
        monkeypatch.setattr(attention, "_KEYS_IN_A_CALL", 2**16 if seed % 2 else 40)
        monkeypatch.setattr(attention, "_QUERIES_IN_A_BAND", [1, 3, 7, 256][seed])
        rows = tree_rows(seed)
        model.zero_grad(), plain.zero_grad()
        ours, theirs = model(rows, 1.0)[0], plain_scores(plain, rows)[0]
        weighted(ours).backward()
        weighted(theirs).backward()
        assert fed[seed:] == [distinct_prefixes(rows)]
        assert_close(ours, theirs)
        assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("kernel", [False, True])
def test_sinks_and_narrow_values_get_their_gradients_when_attention_is_recomputed(
    tmp_path, monkeypatch, family, kernel
):
    path = save_family(tmp_path, family, num_hidden_layers=2, layer_types=None)
    model, plain = LanguageModel.load(path, **CPU, activation_checkpointing=True), plain_lm(path)
    calls = use_kernel(monkeypatch) if kernel else []
    monkeypatch.setattr(attention, "_KEYS_IN_A_CALL", 40)
    ours, theirs = model(tree_rows(0), 1.0)[0], plain_scores(plain, tree_rows(0))[0]
    weighted(ours).backward()
    weighted(theirs).backward()
    assert model.packed and bool(calls) == (kernel and family == "deepseek_v3")
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


def test_one_call_of_the_kernel_gets_a_bounded_number_of_keys(tmp_path, monkeypatch):
    path = save_tiny_lm(tmp_path)
    model, plain = LanguageModel.load(path, **CPU), plain_lm(path)
    calls = use_kernel(monkeypatch)
    monkeypatch.setattr(attention, "_KEYS_IN_A_CALL", 30, raising=False)
    ours, theirs = model(mixed_rows(), 1.0)[0], plain_scores(plain, mixed_rows())[0]
    assert 20 < max(calls) <= 30
    weighted(ours).backward()
    weighted(theirs).backward()
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("version", ["2.11", "2.13", None])
def test_a_shared_prompts_keys_are_held_once_for_the_backward_pass(monkeypatch, as_on_a_gpu, version):
    if version:
        use_kernel(monkeypatch, version)
    attend, tokens = one_tree(prompt=64, samples=16)
    inputs = [x.requires_grad_() for x in random_inputs(tokens, width=64)]
    with Operations() as operations:
        output = attend(*inputs, AttentionOptions(0.1, window=60))
    # The inputs, the queries in another order, the output and its parts. Copies would make it eight times.
    assert operations.live_bytes() < 3 * sum(x.nbytes for x in inputs)
    assert output.requires_grad


@pytest.mark.parametrize("kernel", [True, False])
def test_a_recomputed_layer_does_not_hold_a_copy_of_a_prefix_for_each_row(tmp_path, monkeypatch, as_on_a_gpu, kernel):
    model = LanguageModel.load(save_tiny_lm(tmp_path, "mistral"), **CPU, activation_checkpointing=True)
    if kernel:
        use_kernel(monkeypatch)
    monkeypatch.setattr(attention, "_KEYS_IN_A_CALL", 30)
    with_heads, copies, alive = attention._with_heads, [], []

    def watched(tensor, heads):
        copy = with_heads(tensor, heads)
        copies.append(StorageWeakRef(copy.untyped_storage()))
        alive.append(len({each.cdata for each in copies if not each.expired()}))
        return copy

    monkeypatch.setattr(attention, "_with_heads", watched)
    model([row([*range(3, 23), 30 + i], [5, 6]) for i in range(16)], 1.0).sum().backward()
    assert 2 <= max(alive) <= 4  # the keys and values of one call, and those of the call before


def test_checkpointing_keeps_nothing_of_attention(tmp_path, monkeypatch):
    model = LanguageModel.load(save_tiny_lm(tmp_path), **CPU, activation_checkpointing=True)
    use_kernel(monkeypatch)
    kernel, outputs = varlen.varlen_attn, []

    def watched(*args, **kwargs):
        output = kernel(*args, **kwargs)
        outputs.append(StorageWeakRef(output.untyped_storage()))
        return output

    monkeypatch.setattr(varlen, "varlen_attn", watched)
    scores = model(mixed_rows(), 1.0)
    assert scores.requires_grad and [output.expired() for output in outputs] == [True, True]


@pytest.mark.parametrize("kernel", [True, False])
def test_the_samples_gradients_of_a_shared_prompt_are_summed_in_float32(monkeypatch, as_on_a_gpu, kernel):
    if kernel:
        use_kernel(monkeypatch)
    attend, tokens = one_tree(prompt=8, samples=256, length=1)

    def gradient_of_prompt_values(dtype):
        query, key, value = (x.to(dtype).requires_grad_() for x in random_inputs(tokens))
        attend(query, key, value, AttentionOptions(0.1, window=8)).sum().backward()
        return value.grad[:, :, :8]

    with Operations() as operations:
        ours = gradient_of_prompt_values(torch.bfloat16)
    assert error(ours, gradient_of_prompt_values(torch.float32)) < 2**-8
    # The CPU's index_add is more exact than CUDA's, whose atomic additions round each time.
    assert operations.dtypes[torch.ops.aten.index_add.default] == ({torch.float32} if kernel else set())


def test_the_cpu_kernels_parts_are_summed_in_float32_however_many_forks_there_are():
    rows = [row([*[1] * (1 + i), 2], [0]) for i in range(200)]
    packing = pack(rows, [np.arange(len(one.tokens)) for one in rows])
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        query, key, value = (x.to(dtype).requires_grad_() for x in random_inputs(len(packing.tokens)))
        output = PackedAttention(packing, torch.device("cpu"))(query, key, value, AttentionOptions(0.1))
        output.sum().backward()
        results.append((output, value.grad))
    assert max(map(error, *results)) < 2**-8


def test_soft_capped_scores_keep_their_precision():
    query, key, value = random_inputs(32)
    query[..., 0], key[..., 0] = 8, 16  # every score is near 32, which bfloat16 rounds to a quarter
    outputs, gradients = [], []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [x.to(dtype).detach().requires_grad_() for x in (query, key, value)]
        outputs.append(attend_after(*inputs, AttentionOptions(0.25, softcap=50.0)))
        weighted(outputs[-1]).backward()
        gradients.append(torch.cat([x.grad[..., 1:].flatten() for x in inputs]))
    assert error(*outputs) < 2**-8 and error(*gradients) < 2**-7


def test_a_samples_own_values_count_when_its_prompt_has_nearly_all_the_attention():
    attend, tokens = one_tree(prompt=4, samples=2)
    query, key, value = (torch.zeros_like(x) for x in random_inputs(tokens))
    query[..., 0], key[:, :, :4, 0], value[:, :, 4:] = 1, 7, 1000
    outputs = [
        attend(*(x.to(dtype) for x in (query, key, value)), AttentionOptions(1.0))
        for dtype in (key.dtype, torch.float32)
    ]
    assert error(*outputs) < 2**-7
