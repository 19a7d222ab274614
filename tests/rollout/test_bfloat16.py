"""In bfloat16 the sampler and the trainer agree, also where scores or logits are far from zero."""

import numpy as np
import torch

from chatflow.models.language import LanguageModel
from chatflow.rollout.request import Request, SamplingParams
from chatflow.rollout.sampler import Sampler
from tests.models.reference import row
from tests.tiny import save_biased_qwen2

BFLOAT16 = {"device": torch.device("cpu"), "dtype": torch.bfloat16}


def sample(model):
    """Sampled rows, and the sampler's log-probs of their tokens."""
    prompts = [np.random.default_rng(i).integers(3, 300, 9 + i) for i in range(4)]
    requests = [Request(prompt, (i, k)) for i, prompt in enumerate(prompts) for k in range(4)]
    completions = Sampler(model, 4096, 512).sample(requests, SamplingParams(24, 1.0, None, 1.0, ()))
    rows = [row(request.prompt, done.tokens) for request, done in zip(requests, completions, strict=True)]
    return rows, torch.from_numpy(np.concatenate([done.logprobs for done in completions]))


@torch.no_grad()
def logprob_gap(model):
    rows, sampled = sample(model)
    return (model(rows, 1.0)[0] - sampled).abs().mean()


def test_large_attention_scores_leave_the_sampler_and_the_trainer_in_agreement(tmp_path):
    model = LanguageModel.load(save_biased_qwen2(tmp_path), **BFLOAT16)
    assert model.tuned
    assert logprob_gap(model) < 0.02
