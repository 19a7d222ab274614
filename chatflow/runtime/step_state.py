"""What the driver holds for one step: its results until their last reader ends, and each rank's orders."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatflow.flow.graph import Graph, Node
from chatflow.records.events import TaskEvent
from chatflow.records.header import SHARED, RowId, Tally, add_tallies
from chatflow.runtime.messages import Order, Shard
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.shards import shard_rows
from chatflow.schedule.tasks import Task, TaskId


@dataclass
class StepRecord:
    """What a step's tasks reported, by node."""

    metrics: dict[str, dict[str, Tally]] = field(default_factory=lambda: defaultdict(dict))
    receipts: dict[str, Any] = field(default_factory=dict)
    events: list[TaskEvent] = field(default_factory=list)


class StepState:
    def __init__(self, graph: Graph, tasks: Sequence[Task], extras: Mapping[str, Mapping[str, Any]]) -> None:
        self.tasks, self.record = tasks, StepRecord()
        self.results: dict[str, dict[int, list[Shard]]] = defaultdict(dict)  # by node and chunk
        self.kept: dict[str, list[int]] = {}  # the groups that passed, by keep node
        self._graph, self._extras = graph, extras
        self._keeps = {task.id.node for task in tasks if graph.nodes[task.id.node].kind == "keep"}
        self._readers: dict[str, dict[TaskId, Task]] = defaultdict(dict)  # by node, those that have not ended
        for task in tasks:
            for name in graph.nodes[task.id.node].inputs:
                self._readers[name][task.id] = task

    def store(self, task: TaskId, shards: Sequence[Shard]) -> None:
        self.results[task.node].setdefault(task.chunk, []).extend(shards)
        for shard in shards:
            add_tallies(self.record.metrics[task.node], shard.header.metrics.items())

    def release(self, ended: TaskId) -> None:
        """Frees the chunks whose last reader this task was. Until a keep has its groups, any may be read again."""
        inputs = self._graph.nodes[ended.node].inputs
        for name in inputs:
            self._readers[name].pop(ended, None)
        if self._keeps - self.kept.keys():
            return
        for name in list(self.results) if ended.node in self._keeps else [*inputs, ended.node]:
            # Across a keep, chunks count other groups than their readers do.
            crosses = self._keeps and self._keeps.isdisjoint(self._graph.nodes[name].after)
            needed = {need.chunk for task in self._readers[name].values() for need in task.needs if need.node == name}
            for chunk in list(self.results[name]):
                is_read = chunk in needed or crosses or self._graph.nodes[name].kind == "source"
                if not (self._readers[name] and is_read):
                    del self.results[name][chunk]

    def rows(self, task: Task) -> list[RowId]:
        node = self._graph.nodes[task.id.node]
        inputs = [self._shards(name) for name in node.inputs[: 1 if node.lenient else None]]
        return _rows_of_call(inputs, self._groups(task, node))

    def orders(self, task: Task, worker_group: WorkerGroupSpec) -> tuple[list[tuple[Order, list[Any]]], bool]:
        """Each rank's order with the payloads that hold its rows, and whether all ranks get the same rows."""
        node, ids = self._graph.nodes[task.id.node], self.rows(task)
        if not ids:  # a filter has left nothing
            return [(Order(task.id, [], [], {}), [])] * len(worker_group.slots), False
        tokens = {
            row: count
            for name in node.inputs
            for shard in self._shards(name)
            for row, count in zip(shard.header.ids, shard.header.tokens, strict=False)
        }
        replicas = self.hand_out(task.id, shard_rows(ids, tokens, worker_group.replicas, node.scope, node.parts))
        orders = [order for order in replicas for _ in range(worker_group.ranks_per_replica)]
        return orders, node.scope == "batch" or tuple(ids) == SHARED

    def hand_out(self, task: TaskId, shares: Sequence[Sequence[Sequence[RowId]]]) -> list[tuple[Order, list[Any]]]:
        """An order and its payloads for each share, which is a replica's rows in each mini-batch."""
        inputs = {name: self._shards(name) for name in self._graph.nodes[task.node].inputs}
        orders = []
        for parts in shares:
            wanted = {row[:depth] for part in parts for row in part for depth in range(len(row) + 1)} | {()}
            needed = [(name, shard.payload) for name, shards in inputs.items() for shard in _holding(shards, wanted)]
            order = Order(task, parts, [name for name, _ in needed], self._extras.get(task.node, {}))
            orders.append((order, [payload for _, payload in needed]))
        return orders

    def _shards(self, name: str) -> list[Shard]:
        shards = [shard for _, chunk in sorted(self.results[name].items()) for shard in chunk if shard.header.ids]
        return shards[:1] if shards and shards[0].header.ids == SHARED else shards  # each chunk made the same

    def _groups(self, task: Task, node: Node) -> Collection[int] | None:
        """After a keep, a chunk's range counts among the groups that were kept."""
        kept = next((self.kept[name] for name in node.after if name in self.kept), None)
        if kept is None:
            return task.groups
        return set(kept if task.groups is None else kept[task.groups.start : task.groups.stop])


def _holding(shards: Sequence[Shard], rows: set[RowId]) -> Sequence[Shard]:
    """A rank without rows gets one shard too, from which it learns the columns."""
    return [shard for shard in shards if not rows.isdisjoint(shard.header.ids)] or shards[:1]


def _rows_of_call(inputs: Sequence[Sequence[Shard]], groups: Collection[int] | None) -> list[RowId]:
    """The rows of the first input that is split into samples the finest, or that a filter has emptied."""
    candidates = [
        [row for shard in shards for row in shard.header.ids if not row or groups is None or row[0] in groups]
        for shards in inputs
    ]
    return max(candidates, key=lambda ids: len(ids[0]) if ids else float("inf"), default=list(SHARED))
