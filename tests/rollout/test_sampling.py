import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from chatflow.rollout.builtin import sampling
from chatflow.rollout.builtin.noise import counter_noise, exponential_noise
from chatflow.rollout.builtin.sampling import sample_tokens
from chatflow.rollout.request import SamplingParams, random_stream
from tests.engines import seeded_rows
from tests.second_device import NAME, second_device_process

TRUNCATIONS = [(None, 1.0), (5, 1.0), (None, 0.7), (6, 0.8), (10**6, 1e-9)]


def normal_logits(rows, vocabulary, seed=0):
    return torch.from_numpy(2 * np.random.RandomState(seed).randn(rows, vocabulary)).float()


def sample_twice(device, vocabulary, params):
    """The tokens and the log-probs of two steps of four rows."""
    rows = seeded_rows(4)
    for step in range(2):
        tokens, logprobs = sample_tokens(normal_logits(4, vocabulary, step).to(device), rows, params)
        assert tokens.device.type == logprobs.device.type == device
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.add(token, logprob)
    return [row.tokens[step] for step in range(2) for row in rows], [row.logprobs for row in rows]


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "top_k", "top_p", "released"),
    [
        (50257, 1.0, None, 1.0, [18965, 41922, 43543, 45970, 22463, 38336, 45011, 27342]),
        (49152, 0.7, None, 1.0, [19045, 8363, 43581, 19086, 23796, 39457, 46253, 28502]),
        (50257, 0.7, 40, 1.0, [19045, 41875, 18338, 32183, 22477, 8723, 45011, 42052]),
        (50257, 1.0, None, 0.9, [18965, 41922, 43543, 45970, 22463, 38336, 45011, 27342]),
        (49152, 1.3, 5000, 0.95, [19045, 8363, 43581, 45928, 23796, 39518, 46228, 28623]),
        (50257, 1.0, 40, 0.8, [19045, 41875, 18276, 32183, 22477, 15022, 45011, 45873]),
        (200, 1.0, None, 0.9, [3, 72, 65, 134, 68, 105, 173, 132]),
    ],
)
def test_on_a_cpu_a_seed_gives_the_tokens_of_the_first_release(vocabulary, temperature, top_k, top_p, released):
    params = SamplingParams(9, temperature, top_k, top_p, logprob_temperature=0.7)
    assert sample_twice("cpu", vocabulary, params)[0] == released


@pytest.mark.parametrize(("noise", "logprob_temperature"), [(exponential_noise, 1.3), (counter_noise, 0.7)])
@pytest.mark.parametrize(("top_k", "top_p"), TRUNCATIONS)
def test_tokens_follow_the_truncated_distribution_and_logprobs_the_whole(
    monkeypatch, top_k, top_p, noise, logprob_temperature
):
    monkeypatch.setattr(sampling, "exponential_noise", noise)
    logits, count = 2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0)), 10000
    params = SamplingParams(1, 0.7, top_k, top_p, (), logprob_temperature)
    tokens, logprobs = sample_tokens(logits.expand(count, -1), seeded_rows(count), params)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 600)(None, logits / 0.7))[0].softmax(0)
    seen = tokens.bincount(minlength=600)
    assert not seen[expected == 0].any()
    assert ((seen - count * expected).abs() <= 4 * (count * expected * (1 - expected)).sqrt() + 2).all()
    torch.testing.assert_close(logprobs, (logits[0] / logprob_temperature).log_softmax(0)[tokens])


def test_the_last_token_of_a_partial_block_is_no_likelier_than_the_others():
    logits = torch.full((2000, 258), -torch.inf)
    logits[:, -3:] = 0
    seen = sample_tokens(logits, seeded_rows(2000), SamplingParams(1, 1.0))[0].bincount()
    assert seen[255:].sum() == 2000 and (seen[255:] - 2000 / 3).abs().max() < 85  # four standard deviations


def test_rounding_noise_in_the_logits_changes_no_token():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 50257, generator=generator)
    noisy = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    first, second = (sample_tokens(scores, seeded_rows(200), SamplingParams(1, 1.0))[0] for scores in (logits, noisy))
    assert torch.equal(first, second) and len(first.unique()) > 190


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("top_k", "top_p"), TRUNCATIONS)
def test_logits_that_are_not_finite_show_in_their_own_rows_logprob(top_k, top_p, bad):
    logits = normal_logits(2, 5000)
    logits[0, 4999] = bad
    logprobs = sample_tokens(logits, seeded_rows(2), SamplingParams(1, 1.0, top_k, top_p))[1]
    assert logprobs.isfinite().tolist() == [False, True]


def test_seeds_that_differ_by_a_trailing_zero_are_different():
    assert random_stream((1,)).random() != random_stream((1, 0)).random()


def test_a_simulated_device_samples_what_the_cpu_does_with_the_same_noise(monkeypatch):
    monkeypatch.setattr(sampling, "exponential_noise", counter_noise)
    with second_device_process() as process:
        for top_k, top_p in [*TRUNCATIONS, (5000, 0.5)]:
            arguments = 9000, SamplingParams(9, 0.7, top_k, top_p, logprob_temperature=0.7)
            assert process.submit(sample_twice, NAME, *arguments).result() == sample_twice("cpu", *arguments)


@pytest.mark.parametrize(("top_k", "top_p"), TRUNCATIONS)
def test_a_device_is_never_read_gets_one_number_a_row_and_sorts_no_vocabulary(top_k, top_p):
    """A meta tensor has no values, so reading one fails, as does an operation whose shape depends on them."""
    uploads, sorted_widths = [], [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            output = operation(*args, **kwargs or {})
            if operation is torch.ops.aten._to_copy.default and args[0].is_cpu and output.is_meta:
                uploads.append((args[0].numel(), kwargs.get("non_blocking")))
            if operation.overloadpacket is torch.ops.aten.sort:
                sorted_widths.append(args[0].shape[1])
            return output

    logits = torch.empty(256, 151936, device="meta")
    with Watch():
        tokens, logprobs = sample_tokens(logits, seeded_rows(256), SamplingParams(1, 0.7, top_k, top_p))
    assert tokens.shape == logprobs.shape == (256,)
    assert uploads == [(256, True)] and max(sorted_widths) <= 6
