"""The planner's executor, which drives the run's own lowering and dispatcher on a virtual clock."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from chatflow.config.schema import Config, ScheduleConfig
from chatflow.flow.graph import BATCH, Graph
from chatflow.records.events import TaskEvent
from chatflow.records.groups import GroupId
from chatflow.schedule.dispatch import Dispatcher, Launch
from chatflow.schedule.placement import Placement
from chatflow.schedule.slices import SLICE_SECONDS
from chatflow.schedule.tasks import Lowering, Task, TaskId, steps_ahead

_MOST_CHUNKS, _MOST_STALENESS = 16, 4  # more would hardly change the pace, and would slow the search


def _coarse(schedule: ScheduleConfig, prompts: int) -> ScheduleConfig:
    least = math.ceil(prompts / _MOST_CHUNKS)
    changes = {
        "chunks": min(schedule.chunks, _MOST_CHUNKS),
        "prompts_per_call": {name: max(size, least) for name, size in schedule.prompts_per_call.items()},
        "max_staleness": min(schedule.max_staleness, _MOST_STALENESS),
    }
    return schedule.model_copy(update=changes)


class _Begun(NamedTuple):
    end: float
    number: int
    start: float
    launch: Launch


class SimulatedSteps:
    """The tasks of enough steps to reach a steady pace and to time it, which any durations can then be tried on."""

    def __init__(self, graph: Graph, placement: Placement, config: Config) -> None:
        self.graph, self.placement = graph, placement
        devices = {name: spec.devices for name, spec in placement.worker_groups.items()}
        schedule = _coarse(config.schedule, config.data.prompts_per_step)
        nodes, lowering = list(graph.nodes.values()), Lowering(graph, devices, schedule)
        self.is_outdated = lowering.is_outdated
        self.flying = 1 + steps_ahead(nodes, schedule)
        self.timed = max(schedule.max_staleness + 1, 2)  # stale sampling can make so many steps a cycle
        self.tasks = [
            lowering.lower(step, nodes, {BATCH: config.data.prompts_per_step})
            for step in range(1, 2 * self.flying + self.timed)
        ]

    def cycle(self, seconds: Callable[[Task], float]) -> float:
        """The longest chain from a step's first task to the same of the next, which no schedule can beat."""
        first, *others = (*self.tasks[1], *self.tasks[2])
        ends = {first.id: 0.0}
        for task in others:
            if before := [ends[need] for need in task.needs if need in ends]:
                ends[task.id] = max(before) + seconds(task)
        return ends.get(first.id._replace(step=first.id.step + 1), 0.0)


class Simulator:
    """An executor with a virtual clock, on which each task takes its estimated time.

    `seconds` gives a task's time, and `moves` that of each worker group's offload or onload, while all devices work.
    `empty_moves` has that of the groups which move without their weights when a sync will replace those.

    `speedup` says how much faster everything goes while only some do. That leaves the order of events as it is,
    so tasks are scheduled in the first kind of seconds, and the clock follows.
    """

    def __init__(
        self,
        steps: SimulatedSteps,
        seconds: Callable[[Task], float],
        moves: Mapping[GroupId, float],
        speedup: Callable[[Iterable[str]], float],
        empty_moves: Mapping[GroupId, float] | None = None,
    ) -> None:
        self._empty_moves, self._done = empty_moves or {}, set[TaskId]()
        self._steps, self._seconds, self._moves, self._speedup = steps, seconds, moves, speedup
        self._clock = {0.0: 0.0}
        self._dispatcher = Dispatcher(steps.graph, steps.placement)
        self._now, self._count = 0.0, itertools.count(1)
        self._running: list[_Begun] = []  # a heap
        self._ended: list[_Begun] = []
        self._left: dict[TaskId, float] = {}  # the seconds that each sliced task still needs
        self._sliced: dict[GroupId, TaskId] = {}  # by worker group, the task that its slice works on

    def run(self) -> float:
        """Seconds a step, once as many steps have ended as are in flight."""
        steps, ends, scheduler = self._steps, list[float](), self._dispatcher.scheduler
        for admitted, tasks in enumerate(steps.tasks, 1):
            scheduler.admit(tasks)
            if admitted < steps.flying:
                continue
            while scheduler.has_work(len(ends) + 1):
                for launch in self._dispatcher.launches():
                    self._begin(launch)
                self._wait()
                while self._running and self._running[0].end <= self._now:
                    self._finish(heapq.heappop(self._running))
            ends.append(self._clock[self._now])
        return (ends[-1] - ends[-1 - steps.timed]) / steps.timed

    def events(self) -> list[TaskEvent]:
        """The simulated tasks, up to the end of the last whole step."""
        ended = [*self._ended, *(each._replace(end=self._now) for each in self._running)]
        spans = [(self._clock[each.start], self._clock[each.end], each.launch) for each in ended]
        return [self._dispatcher.event(launch, start, end, end - start) for start, end, launch in spans]

    def speedups(self) -> dict[str, float]:
        """The mean speedup of each node's tasks."""
        planned, taken = defaultdict[str, float](float), defaultdict[str, float](float)
        for end, _, start, launch in self._ended:
            planned[launch.task.id.node] += end - start
            taken[launch.task.id.node] += self._clock[end] - self._clock[start]
        return {name: planned[name] / seconds for name, seconds in taken.items() if seconds}

    def _wait(self) -> None:
        """Advances the clock until the next task ends."""
        before, self._now = self._now, self._running[0].end
        speedup = self._speedup(device for each in self._running for device in each.launch.devices)
        self._clock[self._now] = self._clock[before] + (self._now - before) / speedup

    def _begin(self, launch: Launch) -> None:
        if launch.move:
            group_id, empty = launch.worker_group.id, self._empty_moves
            is_empty = group_id in empty and self._steps.is_outdated(group_id, lambda task: task not in self._done)
            seconds = (empty if is_empty else self._moves)[group_id]
        else:
            seconds = self._slice(launch.worker_group.id) if launch.task.form == "slice" else self._seconds(launch.task)
        heapq.heappush(self._running, _Begun(self._now + seconds, next(self._count), self._now, launch))

    def _slice(self, group_id: GroupId) -> float:
        """Works on the most urgent open task. Nothing can want its devices before another task ends."""
        task = self._dispatcher.slices[group_id].most_urgent()
        left = self._left.get(task.id, self._seconds(task))
        quiet = self._running[0].end - self._now if self._running else left
        seconds = min(left, max(quiet, SLICE_SECONDS))
        self._left[task.id], self._sliced[group_id] = left - seconds, task.id
        return seconds

    def _finish(self, entry: _Begun) -> None:
        self._ended.append(entry)
        dispatcher, (task, spec, _, move) = self._dispatcher, entry.launch
        if move:
            return dispatcher.offload_tracker.moved(spec.id)
        dispatcher.scheduler.finish(task.id)
        self._done.add(task.id)
        if task.form == "slice" and self._left[sliced := self._sliced[spec.id]] <= 0:
            dispatcher.slices[spec.id].close(sliced)
            dispatcher.scheduler.finish(sliced)
