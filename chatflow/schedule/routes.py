"""Decides which rank of one group sends weights to which ranks of another."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

Spot = tuple[str, str]  # a rank's node and device


@dataclass(frozen=True)
class Route:
    """One broadcast group."""

    sender: int
    receivers: tuple[int, ...]
    same_device: bool  # NCCL refuses two ranks on one GPU, so this one goes through host memory


def plan_routes(senders: Sequence[Spot], receivers: Sequence[Spot]) -> list[Route]:
    """Every sender streams whole tensors, so any will do: the nearest, and of those the least busy."""
    load = [0] * len(senders)
    on_node, on_device = defaultdict(list), defaultdict(list)
    for index, (node, device) in enumerate(senders):
        on_node[node].append(index)
        on_device[device].append(index)
    by_load = [(0, index) for index in range(len(senders))]  # a heap, whose loads are brought up to date at its top
    groups: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for rank, (node, device) in enumerate(receivers):
        if near := on_device[device] or on_node[node]:
            sender = min(near, key=load.__getitem__)
        else:
            while by_load[0][0] != load[sender := by_load[0][1]]:
                heapq.heapreplace(by_load, (load[sender], sender))
        load[sender] += 1
        groups[sender, senders[sender][1] == device].append(rank)
    return [Route(sender, tuple(ranks), same) for (sender, same), ranks in sorted(groups.items())]
