"""Top-k and top-p filtering. Each finds a probability threshold, the floor, without sorting the whole vocabulary.

Top-p is a radix select. The bits of a probability, read as an integer, are in the order of its value, so a histogram
of the mass by the leading bits shows which of them the least kept probability has.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SORTED_UP_TO = 4096  # tokens in a row; so few are sorted faster than the histograms are filled
_UNIT = 2.0**62  # a device adds masses as integers, because a sum of floats depends on the order of its threads
_DIGIT_BITS = 15  # a float32 from 0 to 1 is two such digits
_DIGITS = 2**_DIGIT_BITS
_CPU_DIGIT_BITS = 11


def truncate(probs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keeps the k likeliest tokens, then the fewest of those that hold `top_p` of their probability.

    A token that ties with a kept one is kept too. The others become 0, in place.
    """
    best = probs.topk(top_k, sorted=False).values if top_k and top_k < probs.shape[1] else probs
    if top_p < 1:
        floor = _top_p_floor(best, top_p)
    elif best is not probs:
        floor = best.amin(-1, keepdim=True)
    else:
        return probs
    if probs.is_cpu:  # there, `masked_fill_` branches for each token
        return probs.mul_(torch.ge(probs, floor, out=torch.empty_like(probs)))
    return probs.masked_fill_(probs < floor, 0.0)


def _top_p_floor(probs: Tensor, top_p: float) -> Tensor:
    """[rows, 1]: the greatest probability such that the tokens which have at least it hold `top_p` of a row's sum."""
    if probs.shape[1] <= _SORTED_UP_TO:
        ascending = probs.sort().values
        below = _masses(ascending).cumsum(-1)
        return ascending.gather(1, _first_above(below, _droppable(below, top_p)))
    if probs.is_cpu:
        return torch.tensor([[_row_floor(row, top_p)] for row in probs.numpy()], dtype=probs.dtype, device="cpu")
    return radix_floor(probs, top_p)


def radix_floor(probs: Tensor, top_p: float) -> Tensor:
    """The floor of top-p from two histograms. Its shapes are static, and the host waits for nothing."""
    bits, masses = probs.view(torch.int32), _masses(probs)
    high = (bits >> _DIGIT_BITS).bitwise_and_(_DIGITS - 1)  # the mask keeps NaN inside the histogram
    histogram = masses.new_zeros(len(probs), _DIGITS).scatter_add_(1, high, masses)
    below = histogram.cumsum(-1)
    droppable = _droppable(below, top_p)
    high_digit = _first_above(below, droppable)
    droppable -= below.gather(1, high_digit) - histogram.gather(1, high_digit)

    masses.masked_fill_(high != high_digit.int(), 0)
    below = histogram.zero_().scatter_add_(1, bits & (_DIGITS - 1), masses).cumsum(-1)
    floor_bits: Tensor = high_digit * _DIGITS + _first_above(below, droppable)
    return floor_bits.int().view(torch.float32)


def _masses(probs: Tensor) -> Tensor:
    return (probs * _UNIT).long()


def _droppable(below: Tensor, top_p: float) -> Tensor:
    """The most mass that top-p may drop, from cumulative masses. It is never all of it."""
    total = below[:, -1:]
    return total - (total.double() * top_p).long().clamp_(min=1)


def _first_above(below: Tensor, limit: Tensor) -> Tensor:
    """The first place in each row whose cumulative mass exceeds the limit. Only a row of NaN needs the clamp."""
    return torch.searchsorted(below, limit, right=True).clamp_(max=below.shape[1] - 1)


def _row_floor(probs: NDArray[np.float32], top_p: float) -> float:
    """The floor of top-p on a CPU, which needs no static shapes: each histogram leaves only the tokens of one bin."""
    needed = top_p * probs.sum(dtype=np.float64)
    if np.isnan(needed):
        return 0.0
    while len(probs) > _SORTED_UP_TO:
        bits = probs.view(np.int32)
        bins = bits.max() - bits  # the likeliest first
        if not (span := int(bins.max())):
            return float(probs[0])
        bins >>= max(span.bit_length() - _CPU_DIGIT_BITS, 0)  # so that a flat distribution fills all bins too
        above = np.bincount(bins, probs).cumsum()
        place = above[:-1].searchsorted(needed)
        needed -= above[place - 1] if place else 0
        probs = probs[bins == place]
    descending = np.sort(probs)[::-1]
    return float(descending[descending.cumsum(dtype=np.float64)[:-1].searchsorted(needed)])
