"""Top-k and top-p keep the tokens that a full sort in float64 keeps, on the CPU's path and on a GPU's."""

import pytest
import torch

from chatflow.rollout.builtin.truncation import radix_floor, truncate

TOP_P = [1e-30, 0.1, 0.5, 0.9, 0.999, 1 - 1e-7]  # any closer to 1, the rounding of a float64 sum picks the last token


def distributions(vocabulary):
    """One row of each kind, from peaked to flat, and with ties."""
    normal = torch.randn(vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    rows = [scale * normal for scale in (100, 8, 2, 0.1, 1e-3, 1e-6, 0)]
    rows += [(3 * normal).bfloat16().float(), normal.round(), normal.masked_fill(normal < 2, -torch.inf)]
    rows += [torch.where(normal == normal.max(), height, 1e-4 * normal) for height in (9, 200)]
    return torch.stack(rows).softmax(-1)


def kept_by_sorting(probs, top_k, top_p):
    best = probs.double().sort(descending=True).values[:, :top_k]
    mass = best.cumsum(-1)
    floor = best[:, -1:] if top_p == 1 else best.gather(1, (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True))
    return probs * (probs >= floor)


@pytest.mark.parametrize("vocabulary", [300, 4097, 50257])
@pytest.mark.parametrize("top_k", [None, 1, 50, 5000])
def test_the_kept_tokens_are_those_of_a_full_sort(vocabulary, top_k):
    probs = distributions(vocabulary)
    for top_p in [*TOP_P, 1]:
        assert torch.equal(truncate(probs.clone(), top_k, top_p), kept_by_sorting(probs, top_k, top_p))


@pytest.mark.parametrize("vocabulary", [300, 151936])
def test_the_two_histograms_of_a_gpu_find_the_floor_of_a_full_sort(vocabulary):
    probs = distributions(vocabulary)
    for top_p in TOP_P:
        assert torch.equal(probs * (probs >= radix_floor(probs, top_p)), kept_by_sorting(probs, None, top_p))


@pytest.mark.parametrize("vocabulary", [4, 5000])
@pytest.mark.parametrize(("top_p", "count"), [(0.5, 1), (0.51, 2), (0.75, 2), (0.76, 4)])
def test_tokens_that_hold_exactly_top_p_are_enough_and_ties_stay_together(vocabulary, top_p, count):
    probs = torch.zeros(1, vocabulary)
    probs[0, :4] = torch.tensor([0.125, 0.5, 0.125, 0.25])
    assert (probs >= radix_floor(probs, top_p)).sum() == count
    assert truncate(probs, None, top_p).count_nonzero() == count


def test_a_row_of_nan_stays_inside_the_histograms_and_disturbs_no_other():
    probs = distributions(300)[:3]
    expected = radix_floor(probs, 0.9)[2]
    probs[0], probs[1] = torch.nan, -torch.nan
    assert radix_floor(probs, 0.9)[2] == expected
