"""Lowers the nodes of one step after another into tasks, with their dependencies and devices."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from chatflow.config.schema import ScheduleConfig
from chatflow.flow.graph import Graph, Node
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId


class TaskId(NamedTuple):
    """Names a task: one node's work on one chunk of one step's prompts."""

    step: int
    node: str
    chunk: int = 0  # time slices count down from -1, which keeps their ids apart from those of chunks

    def __str__(self) -> str:
        return f"{self.node} of step {self.step}" + (f", chunk {self.chunk}" if self.chunk > 0 else "")


@dataclass(frozen=True)
class Task:
    """The unit that the scheduler starts, once its `needs` have ended and its `devices` are free."""

    id: TaskId
    needs: frozenset[TaskId]
    devices: frozenset[str]  # empty: any one op worker
    priority: tuple[int, ...]  # lowest first
    groups: range | None = None  # the prompts whose rows it takes; None is all of them
    # A "whole" task holds its devices until it ends. An "open" one, of partial rollouts, holds none: its work is done
    # by "slice" tasks, which fill the gaps that others leave.
    form: Literal["whole", "open", "slice"] = "whole"
    urgent: bool = False  # while it waits for its devices, not even a time slice may use them


Moment = tuple[int, int]  # a step, and a node's place in the flow
_START: Moment = (-1, 0)


def steps_ahead(nodes: Sequence[Node], schedule: ScheduleConfig) -> int:
    """How many steps are in flight beyond the oldest, which bounds every queue.

    One more than the staleness lets a step's tail, such as the critic's update, overlap later sampling. A flow with
    a gate does without that one, so that at staleness 0 a step's prompts do not depend on timing.
    """
    return schedule.max_staleness + (0 if any(node.gate for node in nodes) else 1)


class Lowering:
    """The pass that turns each step's nodes into tasks.

    It remembers which tasks last read and wrote each worker group's model, so that the flow's order of calls holds
    across steps too.
    """

    def __init__(
        self,
        graph: Graph,
        devices: Mapping[GroupId, Sequence[str]],
        schedule: ScheduleConfig,
        may_stop: Collection[str] = (),
    ) -> None:
        """`may_stop` are the nodes whose end may show that their step is the run's last."""
        self._nodes, self._devices, self._may_stop = graph.nodes, devices, may_stop
        self._stop_tasks: list[TaskId] = []  # the tasks of those nodes, in the steps that are in flight
        self._schedule = schedule
        self._level = {name: level for level, names in enumerate(graph.levels) for name in names}
        self._order = {name: index for index, name in enumerate(graph.nodes)}
        self._last_write: dict[GroupId, list[TaskId]] = defaultdict(list)
        self._synced: dict[GroupId, list[TaskId]] = defaultdict(list)  # the write that a rollout replica has received
        self._reads: dict[GroupId, list[TaskId]] = defaultdict(list)
        self._as_of: dict[GroupId, Moment] = defaultdict(lambda: _START)  # when each group's weights were computed
        self._rollout_replicas = {node.group for node in graph.nodes.values() if node.updates_replica}
        self._restored: set[GroupId] = set()
        self._writes: dict[GroupId, list[tuple[Moment, TaskId]]] = defaultdict(list)
        # Each sync of a rollout replica, with the tasks that use the weights that it replaces.
        self._syncs: dict[GroupId, list[tuple[TaskId, list[TaskId]]]] = defaultdict(list)

    def lower(self, step: int, nodes: Sequence[Node], prompts: Mapping[str, int]) -> list[Task]:
        """The tasks of `nodes`, which are in the flow's order. `prompts` has the size of each source."""
        made: dict[str, list[Task]] = {}
        sizes = dict(prompts)
        for node in nodes:
            if node.kind == "source" or (node.updates_replica and self._is_current(node.group)):
                continue
            sizes[node.name] = max((sizes.get(name, 0) for name in node.inputs), default=0)
            waits = {task.id for name in node.after for task in made.get(name, [])} | self._conflicts(step, node)
            if _has_side_effects(node):
                waits |= {task for task in self._stop_tasks if task.step < step}
            devices = frozenset(device for group_id in node.access for device in self._devices[group_id])
            made[node.name] = [
                Task(
                    TaskId(step, node.name, chunk),
                    frozenset(waits | _producers(node, groups, made)),
                    devices,
                    (step, self._level[node.name], self._order[node.name], chunk),
                    groups,
                    "open" if node.sliced else "whole",
                )
                for chunk, groups in enumerate(self._split(node, sizes[node.name]))
            ]
            self._record(step, node, [task.id for task in made[node.name]])
        self._stop_tasks += [task.id for name in made if name in self._may_stop for task in made[name]]
        return [task for tasks in made.values() for task in tasks]

    def forget(self, step: int) -> None:
        """Drops the reads and writes of steps up to `step`, which have ended."""
        self._stop_tasks = [task for task in self._stop_tasks if task.step > step]
        for group_id, writes in self._writes.items():
            self._writes[group_id] = [(moment, write) for moment, write in writes if write.step > step]
        for group_id, reads in self._reads.items():
            self._reads[group_id] = [read for read in reads if read.step > step]
        for group_id, syncs in self._syncs.items():
            self._syncs[group_id] = [(sync, users) for sync, users in syncs if sync.step > step]

    def is_outdated(self, group_id: GroupId, is_unfinished: Callable[[TaskId], bool]) -> bool:
        """Whether a worker group is a rollout replica whose weights nothing will use before a sync replaces them."""
        if group_id not in self._rollout_replicas or self._schedule.max_staleness:  # a stale call waits for no new sync
            return False
        for sync, users in self._syncs[group_id]:
            if is_unfinished(sync):
                return not any(map(is_unfinished, users))
        users = self._last_write[group_id] + self._reads[group_id]
        return not self._is_current(group_id) and not any(map(is_unfinished, users))

    def cancel_after(self, step: int) -> None:
        """Takes note that later steps will not run, so that no replica counts on one of their syncs."""
        for replica in self._synced:
            self._synced[replica] = [TaskId(step, "unknown")]

    def _split(self, node: Node, prompts: int) -> Sequence[range | None]:
        """The prompts of each of the node's chunks."""
        schedule = self._schedule
        if size := schedule.prompts_per_call.get(node.twin_of or node.name):
            ends = [*range(0, prompts, size), prompts]
        else:
            chunks = min(max(schedule.chunks, schedule.op_workers if node.slow else 1), prompts or 1)
            ends = [prompts * index // chunks for index in range(chunks + 1)]
        return [range(*pair) for pair in pairwise(ends)] if node.divisible and len(ends) > 2 else [None]

    def _is_current(self, replica: GroupId) -> bool:
        """Whether a rollout replica already has its model's latest weights, so that its sync can be left out."""
        return self._synced[replica] == self._last_write[GroupId(replica.model)]

    def _conflicts(self, step: int, node: Node) -> set[TaskId]:
        """The tasks that use the node's models before it: a read waits for the last write, and a write for all."""
        if node.stale:  # it waits only for what it would have waited for `max_staleness` steps ago
            horizon = max(step - self._schedule.max_staleness, 0), self._order[node.name]
            return {write for moment, write in self._writes[node.group] if moment < horizon}
        return {
            task
            for group_id, writes in node.access.items()
            for task in self._last_write[group_id] + (self._reads[group_id] if writes else [])
        }

    def _moment(self, step: int, write: Node) -> Moment:
        """When the weights that `write` leaves were computed, which decides whether a stale call must wait for it.

        A restore counts as the start of time, and so does the first sync after one, since every call needs those.
        """
        if write.task_kind is TaskKind.RESTORE:
            self._restored.add(write.group)
            return _START
        if not write.updates_replica:
            return step, self._order[write.name]
        source = GroupId(write.group.model)
        return _START if source in self._restored and not self._synced[write.group] else self._as_of[source]

    def _record(self, step: int, node: Node, ids: list[TaskId]) -> None:
        """Notes which models the node's tasks read and write, for the tasks that follow."""
        if node.updates_replica:
            self._syncs[node.group].append((ids[0], self._last_write[node.group] + self._reads[node.group]))
        for group_id, writes in node.access.items():
            if writes:
                self._last_write[group_id], self._reads[group_id] = ids, []
                self._as_of[group_id] = self._moment(step, node)
                self._writes[group_id] += [(self._as_of[group_id], write) for write in ids]
            else:
                self._reads[group_id] += ids
        if node.gate:  # until it ends, the calls before it may read their models again
            for group_id in {group_id for name in node.after for group_id in self._nodes[name].access}:
                self._reads[group_id] += ids
        if node.updates_replica:
            self._synced[node.group] = self._last_write[GroupId(node.group.model)]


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


def _has_side_effects(node: Node) -> bool:
    """Whether the node changes a model or writes to the run's folder, which no step after the last may do."""
    return not node.updates_replica if node.writes else node.kind == "system" and not node.slow


def _producers(node: Node, groups: range | None, made: Mapping[str, list[Task]]) -> set[TaskId]:
    """The tasks that make the node's inputs for these `groups`."""
    return {task.id for name in node.inputs for task in _overlapping(made.get(name, []), groups)}


def _overlapping(chunks: list[Task], groups: range | None) -> list[Task]:
    """Those of a node's chunks, which are in the order of their prompts, that have any of `groups`."""
    if groups is None or len(chunks) < 2:
        return chunks  # a lone chunk has all the prompts
    first = bisect_right(chunks, groups.start, key=lambda task: (task.groups or groups).stop)
    return chunks[first : bisect_left(chunks, groups.stop, key=lambda task: (task.groups or groups).start)]
