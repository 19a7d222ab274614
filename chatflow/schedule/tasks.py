"""Lowers the nodes of one step after another into tasks, with their dependencies and devices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from chatflow.config.schema import ScheduleConfig
from chatflow.flow.graph import EVAL, Graph, Node


class TaskId(NamedTuple):
    step: int
    node: str
    chunk: int = 0  # below 0 for a slice of sampling

    def __str__(self) -> str:
        return f"{self.node} of step {self.step}" + (f", chunk {self.chunk}" if self.chunk > 0 else "")


@dataclass(frozen=True)
class Task:
    id: TaskId
    needs: frozenset[TaskId]
    devices: frozenset[str]  # empty: any one op worker
    priority: tuple[int, ...]  # lowest first
    groups: range | None = None  # the prompts whose rows it takes; None is all of them
    # An open task holds no device. Its work is done in slices, which fill the gaps that others leave.
    kind: Literal["whole", "open", "slice"] = "whole"


Moment = tuple[int, int]  # a step, and a node's place in the flow
_START: Moment = (-1, 0)


def steps_ahead(nodes: Sequence[Node], schedule: ScheduleConfig) -> int:
    """How many steps are in flight beyond the oldest, which bounds every queue.

    One more than the staleness lets a step's tail, such as the critic's update, overlap later sampling. A flow that
    keeps groups does without, so that at staleness 0 a step's prompts do not depend on timing.
    """
    return schedule.max_staleness + (0 if any(node.kind == "keep" for node in nodes) else 1)


class Lowering:
    """Remembers who last read and wrote each model, so that the order of calls holds across steps."""

    def __init__(self, graph: Graph, devices: Mapping[str, Sequence[str]], schedule: ScheduleConfig) -> None:
        self._nodes, self._devices = graph.nodes, devices
        self._schedule = schedule
        self._level = {name: level for level, names in enumerate(graph.levels) for name in names}
        self._order = {name: index for index, name in enumerate(graph.nodes)}
        self._last_write: dict[str, list[TaskId]] = defaultdict(list)
        self._copied: dict[str, list[TaskId]] = defaultdict(list)  # the write that each copy has received
        self._reads: dict[str, list[TaskId]] = defaultdict(list)
        self._as_of: dict[str, Moment] = defaultdict(lambda: _START)  # a copy's weights are as old as their source's
        self._restored: set[str] = set()
        self._writes: dict[str, list[tuple[Moment, TaskId]]] = defaultdict(list)

    def lower(self, step: int, nodes: Sequence[Node], prompts: Mapping[str, int]) -> list[Task]:
        """The tasks of `nodes`, which are in the flow's order. `prompts` has the size of each source."""
        made: dict[str, list[Task]] = {}
        sizes = dict(prompts)
        for node in nodes:
            if node.kind == "source" or (node.refreshes and not self._is_stale(node)):
                continue
            sizes[node.name] = max((sizes.get(name, 0) for name in node.inputs), default=0)
            waits = {task.id for name in node.after for task in made.get(name, [])} | self._conflicts(step, node)
            made[node.name] = [
                Task(
                    TaskId(step, node.name, chunk),
                    frozenset(waits | _producers(node, groups, made)),
                    frozenset(device for model in node.access for device in self._devices[model]),
                    (step, self._level[node.name], self._order[node.name], chunk),
                    groups,
                    "open" if node.sliced else "whole",
                )
                for chunk, groups in enumerate(self._split(node, sizes[node.name]))
            ]
            self._record(step, node, [task.id for task in made[node.name]])
        return [task for tasks in made.values() for task in tasks]

    def forget(self, step: int) -> None:
        """Drops the reads and writes of steps up to `step`, which have ended."""
        for model, writes in self._writes.items():
            self._writes[model] = [(moment, write) for moment, write in writes if write.step > step]
        for model, reads in self._reads.items():
            self._reads[model] = [read for read in reads if read.step > step]

    def _split(self, node: Node, prompts: int) -> Sequence[range | None]:
        schedule = self._schedule
        if size := schedule.prompts_per_call.get(node.name.removeprefix(EVAL)):
            ends = [*range(0, prompts, size), prompts]
        else:
            chunks = min(max(schedule.chunks, schedule.op_workers if node.slow else 1), prompts or 1)
            ends = [prompts * index // chunks for index in range(chunks + 1)]
        return [range(*pair) for pair in pairwise(ends)] if node.divisible and len(ends) > 2 else [None]

    def _is_stale(self, refresh: Node) -> bool:
        return self._copied[str(refresh.model)] != self._last_write[str(refresh.source)]

    def _conflicts(self, step: int, node: Node) -> set[TaskId]:
        if node.stale:  # it waits for what it would have waited for so many steps ago
            horizon = max(step - self._schedule.max_staleness, 0), self._order[node.name]
            return {write for moment, write in self._writes[str(node.model)] if moment < horizon}
        return {
            task
            for model, writes in node.access.items()
            for task in self._last_write[model] + (self._reads[model] if writes else [])
        }

    def _moment(self, step: int, write: Node) -> Moment:
        """How new the weights count as that it leaves. No call may do without a restore, or its first copy."""
        if write.kind == "system":
            self._restored.add(str(write.model))
            return _START
        if not write.refreshes:
            return step, self._order[write.name]
        is_first = write.source in self._restored and not self._copied[str(write.model)]
        return _START if is_first else self._as_of[str(write.source)]

    def _record(self, step: int, node: Node, ids: list[TaskId]) -> None:
        for model, writes in node.access.items():
            if writes:
                self._last_write[model], self._reads[model] = ids, []
                self._as_of[model] = self._moment(step, node)
                self._writes[model] += [(self._as_of[model], write) for write in ids]
            else:
                self._reads[model] += ids
        if node.kind == "keep":  # until it ends, the calls before it may read their models again
            for model in {model for name in node.after for model in self._nodes[name].access}:
                self._reads[model] += ids
        if node.refreshes:
            self._copied[str(node.model)] = self._last_write[str(node.source)]


def repeat(tasks: Sequence[Task], number: int, prompts: int) -> list[Task]:
    """`tasks` once more, for a further round of as many `prompts`. What else they needed has ended."""
    shift = number * prompts  # at least the chunks of all earlier rounds, so that ids stay distinct
    renamed = {task.id: task.id._replace(chunk=task.id.chunk + shift) for task in tasks}
    return [
        replace(
            task,
            id=renamed[task.id],
            needs=frozenset(renamed[need] for need in task.needs if need in renamed),
            groups=range((task.groups or range(prompts)).start + shift, (task.groups or range(prompts)).stop + shift),
        )
        for task in tasks
    ]


def _producers(node: Node, groups: range | None, made: Mapping[str, list[Task]]) -> set[TaskId]:
    return {task.id for name in node.inputs for task in made.get(name, []) if overlap(task.groups, groups)}


def overlap(first: range | None, second: range | None) -> bool:
    return first is None or second is None or (first.start < second.stop and second.start < first.stop)
