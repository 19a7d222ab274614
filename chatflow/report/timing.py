"""Where a run's time went: the critical path through its tasks, and how long each device stood idle."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, zip_longest

from chatflow.records.events import TaskEvent, TaskKind

# In the order of their colours.
ACTIVITIES = BETWEEN, SAMPLING, TRAINING, SCORING, FUNCTIONS, MOVING, EVALUATION, SAVING = (
    *("time between tasks", "sampling", "training", "scoring"),
    *("ops and reward functions", "moving weights", "evaluation", "saving"),
)
_TOGETHER = 0.005  # seconds. The driver notes tasks that end at once one after another
_CLOCKS = 1e-4  # seconds by which a worker's timer and the driver's clock may disagree


@dataclass(frozen=True)
class RunTiming:
    """A run's tasks, with the critical path through them."""

    tasks: list[TaskEvent]  # by their ends
    path: list[TaskEvent]  # the critical ones, in order
    one_process: bool  # tasks that could have run together took turns

    @cached_property
    def seconds(self) -> float:
        return max(self.tasks[-1].end - min(task.start for task in self.tasks), 1e-9)

    @cached_property
    def devices(self) -> set[str]:
        """The devices that had tasks, without the workers that have none."""
        return {device for task in self.tasks if task.on_device for device in task.devices}

    @property
    def steps(self) -> list[int]:
        return sorted({task.step for task in self.tasks})

    def path_seconds(self) -> Iterator[tuple[TaskEvent, float]]:
        """Each critical task, with the time for which it held the run up.

        A save task only copies its tensors, and a thread then writes them. So a pause after it is a wait for the write.
        """
        for task, following in zip_longest(self.path, self.path[1:]):
            end = following.start if following and task.kind is TaskKind.SAVE else task.end
            yield task, end - task.start

    def shares(self) -> dict[str, float]:
        """Each activity's part of the critical path, largest first. They add up to 1."""
        shares: dict[str, float] = defaultdict(float)
        for task, seconds in self.path_seconds():
            shares[activity(task)] += seconds / self.seconds
        shares[BETWEEN] = max(1 - sum(shares.values()), 0.0)
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def idle(self) -> dict[str, float]:
        """The share of the time in which each device had no task. Op workers come last."""
        held = defaultdict(list)
        for task in self.tasks:
            for device in task.devices:
                held[device].append(task)
        order = sorted(held, key=lambda name: (name not in self.devices, _numerically(name)))
        return {name: 1 - covered(held[name]) / self.seconds for name in order}

    def device_idle(self) -> list[float]:
        return [share for name, share in self.idle().items() if name in self.devices]


def measure(recorded: Sequence[TaskEvent]) -> RunTiming | None:
    """Covers the steps since the last resume: the pause before it is no work, and the placement may have changed."""
    segments: list[list[TaskEvent]] = [[]]
    for task in recorded:
        if task.kind is TaskKind.RESTORE:
            segments.append([])
        elif task.kind is not TaskKind.EXPORT:
            segments[-1].append(task)
    tasks = sorted(next(filter(None, reversed(segments)), []), key=lambda task: task.end)
    if not tasks:
        return None
    # In one process a task counts as begun while it still queues, and would be blamed for those ahead of it.
    pairs = list(pairwise(tasks))
    took_turns = all(task.end - task.busy >= before.end - _CLOCKS for before, task in pairs)
    one_process = took_turns and any(task.start < before.end for before, task in pairs)
    if one_process:
        tasks[1:] = [replace(task, start=max(task.start, before.end)) for before, task in pairs]
    return RunTiming(tasks, _critical_path(tasks), one_process)


def _critical_path(tasks: Sequence[TaskEvent]) -> list[TaskEvent]:
    """Walks back from the last task, each time to the one whose end let it start.

    Tasks start only when others end. So that one is the last to have ended, whether it gave an input, freed a
    device or let a new step in. Among several that ended together it is an input, or else a device's holder.
    """
    path, at = [tasks[-1]], len(tasks) - 1
    while True:
        task = path[-1]
        last = next((index for index in range(at - 1, -1, -1) if tasks[index].end <= task.start), None)
        if last is None:
            return path[::-1]
        needs, at = set(task.needs), last
        for index in range(last, -1, -1):
            other = tasks[index]
            if other.end < tasks[last].end - _TOGETHER:
                break
            if (other.step, other.name, other.chunk) in needs or not set(other.devices).isdisjoint(task.devices):
                at = index
                break
        path.append(tasks[at])


def covered(tasks: Iterable[TaskEvent]) -> float:
    """The seconds in which at least one of the tasks ran."""
    seconds = reached = 0.0
    for task in sorted(tasks, key=lambda task: task.start):
        seconds += max(task.end - max(task.start, reached), 0.0)
        reached = max(reached, task.end)
    return seconds


def activity(task: TaskEvent) -> str:
    if task.evaluating:
        return EVALUATION
    if task.kind in (TaskKind.SAVE, TaskKind.SAMPLES):
        return SAVING
    if not task.on_device:
        return FUNCTIONS
    if task.kind in (TaskKind.OFFLOAD, TaskKind.ONLOAD, TaskKind.SYNC):
        return MOVING
    return SAMPLING if task.kind is TaskKind.GENERATE else TRAINING if task.kind is TaskKind.TRAIN else SCORING


def _numerically(label: str) -> list[str | int]:
    """A sort key under which `main:2` comes before `main:10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", label))]
