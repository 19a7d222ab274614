"""Pairs of features, drawn with a seed. `python -m scripts.feature_pairs` runs them all."""

import os
import random

import pytest

from scripts.harness.feature_pairs import PAIRS, needs_ray, run_pair

AVAILABLE = [pair for pair in PAIRS if "vllm" not in pair or os.environ.get("CHATFLOW_VLLM_PYTHON")]


def drawn(count, on_ray):
    pairs = random.Random(0).sample([pair for pair in AVAILABLE if needs_ray(pair) == on_ray], count)
    return [pytest.param(pair, id=" + ".join(pair), marks=[pytest.mark.ray] * on_ray) for pair in pairs]


@pytest.mark.needs("peft")
@pytest.mark.parametrize("pair", drawn(4, on_ray=False) + drawn(1, on_ray=True))
def test_a_pair_works_or_is_refused_before_the_run(pair, tmp_path):
    run_pair(pair, tmp_path)
