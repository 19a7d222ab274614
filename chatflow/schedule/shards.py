"""Spreads a call's rows over its ranks, from headers alone."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

from chatflow.flow.graph import Scope
from chatflow.records.header import SHARED, RowId

Unit = list[RowId]  # rows that stay together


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
    units = [list(rows) for _, rows in groupby(ids, key=lambda row: row[:1] if scope == "group" else row)]
    ends = [len(units) * index // mini_batches for index in range(mini_batches + 1)]
    cuts = [_balance(units[start:stop], tokens, ranks) for start, stop in pairwise(ends)]
    return [[cut[rank] for cut in cuts] for rank in range(ranks)]


def _balance(units: Sequence[Unit], tokens: Mapping[RowId, int], ranks: int) -> list[list[RowId]]:
    costs = [sum(tokens.get(row, 1) for row in unit) for unit in units]
    total, before = sum(costs), 0
    shards: list[list[RowId]] = [[] for _ in range(ranks)]
    for unit, cost in zip(units, costs, strict=True):
        # The rank whose share of the tokens holds this unit's midpoint.
        shards[(2 * before + cost) * ranks // (2 * total + 1)] += unit
        before += cost
    return shards
