"""Adds the sampler's choice of experts to finished sequences, for `routing_replay`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatflow.data.routing import Routing, with_routing
from chatflow.envs.branches import BranchedResult
from chatflow.envs.episode import EpisodeResult
from chatflow.parallel.mesh import Axis
from chatflow.records.errors import RunFailed
from chatflow.rollout.engine import Rollout
from chatflow.rollout.routing import join_stages


def routed_records(
    records: Sequence[Mapping[Any, Any]],
    rows: Sequence[Rollout],
    results: Mapping[Rollout, EpisodeResult],
    replica: Axis,
) -> list[dict[Any, Any]]:
    """The rows' records with their `Routing`. All ranks of the replica call it."""
    routings = [Routing(_choices(row, results.get(row))) for row in rows]
    join_stages([choice for routing in routings for choice in routing.each], replica)
    return list(map(with_routing, records, routings))


def _choices(row: Rollout, result: EpisodeResult | None) -> tuple[NDArray[Any], ...]:
    if isinstance(result, BranchedResult):
        return tuple(_choice(row.branches[branch.rollout], branch.length) for branch in result.branches)
    return (_choice(row, len(row.prompt) + len(row.tokens)),)


def _choice(row: Rollout, length: int) -> NDArray[Any]:
    """The experts at each position before the last sampled token, in the row's first `length` tokens."""
    sampled = np.flatnonzero(row.sampled[: length - len(row.prompt)])
    needed = len(row.prompt) + int(sampled[-1]) if len(sampled) else 0
    if row.routing.length < needed:
        raise RunFailed(
            f"the engine gave its choice of experts for {row.routing.length} of a row's {needed} positions; "
            "turn routing_replay off, or sample with engine: builtin"
        )
    return row.routing.first(needed)
