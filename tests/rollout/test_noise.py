"""The counter-based generator that a GPU samples with, here on the CPU."""

import math

import pytest
import torch

from chatflow.rollout.builtin.noise import _exponential, counter_noise
from tests.engines import seeded_rows

CPU = torch.device("cpu")


def splitmix64(state):
    """The published generator, in Python's integers."""
    while True:
        state = bits = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        yield bits ^ bits >> 31


def steps(rows, count, width):
    """[steps, rows, width]"""
    noise = []
    for _ in range(count):
        noise.append(counter_noise(rows, width, CPU))
        for row in rows:
            row.add(0, 0.0)
    return torch.stack(noise)


@pytest.fixture(scope="module")
def uniform():
    """The noise of rows with consecutive seeds, through the exponential distribution's CDF."""
    return -(-steps(seeded_rows(64), 64, 256).double()).expm1()


def test_a_row_reads_the_splitmix64_sequence_of_its_key_in_order():
    assert next(splitmix64(0)) == 0xE220A8397B1DCDAF
    rows = seeded_rows(4)
    for row, noise in zip(rows, steps(rows, 3, 50).transpose(0, 1), strict=True):
        numbers = splitmix64(row.counter_key)
        expected = [min(bits := next(numbers), 2**64 - bits) / 2**63 for _ in range(150)]
        assert (-(-noise.flatten().double()).expm1()).tolist() == pytest.approx(expected, abs=2e-7)


def test_noise_depends_on_the_seed_and_the_sampled_tokens_alone():
    together, alone = steps(seeded_rows(5), 3, 40), seeded_rows(5)[3]
    for step in range(3):
        for _ in range(2):  # a step whose token was thrown away takes nothing from the row
            assert torch.equal(counter_noise([alone], 40, CPU)[0], together[step, 3])
        alone.add(step, -1.0)
        alone.begin_turn([7, 8, 9], 5)


def test_noise_is_exponential_also_where_it_is_small(uniform):
    count = uniform.numel()
    # Kolmogorov's bound, which a right generator exceeds for one set of seeds in a thousand.
    assert (uniform.flatten().sort().values - torch.arange(count) / count).abs().max() < 1.95 / math.sqrt(count)
    for share in (1e-3, 1e-4):
        assert abs((uniform < share).sum() - share * count) < 4 * math.sqrt(share * count)


@pytest.mark.parametrize("dimension", [0, 1, 2], ids=["steps", "rows", "tokens"])
@pytest.mark.parametrize("lag", [1, 2, 16])
def test_noise_is_independent_of_its_neighbours(uniform, dimension, lag):
    cells = (uniform * 16).long().movedim(dimension, 0)
    first, second = cells.unflatten(0, (-1, 2, lag)).unbind(1)
    seen, expected = (16 * first + second).flatten().bincount(minlength=256), first.numel() / 256
    assert abs(((seen - expected) ** 2 / expected).sum() - 255) < 4 * math.sqrt(2 * 255)  # chi-squared


def test_no_bits_give_noise_of_zero_or_infinity():
    noise = _exponential(torch.tensor([0, 1, -1, 2**63 - 1, -(2**63)]))
    assert noise.isfinite().all() and (1 / noise).isfinite().all() and (noise > 0).all()
