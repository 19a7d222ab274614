"""Draws each row's next token from its logits, with the row's own random numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chatflow.rollout.builtin.noise import exponential_noise
from chatflow.rollout.builtin.truncation import truncate
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SamplingParams

_BLOCK = 256


def sample_tokens(logits: Tensor, rows: Sequence[Rollout], params: SamplingParams) -> tuple[Tensor, Tensor]:
    """A token for each row of fp32 logits, and its log-prob before top-k and top-p.

    Both stay on the device, and the host does not wait for it. Each row must take its token before it is sampled again.
    """
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        probs = truncate(_scaled(logits, params.temperature).softmax(-1), params.top_k, params.top_p)
        tokens = _gumbel_max(probs, rows)
        if params.temperature == params.logprob_temperature:
            # Truncation does not renormalise, and the probability of a token that was drawn has not underflowed.
            return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()
    return tokens[:, 0], _scaled(logits, params.logprob_temperature).log_softmax(-1).gather(1, tokens)[:, 0]


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def _gumbel_max(probs: Tensor, rows: Sequence[Rollout]) -> Tensor:
    """Gumbel-max, as probs over exponential noise: first among blocks of tokens, then within the winner.

    Rounding changes the token only on a near tie between the two leaders. Inverting a cumulative sum would
    shift every boundary at once, and noise for each token of the vocabulary would cost as much as a layer.
    """
    vocabulary = probs.shape[1]
    whole, rest = divmod(vocabulary, _BLOCK)
    sums = probs[:, : whole * _BLOCK].unflatten(1, (whole, _BLOCK)).sum(-1)
    if rest:  # padding the last block would copy all of them
        sums = torch.cat([sums, probs[:, -rest:].sum(-1, keepdim=True)], 1)
    count = sums.shape[1]
    noise = exponential_noise(rows, count + _BLOCK, probs.device)
    winner = (sums / noise[:, :count]).argmax(-1, keepdim=True)
    tokens = torch.arange(_BLOCK, device=probs.device).add(winner, alpha=_BLOCK)
    padding = tokens >= vocabulary
    within = probs.gather(1, tokens.clamp_(max=vocabulary - 1)).masked_fill_(padding, 0.0)
    return tokens.gather(1, (within / noise[:, count:]).argmax(-1, keepdim=True))
