"""Attention under context parallelism, as in DeepSpeed-Ulysses: ranks trade their tokens for a share of the heads."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from chatflow.models.hooks import Attend, AttentionOptions
from chatflow.parallel.context import TokenShare


@dataclass(frozen=True)
class ContextAttention:
    """The `Attend` of one rank's tokens. It runs `attend` on all tokens, for this rank's query heads.

    The ranks need not divide the heads. A key-value head goes to each rank that has one of its query heads.
    """

    attend: Attend
    share: TokenShare

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        axis, group = self.share.axis, query.shape[1] // key.shape[1]
        shares = [axis.share(query.shape[1], index) for index in range(axis.size)]
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        parts = [(q[:, heads], k[:, _key_heads(heads, group)], v[:, _key_heads(heads, group)]) for heads in shares]
        shapes = [x.shape[1:] for x in parts[axis.index]]
        columns = [shape.numel() for shape in shapes]
        whole = self.share.collect([torch.cat([x.flatten(1) for x in part], 1) for part in parts], sum(columns))
        if heads := range(query.shape[1])[shares[axis.index]]:
            pieces = zip(whole.split(columns, 1), shapes, strict=True)
            q, k, v = (piece.view(1, -1, *shape).transpose(1, 2) for piece, shape in pieces)
            whole = self._attend_own(q, k, v, options, heads, group)
        own = self.share.spread(whole, [(each.stop - each.start) * value.shape[3] for each in shares])
        return own.view(1, -1, query.shape[1], value.shape[3])

    def _attend_own(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, heads: range, group: int
    ) -> Tensor:
        """[tokens, heads × width]. Kernels need equal groups of query heads, so a group that is cut goes alone."""
        inner = range(heads.start + -heads.start % group, heads.stop + 1, group)  # where groups begin or end
        outputs = []
        for start, stop in itertools.pairwise(sorted({heads.start, *inner[:1], *inner[-1:], heads.stop})):
            keys, first = _key_heads(slice(start, stop), group), heads.start // group
            k, v = (x[:, keys.start - first : keys.stop - first] for x in (key, value))
            own = options if options.sinks is None else replace(options, sinks=options.sinks[start:stop])
            outputs.append(self.attend(query[:, start - heads.start : stop - heads.start], k, v, own)[0].flatten(1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _key_heads(heads: slice, group: int) -> slice:
    """The key-value heads that these query heads read, of which `group` share one."""
    return slice(heads.start // group, (heads.stop - 1) // group + 1) if heads.start < heads.stop else slice(0, 0)
