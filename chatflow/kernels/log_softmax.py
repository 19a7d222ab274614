"""The passes over a block of a head's logits, each as one Triton kernel. Importing this module needs Triton.

`raw` is the linear layer's float32 output, [tokens, the block's part of the vocabulary], and is left as it is. The
logits are `softcap * tanh(scale * raw / softcap) / temperature`, or without a cap `scale * raw / temperature`. No two
programs write to one place, so the results do not depend on their order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chatflow.kernels.functions import tanh

_COLUMNS = 2048  # that a program holds at once
_LEAST = tl.constexpr(-1e30)  # stands for minus infinity, whose product with a probability of 0 would be NaN


class LogSoftmax(NamedTuple):
    """The log-softmax of one batch of tokens, to be taken a block at a time."""

    targets: Tensor
    """[tokens]. With a sharded vocabulary, a target may be in no block."""
    scale: float
    softcap: float | None
    temperature: float

    def summarize(self, raw: Tensor, start: int, chosen: Tensor) -> Tensor:
        """[3, tokens, 1]: the largest logit, and with `x` each logit less that one, the sums of `eˣ` and `x·eˣ`.

        The block begins at token id `start`. Where it has the target, that logit is written to `chosen`, [tokens, 1].
        """
        summary = raw.new_empty(3, len(raw), 1)
        with torch.cuda.device_of(raw):
            _summarize[(len(raw),)](*self._block(raw, start), chosen, summary, COLUMNS=_COLUMNS)
        return summary

    def gradient(self, raw: Tensor, start: int, terms: Tensor, dtype: torch.dtype) -> Tensor:
        """The loss's gradient with respect to `raw`, rounded once to `dtype`.

        `terms` is [tokens, 4]: the whole vocabulary's log-sum-exp and entropy, and the loss's gradients with respect
        to the log-prob and to the entropy, each times `scale / temperature`.
        """
        grad = raw.new_empty(raw.shape, dtype=dtype)
        with torch.cuda.device_of(raw):
            grid = len(raw), -(-raw.shape[1] // _COLUMNS)
            _gradient[grid](*self._block(raw, start), terms.contiguous(), grad, COLUMNS=_COLUMNS)
        return grad

    def _block(self, raw: Tensor, start: int) -> tuple[Tensor, Tensor, int, int, float, float]:
        """The arguments that both kernels begin with. A bound of 0 means no cap."""
        factor, bound = self.scale / (self.softcap or self.temperature), (self.softcap or 0) / self.temperature
        return raw.contiguous(), self.targets.contiguous(), start, raw.shape[1], factor, bound


@triton.jit
def _logits(raw: tl.tensor, factor: tl.tensor, bound: tl.tensor) -> tl.tensor:
    logits = raw * factor
    if bound > 0:
        logits = bound * tanh(logits)
    return logits


@triton.jit(do_not_specialize=["targets", "start"])
def _summarize(
    raw: tl.tensor,
    targets: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    bound: tl.tensor,
    chosen: tl.tensor,
    summary: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    token, tokens = tl.program_id(0), tl.num_programs(0)
    row = raw + token.to(tl.int64) * width
    peak = tl.full([], _LEAST, tl.float32)
    masses, moments = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        logits = _logits(tl.load(row + columns, mask=columns < width, other=0.0), factor, bound)
        logits = tl.where((columns >= width) | (logits < _LEAST), _LEAST, logits)  # `maximum` would hide a NaN
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        shifted, fall = logits - new_peak, peak - new_peak
        probs, decay = tl.exp(shifted), tl.exp(fall)
        masses *= decay
        moments = moments * decay + masses * fall + probs * shifted
        masses += probs
        peak = new_peak
    tl.store(summary + token, peak)
    tl.store(summary + tokens + token, tl.sum(masses, 0))
    tl.store(summary + 2 * tokens + token, tl.sum(moments, 0))
    target = tl.load(targets + token) - start
    if (target >= 0) & (target < width):
        tl.store(chosen + token, _logits(tl.load(row + target), factor, bound))


@triton.jit(do_not_specialize=["targets", "start"])
def _gradient(
    raw: tl.tensor,
    targets: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    bound: tl.tensor,
    terms: tl.tensor,
    grad: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, entropy = tl.load(terms + 4 * token), tl.load(terms + 4 * token + 1)
    grad_logprob, grad_entropy = tl.load(terms + 4 * token + 2), tl.load(terms + 4 * token + 3)
    logits = _logits(tl.load(raw + token * width + columns, mask=columns < width, other=0.0), factor, bound)
    logprobs = tl.where(logits < _LEAST, _LEAST, logits) - total
    grad_raw = tl.exp(logprobs) * (-grad_logprob - grad_entropy * (logprobs + entropy))
    grad_raw += tl.where(columns == tl.load(targets + token) - start, grad_logprob, 0.0)
    if bound > 0:
        squashed = logits * (1 / bound)
        grad_raw *= 1 - squashed * squashed
    tl.store(grad + token * width + columns, grad_raw, mask=columns < width)
