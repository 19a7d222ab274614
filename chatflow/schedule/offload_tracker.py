"""Tracks which offloading models hold their devices' memory, and what must move before a task runs."""

from collections.abc import Collection, Mapping
from typing import Literal

from chatflow.schedule.placement import WorkerGroupSpec

Move = tuple[Literal["offload", "onload"], str]  # and the worker group that makes it


class OffloadTracker:
    def __init__(self, worker_groups: Mapping[str, WorkerGroupSpec]) -> None:
        self._devices = {name: set(spec.devices) for name, spec in worker_groups.items()}
        self._last: dict[str, str | None] = {name: None for name, spec in worker_groups.items() if spec.offloads}
        self._moving: set[str] = set()

    def prepare(self, worker_groups: Collection[str]) -> list[Move] | None:
        """The moves to start for a task on `worker_groups`. None once it may run; until then, ask after each move.

        The task already holds its devices, so a model that shares any of them is idle and free to move.
        """
        devices = set().union(*(self._devices[name] for name in worker_groups))
        near = [name for name in self._last if self._devices[name] & devices]
        if self._moving.intersection(near):
            return []
        moves: list[Move] = [("offload", n) for n in near if n not in worker_groups and self._last[n] != "offload"]
        moves = moves or [("onload", n) for n in near if n in worker_groups and self._last[n] != "onload"]
        for direction, name in moves:
            self._last[name] = direction
            self._moving.add(name)
        return moves or None

    def moved(self, group_id: str) -> None:
        self._moving.discard(group_id)

    def replaced(self, group_id: str) -> None:
        """Forgets where a worker group's model is. A worker ignores a move that it has no need to make."""
        self.moved(group_id)
        if group_id in self._last:
            self._last[group_id] = None
