"""The SwiGLU kernels against float64, and models that use them against plain transformers."""

import logging
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModel

from chatflow.models import gated_mlp
from chatflow.models.fused import fused_forwards
from chatflow.models.language import LanguageModel
from chatflow.parallel.forwards import Replacer, replace_forward
from scripts.harness.tiny import save_tiny_lm
from tests.kernels.without_gpu import compiled_for, on_any_device
from tests.models.reference import mixed_rows, plain_lm, plain_scores

pytestmark = pytest.mark.needs("triton")


def with_gradients(gate, up, upstream):
    from chatflow.kernels.swiglu import swiglu

    inputs = gate.requires_grad_(), up.requires_grad_()
    output = swiglu(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, upstream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_swiglu_and_its_gradients_are_right_to_their_rounding(run, dtype):
    gate, up, upstream = (3 * torch.randn(3, 301, 7, generator=torch.Generator().manual_seed(0))).to(dtype).mT
    gate[0, :2] = torch.tensor([-200, 200])  # where the exponential overflows
    x, y = gate.double().requires_grad_(), up.double().requires_grad_()
    output = x / (1 + (-x).exp()) * y
    expected = output.detach(), *torch.autograd.grad(output, (x, y), upstream.double())
    for ours, theirs in zip(run(with_gradients, gate, up, upstream), expected, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.double(), theirs, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=2e-5)


def test_halves_that_differ_are_refused():
    with pytest.raises(ValueError, match=r"one shape and dtype, but they are \(2, 3\) in torch.float32 and \(3,\)"):
        with_gradients(torch.ones(2, 3), torch.ones(3), None)


def trained(path, like, checkpointing, error):
    """A model's log-probs and gradients with a kernel that is off by `error`, its calls of it, and the warnings."""
    from chatflow.kernels import swiglu

    right = swiglu.swiglu
    model = LanguageModel.load(path, device=like.device, dtype=like.dtype, activation_checkpointing=checkpointing)
    with (
        on_any_device(),
        mock.patch("chatflow.models.head._fused_head_works", return_value=False),
        mock.patch.object(swiglu, "swiglu", side_effect=lambda *args: (1 + error) * right(*args)) as kernel,
        mock.patch.object(logging.getLogger("chatflow"), "warning") as warn,
    ):
        gated_mlp._fused_swiglu_works.cache_clear()
        logprobs = model.train()(mixed_rows(), 1.0)[0]
        logprobs.sum().backward()
    gated_mlp._fused_swiglu_works.cache_clear()
    warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    return logprobs.detach(), [weight.grad for weight in model.model.parameters()], kernel.call_count, warnings


@pytest.mark.parametrize(("checkpointing", "error", "calls_a_layer"), [(False, 0, 1), (True, 0, 2), (True, 0.01, 0)])
def test_a_model_uses_the_kernel_only_if_it_is_right(run, tmp_path, checkpointing, error, calls_a_layer):
    path = save_tiny_lm(tmp_path, "llama")
    logprobs, grads, calls, warnings = run(trained, path, torch.empty(1), checkpointing, error)
    plain = plain_lm(path)
    expected = plain_scores(plain, mixed_rows(), 1.0)[0]
    expected.sum().backward()
    torch.testing.assert_close(logprobs, expected.detach())
    for ours, weight in zip(grads, plain.parameters(), strict=True):
        assert (ours - weight.grad).norm() < 1e-4 * weight.grad.norm()
    assert calls == 1 + calls_a_layer * plain.config.num_hidden_layers  # the first is the check
    assert [warning.partition(" on this")[0] for warning in warnings] == ["The fused SwiGLU is not used"] * bool(error)


@pytest.mark.parametrize(
    ("arch", "settings", "replaced"),
    [("qwen2", {}, True), ("qwen3", {}, True), ("llama", {"hidden_act": "gelu"}, False), ("phi3", {}, False)],
)
def test_only_llamas_mlp_with_silu_is_replaced_and_only_on_a_gpu(arch, settings, replaced):
    with torch.device("meta"):
        mlp = AutoModel.from_config(AutoConfig.for_model(arch, num_hidden_layers=1, **settings)).layers[0].mlp
    assert mlp not in fused_forwards(mlp)
    with mock.patch("chatflow.kernels.TRITON_DEVICES", ("meta",)), mock.patch.object(gated_mlp, "_fused_swiglu_works"):
        assert (mlp in fused_forwards(mlp)) == replaced
        replace_forward(mlp, mlp.forward, Replacer.TENSOR_PARALLEL)
        assert mlp not in fused_forwards(mlp)


def test_swiglu_compiles_once_for_an_h100_with_wide_loads():
    with compiled_for(90) as kernels:
        for tokens in (1, 7, 16):
            with_gradients(*torch.empty(3, tokens, 4864, dtype=torch.bfloat16))
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    assert sorted(kernel.name for kernel in distinct) == ["_backward", "_forward"]
    for kernel in distinct:
        assert kernel.asm["cubin"] and "ld.global.v4" in kernel.asm["ptx"] and kernel.metadata.shared == 0
