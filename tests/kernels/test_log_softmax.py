"""The head with its Triton kernels, against float64 autograd on whole logits."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier
from unittest import mock

import pytest
import torch
from torch import nn

from chatflow.models import head as heads
from chatflow.models.head import Head
from chatflow.parallel.mesh import Axis
from tests.kernels.without_gpu import SHARED_BYTES, compiled_for, on_any_device

needs_triton = pytest.mark.needs("triton")
TEMPERATURE = 1.3


def make_case(dtype=torch.float32, vocabulary=2500, bias=True, tokens=5):
    """States, weight, bias, targets, and the gradient that comes back for the scores."""
    generator = torch.Generator().manual_seed(vocabulary)
    shapes = (tokens, 16), (vocabulary, 16), (vocabulary,)
    states, weight, offsets = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    targets[0], targets[-1] = 0, vocabulary - 1
    return states, weight, offsets if bias else None, targets, torch.randn(tokens, 2, generator=generator).T


def plain(head, entropy, states, weight, bias, targets, upstream):
    inputs = [tensor.double().requires_grad_() for tensor in (states, weight, bias) if tensor is not None]
    logits = head.scale * nn.functional.linear(*inputs)
    logits = logits if head.softcap is None else head.softcap * (logits / head.softcap).tanh()
    distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
    scores = torch.stack([distribution.log_prob(targets), distribution.entropy() * (entropy == "grad")])
    return scores.detach(), *torch.autograd.grad(scores, inputs, upstream.double())


def scored(head, entropy, states, weight, bias, targets, upstream, vocabulary=None):
    """Whether the kernels ran, and the scores followed by the gradients."""
    linear = nn.Linear(1, 1, bias=False)
    linear.weight, linear.out_features = nn.Parameter(weight), vocabulary or len(weight)
    linear.bias = None if bias is None else nn.Parameter(bias)
    states = states.clone().requires_grad_()
    scores = head.score(linear, states, targets, TEMPERATURE, entropy)
    grads = torch.autograd.grad(scores, [states, *linear.parameters()], upstream)
    return scores.grad_fn.fused, (scores.detach(), *grads)


def fused(*args):
    with on_any_device():
        used, results = scored(*args)
    assert used
    return results


def assert_close(actual, expected, dtype=torch.float32):
    assert [tensor.dtype for tensor in actual] == [torch.float32] + [dtype] * (len(expected) - 1)
    assert (actual[0] - expected[0]).abs().max() < 2e-5
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert (ours - theirs).norm() < max(torch.finfo(dtype).eps, 1e-5) * theirs.norm()


@needs_triton
@pytest.mark.parametrize("entropy", ["none", "grad"])
@pytest.mark.parametrize(
    ("head", "dtype", "vocabulary", "bias"),
    [
        (Head(), torch.float32, 4500, False),
        (Head(0.5, 30.0, block_logits=5 * 1024, kept_logits=5 * 1024), torch.float32, 2049, True),
        (Head(softcap=3.0, kept_logits=0), torch.bfloat16, 2500, False),
        (Head(2.0, block_logits=1), torch.bfloat16, 130, True),
    ],
)
def test_the_fused_head_gives_plain_scores_and_gradients(run, head, dtype, vocabulary, bias, entropy):
    case = make_case(dtype, vocabulary, bias)
    results = run(fused, head, entropy, *case)
    assert_close(results, plain(head, entropy, *case), dtype)
    assert all(map(torch.equal, results, run(fused, head, entropy, *case)))


@needs_triton
def test_banned_tokens_are_left_out_and_a_nan_is_not_hidden(run):
    states, weight, bias, targets, upstream = make_case()
    bias[1:2400], targets[1:] = -torch.inf, 2450
    case = states, weight, bias, targets, upstream
    assert_close(run(fused, Head(), "grad", *case), plain(Head(), "grad", states, weight, bias.clamp(-1e4), *case[3:]))
    bias[7] = torch.nan
    assert all(tensor.isnan().all() for tensor in run(fused, Head(), "grad", *case)[:2])


def fused_in_shards(states, weight, bias, targets, upstream):
    """Three tensor-parallel ranks, as threads that take turns and exchange their tensors through a list."""
    barrier, posted, turn = Barrier(3, timeout=120), [None] * 3, ThreadPoolExecutor(1)

    class ThreadAxis(Axis):
        def gather(self, tensor):
            posted[self.index] = tensor
            barrier.wait()
            gathered = torch.stack(posted)
            barrier.wait()
            return gathered

        def all_reduce(self, tensor):
            return tensor.copy_(self.gather(tensor).sum(0))

    def rank(index):
        axis = ThreadAxis((0, 1, 2), index)
        share, head = axis.share(len(weight)), Head(softcap=8.0, block_logits=1, axis=axis)
        return scored(head, "grad", states, weight[share], bias[share], targets, upstream, len(weight))

    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__  # the interpreter has global state, so one thread makes all launches
    in_turn = mock.patch.object(GridExecutor, "__call__", lambda *a, **k: turn.submit(launch, *a, **k).result())
    with turn, in_turn, on_any_device(), ThreadPoolExecutor(3) as ranks:
        return list(ranks.map(rank, range(3)))


@needs_triton
def test_shards_of_the_vocabulary_give_the_whole_heads_results(interpreted):
    case = make_case(vocabulary=250)
    used, results = zip(*interpreted(fused_in_shards, *case), strict=True)
    assert all(used)
    of_weight, of_bias = (torch.cat([result[i] for result in results]) for i in (2, 3))
    for scores, of_states, *_ in results:
        assert_close((scores, of_states, of_weight, of_bias), plain(Head(softcap=8.0), "grad", *case))


@contextmanager
def unchecked():
    heads._fused_head_works.cache_clear()
    try:
        with on_any_device():
            yield
    finally:
        heads._fused_head_works.cache_clear()


def with_fault(method, *case):
    """Scores twice while one kernel's results are 5% too large. Also gives the warnings."""
    from chatflow.kernels.log_softmax import LogSoftmax

    right = getattr(LogSoftmax, method)
    with (
        unchecked(),
        mock.patch.object(LogSoftmax, method, lambda *args: 1.05 * right(*args)),
        mock.patch.object(logging.getLogger("chatflow"), "warning") as warn,
    ):
        outcomes = [scored(Head(), "grad", *case) for _ in range(2)]
    return outcomes, [call.args[0] % call.args[1:] for call in warn.call_args_list]


@needs_triton
@pytest.mark.parametrize("method", ["summarize", "gradient"])
def test_a_wrong_kernel_is_replaced_by_torch_with_one_warning(run, method):
    case = make_case(torch.bfloat16)
    outcomes, (warning,) = run(with_fault, method, *case)
    assert warning.startswith("The fused head is not used") and "differs from the eager path" in warning
    for used, results in outcomes:
        assert not used
        assert_close(results, plain(Head(), "grad", *case), torch.bfloat16)


def test_without_triton_torch_is_used_with_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "chatflow.kernels.log_softmax", raising=False)
    case = make_case()
    with unchecked():
        for entropy in ("none", "grad"):
            used, results = scored(Head(), entropy, *case)
            assert not used
            assert_close(results, plain(Head(), entropy, *case))
    (warning,) = caplog.messages
    assert warning.startswith("The fused head is not used") and "ModuleNotFoundError" in warning


def check_in_inference_mode(like):
    before = torch.get_rng_state()
    with unchecked(), torch.inference_mode():
        return heads._fused_head_works(like.device, like.dtype), torch.equal(before, torch.get_rng_state())


@needs_triton
def test_the_check_passes_in_inference_mode_and_leaves_the_random_state(run):
    assert run(check_in_inference_mode, torch.empty(1, dtype=torch.float16)) == (True, True)


@pytest.mark.parametrize("tokens", [300, 16384])
def test_a_gpu_keeps_a_block_of_a_large_micro_batch(tokens):
    with torch.device("meta"):
        states, targets = torch.empty(tokens, 8, requires_grad=True), torch.empty(tokens, dtype=torch.int64)
        kept = Head().for_gpu().score(nn.Linear(8, 151936), states, targets, 1.0, "none").grad_fn.kept
    assert 128 << 20 < sum(block.nbytes for block in kept.values()) <= 256 << 20


@needs_triton
def test_a_head_compiles_four_kernels_for_an_h100():
    with compiled_for(90) as kernels, on_any_device(), mock.patch.object(heads, "_fused_head_works"):
        for tokens, softcap, entropy in [(1, None, "none"), (5, 30.0, "grad"), (16, None, "grad")]:
            scored(Head(1.0, softcap, 1024), entropy, *make_case(torch.bfloat16, 1100, tokens=tokens))
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    # One of each for widths that are multiples of 16, and one for the rest.
    assert sorted(kernel.name for kernel in distinct) == ["_gradient", "_gradient", "_summarize", "_summarize"]
    for kernel in distinct:
        assert kernel.asm["cubin"] and ".target sm_90" in kernel.asm["ptx"] and "atom." not in kernel.asm["ptx"]
        assert kernel.metadata.shared <= min(SHARED_BYTES.values())
    assert sum("ld.global.v4" in kernel.asm["ptx"] for kernel in distinct) == 2
