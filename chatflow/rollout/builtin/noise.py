"""The random numbers that decide each row's next token. They depend on the row alone, and not on its batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import random_stream

_SMALLEST = 1e-30  # probabilities are divided by the noise
# The constants of SplitMix64, as signed integers: its increment, and the shift and multiplier of each round.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def exponential_noise(rows: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """`width` positive float32 numbers for each row, from the standard exponential distribution."""
    if device.type != "cpu":
        return counter_noise(rows, width, device)
    noise = np.empty((len(rows), width))
    for row, numbers in zip(rows, noise, strict=True):
        if row.stream_is_ahead:
            _rewind(row, width)
        row.stream.standard_exponential(out=numbers)
    return torch.from_numpy(noise).float().clamp_(min=_SMALLEST)


def _rewind(row: Rollout, width: int) -> None:
    """Puts the row's stream where it was after the latest token that the row took."""
    row.stream, row.stream_is_ahead = random_stream(row.seed), False
    for _ in row.logprobs[row.seeded_at :]:
        row.stream.standard_exponential(width)


def counter_noise(rows: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """Noise that is made on the device, as a function of each row's seed and of how many tokens it has sampled.

    A row reads the SplitMix64 sequence that its key starts, `width` numbers for each token. That generator hashes a
    counter, so any part of the sequence is computed at once, and the host sends one integer for each row.
    """
    keys = np.array([row.counter_key for row in rows], np.int64)
    used = np.array([len(row.logprobs) for row in rows], np.int64) * width
    starts = torch.from_numpy(keys + used * _INCREMENT)  # all of this arithmetic wraps around
    if device.type == "cuda":
        starts = starts.pin_memory()  # a copy from pageable memory may wait for the device
    offsets = torch.arange(1, width + 1, device=device) * _INCREMENT
    bits = starts.to(device, non_blocking=True)[:, None] + offsets
    for shift, multiplier in _ROUNDS:
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)  # the mask undoes the extension of the sign
        bits *= multiplier
    return _exponential(bits)  # the generator's last shift is left out, since it changes only low bits


def _exponential(bits: Tensor) -> Tensor:
    """From uniform int64. An unlikely token wins only with small noise, so that end has float32's full precision."""
    minus_uniform = bits.float().abs_().mul_(-(2.0**-63)).clamp_(2.0**-24 - 1, -_SMALLEST)
    return minus_uniform.log1p_().neg_()
