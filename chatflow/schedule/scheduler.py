"""The scheduler: a pure state machine that admits tasks, says which may start, and is told when they end."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from chatflow.schedule.tasks import Task, TaskId

_Entry = tuple[tuple[int, ...], int, TaskId]  # a waiting task's priority, its place in the order of admission, its id


class Scheduler:
    """The queue of a run's tasks, which starts each by priority once its needs have ended and its devices are free.

    The work for one task does not grow with the number that wait. Each counts its unmet needs, and ready tasks that
    want the same devices share a queue, of which only the front can start.
    """

    def __init__(self, op_workers: Sequence[str]) -> None:
        self._op_workers = op_workers
        self._waiting: dict[TaskId, Task] = {}
        self._held: dict[TaskId, Task] = {}
        self._running: dict[TaskId, tuple[Task, frozenset[str]]] = {}
        self._unfinished = Counter[int]()  # the waiting and running tasks of each step
        self._admissions = itertools.count()
        self._changed = False  # since the last `start`
        self._new: list[Task] = []  # waiting, with needs that `start` has yet to count
        self._unmet = Counter[TaskId]()
        self._needed_by: dict[TaskId, list[_Entry]] = defaultdict(list)
        self._ready: dict[tuple[str, frozenset[str]], list[_Entry]] = defaultdict(list)  # heaps, by form and devices

    def admit(self, tasks: Iterable[Task]) -> None:
        """Adds tasks. What they need is added before the next `start`, so a need that is then absent has ended."""
        for task in tasks:
            self._waiting[task.id] = task
            self._unfinished[task.id.step] += 1
            self._new.append(task)
            self._changed = True

    def hold(self, tasks: Iterable[Task]) -> None:
        """Adds tasks that may not start before `release`. What needs them waits too."""
        self._held.update((task.id, task) for task in tasks)

    def release(self, step: int) -> None:
        self.admit([self._held.pop(task) for task in list(self._held) if task.step == step])

    def start(self) -> list[tuple[Task, frozenset[str]]]:
        """The tasks to start now, each with the devices, or the op worker, that it then holds."""
        if not self._changed:
            return []
        self._changed = False
        self._count_needs()
        taken = set[str]().union(*(devices for _, devices in self._running.values()))
        # A "whole" task may hold its devices for long, and a time slice only for a moment.
        held_whole = set[str]().union(*(devices for task, devices in self._running.values() if task.form == "whole"))
        no_slices = set(taken)  # the devices that no time slice may take
        started = []
        for entry in self._pop_candidates():
            task = self._waiting[entry[-1]]
            devices = task.devices or frozenset([name for name in self._op_workers if name not in taken][:1])
            if task.form == "open":
                devices = frozenset()
            if task.form == "open" or (devices and devices.isdisjoint(no_slices if task.form == "slice" else taken)):
                self._running[task.id] = (self._waiting.pop(task.id), devices)
                started.append((task, devices))
                no_slices |= devices
                held_whole |= devices if task.form == "whole" else set()
            else:
                self._make_ready(entry)
                if task.urgent or devices.isdisjoint(held_whole):
                    no_slices |= devices
            # A blocked task reserves its devices, or a stream of narrower tasks could starve it.
            # Slices may use them for as long as it waits for more than slices.
            taken |= devices
        return started

    def finish(self, task: TaskId) -> None:
        self._stop_running(task)
        for entry in self._needed_by.pop(task, ()):
            self._unmet[entry[-1]] -= 1
            if not self._unmet[entry[-1]]:
                del self._unmet[entry[-1]]
                self._make_ready(entry)

    def retry(self, task: TaskId, needs: Iterable[TaskId] = ()) -> None:
        """Puts a running task back, to run again once `needs` have ended."""
        self.admit([replace(self._stop_running(task), needs=frozenset(needs))])

    def cancel_after(self, step: int) -> None:
        """Drops the tasks of later steps that have not started."""
        self._held = {held: task for held, task in self._held.items() if held.step <= step}
        kept = [task for task in self._waiting.values() if task.id.step <= step]
        if len(kept) < len(self._waiting):
            for index in (self._waiting, self._unmet, self._needed_by, self._ready, self._new):
                index.clear()
            self._unfinished = Counter(task.step for task in self._running)
            self.admit(kept)

    def has_work(self, step: int) -> bool:
        """Whether a task of the step has yet to end, other than those that are held."""
        return step in self._unfinished

    def __contains__(self, task: TaskId | None) -> bool:
        return task in self._waiting or task in self._running or task in self._held

    def _stop_running(self, task: TaskId) -> Task:
        self._changed = True
        self._unfinished[task.step] -= 1
        if not self._unfinished[task.step]:
            del self._unfinished[task.step]
        return self._running.pop(task)[0]

    def _count_needs(self) -> None:
        for task in self._new:
            entry = task.priority, next(self._admissions), task.id
            for need in filter(self.__contains__, task.needs):
                self._unmet[task.id] += 1
                self._needed_by[need].append(entry)
            if task.id not in self._unmet:
                self._make_ready(entry)
        self._new.clear()

    def _make_ready(self, entry: _Entry) -> None:
        task = self._waiting[entry[-1]]
        heapq.heappush(self._ready[task.form, task.devices], entry)

    def _pop_candidates(self) -> list[_Entry]:
        """The ready tasks that may start or reserve devices, by priority. Those behind them could do neither."""
        candidates = []
        for (form, devices), queue in self._ready.items():
            count = len(queue) if form == "open" else 1 if devices else len(self._op_workers)
            candidates += [heapq.heappop(queue) for _ in range(min(count, len(queue)))]
        return sorted(candidates)
