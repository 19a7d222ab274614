"""Decides which rank of one worker group sends weights to which ranks of another."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

Spot = tuple[str, str]  # a rank's node and device


@dataclass(frozen=True)
class Route:
    """One sending rank of a weight sync, and the receiving ranks that it broadcasts to."""

    sender: int
    receivers: tuple[int, ...]
    same_device: bool  # NCCL refuses two ranks on one GPU, so these two share a buffer


def plan_routes(senders: Sequence[Spot], receivers: Sequence[Spot], ranks_per_copy: int = 1) -> list[Route]:
    """Every sender gathers whole tensors, so any will do: the nearest, and of those the least busy.

    Senders on other nodes are taken from each node in turn. A route's receivers have the same place in their copies of
    the model, each of which takes `ranks_per_copy` ranks, and so need the same parts.
    """
    load = [0] * len(senders)
    on_node, on_device = defaultdict(list), defaultdict(list)
    for index, (node, device) in enumerate(senders):
        on_node[node].append(index)
        on_device[device].append(index)
    # A heap, whose loads are brought up to date at its top.
    by_load = sorted((0, turn, index) for indices in on_node.values() for turn, index in enumerate(indices))
    groups: dict[tuple[int, bool, int], list[int]] = defaultdict(list)
    for rank, (node, device) in enumerate(receivers):
        if near := on_device[device] or on_node[node]:
            sender = min(near, key=load.__getitem__)
        else:
            while by_load[0][0] != load[sender := by_load[0][2]]:
                heapq.heapreplace(by_load, (load[sender], by_load[0][1], sender))
        load[sender] += 1
        groups[sender, senders[sender][1] == device, rank % ranks_per_copy].append(rank)
    return [Route(sender, tuple(ranks), same) for (sender, same, _), ranks in sorted(groups.items())]
