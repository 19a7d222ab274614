"""Spreads a call's rows over its ranks, from headers alone."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise, repeat
from operator import itemgetter

from chatflow.flow.graph import Scope
from chatflow.records.header import SHARED, RowId


def shard_rows(
    ids: Sequence[RowId], tokens: Mapping[RowId, int], ranks: int, scope: Scope, mini_batches: int = 1
) -> list[list[list[RowId]]]:
    """For each rank, its rows in each of `mini_batches` mini-batches.

    Mini-batches depend on the ids alone, so they are the same on any number of ranks. Each is cut into
    runs of about equal tokens: runs keep a prompt's samples together, which then share its computation.
    """
    ids = sorted(ids)
    if scope == "batch" or tuple(ids) == SHARED:
        return [[ids] for _ in range(ranks)]
    if ranks == mini_batches == 1:
        return [[ids]]
    # Where each run of rows that stay together begins, and then the end of the last.
    starts: Sequence[int] = range(len(ids) + 1)
    if scope == "group":
        starts = [0, *accumulate(len(list(rows)) for _, rows in groupby(ids, key=itemgetter(slice(1))))]
    before = [0, *accumulate(map(tokens.get, ids, repeat(1)))]  # the tokens before each row
    ends = [(len(starts) - 1) * index // mini_batches for index in range(mini_batches + 1)]
    cuts = [_balance(starts[first : last + 1], before, ranks) for first, last in pairwise(ends)]
    return [[ids[cut[rank] : cut[rank + 1]] for cut in cuts] for rank in range(ranks)]


def _balance(starts: Sequence[int], before: Sequence[int], ranks: int) -> list[int]:
    """Where each rank's rows begin, and then the end. A run goes to the rank whose share holds its middle token."""
    first, last = before[starts[0]], before[starts[-1]]
    middles = [before[start] + before[stop] - 2 * first for start, stop in pairwise(starts)]  # doubled, to stay whole
    span = 2 * (last - first) + 1
    return [starts[bisect_left(middles, -(-rank * span // ranks))] for rank in range(ranks + 1)]
