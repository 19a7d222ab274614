"""The scheduler: a pure state machine that admits tasks, says which may start, and is told when they end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from chatflow.schedule.tasks import Task, TaskId


class Scheduler:
    """The queue of a run's tasks, which starts each by priority once its needs have ended and its devices are free."""

    def __init__(self, op_workers: Sequence[str]) -> None:
        self._op_workers = op_workers
        self._waiting: dict[TaskId, Task] = {}
        self._held: dict[TaskId, Task] = {}
        self._running: dict[TaskId, tuple[Task, frozenset[str]]] = {}

    def admit(self, tasks: Iterable[Task]) -> None:
        """Adds tasks. What they need was admitted before or with them, so a need that is absent has ended."""
        self._waiting.update((task.id, task) for task in tasks)

    def hold(self, tasks: Iterable[Task]) -> None:
        """Adds tasks that may not start before `release`. What needs them waits too."""
        self._held.update((task.id, task) for task in tasks)

    def release(self, step: int) -> None:
        self.admit([self._held.pop(task) for task in list(self._held) if task.step == step])

    def start(self) -> list[tuple[Task, frozenset[str]]]:
        """The tasks to start now, each with the devices, or the op worker, that it then holds."""
        taken = {device for _, devices in self._running.values() for device in devices}
        for_long = {device for task, devices in self._running.values() if task.form == "whole" for device in devices}
        closed = set(taken)  # the devices that no time slice may take
        started = []
        for task in sorted(filter(self._is_ready, self._waiting.values()), key=lambda task: task.priority):
            devices = task.devices or frozenset([name for name in self._op_workers if name not in taken][:1])
            if task.form == "open":
                devices = frozenset()
            if task.form == "open" or (devices and devices.isdisjoint(closed if task.form == "slice" else taken)):
                self._running[task.id] = (self._waiting.pop(task.id), devices)
                started.append((task, devices))
                closed |= devices
                for_long |= devices if task.form == "whole" else set()
            elif devices.isdisjoint(for_long):
                closed |= devices
            # A blocked task reserves its devices, or a stream of narrower tasks could starve it.
            # Slices may use them for as long as it waits for more than slices.
            taken |= devices
        return started

    def finish(self, task: TaskId) -> None:
        del self._running[task]

    def retry(self, task: TaskId, needs: Iterable[TaskId] = ()) -> None:
        """Puts a running task back, to run again once `needs` have ended."""
        self._waiting[task] = replace(self._running.pop(task)[0], needs=frozenset(needs))

    def cancel_after(self, step: int) -> None:
        """Drops the tasks of later steps that have not started."""
        self._waiting = {key: task for key, task in self._waiting.items() if key.step <= step}

    def has_work(self, step: int) -> bool:
        """Whether a task of the step has yet to end, other than those that are held."""
        return any(task.step == step for task in (*self._waiting, *self._running))

    def __contains__(self, task: TaskId | None) -> bool:
        return task in self._waiting or task in self._running or task in self._held

    def _is_ready(self, task: Task) -> bool:
        return not any(need in self for need in task.needs)
