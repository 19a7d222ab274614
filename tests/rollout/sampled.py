"""Requests for the built-in engine, and what shows how it served them."""

from contextlib import contextmanager

import numpy as np
import torch

from chatflow.models.rows import TokenRow
from chatflow.rollout.request import SampleRequest, SamplingParams
from tests.models.reference import assert_close, plain_lm, plain_scores

PARAMS = SamplingParams(12, 0.6, None, 1.0, stop_ids=tuple(range(0, 300, 13)), logprob_temperature=0.6)


def requests(lengths=(9, 1, 4, 9, 30), samples=3):
    prompts = [np.random.default_rng(i).integers(3, 300, length) for i, length in enumerate(lengths)]
    for prompt in prompts:
        prompt[2:3] = 1  # the pad id
    return [SampleRequest(prompt, (7, i, k)) for i, prompt in enumerate(prompts) for k in range(samples)]


def tokens(completions):
    return [completion.tokens.tolist() for completion in completions]


@contextmanager
def counting_tokens(model):
    """The tokens of each forward pass."""
    fed = []
    with model.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel())):
        yield fed


def assert_exact_logprobs(model, rollouts):
    scored = [TokenRow(each.whole(), np.array([False] * len(each.prompt) + each.sampled)) for each in rollouts]
    with torch.no_grad():
        expected = plain_scores(plain_lm(model.model.name_or_path), scored, 0.6)[0]
    assert_close(np.concatenate([each.logprobs for each in rollouts], dtype=np.float32), expected)
