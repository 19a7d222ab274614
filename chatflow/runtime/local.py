"""The in-process executor: one rank a model, one task at a time, and no Ray."""

import bdb
import gc
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from chatflow.models.memory import release
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import OutOfMemory, Refused, RestoredDamage, RunFailed, TaskFailed
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.records.header import Header
from chatflow.records.writes import WriteReport, WriteWatch
from chatflow.roles.reward import FunctionScorer
from chatflow.runtime.allocator import BOUNDED_CACHES, keep_freed_memory
from chatflow.runtime.failures import describe_failure
from chatflow.runtime.gpus import local_device
from chatflow.runtime.lowered_budgets import LoweredBudgets
from chatflow.runtime.messages import Program, RankOutput, RankRequest
from chatflow.runtime.stalls import StallWatch
from chatflow.runtime.weight_sync import InProcessTransport
from chatflow.runtime.worker import Worker
from chatflow.schedule.offload_tracker import Direction
from chatflow.schedule.placement import Placement
from chatflow.schedule.tasks import TaskId

_CLOSE_SECONDS = 2.0


class _Write:
    """The `WriteWatch` of a worker in this process."""

    def __init__(self, reports: dict[tuple[GroupId, str], WriteReport], key: tuple[GroupId, str]) -> None:
        self._reports, self._key = reports, key

    def reports(self) -> list[WriteReport]:
        return [self._reports.get(self._key, WriteReport())]

    def close(self) -> None:
        self._reports.pop(self._key, None)


class LocalExecutor:
    """The `Executor` of `--local`. It queues tasks, and runs one on its worker at each `wait`."""

    def __init__(self, program: Program, placement: Placement, budgets: LoweredBudgets | None = None) -> None:
        self.placement, self._budgets = placement, budgets or LoweredBudgets(program.config)
        self._program, self._specs = program, placement.worker_groups
        self._queue: deque[tuple[GroupId, TaskId, Callable[[], tuple[Header, Any]]]] = deque()
        self._workers: dict[GroupId, Worker] = {}
        self._writes: dict[tuple[GroupId, str], WriteReport] = {}
        self._stalls = StallWatch(program.config.faults.hang_seconds)
        self._device = local_device(program.config) if placement.pools else torch.device("cpu")
        if self._device.type == "cpu":
            keep_freed_memory()
            os.environ.update(BOUNDED_CACHES | dict(os.environ))  # each library reads them at its first product
        else:
            for _ in range(2):  # an earlier run's models: the first pass ends DeepSpeed's engine, which frees them
                gc.collect()
            local_mesh(self._device)  # the first mesh opens the process group, and a role on the CPU would choose gloo
        # A model that never offloads comes last, so that the others load with all of the memory.
        for spec in sorted(self._specs.values(), key=lambda spec: not spec.offloads):
            self.replace(spec.id)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def put(self, batch: Any) -> Any:
        return batch

    def get(self, payload: Any) -> Any:
        return payload

    def submit(self, group_id: GroupId, requests: Sequence[RankRequest]) -> None:
        ((request, payloads),) = requests

        def run() -> tuple[Header, Any]:
            self._offload_other_pools(group_id)
            budgets = self._budgets.of(self._specs[group_id].model)
            return self._workers[group_id].run(replace(request, budgets=budgets), payloads)

        self._queue.append((group_id, request.task, run))

    def sync(self, task: TaskId, source: GroupId, target: GroupId, mix: float) -> None:
        def send() -> None:
            self._offload_other_pools(source, target)
            sender, receiver, transport = self._workers[source], self._workers[target], InProcessTransport()
            sender.send_weights(transport)
            receiver.receive_weights(transport, mix)

        self._perform(task, target, send)

    def move(self, task: TaskId, group_id: GroupId, direction: Direction, outdated: bool = False) -> None:
        def move() -> None:
            if direction is TaskKind.ONLOAD:
                self._offload_other_pools(group_id)
            self._workers[group_id].move(direction, outdated)

        self._perform(task, group_id, move)

    def _offload_other_pools(self, *working: GroupId) -> None:
        """The driver orders moves within a pool, but here all pools are the same device."""
        if pools := {self._specs[group_id].pool for group_id in working} - {None}:
            self._offload(spec.id for spec in self._specs.values() if spec.pool not in pools)

    def _offload(self, group_ids: Iterable[GroupId]) -> None:
        for group_id in group_ids:
            if self._specs[group_id].offloads and group_id in self._workers:
                self._workers[group_id].ensure(TaskKind.OFFLOAD)

    def _perform(self, task: TaskId, group_id: GroupId, action: Callable[[], Any]) -> None:
        self._queue.append((group_id, task, partial(self._workers[group_id].perform, task, action)))

    def wait(self, seconds: float) -> list[tuple[TaskId, list[RankOutput]]]:
        if not self._queue:
            return []
        try:
            return [self._run_next()]
        except (OutOfMemory, RestoredDamage) as error:
            release(error)  # or its frames would keep the old model while the replacement loads
            raise

    def _run_next(self) -> tuple[TaskId, list[RankOutput]]:
        group_id, task, run = self._queue.popleft()
        is_op = self._specs[group_id].model is None
        with self._explained(group_id, task), self._stalls.watching(group_id, task) if is_op else nullcontext():
            return task, [RankOutput(*run())]

    def watch_writes(self, group_id: GroupId, attempt: str) -> WriteWatch:
        return _Write(self._writes, (group_id, attempt))

    def replace(self, group_id: GroupId, ranks: Collection[int] = ()) -> None:
        while True:
            try:
                return self._start(group_id)
            except OutOfMemory as error:  # an engine that allocates its KV cache as it starts
                release(error)

    def _start(self, group_id: GroupId) -> None:
        spec = self._specs[group_id]
        mesh = local_mesh(self._device if spec.pool else torch.device("cpu")) if spec.model else None
        if group_id in self._workers:
            self._workers.pop(group_id).writer.cancel()
            gc.collect()  # the old model must be gone before the new one loads
        sharing = [other.id for other in self._specs.values() if spec.pool and other.pool and other is not spec]
        with self._explained(group_id, None):
            self._offload(sharing)
            budgets = self._budgets.of(spec.model)
            worker = Worker(
                self._program, group_id if spec.model else None, mesh, self._stalls.progress, budgets=budgets
            )
            worker.on_lowered = partial(self._budgets.note, group_id)
            writes = self._writes
            worker.writer.publish = lambda attempt, report: writes.update({(group_id, attempt): report})
            self._workers[group_id] = worker
            self._offload([group_id] if sharing else [])

    def close(self) -> None:
        """Ends the episodes, the background writes and the processes of reward functions."""
        for worker in self._workers.values():
            worker.end_episodes()
            worker.writer.cancel(patience=_CLOSE_SECONDS)
        for node in self._program.nodes.values():
            if isinstance(node.function, FunctionScorer):
                node.function.close()

    @contextmanager
    def _explained(self, group_id: GroupId, task: TaskId | None) -> Iterator[None]:
        """Reports an error as a worker on Ray would. Without a `task`, the group is starting."""
        try:
            yield
        except bdb.BdbQuit:
            raise RunFailed("stopped from the debugger") from None
        except (Exception, SystemExit) as error:
            failure = describe_failure(error, self._specs[group_id].model, self._program.kind_of(task))
            if task is None and failure.kind == "refused":
                raise Refused(f"models.{group_id}: {failure.message}") from error
            message = f"{task or f'starting {group_id}'} failed on rank 0:\n{failure.message}"
            if failure.kind == "memory":
                raise self._budgets.after_failure(self._program, group_id, task, failure.shortage, message) from error
            if failure.kind == "damaged":
                raise RestoredDamage(failure.message, group_id) from error
            raise (TaskFailed(message, *task) if task else RunFailed(message)) from error
