import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from chatflow.rollout.builtin.sampling import sample_tokens
from chatflow.rollout.engine import Rollout, SamplingEngine
from chatflow.rollout.request import SampleRequest, SamplingParams, random_stream


def rollouts(count):
    return [Rollout(SampleRequest([1], (3, i)), SamplingParams(10**6, 1.0), SamplingEngine()) for i in range(count)]


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.7), (6, 0.8), (10**6, 1e-9)])
def test_tokens_follow_the_truncated_distribution_and_logprobs_the_whole(top_k, top_p):
    logits, count = 2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0)), 10000
    params = SamplingParams(1, 0.7, top_k, top_p, (), logprob_temperature=1.3)
    tokens, logprobs = sample_tokens(logits.expand(count, -1), rollouts(count), params)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 600)(None, logits / 0.7))[0].softmax(0)
    seen = tokens.bincount(minlength=600)
    assert not seen[expected == 0].any()
    assert ((seen - count * expected).abs() <= 4 * (count * expected * (1 - expected)).sqrt() + 2).all()
    torch.testing.assert_close(logprobs, (logits[0] / 1.3).log_softmax(0)[tokens])


def test_rounding_noise_in_the_logits_changes_no_token():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 50257, generator=generator)
    noisy = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    first, second = (sample_tokens(scores, rollouts(200), SamplingParams(1, 1.0))[0] for scores in (logits, noisy))
    assert torch.equal(first, second) and len(first.unique()) > 190


def test_seeds_that_differ_by_a_trailing_zero_are_different():
    assert random_stream((1,)).random() != random_stream((1, 0)).random()
