"""Causal attention over a packing, in which rows share the keys of their common prefixes."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from chatflow.models.hooks import AttentionOptions
from chatflow.models.packed.key_copies import KeyCopies
from chatflow.models.packed.packing import Packing, Span
from chatflow.models.precision import float32_product

_KEYS_IN_A_CALL = 2**16  # of the CUDA kernel, unless one span has more; this bounds the copies of shared prefixes
_QUERIES_IN_A_BAND = 256  # of a sliding window on a CPU; this bounds the mask, and the scores that it discards


class _VarlenCall(NamedTuple):
    """The layout of adjacent spans for one call of `varlen_attn`."""

    queries: int
    keys: Tensor
    """Where in the packing each span's keys are, from position 0 on."""
    query_starts: Tensor
    key_starts: Tensor


class _Crossing(NamedTuple):
    """One kernel call of a run of queries over a run of keys. Each query sees at least one of the keys."""

    queries: slice
    keys: slice
    band: range | None = None
    """Query i sees key j if this has i - j. Without it, every query sees every key."""

    def mask(self, like: Tensor) -> Tensor | None:
        if self.band is None:
            return None
        shape = self.queries.stop - self.queries.start, self.keys.stop - self.keys.start
        seen = like.new_ones(shape, dtype=torch.bool).tril_(-self.band.start).triu_(1 - self.band.stop)
        return like.new_full(shape, -torch.inf).masked_fill_(seen, 0)


class _FlashCalls(NamedTuple):
    """The places in a packing that each call of the CPU's flash kernel takes."""

    runs: list[tuple[slice, int]]
    """Batches of spans that attend to themselves: their tokens, and the number of spans."""
    crossings: list[_Crossing]


class PackedAttention:
    """The `Attend` of one packing, which all layers of the pass share."""

    def __init__(self, packing: Packing, device: torch.device, checkpointed: bool = False) -> None:
        """`checkpointed` is whether the backward pass computes each layer again."""
        self._spans = packing.spans
        # How many keys each span sees, its own included.
        self._seen: list[int] = (packing.positions[[span.places[-1] for span in self._spans]] + 1).tolist()
        self._longest = max(self._seen)
        self._device, self._checkpointed = device, checkpointed

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if (lacking := key.shape[3] - value.shape[3]) > 0:  # latent attention; the kernels take one width
            return self(query, key, functional.pad(value, (0, lacking)), options)[..., :-lacking]
        attend = self._by_span
        if options.softcap is None and key.shape == value.shape:
            if _has_varlen_kernel(query) and options.sinks is None:
                attend = self._varlen
            elif _has_cpu_kernel(query):
                slides = options.window is not None and options.window < self._longest
                calls = _FlashCalls([], list(self._bands(options.window or 0))) if slides else self._flash_calls
                inputs = query, key, value, options.sinks, calls, options.scale
                output: Tensor = _TreeAttention.apply(*inputs)  # type: ignore[no-untyped-call]
                return output
        trained = any(x.requires_grad for x in (query, key, value))
        if self._checkpointed and trained and sum(self._seen) > _KEYS_IN_A_CALL:
            # A recomputed layer would hold all its copies at once. A reentrant checkpoint runs attention once more in
            # its own backward pass, outside the layer's checkpoint, where each copy lasts for one call.
            def again(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
                return attend(query, key, value, replace(options, sinks=sinks), False)

            output = checkpoint(again, query, key, value, options.sinks, use_reentrant=True, preserve_rng_state=False)
            return output
        return attend(query, key, value, options, self._checkpointed)

    def _path(self, index: int) -> list[tuple[int, int]]:
        """What a span sees from position 0 on, as the index of each span and the number of its first tokens."""
        span = self._spans[index]
        path = [(index, len(span.places))]
        while span.parent is not None:
            path.append((span.parent, span.fork))
            span = self._spans[span.parent]
        return path[::-1]

    @cached_property
    def _flash_calls(self) -> _FlashCalls:
        return _FlashCalls(list(_runs(self._spans)), list(_crossings(self._spans)))

    def _bands(self, window: int) -> Iterator[_Crossing]:
        """A sliding window as blocks of queries, each with the keys that it reaches in one span of its path."""
        for index, span in enumerate(self._spans):
            for offset in range(0, len(span.places), _QUERIES_IN_A_BAND):
                queries, earlier = span.places[offset : offset + _QUERIES_IN_A_BAND], -len(span.places)
                for at, length in reversed(self._path(index)):
                    earlier += length
                    distance = earlier + offset  # from the first key of this part of the path to the first query
                    keys = range(max(distance - window + 1, 0), min(distance + len(queries), length))
                    if not keys:
                        break
                    reaching, start = queries[: keys.stop - 1 + window - distance], self._spans[at].places.start
                    band = range(keys.start - distance, keys.start - distance + window)
                    yield _Crossing(
                        slice(reaching.start, reaching.stop), slice(start + keys.start, start + keys.stop), band
                    )

    def _by_span(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, checkpointed: bool
    ) -> Tensor:
        """Any device, window, soft cap or sinks, at the price of one call and one copy of its prefix for each span."""
        lengths = [len(span.places) for span in self._spans]

        def split(whole: Tensor) -> Sequence[Tensor]:
            return torch.split(whole, lengths, dim=2)

        copies, outputs = KeyCopies(key, value, split, checkpointed), []
        for index, q in enumerate(split(query)):
            with copies.made_by(partial(_join, self._path(index), query.shape[1])) as (k, v):
                outputs.append(attend_after(q, k, v, options))
        return torch.cat(outputs, dim=1)

    @cached_property
    def _varlen_calls(self) -> list[_VarlenCall]:
        runs: list[list[list[range]]] = []
        keys = 0
        for index, seen in enumerate(self._seen):
            keys += seen
            if not runs or keys > _KEYS_IN_A_CALL:
                runs.append([])
                keys = seen
            runs[-1].append([self._spans[at].places[:length] for at, length in self._path(index)])
        return [_varlen_call(paths, self._device) for paths in runs]

    def _varlen(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, checkpointed: bool
    ) -> Tensor:
        """FlashAttention over many spans at once, which aligns a span's last query with its last key."""
        from torch.nn.attention.varlen import varlen_attn  # slow to import, and only GPUs need it

        arguments: dict[str, Any] = {
            "scale": options.scale,
            "window_size": (-1 if options.window is None else options.window - 1, 0),
        }
        heads = query.shape[1]  # torch 2.11 promises nothing for grouped queries, so each gets its own key head
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            arguments["enable_gqa"], heads = True, key.shape[1]
        calls, copies = self._varlen_calls, KeyCopies(key, value, _tokens_first, checkpointed)
        queries = _tokens_first(query).contiguous().split([call.queries for call in calls])
        outputs: list[Any] = []
        for call, q in zip(calls, queries, strict=True):
            with copies.made_by(partial(_gather, call.keys, heads)) as (k, v):
                starts = call.query_starts, call.key_starts
                outputs.append(varlen_attn(q, k, v, *starts, self._longest, self._longest, **arguments))
        return torch.unsqueeze(outputs[0] if len(outputs) == 1 else torch.cat(outputs), 0)


def _varlen_call(paths: Sequence[Sequence[range]], device: torch.device) -> _VarlenCall:
    """Each path has the places of the keys that one span sees, and ends with the span itself."""
    keys = np.concatenate([np.arange(part.start, part.stop) for path in paths for part in path])
    starts = np.array([(0, 0), *((len(path[-1]), sum(map(len, path))) for path in paths)]).cumsum(0)
    query_starts, key_starts = torch.from_numpy(starts.T.astype(np.int32, order="C")).to(device)
    return _VarlenCall(int(starts[-1, 0]), torch.from_numpy(keys).to(device), query_starts, key_starts)


def _tokens_first(tensor: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [tokens, heads, width]."""
    return tensor[0].transpose(0, 1)


def _gather(places: Tensor, heads: int, tensor: Tensor) -> Tensor:
    return _with_heads(tensor.index_select(0, places), heads)


def _join(path: Sequence[tuple[int, int]], heads: int, spans: Sequence[Tensor]) -> Tensor:
    return _with_heads(torch.cat([spans[index][:, :, :length] for index, length in path], dim=2), heads)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeats each key or value head, along the second dimension, for the query heads that share it."""
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


def attend_after(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """An `Attend` for one sequence, whose queries are those of its last tokens."""
    key, value = (_with_heads(x, query.shape[1]) for x in (key, value))
    past = key.shape[2] - query.shape[2]
    seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=key.device).tril(past)
    if options.window is not None:
        seen = seen.triu(past - options.window + 1)
    if options.softcap is not None:
        logits = torch.tanh(float32_product(query[0], key[0].mT)[None] * (options.scale / options.softcap))
        weights = attention_weights(torch.where(seen, logits * options.softcap, -torch.inf), options.sinks)
        return (weights.to(value.dtype) @ value).transpose(1, 2)
    if options.sinks is not None:
        return _attend_with_sinks(query, key, value, seen, options.sinks, options.scale).transpose(1, 2)
    return functional.scaled_dot_product_attention(query, key, value, seen, scale=options.scale).transpose(1, 2)


def attention_weights(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of [rows, heads, ..., keys], less the share that each head's sink takes."""
    if sinks is None:
        return logits.softmax(-1)
    per_head = sinks.view(-1, *[1] * (logits.ndim - 2))
    return (logits - torch.logaddexp(logits.logsumexp(-1, keepdim=True), per_head.float())).exp()


def _attend_with_sinks(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """SDPA, which holds no scores, over one more key. That key meets the sinks in channels that the others lack."""
    channels = 8  # the fused kernels take widths that are multiples of 8
    query = torch.cat([query, sinks.to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], channels)], 3)
    key, value = (functional.pad(x, (0, channels, 0, 1)) for x in (key, value))
    key[:, :, -1, -1] = 1 / scale
    seen = functional.pad(seen, (0, 1), value=True)
    return functional.scaled_dot_product_attention(query, key, value, seen, scale=scale)[..., :-channels]


def _has_cpu_kernel(query: Tensor) -> bool:
    return query.is_cpu


def _has_varlen_kernel(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] in range(8, 257, 8)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _runs(spans: Sequence[Span]) -> Iterator[tuple[slice, int]]:
    """Adjacent spans of one length, which a view turns into a batch, and their number."""
    for _, group in itertools.groupby((span.places for span in spans), key=len):
        run = list(group)
        yield slice(run[0].start, run[-1].stop), len(run)


def _crossings(spans: Sequence[Span]) -> Iterator[_Crossing]:
    """For each fork: the spans that begin there with all their descendants, and the part of the parent before it."""
    ends = [span.places.stop for span in spans]  # of each span's last descendant
    forks: dict[tuple[int, int], slice] = {}
    for index, span in reversed(list(enumerate(spans))):
        if span.parent is not None:
            ends[span.parent] = max(ends[span.parent], ends[index])
            later = forks.get((span.parent, span.fork))
            forks[span.parent, span.fork] = slice(span.places.start, later.stop if later else ends[index])
    for (parent, fork), branches in forks.items():
        start = spans[parent].places.start
        yield _Crossing(branches, slice(start, start + fork))


def _batch(tensor: Tensor, span: slice, rows: int = 1) -> Tensor:
    """[tokens, heads, ...] -> a view of `span` as [rows, heads, tokens / rows, ...]."""
    return torch.unflatten(tensor[span], 0, (rows, -1)).transpose(1, 2)


class _TreeAttention(torch.autograd.Function):
    """Attention over a prefix tree by the CPU's flash kernel, on views of the packed tensors.

    Each span attends to itself, and then all that follows a fork attends to the parent's tokens before it.
    A sliding window has only crossings, whose masks are made again in the backward pass.
    The kernel's backward pass, given the joined output and log-sum-exp, gives each part's share of the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: _FlashCalls, scale: float
    ) -> Tensor:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        q, k, v = map(_tokens_first, (query, key, value))
        # The parts are joined in float32, because bfloat16 rounds a share above 0.998 to 1.
        output, lse = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:2]))
        if not calls.runs:
            output, lse = output.zero_(), lse.fill_(-torch.inf)
        for span, rows in calls.runs:
            own, own_lse = flash(*(_batch(x, span, rows) for x in (q, k, v)), 0.0, True, scale=scale)
            _batch(output, span, rows).copy_(own)
            _batch(lse, span, rows).copy_(own_lse)
        for crossing in calls.crossings:
            branches, trunk, mask = crossing.queries, crossing.keys, crossing.mask(q)
            past, past_lse = flash(_batch(q, branches), _batch(k, trunk), _batch(v, trunk), attn_mask=mask, scale=scale)
            own, own_lse = _batch(output, branches), _batch(lse, branches)
            own.lerp_(past.float(), (past_lse - own_lse).sigmoid_()[..., None])
            own_lse.copy_(torch.logaddexp(own_lse, past_lse))
        if sinks is not None:
            output.mul_((lse - sinks).sigmoid_()[..., None])
            lse = torch.logaddexp(lse, sinks.float())
        output = output.to(q.dtype)
        ctx.save_for_backward(q, k, v, output, lse, sinks)
        ctx.calls, ctx.scale = calls, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        q, k, v, output, lse, sinks = ctx.saved_tensors
        upstream = upstream[0].contiguous()
        grads = [(x.new_empty if ctx.calls.runs else x.new_zeros)(x.shape, dtype=torch.float32) for x in (q, k, v)]
        for span, rows in ctx.calls.runs:
            views = (_batch(x, span, rows) for x in (upstream, q, k, v, output, lse))
            for grad, part in zip(grads, flash_backward(*views, 0.0, True, scale=ctx.scale), strict=True):
                _batch(grad, span, rows).copy_(part)
        for crossing in ctx.calls.crossings:
            branches, trunk = crossing.queries, crossing.keys
            spans = (branches, branches, trunk, trunk, branches, branches)
            crossed = map(_batch, (upstream, q, k, v, output, lse), spans)
            parts = flash_backward(*crossed, 0.0, False, attn_mask=crossing.mask(q), scale=ctx.scale)
            for grad, span, part in zip(grads, (branches, trunk, trunk), parts, strict=True):
                _batch(grad, span).add_(part)
        grad_sinks = None
        if sinks is not None:
            grad_sinks = -((sinks - lse).exp() * (upstream.float() * output).sum(2)).sum(0).to(sinks.dtype)
        return *(grad.to(q.dtype).transpose(0, 1)[None] for grad in grads), grad_sinks, None, None
