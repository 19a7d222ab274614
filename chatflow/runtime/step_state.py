"""What the driver holds for one step: its tasks' outputs until their last reader ends, and each rank's requests."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from chatflow.flow.graph import Graph, Node
from chatflow.records.events import TaskEvent
from chatflow.records.header import SHARED, MetricSum, RowId, add_metric_sums
from chatflow.runtime.messages import RankOutput, RankRequest, Request
from chatflow.runtime.node_outputs import NodeOutputs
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
        self.outputs: dict[str, NodeOutputs] = defaultdict(NodeOutputs)
        self.admitted: dict[str, list[int]] = {}  # the groups that passed, by gate
        self._graph, self._extras = graph, extras
        self._gates = {task.id.node for task in tasks if graph.nodes[task.id.node].gate}
        self._readers: dict[str, dict[TaskId, Task]] = defaultdict(dict)  # by node, those that have not ended
        self._reads = Counter[TaskId]()  # how many of those need each chunk
        for task in tasks:
            for name in graph.nodes[task.id.node].inputs:
                self._readers[name][task.id] = task
                self._reads.update(_reads_of(task, name))

    def store(self, task: TaskId, outputs: Sequence[RankOutput]) -> None:
        self.outputs[task.node].add(task.chunk, outputs)
        logged = chain.from_iterable(output.header.metrics.items() for output in outputs)
        add_metric_sums(self.record.metrics[task.node], logged)
        for output in outputs:
            if output.header.unscored_cause:
                self.record.unscored_causes.setdefault(task.node, output.header.unscored_cause)

    def release(self, ended: TaskId) -> None:
        """Frees the chunks whose last reader this task was. Until a gate has its groups, any may be read again."""
        touched = {ended.node: {ended.chunk}}  # by node, the chunks that may have lost their last reader
        for name in self._graph.nodes[ended.node].inputs:
            if reader := self._readers[name].pop(ended, None):
                self._reads.subtract(reads := _reads_of(reader, name))
                touched[name] = {read.chunk for read in reads}
        if self._gates - self.admitted.keys():
            return
        if ended.node in self._gates:
            touched = {name: set(outputs.chunks) for name, outputs in self.outputs.items()}
        for name, chunks in touched.items():
            node, outputs = self._graph.nodes[name], self.outputs[name]
            # Across a gate, chunks count other groups than their readers do.
            crosses = self._gates and self._gates.isdisjoint(node.after)
            if not self._readers[name]:
                del self.outputs[name]
            elif not (crosses or node.kind == "source"):
                for chunk in chunks:
                    if not self._reads[TaskId(ended.step, name, chunk)]:
                        outputs.drop(chunk)

    def rows(self, task: Task) -> list[RowId]:
        """The ids of the rows that a task works on.

        They are those of the first input that is split into samples the finest, or that a filter has emptied.
        """
        node = self._graph.nodes[task.id.node]
        groups = self._groups(task, node)
        candidates = [self.outputs[name].rows(groups) for name in node.inputs[: 1 if node.lenient else None]]
        return max(candidates, key=lambda ids: len(ids[0]) if ids else float("inf"), default=list(SHARED))

    def requests(self, task: Task, spec: WorkerGroupSpec) -> tuple[list[RankRequest], bool]:
        """Each rank's request with the payloads that hold its rows, and whether all ranks get the same rows."""
        node, ids = self._graph.nodes[task.id.node], self.rows(task)
        if not ids:  # a filter has left nothing
            return [(Request(task.id, [], [], {}), [])] * len(spec.slots), False
        if node.scope == "batch" or tuple(ids) == SHARED:
            return self.requests_for(task.id, [[sorted(ids)]]) * len(spec.slots), True
        counts = [known for name in node.inputs if (known := self.outputs[name].tokens())]
        tokens = counts[0] if len(counts) == 1 else {row: of[row] for of in counts for row in ids if row in of}
        replicas = self.requests_for(task.id, shard_rows(ids, tokens, spec.replicas, node.scope, node.mini_batches))
        return [request for request in replicas for _ in range(spec.ranks_per_replica)], False

    def requests_for(self, task: TaskId, shares: Sequence[Sequence[Sequence[RowId]]]) -> list[RankRequest]:
        """A request and its payloads for each share, which is a replica's rows in each mini-batch."""
        wanted, extra = list(map(_with_prefixes, shares)), self._extras.get(task.node, {})
        requests: list[tuple[list[str], list[Any]]] = [([], []) for _ in shares]
        for name in self._graph.nodes[task.node].inputs:
            for (names, payloads), outputs in zip(requests, self.outputs[name].holding(wanted), strict=True):
                for output in outputs:
                    names.append(name)
                    payloads.append(output.payload)
        return [
            (Request(task, mini_batches, names, extra), payloads)
            for mini_batches, (names, payloads) in zip(shares, requests, strict=True)
        ]

    def _groups(self, task: Task, node: Node) -> Collection[int] | None:
        """After a gate, a chunk's range counts among the groups that were admitted."""
        admitted = next((self.admitted[name] for name in node.after if name in self.admitted), None)
        if admitted is None:
            return task.groups
        return set(admitted if task.groups is None else admitted[task.groups.start : task.groups.stop])


def _reads_of(task: Task, name: str) -> list[TaskId]:
    return [need for need in task.needs if need.node == name]


def _with_prefixes(mini_batches: Sequence[Sequence[RowId]]) -> set[RowId]:
    """The ids under which these rows may find their values in an input."""
    ids: set[RowId] = {()}
    for rows in mini_batches:
        for row in rows:
            while row not in ids:
                ids.add(row)
                row = row[:-1]
    return ids
