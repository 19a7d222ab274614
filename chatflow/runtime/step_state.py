"""What the driver holds for one step: its tasks' outputs until their last reader ends, and each rank's requests."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatflow.flow.graph import Graph, Node
from chatflow.records.events import TaskEvent
from chatflow.records.header import SHARED, MetricSum, RowId, add_metric_sums
from chatflow.runtime.messages import RankOutput, RankRequest, Request
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.shards import shard_rows
from chatflow.schedule.tasks import Task, TaskId


@dataclass
class StepRecord:
    """What a step's tasks reported, by node."""

    metrics: dict[str, dict[str, MetricSum]] = field(default_factory=lambda: defaultdict(dict))
    results: dict[str, Any] = field(default_factory=dict)
    unscored_causes: dict[str, str] = field(default_factory=dict)  # the first
    events: list[TaskEvent] = field(default_factory=list)


class StepState:
    """One step in flight, on the driver: the ranks' outputs so far, from which it builds each task's requests."""

    def __init__(self, graph: Graph, tasks: Sequence[Task], extras: Mapping[str, Mapping[str, Any]]) -> None:
        self.tasks, self.record = tasks, StepRecord()
        self.outputs: dict[str, dict[int, list[RankOutput]]] = defaultdict(dict)  # by node and chunk
        self.admitted: dict[str, list[int]] = {}  # the groups that passed, by gate
        self._graph, self._extras = graph, extras
        self._gates = {task.id.node for task in tasks if graph.nodes[task.id.node].gate}
        self._readers: dict[str, dict[TaskId, Task]] = defaultdict(dict)  # by node, those that have not ended
        for task in tasks:
            for name in graph.nodes[task.id.node].inputs:
                self._readers[name][task.id] = task

    def store(self, task: TaskId, outputs: Sequence[RankOutput]) -> None:
        self.outputs[task.node].setdefault(task.chunk, []).extend(outputs)
        for output in outputs:
            add_metric_sums(self.record.metrics[task.node], output.header.metrics.items())
            if output.header.unscored_cause:
                self.record.unscored_causes.setdefault(task.node, output.header.unscored_cause)

    def release(self, ended: TaskId) -> None:
        """Frees the chunks whose last reader this task was. Until a gate has its groups, any may be read again."""
        inputs = self._graph.nodes[ended.node].inputs
        for name in inputs:
            self._readers[name].pop(ended, None)
        if self._gates - self.admitted.keys():
            return
        for name in list(self.outputs) if ended.node in self._gates else [*inputs, ended.node]:
            # Across a gate, chunks count other groups than their readers do.
            crosses = self._gates and self._gates.isdisjoint(self._graph.nodes[name].after)
            needed = {need.chunk for task in self._readers[name].values() for need in task.needs if need.node == name}
            for chunk in list(self.outputs[name]):
                is_read = chunk in needed or crosses or self._graph.nodes[name].kind == "source"
                if not (self._readers[name] and is_read):
                    del self.outputs[name][chunk]

    def rows(self, task: Task) -> list[RowId]:
        """The ids of the rows that a task works on."""
        node = self._graph.nodes[task.id.node]
        inputs = [self._outputs(name) for name in node.inputs[: 1 if node.lenient else None]]
        return _rows_of_call(inputs, self._groups(task, node))

    def requests(self, task: Task, spec: WorkerGroupSpec) -> tuple[list[RankRequest], bool]:
        """Each rank's request with the payloads that hold its rows, and whether all ranks get the same rows."""
        node, ids = self._graph.nodes[task.id.node], self.rows(task)
        if not ids:  # a filter has left nothing
            return [(Request(task.id, [], [], {}), [])] * len(spec.slots), False
        tokens = {
            row: count
            for name in node.inputs
            for output in self._outputs(name)
            for row, count in zip(output.header.ids, output.header.tokens, strict=False)
        }
        replicas = self.requests_for(task.id, shard_rows(ids, tokens, spec.replicas, node.scope, node.mini_batches))
        requests = [request for request in replicas for _ in range(spec.ranks_per_replica)]
        return requests, node.scope == "batch" or tuple(ids) == SHARED

    def requests_for(self, task: TaskId, shares: Sequence[Sequence[Sequence[RowId]]]) -> list[RankRequest]:
        """A request and its payloads for each share, which is a replica's rows in each mini-batch."""
        inputs = {name: self._outputs(name) for name in self._graph.nodes[task.node].inputs}
        requests: list[RankRequest] = []
        for mini_batches in shares:
            wanted = {row[:depth] for part in mini_batches for row in part for depth in range(len(row) + 1)} | {()}
            needed = [
                (name, output.payload) for name, outputs in inputs.items() for output in _holding(outputs, wanted)
            ]
            request = Request(task, mini_batches, [name for name, _ in needed], self._extras.get(task.node, {}))
            requests.append((request, [payload for _, payload in needed]))
        return requests

    def _outputs(self, name: str) -> list[RankOutput]:
        outputs = [output for _, chunk in sorted(self.outputs[name].items()) for output in chunk if output.header.ids]
        return outputs[:1] if outputs and outputs[0].header.ids == SHARED else outputs  # each chunk made the same

    def _groups(self, task: Task, node: Node) -> Collection[int] | None:
        """After a gate, a chunk's range counts among the groups that were admitted."""
        admitted = next((self.admitted[name] for name in node.after if name in self.admitted), None)
        if admitted is None:
            return task.groups
        return set(admitted if task.groups is None else admitted[task.groups.start : task.groups.stop])


def _holding(outputs: Sequence[RankOutput], rows: set[RowId]) -> Sequence[RankOutput]:
    """A rank without rows gets one output too, from which it learns the columns."""
    return [output for output in outputs if not rows.isdisjoint(output.header.ids)] or outputs[:1]


def _rows_of_call(inputs: Sequence[Sequence[RankOutput]], groups: Collection[int] | None) -> list[RowId]:
    """The rows of the first input that is split into samples the finest, or that a filter has emptied."""
    candidates = [
        [row for output in outputs for row in output.header.ids if not row or groups is None or row[0] in groups]
        for outputs in inputs
    ]
    return max(candidates, key=lambda ids: len(ids[0]) if ids else float("inf"), default=list(SHARED))
