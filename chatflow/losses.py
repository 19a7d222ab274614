"""Objectives for `train`.

Per-token arguments are flat tensors, with one entry for each token that is trained. In a loss that is
averaged over rows or groups, `advantages` and `score` have one entry for each row.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from chatflow.flow.call import log
from chatflow.flow.declare import loss
from chatflow.records.errors import RunFailed
from chatflow.roles.objective import Rows

__all__ = ["clip", "clip_sequence", "clip_sum", "dpo", "kl", "nll", "pairwise", "value"]

_MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
_MAX_KL = 10.0  # for one token of the KL term, as in verl and OpenRLHF


def kl(logprobs: Tensor, ref: Tensor, estimator: Literal["k1", "k2", "k3"] = "k3") -> Tensor:
    """Per-token estimates of KL(policy || reference), from tokens that the policy sampled."""
    difference = logprobs - ref
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    if estimator == "k3":
        bounded = difference.clamp(min=-_MAX_LOG_RATIO)
        return torch.expm1(-bounded) + bounded
    raise ValueError(f'the KL estimator is "k1", "k2" or "k3", not {estimator!r}')


def _clipped(log_ratio: Tensor, advantages: Tensor, low: float, high: float | None, dual: float | None) -> Tensor:
    advantages = advantages.where(~advantages.isnan(), 0.0)  # an unscored sample
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(1 - low, 1 + (low if high is None else high))
    log("clip_fraction", advantages * bounded < advantages * ratio)
    if dual is not None:
        if dual <= 1:
            raise ValueError(f"dual_clip is {dual}, which would clip a ratio of 1; make it above 1, such as 3")
        log("dual_clip_fraction", (advantages < 0) & (ratio > dual))
        ratio, bounded = (each.where(advantages >= 0, each.clamp(max=dual)) for each in (ratio, bounded))
    return -torch.minimum(advantages * ratio, advantages * bounded)


def _corrected(
    logprobs: Tensor, old: Tensor, proximal: Tensor | None, cap: float, reduce: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor | float]:
    """The log-ratio to clip, and its weight.

    Where the sampler's log-probs are not the trainer's, the ratio is taken to the trainer's own from before the
    update, and a truncated importance weight makes up for the tokens having come from the sampler.
    """
    reduce = reduce or (lambda values: values)
    if proximal is None:
        return reduce(logprobs - old), 1.0
    weight = reduce(proximal - old).exp().clamp(max=cap)
    log("importance_weight", weight)
    return reduce(logprobs - proximal), weight


def _penalty(logprobs: Tensor, ref: Tensor | None, coef: float) -> Tensor:
    if not coef:
        return torch.zeros_like(logprobs)
    if ref is None:
        raise ValueError("kl_coef needs the reference's log-probs; pass ref=models.ref.logprobs(seqs)")
    # k3 grows exponentially, so without a bound one token that the policy finds unlikely would take over the update.
    return coef * kl(logprobs, ref).clamp(max=_MAX_KL)


@loss
def clip(
    logprobs: Tensor,
    advantages: Tensor,
    old: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    ref: Tensor | None = None,
    kl_coef: float = 0.0,
    proximal: Tensor | None = None,
    importance_cap: float = 2.0,
) -> Tensor:
    """PPO's objective, with the ratio to `old` held in [1 - clip, 1 + clip_high], plus a k3 KL to `ref`.

    Where the advantage is negative, `dual_clip` also bounds the ratio from above (Ye et al. 2020). A token's KL
    counts as at most 10, and has no gradient beyond that.
    """
    log_ratio, weight = _corrected(logprobs, old, proximal, importance_cap)
    return weight * _clipped(log_ratio, advantages, clip, clip_high, dual_clip) + _penalty(logprobs, ref, kl_coef)


@loss(per="row")
def clip_sum(
    logprobs: Tensor,
    advantages: Tensor,
    old: Tensor,
    rows: Rows,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    ref: Tensor | None = None,
    kl_coef: float = 0.0,
    divisor: float = 1.0,
    proximal: Tensor | None = None,
    importance_cap: float = 2.0,
) -> Tensor:
    """`clip`, summed over each row and divided by a constant. In the first update this is REINFORCE."""
    log_ratio, weight = _corrected(logprobs, old, proximal, importance_cap)
    objective = weight * _clipped(log_ratio, rows.spread(advantages), clip, clip_high, dual_clip)
    return rows.sum(objective + _penalty(logprobs, ref, kl_coef)) / divisor


@loss(per="row")
def clip_sequence(
    logprobs: Tensor,
    advantages: Tensor,
    old: Tensor,
    rows: Rows,
    *,
    clip: float = 3e-4,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    ref: Tensor | None = None,
    kl_coef: float = 0.0,
    proximal: Tensor | None = None,
    importance_cap: float = 2.0,
) -> Tensor:
    """`clip` with one ratio for each row, the geometric mean of its tokens' ratios (GSPO)."""
    log_ratio, weight = _corrected(logprobs, old, proximal, importance_cap, rows.mean)
    objective = weight * _clipped(log_ratio, advantages, clip, clip_high, dual_clip)
    return objective + rows.mean(_penalty(logprobs, ref, kl_coef))


@loss
def value(values: Tensor, returns: Tensor, old: Tensor | None = None, *, clip: float | None = 0.2) -> Tensor:
    """Half the squared error, or that of the value held within `clip` of `old`, whichever is larger.

    A return of NaN, from an unscored sample, counts as no error.
    """
    known = ~returns.isnan()
    returns = returns.where(known, 0.0)
    error = (values - returns).square()
    if old is not None and clip is not None:
        error = torch.maximum(error, (old + (values - old).clamp(-clip, clip) - returns).square())
    return known * error / 2


@loss
def nll(logprobs: Tensor) -> Tensor:
    """Cross-entropy on the given tokens."""
    return -logprobs


def _pairs(per_row: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    if (rows.group_sum(torch.ones_like(rows.lengths)) != 2).any():
        raise RunFailed(
            'this loss compares two rows for each prompt; pass it encode(batch, "chosen", "rejected") '
            "or generate(batch, n=2)"
        )
    return per_row[0::2], per_row[1::2]


def _bradley_terry(rewards: Tensor, rows: Rows, score: Tensor | None, wanted: Tensor | float = 0.0) -> Tensor:
    """The negative log-likelihood that each pair is in order by `wanted`: in that of `score`, or else first on top."""
    margin = torch.sub(*_pairs(rewards, rows))
    order = torch.ones_like(margin) if score is None else torch.sub(*_pairs(score, rows)).nan_to_num().sign()
    margin, decided = order * margin, order != 0
    log("accuracy", (margin[decided].sign() + 1) / 2)  # a margin of 0 is half right
    log("margin", margin[decided])
    return -logsigmoid(margin - wanted) * decided


@loss(per="group")
def pairwise(rewards: Tensor, rows: Rows, *, center_coef: float = 0.0, margin: Tensor | None = None) -> Tensor:
    """A reward model's `-log sigmoid(chosen - rejected - margin)`, plus `center_coef * (chosen + rejected)**2`.

    A pair's `margin` is that of its first row. NaN, which is how a missing value arrives, counts as 0.
    """
    wanted = 0.0 if margin is None else _pairs(margin, rows)[0].nan_to_num()
    return _bradley_terry(rewards, rows, None, wanted) + center_coef * rows.group_sum(rewards).square()


@loss(per="group")
def dpo(logprobs: Tensor, ref: Tensor, rows: Rows, *, beta: float = 0.1, score: Tensor | None = None) -> Tensor:
    """`pairwise` on the implicit rewards `beta * sum(logprobs - ref)`.

    A pair's first row is the chosen one, or with `score`, its higher row. A pair that ties there, or
    has an unscored row, has a loss of 0.
    """
    return _bradley_terry(beta * rows.sum(logprobs - ref), rows, score)
