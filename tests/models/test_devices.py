"""Lower precision and CUDA. The tests marked `gpu` skip without one."""

import numpy as np
import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.request import SampleRequest, SamplingParams
from scripts.harness.tiny import save_tiny_lm
from tests.models.reference import mixed_rows, plain_lm, plain_scores, row, weighted

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def gradient(model):
    return torch.cat([parameter.grad.flatten().float().cpu() for parameter in model.parameters()])


@pytest.mark.parametrize("arch", ["gpt2", "qwen3", "mistral"])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.bfloat16, 0.05),
        pytest.param("cuda", torch.bfloat16, 0.05, marks=GPU),
        pytest.param("cuda", torch.float32, 1e-4, marks=GPU),
    ],
)
def test_scoring_and_sampling_stay_near_fp32_on_the_cpu(tmp_path, arch, device, dtype, tolerance):
    path = save_tiny_lm(tmp_path, arch)
    model, plain = LanguageModel.load(path, device=torch.device(device), dtype=dtype), plain_lm(path)
    requests = [SampleRequest(one.prompt, (i,)) for i, one in enumerate(mixed_rows())]
    completions = BuiltinEngine(model, 64, 64).sample(requests, SamplingParams(8, 1.0, 50, 0.9, tuple(range(30))))
    rows = [row(request.prompt, done.tokens) for request, done in zip(requests, completions, strict=True)]
    ours, theirs = model(rows, 1.0)[0].cpu(), plain_scores(plain, rows)[0]
    weighted(ours).backward()
    weighted(theirs).backward()
    sampled = torch.from_numpy(np.concatenate([done.logprobs for done in completions]))
    assert model.packed and ours.dtype == torch.float32
    assert (ours - theirs).abs().mean() < tolerance and (sampled - theirs).abs().mean() < tolerance
    assert (gradient(model) - gradient(plain)).norm() < tolerance * gradient(plain).norm()
