"""Causal attention over a packing, in which the branches of a tree share its trunk's keys."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chatflow.models.copies import KeyCopies
from chatflow.models.hooks import AttentionOptions
from chatflow.models.packed.packing import Packing, Tree
from chatflow.models.precision import float32_product

_KEYS_IN_A_CALL = 2**16  # of the CUDA kernel, unless one span has more; this bounds the copies of shared prompts


class _VarlenCall(NamedTuple):
    """The layout of adjacent spans for one call of `varlen_attn`."""

    queries: int
    keys: Tensor
    """Where in the packing each span's keys are, trunk first."""
    query_starts: Tensor
    key_starts: Tensor


class PackedAttention:
    """The `Attend` of one packing, for every layer."""

    def __init__(self, packing: Packing, device: torch.device, checkpointed: bool = False) -> None:
        """`checkpointed` is whether the backward pass computes each layer again."""
        self._trees = packing.trees
        self._longest = int(packing.positions.max()) + 1
        self._device, self._checkpointed = device, checkpointed

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap is None and key.shape == value.shape:
            if _has_varlen_kernel(query):
                return self._varlen(query, key, value, options)
            if query.is_cpu and (options.window is None or options.window >= self._longest):
                inputs = query, key, value, self._trees, options.scale
                output: Tensor = _TreeAttention.apply(*inputs)  # type: ignore[no-untyped-call]
                return output
        return self._by_span(query, key, value, options)

    def _spans(self) -> Iterator[tuple[range, range]]:
        """Each span in order, after the earlier tokens that it sees."""
        for tree in self._trees:
            yield range(0), tree.trunk
            yield from ((tree.trunk, branch) for branch in tree.branches)

    def _by_span(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Any device, window or soft cap, at the price of one call and one copy of the trunk a span."""
        spans = [span for _, span in self._spans()]

        def split(whole: Tensor) -> dict[range, Tensor]:
            return dict(zip(spans, whole.split([len(span) for span in spans], dim=2), strict=True))

        queries, copies, outputs = split(query), KeyCopies(key, value, split, self._checkpointed), []
        for past, span in self._spans():
            with copies.made_by(partial(_join, (past, span), query.shape[1])) as (k, v):
                outputs.append(attend_after(queries[span], k, v, options))
        return torch.cat(outputs, dim=1)

    @cached_property
    def _varlen_calls(self) -> list[_VarlenCall]:
        runs: list[list[tuple[range, range]]] = []
        keys = 0
        for past, span in self._spans():
            keys += len(past) + len(span)
            if not runs or keys > _KEYS_IN_A_CALL:
                runs.append([])
                keys = len(past) + len(span)
            runs[-1].append((past, span))
        return [_varlen_call(spans, self._device) for spans in runs]

    def _varlen(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """FlashAttention over many spans at once, which aligns a span's last query with its last key."""
        from torch.nn.attention.varlen import varlen_attn  # slow to import, and only GPUs need it

        arguments: dict[str, Any] = {
            "scale": options.scale,
            "window_size": (-1 if options.window is None else options.window - 1, 0),
        }
        heads = query.shape[1]  # torch 2.11 promises nothing for grouped queries, so each gets its own key head
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            arguments["enable_gqa"], heads = True, key.shape[1]
        calls, copies = self._varlen_calls, KeyCopies(key, value, _tokens_first, self._checkpointed)
        queries = _tokens_first(query).contiguous().split([call.queries for call in calls])
        outputs: list[Any] = []
        for call, q in zip(calls, queries, strict=True):
            with copies.made_by(partial(_gather, call.keys, heads)) as (k, v):
                starts = call.query_starts, call.key_starts
                outputs.append(varlen_attn(q, k, v, *starts, self._longest, self._longest, **arguments))
        return torch.unsqueeze(outputs[0] if len(outputs) == 1 else torch.cat(outputs), 0)


def _varlen_call(spans: Sequence[tuple[range, range]], device: torch.device) -> _VarlenCall:
    keys = np.concatenate([np.arange(part.start, part.stop) for pair in spans for part in pair])
    starts = np.array([(0, 0), *((len(span), len(past) + len(span)) for past, span in spans)]).cumsum(0)
    query_starts, key_starts = torch.from_numpy(starts.T.astype(np.int32, order="C")).to(device)
    return _VarlenCall(int(starts[-1, 0]), torch.from_numpy(keys).to(device), query_starts, key_starts)


def _tokens_first(tensor: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [tokens, heads, width]."""
    return tensor[0].transpose(0, 1)


def _gather(places: Tensor, heads: int, tensor: Tensor) -> Tensor:
    return _with_heads(tensor.index_select(0, places), heads)


def _join(spans: Sequence[range], heads: int, parts: dict[range, Tensor]) -> Tensor:
    return _with_heads(torch.cat([parts[span] for span in spans if span], dim=2), heads)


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
    if options.softcap is None:
        return functional.scaled_dot_product_attention(query, key, value, seen, scale=options.scale).transpose(1, 2)
    logits = torch.tanh(float32_product(query[0], key[0].mT)[None] * (options.scale / options.softcap))
    return (torch.where(seen, logits * options.softcap, -torch.inf).softmax(-1).to(value.dtype) @ value).transpose(1, 2)


def _has_varlen_kernel(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] in range(8, 257, 8)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _runs(trees: tuple[Tree, ...]) -> Iterator[tuple[slice, int]]:
    """Adjacent spans of one length, which a view turns into a batch, and their number."""
    spans = (span for tree in trees for span in (tree.trunk, *tree.branches))
    for _, group in itertools.groupby(spans, key=len):
        run = list(group)
        yield slice(run[0].start, run[-1].stop), len(run)


def _crossings(trees: tuple[Tree, ...]) -> Iterator[tuple[slice, slice]]:
    """All the branches of a tree, and its trunk."""
    for tree in trees:
        if tree.branches:
            yield slice(tree.trunk.stop, tree.branches[-1].stop), slice(tree.trunk.start, tree.trunk.stop)


def _batch(tensor: Tensor, span: slice, rows: int = 1) -> Tensor:
    """[tokens, heads, ...] -> a view of `span` as [rows, heads, tokens / rows, ...]."""
    return torch.unflatten(tensor[span], 0, (rows, -1)).transpose(1, 2)


class _TreeAttention(torch.autograd.Function):
    """The CPU's flash kernel on views: spans over themselves, then all branches at once over their trunk.

    The kernel's backward pass, given the joined output and sum, gives each part's share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, trees: Any, scale: float) -> Tensor:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        q, k, v = map(_tokens_first, (query, key, value))
        output, total = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for span, rows in _runs(trees):
            own, own_total = flash(*(_batch(x, span, rows) for x in (q, k, v)), 0.0, True, scale=scale)
            _batch(output, span, rows).copy_(own)
            _batch(total, span, rows).copy_(own_total)
        for branches, trunk in _crossings(trees):
            past, past_total = flash(_batch(q, branches), _batch(k, trunk), _batch(v, trunk), scale=scale)
            own, own_total = _batch(output, branches), _batch(total, branches)
            # In float32, because bfloat16 rounds a share above 0.998 to 1.
            own.copy_(own.float().lerp_(past.float(), (past_total - own_total).sigmoid_()[..., None]))
            own_total.copy_(torch.logaddexp(own_total, past_total))
        ctx.save_for_backward(q, k, v, output, total)
        ctx.trees, ctx.scale = trees, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        q, k, v, output, total = ctx.saved_tensors
        upstream = upstream[0].contiguous()
        grads = [x.new_empty(x.shape) for x in (q, k, v)]
        for span, rows in _runs(ctx.trees):
            views = (_batch(x, span, rows) for x in (upstream, q, k, v, output, total))
            for grad, part in zip(grads, flash_backward(*views, 0.0, True, scale=ctx.scale), strict=True):
                _batch(grad, span, rows).copy_(part)
        for branches, trunk in _crossings(ctx.trees):
            spans = (branches, branches, trunk, trunk, branches, branches)
            crossed = map(_batch, (upstream, q, k, v, output, total), spans)
            parts = flash_backward(*crossed, 0.0, False, scale=ctx.scale)
            for grad, span, part in zip(grads, (branches, trunk, trunk), parts, strict=True):
                _batch(grad, span).add_(part)
        return *(grad.transpose(0, 1)[None] for grad in grads), None, None
