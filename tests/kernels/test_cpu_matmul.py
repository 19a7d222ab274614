"""Each CPU kernel against float64, whichever of them this processor would take."""

import itertools

import pytest
import torch
from torch.nn import functional

from chatflow.kernels import cpu_matmul
from chatflow.kernels.cpu_matmul import Kernel, add_matmul, kernel_for, linear, matmul
from chatflow.models.language import LanguageModel
from chatflow.models.scoring import Classifier, ValueModel
from scripts.harness.tiny import save_tiny_classifier, save_tiny_lm
from tests.kernels.cpu import use_onednn
from tests.models.architectures import save
from tests.models.reference import (
    CPU,
    assert_close,
    assert_same_gradients,
    mixed_rows,
    plain_lm,
    plain_scores,
    weighted,
)

pytestmark = pytest.mark.skipif(not cpu_matmul.has_onednn(), reason="needs oneDNN on x86")
PREFERS_ONEDNN = cpu_matmul.prefers_onednn.__wrapped__


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def either_library(request, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: request.param)


def layouts(rows, columns):
    return torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows + 1, 2 * columns)[1:, ::2]


def assert_rounded(ours, exact):
    torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("vendor", "instructions", "expected"),
    [
        ("AuthenticAMD", "AVX512", Kernel.ONEDNN),
        ("AuthenticAMD", "AVX2", Kernel.BLAS),
        ("GenuineIntel", "AVX512", Kernel.BLAS),
    ],
)
def test_the_kernel_follows_from_the_processor_and_the_shapes(monkeypatch, vendor, instructions, expected):
    monkeypatch.setattr(cpu_matmul, "_processor", lambda: f"processor\t: 0\nvendor_id\t: {vendor}\n")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", PREFERS_ONEDNN)
    rows, weight = torch.empty(900, 576), torch.empty(1536, 576)
    assert kernel_for(rows, weight.T) is kernel_for(rows, weight.view(576, -1)) is expected
    assert kernel_for(rows[:16], weight.T) is Kernel.ONEDNN_SWAPPED
    assert kernel_for(rows, weight[:8].T) is kernel_for(rows, weight[::2].T) is Kernel.BLAS
    assert kernel_for(rows.bfloat16(), weight.bfloat16().T) is Kernel.BLAS


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (1, 64), (2, 65), (64, 70), (65, 64), (130, 1536)])
def test_any_layout_gives_the_product(either_library, request, threads, rows, columns):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    bias = torch.randn(2 * columns)[::2]
    for left, right in itertools.product(layouts(rows, 72), layouts(72, columns)):
        exact, out = left.double() @ right.double(), torch.empty(rows, columns)
        assert matmul(left, right).is_contiguous()
        assert_rounded(matmul(left, right, bias), exact + bias)
        assert matmul(left, right, out=out) is out
        assert add_matmul(out, left, right) is out
        assert_rounded(out, 2 * exact)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 5, 70])
def test_a_layer_has_torchs_gradients_and_saves_no_view_of_its_weight(either_library, transposed, rows):
    torch.manual_seed(0)
    shapes = (2, rows, 66), (66, 80) if transposed else (80, 66), (80,)
    ours = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, weight, bias = exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    outputs = linear(*ours, transposed=transposed), functional.linear(x, weight.T if transposed else weight, bias)
    # As ZeRO-3 does between the passes: the weight moves, and its old memory is used for something else.
    old, ours[1].data = ours[1].data, ours[1].data.clone()
    old.fill_(torch.nan)
    for output in outputs:
        weighted(output.mul_(2)).backward()  # a model may change a layer's output in place
    assert_rounded(*outputs)
    for tensor, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(tensor.grad.double(), expected.grad, rtol=1e-5, atol=1e-4)


def test_no_product_falls_to_onednns_portable_kernel(monkeypatch, capfd):
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: True)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for rows in (16, 100):
            for left, right in itertools.product(layouts(rows, 96), layouts(96, 128)):
                matmul(left, right)
    calls = [line for line in capfd.readouterr().out.splitlines() if ",exec,cpu," in line]
    assert len(calls) == 3 + 6
    assert not any(",ref:" in call or ",reorder," in call for call in calls)


def weight_products(run):
    """The operators that multiply two matrices while `run` runs."""
    with torch.profiler.profile() as profile:
        run()
    products = {"aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"}
    return products & {event.name for event in profile.events()}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_a_model_takes_onednn_for_every_product_and_matches_transformers(tmp_path, monkeypatch, name, checkpointing):
    use_onednn(monkeypatch.setattr)
    path = save(tmp_path, name)
    model, plain = LanguageModel.load(path, **CPU, activation_checkpointing=checkpointing), plain_lm(path)
    theirs = torch.stack(plain_scores(plain, mixed_rows(), 0.6))
    weighted(theirs).backward()

    def run():
        ours = model(mixed_rows(), 0.6, "grad")
        weighted(ours).backward()
        assert_close(ours, theirs)

    assert weight_products(run) == {"mkldnn::_linear_pointwise"}
    assert_same_gradients(model.model, plain)


def test_a_critic_and_a_classifier_take_onednn(tmp_path, monkeypatch):
    critic = ValueModel.load(save_tiny_lm(tmp_path / "critic"), **CPU)
    torch.nn.init.normal_(critic.model.score.weight)
    for model in (critic, Classifier.load(save_tiny_classifier(tmp_path / "reward"), **CPU)):
        rows, outputs = mixed_rows(100), []
        expected = model(rows)
        with monkeypatch.context() as patch:
            use_onednn(patch.setattr)
            assert "mkldnn::_linear_pointwise" in weight_products(lambda: outputs.append(model(rows)))  # noqa: B023
        assert_close(outputs[0], expected)
