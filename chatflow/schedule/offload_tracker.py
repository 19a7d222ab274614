"""Tracks which offloading models hold their devices' memory, and what must move before a task runs."""

from collections.abc import Collection, Mapping
from typing import Literal

from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import WorkerGroupSpec

Direction = Literal[TaskKind.OFFLOAD, TaskKind.ONLOAD]
Move = tuple[Direction, GroupId]


class OffloadTracker:
    """The driver's record of which worker groups with `offload` are on their devices, and which on the host."""

    def __init__(self, worker_groups: Mapping[GroupId, WorkerGroupSpec]) -> None:
        self._devices = {spec.id: set(spec.devices) for spec in worker_groups.values()}
        self._last: dict[GroupId, Direction | None] = {
            spec.id: None for spec in worker_groups.values() if spec.offloads
        }
        self._moving: set[GroupId] = set()

    def prepare(self, needed: Collection[GroupId]) -> list[Move] | None:
        """The moves to start for a task on the `needed` groups. None once it may run; until then, ask after each move.

        The task already holds its devices, so a model that shares any of them is idle and free to move.
        """
        devices = set().union(*(self._devices[group_id] for group_id in needed))
        near = [group_id for group_id in self._last if self._devices[group_id] & devices]
        if self._moving.intersection(near):
            return []
        moves = self._moves(TaskKind.OFFLOAD, [group_id for group_id in near if group_id not in needed])
        moves = moves or self._moves(TaskKind.ONLOAD, [group_id for group_id in near if group_id in needed])
        for direction, group_id in moves:
            self._last[group_id] = direction
            self._moving.add(group_id)
        return moves or None

    def _moves(self, direction: Direction, group_ids: Collection[GroupId]) -> list[Move]:
        return [(direction, group_id) for group_id in group_ids if self._last[group_id] is not direction]

    def moved(self, group_id: GroupId) -> None:
        self._moving.discard(group_id)

    def replaced(self, group_id: GroupId) -> None:
        """Forgets where a worker group's model is. A worker ignores a move that it has no need to make."""
        self.moved(group_id)
        if group_id in self._last:
            self._last[group_id] = None
