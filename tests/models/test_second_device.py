"""No tensor stays on the host by mistake: models run on a simulated second device, and give the CPU's results."""

import numpy as np
import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.models.rows import TokenRow
from chatflow.models.scoring import Classifier, ValueModel
from chatflow.models.vision.families import VisionSettings
from chatflow.rollout.builtin import sampling
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.builtin.noise import counter_noise
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SampleRequest, SamplingParams
from scripts.harness.tiny import save_tiny_classifier
from tests.models.architectures import PACKED, save
from tests.models.reference import mixed_rows, weighted
from tests.rollout.with_images import image_gap, two_turns
from tests.second_device import NAME, second_device_process


@pytest.fixture(scope="module")
def on_second_device():
    with second_device_process() as process:
        yield lambda function, *args: process.submit(function, NAME, *args).result()


def gradient(model):
    return torch.cat([weight.grad.cpu().float().flatten() for weight in model.parameters() if weight.grad is not None])


def mix_devices(device):
    return torch.ones(2, device=device) + torch.ones(2)


def sample_two_turns(model):
    """Rows that share prompts, wait for a slot in the cache, and get an observation between their turns."""
    sampler, params = BuiltinEngine(model, 100, 16), SamplingParams(4, 1.0, 50, 0.9, tuple(range(30)))
    rollouts = [Rollout(SampleRequest(one.prompt, (i,)), params, sampler) for i, one in enumerate(mixed_rows())]
    for rollout in rollouts:
        rollout.in_episode = True
    with sampler.running():
        sampler.decode(rollouts, None)
        for rollout in rollouts:
            rollout.in_episode = False
            rollout.begin_turn([40, 41, 42], 3)
        sampler.decode(rollouts, None)
    rows = [TokenRow(each.whole(), np.array([False] * len(each.prompt) + each.sampled)) for each in rollouts]
    return rows, np.concatenate([each.logprobs for each in rollouts], dtype=np.float32)


def sample_and_train(device, path, dtype):
    model = LanguageModel.load(path, device=torch.device(device), dtype=dtype)
    rows, sampled = sample_two_turns(model)
    with torch.no_grad():
        gap = np.abs(model(rows, 1.0)[0].cpu().numpy() - sampled).mean()
    scores = model(mixed_rows(), 0.7, "grad")
    assert scores.device.type == device
    weighted(scores.cpu()).backward()
    return model.packed, gap, scores.detach().cpu().numpy(), gradient(model).numpy()


def sample_from_images(device, path, trained):
    model = LanguageModel.load(
        path, device=torch.device(device), dtype=torch.float32, vision=VisionSettings({}, trained)
    )
    return two_turns(BuiltinEngine(model, 100, 16), path)


def score_and_train(device, kind, path):
    model = kind.load(path, device=torch.device(device), dtype=torch.float32)
    scores = model(mixed_rows(vocabulary=100))
    assert scores.device.type == device
    weighted(scores.cpu()).backward()
    return scores.detach().cpu().numpy(), gradient(model).numpy()


def assert_near(ours, theirs, tolerance):
    for one, expected in zip(ours, theirs, strict=True):
        assert np.linalg.norm(one - expected) < tolerance * np.linalg.norm(expected)


def test_the_device_refuses_an_operand_from_the_host(on_second_device):
    with pytest.raises(RuntimeError, match="two devices"):
        on_second_device(mix_devices)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float32) for name in ("gpt2", "llama", "qwen2", "gemma2", "bloom", "longrope", "roberta")),
        ("hybrid", torch.float32),
        *((name, torch.bfloat16) for name in ("phi", "mistral", "gemma2")),
    ],
)
def test_a_language_model_loads_samples_and_trains(on_second_device, tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(sampling, "exponential_noise", counter_noise)  # so that the CPU samples the device's rows
    path, tolerance = save(tmp_path, name), 1e-4 if dtype == torch.float32 else 0.05
    packed, gap, *results = on_second_device(sample_and_train, path, dtype)
    _, cpu_gap, *expected = sample_and_train("cpu", path, dtype)
    assert packed == (name in (*PACKED, "hybrid"))
    assert abs(gap - cpu_gap) < tolerance  # only LongRoPE has a gap on the CPU
    assert_near(results, expected, tolerance)


@pytest.mark.parametrize(("name", "trained"), [("gemma3", False), ("qwen3_vl", True)])
def test_a_model_samples_from_images(on_second_device, vision_model, name, trained):
    assert image_gap(vision_model(name), on_second_device(sample_from_images, vision_model(name), trained)) < 1e-4


@pytest.mark.parametrize(("kind", "arch"), [(ValueModel, "llama"), (Classifier, "llama"), (Classifier, "distilbert")])
def test_a_model_with_a_small_head_scores_and_trains(on_second_device, tmp_path, kind, arch):
    path = save_tiny_classifier(tmp_path, ["SCORE"], arch)
    assert_near(on_second_device(score_and_train, kind, path), score_and_train("cpu", kind, path), 1e-4)
