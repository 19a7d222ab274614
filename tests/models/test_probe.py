"""Faults that only the numerical probe can find, planted in a model that passes every other check."""

import errno

import pytest
import torch

from chatflow.models.body import Body
from chatflow.models.probe import agree, find_head, find_obstacle
from chatflow.models.scoring import Classifier
from chatflow.rollout.builtin.padded import cache_is_exact
from scripts.harness.tiny import save_tiny_classifier, save_tiny_lm
from tests.models.reference import CPU, plain_lm


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_ignores_its_positions_is_found(tmp_path, dtype):
    body = plain_lm(save_tiny_lm(tmp_path)).to(dtype).model
    assert find_obstacle(Body(body, packed=True)) is None
    rotate = body.rotary_emb.forward
    body.rotary_emb.forward = lambda x, position_ids: rotate(x, torch.arange(x.shape[1])[None])
    assert find_obstacle(Body(body, packed=True)) == "packed rows change its output"


def test_mixing_tokens_outside_attention_is_found(tmp_path):
    body = plain_lm(save_tiny_lm(tmp_path)).model
    body.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.01 * output.cumsum(1))
    assert find_obstacle(Body(body, packed=True)) == "packed rows change its output"


def test_a_soft_cap_is_measured_although_no_logit_comes_near_it(tmp_path):
    head = find_head(plain_lm(save_tiny_lm(tmp_path, "gemma2", final_logit_softcapping=512.0)))
    assert (head.scale, head.softcap) == (pytest.approx(1.0), 512.0)


def test_rounding_magnified_at_one_token_is_no_fault():
    theirs = torch.ones(24, 8)
    ours = theirs.clone()
    ours[9] += 1e-3
    assert agree(ours, theirs, torch.float32)
    ours[19:] += 1e-3
    assert not agree(ours, theirs, torch.float32)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("std::bad_alloc"),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        ValueError("the model's own"),
    ],
    ids=["memory", "illegal access", "cublas", "host memory", "c++ memory", "system memory", "model"],
)
def test_a_probe_lets_a_failure_of_the_device_through_and_no_other(tmp_path, error):
    def fail(*_):
        raise error

    model = plain_lm(save_tiny_lm(tmp_path / "lm"))
    classifier = Classifier.load(save_tiny_classifier(tmp_path / "classifier"), **CPU)
    for module in (model.model.norm, classifier.model):
        module.register_forward_pre_hook(fail)
    passes = [
        lambda: find_obstacle(Body(model.model, packed=True)) is None,
        lambda: cache_is_exact(model),
        classifier._ignores_padding,
    ]
    for probe in passes:
        if isinstance(error, ValueError):
            assert not probe()
        else:
            with pytest.raises(type(error)):
                probe()
