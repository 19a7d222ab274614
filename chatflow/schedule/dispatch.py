"""What an executor, real or simulated, must begin now: tasks, slices of sampling, and the moves before them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from chatflow.flow.graph import Graph
from chatflow.schedule.offload_tracker import OffloadTracker
from chatflow.schedule.placement import Placement, WorkerGroupSpec
from chatflow.schedule.scheduler import Scheduler
from chatflow.schedule.slices import Slices
from chatflow.schedule.tasks import Task, TaskId


class Launch(NamedTuple):
    task: Task
    worker_group: WorkerGroupSpec
    devices: frozenset[str]
    move: Literal["offload", "onload"] | None = None  # such a task is the residency's, and not the scheduler's


class Dispatcher:
    def __init__(self, graph: Graph, placement: Placement) -> None:
        self._nodes, self._worker_groups = graph.nodes, placement.worker_groups
        self.scheduler = Scheduler(placement.op_workers)
        self.offload_tracker = OffloadTracker(placement.worker_groups)
        sliced = {str(node.model) for node in graph.nodes.values() if node.sliced}
        self.slices = {name: Slices(self._worker_groups[name].replicas) for name in sorted(sliced)}
        self.last_written_step = 0  # the latest step that has begun to change a model
        self._held: list[tuple[Task, frozenset[str]]] = []  # have their devices, and wait for models to move

    def launches(self) -> Iterator[Launch]:
        """Slices come last, so that one can see what else runs."""
        ready, self._held = [*self._held, *self._start()], []
        for task, devices in sorted(ready, key=lambda pair: pair[0].kind == "slice"):
            node = self._nodes[task.id.node]
            if node.writes and not node.refreshes:
                self.last_written_step = max(self.last_written_step, task.id.step)
            worker_groups = list(node.access or devices)
            moves = self.offload_tracker.prepare(worker_groups)
            if moves is None:
                yield Launch(task, self._worker_groups[worker_groups[0]], devices)
                continue
            self._held.append((task, devices))
            for direction, name in moves:
                move = Task(TaskId(task.id.step, f"{direction}:{name}"), frozenset(), frozenset(), ())
                yield Launch(
                    move, self._worker_groups[name], devices.intersection(self._worker_groups[name].devices), direction
                )

    def _start(self) -> list[tuple[Task, frozenset[str]]]:
        started = []
        while True:
            for slices in self.slices.values():
                if slices.current not in self.scheduler:
                    self.scheduler.admit(slices.following())
            new = self.scheduler.start()
            started += [(task, devices) for task, devices in new if task.kind != "open"]
            opened = [task for task, _ in new if task.kind == "open"]
            for task in opened:
                self.slices[str(self._nodes[task.id.node].model)].open(task)
            if not opened:
                return started
