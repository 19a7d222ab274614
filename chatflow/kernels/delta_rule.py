"""The gated delta rule in plain torch operations, for sequences that may start from the end of another.

Each value head has a state S of [key width, value width]. With its query and key scaled to length 1, a token does

    S = exp(decay) * S;  S += key^T (beta * (value - key S));  output = query S / sqrt(key width)

Up to `CHUNK` tokens of a sequence are taken at once, which turns those steps into matrix products.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 64
_EPSILON = 1e-6  # under the root of a query's or a key's length
# A stronger decay is rounded to this. float32 cannot tell, and its products would be denormal numbers, which are slow.
_LEAST_LOG_DECAY = -30.0


class DeltaInputs(NamedTuple):
    """What the rule takes of each token. Adjacent value heads share a key head."""

    query: Tensor
    """[tokens, key heads, key width], of any length, as is the key."""
    key: Tensor
    value: Tensor
    """[tokens, value heads, value width]."""
    decay: Tensor
    """[tokens, value heads]: the logarithm of the factor, in float32."""
    beta: Tensor


class _Wave(NamedTuple):
    """The chunks that can be computed together, which are one of each of some segments."""

    places: Tensor
    """[chunks, tokens]. Padding has the place after the last token."""
    sources: Tensor | None
    """For each chunk, the one before it in the previous wave. None if that is the one with the same index."""
    ending: Tensor
    """[2, chunks that end a segment]: their index, and that of their segment."""


class Segments:
    """Runs of tokens that lie end to end. Each starts from the last state of its parent, which is an earlier one."""

    def __init__(self, lengths: Sequence[int], parents: Sequence[int | None], device: torch.device) -> None:
        self.lengths, self.device = np.array(lengths), device
        self.starts = self.lengths.cumsum() - self.lengths
        self.roots = [index for index, parent in enumerate(parents) if parent is None]
        self.children: list[list[int]] = [[] for _ in parents]
        for index, parent in enumerate(parents):
            if parent is not None:
                self.children[parent].append(index)

    def upload(self, values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.int64)).to(self.device, non_blocking=True)

    @cached_property
    def waves(self) -> list[_Wave]:
        waves, done, padding = [], np.zeros_like(self.lengths), self.lengths.sum()
        active, sources = np.array(self.roots), None
        while len(active):
            left = self.lengths[active] - done[active]
            steps = np.arange(min(left.max(), CHUNK))
            places = np.where(steps < left[:, None], (self.starts + done)[active, None] + steps, padding)
            ends = left <= len(steps)
            waves.append(_Wave(self.upload(places), sources, self.upload([ends.nonzero()[0], active[ends]])))
            done[active] += len(steps)
            following = [self.children[index] if end else [index] for index, end in zip(active, ends, strict=True)]
            counts = np.fromiter(map(len, following), np.int64)
            sources = None if (counts == 1).all() else self.upload(np.arange(len(active)).repeat(counts))
            active = np.array([index for some in following for index in some], np.int64)
        return waves


def chunked_rule(inputs: DeltaInputs, segments: Segments) -> Tensor:
    """The outputs, in the shape of the values and with gradients. Segments without a parent start from zeros."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        output: Tensor = _ChunkedRule.apply(segments, *inputs)  # type: ignore[no-untyped-call]
        return output
    return _scan(inputs, segments)


def continued_rule(inputs: DeltaInputs, segments: Segments, states: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last states of segments that have no parents and start from `states`, without gradients."""
    last = torch.empty_like(states)
    return _scan(inputs, segments, states, last), last


def step_rule(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """The outputs of one token for each of `states`, which are updated in place. A token of zeros changes nothing."""
    query, key, value, decay, beta = inputs
    (rows, heads, _), width = value.shape, key.shape[2]
    pair, _ = _unit(torch.stack([key, query], 2).float())
    pair = pair.repeat_interleave(heads // key.shape[1], 1).view(-1, 2, width)
    states, factor = states.view(rows * heads, width, -1), _factor(decay).view(-1, 1, 1)
    predicted, output = torch.bmm(pair, states).mul_(factor).split(1, 1)
    key, query = pair.split(1, 1)
    written = (value.reshape(predicted.shape) - predicted).mul_(beta.reshape(-1, 1, 1))
    states.mul_(factor).addcmul_(key.mT, written)
    output = output.addcmul((key * query).sum(2, keepdim=True), written).mul_(width**-0.5)
    shaped: Tensor = output.view(value.shape)
    return shaped.to(value.dtype)


def _unit(x: Tensor) -> tuple[Tensor, Tensor]:
    """Scales the vectors to length 1 in place, and also returns the factors."""
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(_EPSILON).rsqrt_()
    return x.mul_(scale), scale


def _factor(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(_LEAST_LOG_DECAY, 0).exp_()


def _padded(x: Tensor) -> Tensor:
    """A copy with a token of zeros at its end, which leaves a state as it is."""
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def _take(x: Tensor, places: Tensor) -> Tensor:
    """[tokens, heads, ...] -> [chunks, heads, tokens, ...] in float32, which is not contiguous."""
    return torch.unflatten(x.index_select(0, places.view(-1)), 0, places.shape).transpose(1, 2).float()


def _put(x: Tensor, places: Tensor, chunks: Tensor) -> None:
    """The reverse of `_take`, for [chunks * heads, tokens, ...]."""
    by_token = chunks.reshape(len(places), x.shape[1], places.shape[1], *x.shape[2:]).transpose(1, 2)
    x.index_copy_(0, places.view(-1), by_token.to(x.dtype).flatten(0, 1))


class _Decays(NamedTuple):
    """The factors by which a state shrinks within a chunk."""

    since_start: Tensor
    until_end: Tensor
    between: Tensor
    """From the token of each column to that of each row, and 0 where that is an earlier one."""

    @classmethod
    def of(cls, total: Tensor) -> "_Decays":
        """`total` is the running sum of the logarithms, as [batch, tokens, 1]."""
        return cls(_factor(total), _factor(total[:, -1:] - total), _factor(total - total.mT).tril_())


class _Chunks(NamedTuple):
    """What the backward pass needs of one wave. The first dimension is chunks times value heads."""

    pair: Tensor
    """The keys, and then the queries, at length 1."""
    scale: Tensor
    """What gave them that length, for each key head."""
    total: Tensor
    beta: Tensor
    state: Tensor
    """Before the chunk."""
    error: Tensor
    """Each value, less what that state predicts for it."""
    inverse: Tensor
    """Turns beta times the errors into what the tokens write, since each also sees what those before it wrote."""


def _scan(
    inputs: DeltaInputs,
    segments: Segments,
    states: Tensor | None = None,
    last: Tensor | None = None,
    kept: list[Tensor] | None = None,
) -> Tensor:
    """Fills `last` with each segment's last state, and `kept` with each wave's `_Chunks`."""
    query, key, value, decay, beta = map(_padded, inputs)
    (_, key_heads, width), (_, heads, value_width) = key.shape, value.shape
    output = torch.empty_like(value)
    if states is None:
        states = decay.new_zeros(len(segments.roots), heads, width, value_width)
    for places, sources, ending in segments.waves:
        size = places.shape[1]
        state = (states if sources is None else states.index_select(0, sources)).flatten(0, 1)
        pair, scale = _unit(torch.cat([_take(key, places), _take(query, places)], 2).contiguous())
        pair = (pair if heads == key_heads else pair.repeat_interleave(heads // key_heads, 1)).flatten(0, 1)
        keys = pair[:, :size]
        steps, betas = (_take(x, places).reshape(-1, size, 1) for x in (decay, beta))
        total = steps.clamp(min=_LEAST_LOG_DECAY).cumsum(1)  # one huge step would swallow the digits of later ones
        decays = _Decays.of(total)
        overlaps, scores = torch.bmm(pair, keys.mT).view(-1, 2, size, size).mul_(decays.between[:, None]).unbind(1)
        identity = torch.eye(size, device=pair.device).expand_as(overlaps)
        inverse = torch.linalg.solve_triangular(overlaps * betas, identity, upper=False, unitriangular=True)
        reads = torch.bmm(pair, state).view(-1, 2, size, value_width).mul_(decays.since_start[:, None])
        error = _take(value, places).flatten(0, 1) - reads[:, 0]
        written = torch.bmm(inverse * betas.mT, error)
        _put(output, places, torch.baddbmm(reads[:, 1], scores, written, beta=width**-0.5, alpha=width**-0.5))
        states = (state * decays.since_start[:, -1:]).baddbmm_(keys.mT, written.mul_(decays.until_end))
        states = torch.unflatten(states, 0, (-1, heads))
        if last is not None:
            last.index_copy_(0, ending[1], states.index_select(0, ending[0]))
        if kept is not None:
            kept += _Chunks(pair, scale, total, betas, state, error, inverse)
    return output[:-1]


class _ChunkedRule(torch.autograd.Function):
    """`_scan` with a backward pass of its own, which keeps far fewer tensors than autograd would."""

    @staticmethod
    def forward(ctx: Any, segments: Segments, *inputs: Tensor) -> Tensor:
        kept: list[Tensor] = []
        output = _scan(DeltaInputs(*inputs), segments, kept=kept)
        ctx.save_for_backward(*kept)
        ctx.segments, ctx.inputs = segments, [(x.shape, x.dtype) for x in inputs]
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = [upstream.new_empty((shape[0] + 1, *shape[1:]), dtype=dtype) for shape, dtype in ctx.inputs]
        kept, fields, upstream = ctx.saved_tensors, len(_Chunks._fields), _padded(upstream)
        waves = ctx.segments.waves
        grad_states = torch.zeros_like(_Chunks(*kept[-fields:]).state)
        for index, (places, sources, _) in reversed(list(enumerate(waves))):
            chunks = _Chunks(*kept[index * fields : (index + 1) * fields])
            grad_output = _take(upstream, places).flatten(0, 1) * chunks.pair.shape[2] ** -0.5
            parts, grad_states = _backward_of_wave(chunks, grad_output, grad_states.view_as(chunks.state))
            for grad, part in zip(grads, parts, strict=True):
                _put(grad, places, part)
            if sources is not None:
                own = grad_states.view(len(places), -1)
                grad_states = own.new_zeros(len(waves[index - 1].places), own.shape[1]).index_add_(0, sources, own)
        return None, *(grad[:-1] for grad in grads)


def _backward_of_wave(chunks: _Chunks, grad_output: Tensor, grad_next: Tensor) -> tuple[DeltaInputs, Tensor]:
    """The gradients of a wave's inputs and first states, from those of its outputs and last states."""
    pair, scale, total, beta, state, error, inverse = chunks
    size, decays = total.shape[1], _Decays.of(total)
    keys, kept_share = pair[:, :size], decays.since_start[:, -1:]
    overlaps, scores = torch.bmm(pair, keys.mT).split(size, 1)
    written = torch.bmm(inverse * beta.mT, error)

    grad_written = torch.bmm(keys, grad_next).mul_(decays.until_end).baddbmm_((scores * decays.between).mT, grad_output)
    grad_weighted = torch.bmm(inverse.mT, grad_written)
    grad_value = grad_weighted * beta
    grad_system = torch.bmm(grad_weighted, written.mT).mul_(decays.between).tril_(-1).neg_()
    grad_overlaps, grad_scores = grad_system * beta, torch.bmm(grad_output, written.mT).mul_(decays.between)
    grad_beta = torch.linalg.vecdot(grad_weighted, error) + torch.linalg.vecdot(grad_system, overlaps)
    grad_reads = torch.cat([grad_value * -decays.since_start, grad_output * decays.since_start], 1)
    grad_pair = torch.bmm(grad_reads, state.mT)
    grad_stored_keys = torch.bmm(written, grad_next.mT).mul_(decays.until_end)

    # A factor scales a product, so the gradient of its logarithm is that product times the product's gradient.
    grad_between = (grad_overlaps * overlaps).addcmul_(grad_scores, scores).tril_(-1)
    grad_since_start = torch.linalg.vecdot(grad_pair, pair).view(-1, 2, size).sum(1)
    grad_total = grad_between.sum(2).sub_(grad_between.sum(1)).add_(grad_since_start)
    grad_total[:, -1] += kept_share.view(-1) * torch.linalg.vecdot(grad_next.flatten(1), state.flatten(1))
    grad_decay = grad_total.flip(1).cumsum(1).flip(1)
    grad_decay[:, 1:] += torch.linalg.vecdot(grad_stored_keys, keys)[:, :-1].cumsum(1)

    grad_products = torch.cat([grad_overlaps, grad_scores], 1)
    grad_pair.baddbmm_(grad_products, keys)[:, :size] += grad_stored_keys.baddbmm_(grad_products.mT, pair)
    grad_pair, unit = (x.view(*scale.shape[:2], -1, *x.shape[1:]) for x in (grad_pair, pair))
    grad_pair, unit = grad_pair.sum(2) if grad_pair.shape[2] > 1 else grad_pair[:, :, 0], unit[:, :, 0]
    grad_pair.addcmul_(unit, torch.linalg.vecdot(unit, grad_pair)[..., None], value=-1).mul_(scale)
    grad_key, grad_query = grad_pair.split(size, 2)
    grad_state = grad_next.mul_(kept_share).baddbmm_(pair.mT, grad_reads)
    return DeltaInputs(grad_query, grad_key, grad_value, grad_decay, grad_beta), grad_state
