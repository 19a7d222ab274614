"""Draws each row's next token from its own stream of random numbers."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from chatflow.rollout.builtin.noise import exponential_noise
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SamplingParams

_BLOCK = 256


def sample_tokens(logits: Tensor, rows: Sequence[Rollout], params: SamplingParams) -> tuple[Tensor, Tensor]:
    """A token for each row of fp32 logits, and its log-prob before top-k and top-p.

    Both stay on the device, and the host does not wait for it. Each row must take its token before it is sampled again.
    """
    logprobs = _scaled(logits, params.logprob_temperature).log_softmax(-1)
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        if params.temperature != params.logprob_temperature:
            probs = _scaled(logits, params.temperature).softmax(-1)
        else:
            probs = logprobs.exp()
        tokens = _gumbel_max(_truncated(probs, params.top_k, params.top_p), rows)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def _truncated(probs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keeps the k likeliest tokens, then the fewest of those that hold `top_p` of their probability."""
    if top_k is None and top_p == 1:
        return probs
    best = probs.topk(min(top_k or probs.shape[1], probs.shape[1]), sorted=top_p < 1).values
    if top_p < 1:
        mass = best.cumsum(-1)
        floor = best.gather(1, (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True))
    else:
        floor = best.amin(-1, keepdim=True)
    return probs.masked_fill_(probs < floor, 0.0)


def _gumbel_max(probs: Tensor, rows: Sequence[Rollout]) -> Tensor:
    """Gumbel-max, as probs over exponential noise: first among blocks of tokens, then within the winner.

    Rounding changes the token only on a near tie between the two leaders. Inverting a cumulative sum would
    shift every boundary at once, and noise for each token of the vocabulary would cost as much as a layer.
    """
    if spare := -probs.shape[1] % _BLOCK:
        probs = functional.pad(probs, (0, spare))
    blocks = probs.view(len(probs), -1, _BLOCK)
    count = blocks.shape[1]
    noise = exponential_noise(rows, count + _BLOCK, probs.device)
    winner = (blocks.sum(-1) / noise[:, :count]).argmax(-1, keepdim=True)
    within = blocks.gather(1, winner[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return winner * _BLOCK + (within / noise[:, count:]).argmax(-1, keepdim=True)
