"""The gated delta rule against its definition, one token at a time in float64. fla is simulated by that definition."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from chatflow import kernels
from chatflow.kernels import delta_rule, fla_delta_rule
from chatflow.kernels.delta_rule import DeltaInputs, Segments, chunked_rule, continued_rule, step_rule

CPU = torch.device("cpu")


def random_inputs(tokens, key_heads=2, heads=4, decay=0.1):
    generator = torch.Generator().manual_seed(tokens)
    shapes = [(key_heads, 8), (key_heads, 8), (heads, 6), (heads,), (heads,)]
    query, key, value, rate, beta = (torch.randn(tokens, *shape, generator=generator) for shape in shapes)
    return DeltaInputs(*(x.requires_grad_() for x in (query, key, value, -decay * rate.abs(), beta.sigmoid())))


def by_definition(inputs, lengths, parents, states=None):
    query, key, value, decay, beta = (x.double() for x in inputs)
    heads, width = value.shape[1], key.shape[2]
    query, key = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(heads // x.shape[1], 1) for x in (query, key))
    outputs, last = [], []
    for index, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
        first = value.new_zeros(heads, width, value.shape[2]) if states is None else states[index].double()
        state = first if parent is None else last[parent]
        for at in range(len(outputs), len(outputs) + length):
            state = state * decay[at].exp()[:, None, None]
            written = beta[at, :, None] * (value[at] - (key[at, :, None] @ state)[:, 0])
            state = state + key[at, :, :, None] * written[:, None]
            outputs.append((query[at, :, None] @ state)[:, 0] / width**0.5)
        last.append(state)
    return torch.stack(outputs).to(inputs[2].dtype), torch.stack(last).float()


def assert_near(ours, theirs):
    assert (ours - theirs).abs().max() <= 2e-5 * theirs.abs().max()


@pytest.mark.parametrize("seed", range(8))
def test_outputs_and_gradients_of_a_random_tree_follow_the_definition(monkeypatch, seed):
    chunk, numbers = (4, 4, 4, 64)[seed % 4], np.random.default_rng(seed)
    monkeypatch.setattr(delta_rule, "CHUNK", chunk)
    lengths = numbers.integers(1, 2 * chunk + 2, 9 if chunk < 64 else 4).tolist()
    parents = [int(numbers.integers(i)) if i and numbers.random() < 0.7 else None for i in range(len(lengths))]
    inputs = random_inputs(sum(lengths), key_heads=(1, 2, 4)[seed % 3], decay=(0.05, 2.0)[seed // 4])
    ours, theirs = chunked_rule(inputs, Segments(lengths, parents, CPU)), by_definition(inputs, lengths, parents)[0]
    assert_near(ours, theirs)
    upstream = torch.from_numpy(numbers.standard_normal(ours.shape, np.float32))
    for pair in zip(*(torch.autograd.grad(output, inputs, upstream) for output in (ours, theirs)), strict=True):
        assert_near(*pair)


def test_a_token_that_erases_the_state_leaves_the_later_ones_exact():
    inputs = random_inputs(20)
    inputs.decay.detach()[3] = -1e5
    assert_near(chunked_rule(inputs, Segments([20], [None], CPU)), by_definition(inputs, [20], [None])[0])


@torch.no_grad()
def test_sequences_go_on_from_their_states_by_chunks_and_by_single_tokens():
    lengths, states = [3, 130, 1, 64], torch.randn(4, 4, 8, 6, generator=torch.Generator().manual_seed(0))
    inputs, single = random_inputs(sum(lengths)), random_inputs(4)
    ours = continued_rule(inputs, Segments(lengths, [None] * 4, CPU), states)
    theirs = *by_definition(inputs, lengths, [None] * 4, states), *by_definition(single, [1] * 4, [None] * 4, states)
    for pair in zip([*ours, step_rule(single, states), states], theirs, strict=True):
        assert_near(*pair)


@pytest.fixture
def fla(monkeypatch):
    """Installs a simulated fla, which takes the arguments and shapes that fla-core 0.6 documents."""

    def kernel(*, q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **bounds):
        assert output_final_state and use_qk_l2norm_in_kernel and set(bounds) <= {"cu_seqlens", "cu_seqlens_cpu"}
        assert len(q) == 1 or not bounds
        lengths = bounds["cu_seqlens"].diff().tolist() if bounds else [q.shape[1]] * len(q)
        flat, states = [x.flatten(0, 1) for x in (q, k, v, g, beta)], simulated.change(initial_state)
        output, last = by_definition(flat, lengths, [None] * len(lengths), states)
        return output.view(v.shape), last

    simulated = SimpleNamespace(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)
    simulated.change = lambda states: states
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__=ModuleSpec("fla", None)))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", simulated)
    monkeypatch.setattr(kernels, "TRITON_DEVICES", ("cpu",))
    fla_delta_rule._check.cache_clear()
    yield simulated
    fla_delta_rule._check.cache_clear()


def in_bfloat16(inputs):
    return inputs._replace(**{name: getattr(inputs, name).bfloat16() for name in ("query", "key", "value", "beta")})


def test_fla_is_used_in_half_precision_once_it_has_passed_a_check_made_while_sampling(fla):
    with torch.inference_mode():
        assert fla_delta_rule.rules_for(in_bfloat16(random_inputs(3))) is fla_delta_rule._FLA
    assert fla_delta_rule.rules_for(random_inputs(3)) is fla_delta_rule._TORCH


@pytest.mark.parametrize("fault", [lambda _: None, torch.Tensor.detach], ids=["no first state", "no gradient for it"])
def test_a_wrong_fla_is_not_used_and_its_check_does_not_disturb_recomputation(fla, caplog, fault):
    fla.change = lambda states: None if states is None else fault(states)
    inputs, segments = random_inputs(9), Segments([4, 5], [None, 0], CPU)

    def layer():
        rounded = in_bfloat16(inputs)
        return fla_delta_rule.rules_for(rounded).chunked(rounded, segments).sum()

    ours = torch.autograd.grad(checkpoint(layer, use_reentrant=False), inputs)
    assert "fla's gated delta rule is not used" in caplog.text
    assert all(map(torch.equal, ours, torch.autograd.grad(chunked_rule(in_bfloat16(inputs), segments).sum(), inputs)))
