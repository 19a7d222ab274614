"""The CPU's fused operations against autograd in float64, and where a model takes them."""

import pytest
import torch
from torch.nn import functional
from transformers.models.llama import modeling_llama

from chatflow.kernels.cpu_fused import rotate, swiglu_mlp, tanh_gelu
from chatflow.models.language import LanguageModel
from scripts.harness.tiny import SIZES, VOCABULARY, save_tiny_lm
from tests.kernels.cpu import use_onednn
from tests.models.reference import CPU, mixed_rows, weighted


def assert_same_function(ours, theirs, inputs):
    exact = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    outputs = ours(*inputs), theirs(*exact)
    with torch.no_grad():
        assert torch.equal(ours(*inputs), outputs[0])
    for output in outputs:
        weighted(output).backward()
    gradients = [(tensor.grad, twin.grad) for tensor, twin in zip(inputs, exact, strict=True) if twin.requires_grad]
    for actual, expected in (outputs, *gradients):
        torch.testing.assert_close(actual, expected.float())


def test_gelu_is_right_far_into_both_tails():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, -1e4, -100, 0, 100, 1e4, 1e9])])
    assert_same_function(tanh_gelu, lambda x: functional.gelu(x, approximate="tanh"), [x.requires_grad_()])


def test_a_rotation_may_have_other_angles_in_each_half():
    torch.manual_seed(0)
    x, cos, sin = torch.randn(2, 5, 3, 8).transpose(1, 2).requires_grad_(), *torch.randn(2, 2, 1, 5, 8)
    assert_same_function(rotate, lambda x, cos, sin: x * cos + modeling_llama.rotate_half(x) * sin, [x, cos, sin])


@pytest.mark.parametrize("frozen", [(), (0,), (1, 3), (1, 2, 3)])
@pytest.mark.parametrize("onednn", [False, True])
def test_swiglu_gives_the_gradients_that_are_wanted(monkeypatch, onednn, frozen):
    if onednn:
        use_onednn(monkeypatch.setattr)
    torch.manual_seed(0)
    shapes = (2, 5, 6), (9, 6), (9, 6), (6, 9)
    inputs = [(torch.randn(shape) / 2).requires_grad_(i not in frozen) for i, shape in enumerate(shapes)]
    assert_same_function(swiglu_mlp, lambda x, g, u, d: (functional.silu(x @ g.T) * (x @ u.T)) @ d.T, inputs)


def train(model):
    with torch.profiler.profile(record_shapes=True) as profile:
        model(mixed_rows(), 1.0)[0].sum().backward()
    return profile.events()


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("llama", {"_Rotation", "_SwiGLU"}), ("qwen3", {"_Rotation", "_SwiGLU"}), ("gpt2", {"_TanhGELU"})],
)
def test_a_model_takes_the_fused_operations_only_during_a_call(tmp_path, arch, expected):
    rotary = modeling_llama.apply_rotary_pos_emb
    assert expected <= {event.name for event in train(LanguageModel.load(save_tiny_lm(tmp_path, arch), **CPU))}
    assert modeling_llama.apply_rotary_pos_emb is rotary


def test_a_hook_inside_an_mlp_still_runs(tmp_path):
    model, calls = LanguageModel.load(save_tiny_lm(tmp_path), **CPU), []
    model.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    model(mixed_rows(), 1.0)
    assert calls == [1]


@pytest.mark.parametrize("tied", [False, True])
def test_a_tied_embedding_makes_no_table_of_its_own_for_its_gradient(tmp_path, tied):
    model = LanguageModel.load(save_tiny_lm(tmp_path, tie_word_embeddings=tied), **CPU)
    table = [VOCABULARY, SIZES["hidden_size"]]
    on_table = {event.name for event in train(model) if event.input_shapes[:1] == [table]}
    assert ("aten::zero_" in on_table) == (not tied)
    assert not on_table & {"aten::add", "aten::add_", "aten::copy_"}
