"""One bfloat16 result of the reference says little about how far rounding can move a sensitive model."""

import numpy as np
import pytest
import torch

from chatflow.config.schema import ModelConfig
from chatflow.models.rows import TokenRow
from chatflow.verify.findings import Comparison
from chatflow.verify.networks import NetworkKind
from chatflow.verify.numerics import allow_for_rounding
from chatflow.verify.plain import PlainNetwork
from scripts.harness.tiny import save_tiny_lm

# Relative errors of one SmolLM2-135M gradient in plain transformers, under twelve roundings.
ROUNDINGS = [0.102, 0.146, 0.04, 0.176, 0.302, 0.22, 0.391, 0.716, 0.435, 0.575, 0.618, 0.625]


def allowed(difference, roundings):
    def rounded(draw):
        return difference + roundings[draw], roundings[draw]

    return allow_for_rounding(Comparison("gradient", difference, 0.125, ""), rounded)


def test_a_first_rounding_that_happens_to_be_near_raises_no_alarm():
    comparison = allowed(0.394, ROUNDINGS)
    assert (comparison.status, comparison.tolerance) == ("agrees", 0.604)
    assert "bfloat16 alone" in comparison.note


@pytest.mark.parametrize("rounding", [0.05, float("inf")])
def test_a_difference_that_no_rounding_explains_keeps_its_tolerance(rounding):
    comparison = allowed(0.394, [rounding] * 12)
    assert (comparison.status, comparison.tolerance, comparison.note) == ("differs", 0.125, None)


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_each_draw_rounds_in_another_way_and_no_further(tmp_path, arch):
    settings = ModelConfig(role="policy", path=save_tiny_lm(tmp_path, arch))
    network = PlainNetwork(NetworkKind.POLICY, settings, torch.bfloat16, 1.0, torch.device("cpu"))
    rows = [TokenRow(np.random.default_rng(0).integers(5, 200, 60), np.arange(60) > 3)]
    (exact,) = network.outputs(rows, torch.float32, False)
    drawn = [network.outputs(rows, torch.bfloat16, False, draw)[0] for draw in (0, 1, 2, 3, 0)]

    assert torch.equal(drawn[0], drawn[-1])
    assert len({each.numpy().tobytes() for each in drawn}) == 4
    errors = [float((each - exact).abs().mean()) for each in drawn]
    assert max(errors) < 2 * errors[0]
