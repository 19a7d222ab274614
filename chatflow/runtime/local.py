"""The in-process executor: one rank a model, one task at a time, and no Ray."""

import bdb
import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.header import Header
from chatflow.runtime.allocator import keep_freed_memory
from chatflow.runtime.failures import describe_failure
from chatflow.runtime.gpus import local_device
from chatflow.runtime.messages import Program, RankOutput, Request
from chatflow.runtime.weight_sync import InProcessTransport
from chatflow.runtime.worker import Worker
from chatflow.schedule.placement import Placement
from chatflow.schedule.tasks import TaskId


class LocalExecutor:
    def __init__(self, program: Program, placement: Placement) -> None:
        self.placement = placement
        self._program = program
        self._queue: deque[tuple[str, TaskId, Callable[[], tuple[Header, Any]]]] = deque()
        self._workers: dict[str, Worker] = {}
        self._device = local_device(program.config) if placement.pools else torch.device("cpu")
        if self._device.type == "cpu":
            keep_freed_memory()
        # A model that never offloads comes last, so that the others load with all of the memory.
        for worker_group in sorted(
            placement.worker_groups.values(), key=lambda worker_group: not worker_group.offloads
        ):
            self.replace(worker_group.name)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def put(self, batch: Any) -> Any:
        return batch

    def get(self, payload: Any) -> Any:
        return payload

    def submit(self, worker_group: str, requests: Sequence[tuple[Request, Sequence[Any]]]) -> None:
        ((request, payloads),) = requests

        def run() -> tuple[Header, Any]:
            self._offload_other_pools(worker_group)
            return self._workers[worker_group].run(request, payloads)

        self._queue.append((worker_group, request.task, run))

    def sync(self, task: TaskId, source: str, target: str, mix: float | None) -> None:
        def send() -> None:
            self._offload_other_pools(source, target)
            sender, receiver = self._workers[source], self._workers[target]
            for worker in (sender, receiver):
                worker.ensure("onload")
            transport = InProcessTransport()
            sender.send_weights(transport)
            receiver.receive_weights(transport, mix)

        self._perform(task, target, send)

    def move(self, task: TaskId, worker_group: str, direction: str) -> None:
        def move() -> None:
            if direction == "onload":
                self._offload_other_pools(worker_group)
            self._workers[worker_group].move(direction)

        self._perform(task, worker_group, move)

    def _offload_other_pools(self, *working: str) -> None:
        """The driver orders moves within a pool, but here all pools are the same device."""
        if pools := {self.placement.worker_groups[worker_group].pool for worker_group in working} - {None}:
            self._offload(
                name for name, worker_group in self.placement.worker_groups.items() if worker_group.pool not in pools
            )

    def _offload(self, worker_groups: Iterable[str]) -> None:
        for name in worker_groups:
            if self.placement.worker_groups[name].offloads and name in self._workers:
                self._workers[name].ensure("offload")

    def _perform(self, task: TaskId, worker_group: str, action: Callable[[], Any]) -> None:
        self._queue.append((worker_group, task, partial(self._workers[worker_group].perform, task, action)))

    def wait(self, seconds: float) -> list[tuple[TaskId, list[RankOutput]]]:
        if not self._queue:
            return []
        worker_group, task, run = self._queue.popleft()
        with self._explained(worker_group, task):
            return [(task, [RankOutput(*run())])]

    def replace(self, worker_group: str) -> None:
        seat = self.placement.worker_groups[worker_group]
        mesh = local_mesh(self._device if seat.pool else torch.device("cpu")) if seat.model else None
        if self._workers.pop(worker_group, None) is not None:
            gc.collect()  # the old model must be gone before the new one loads
        sharing = [
            name
            for name, other in self.placement.worker_groups.items()
            if seat.pool and other.pool and name != worker_group
        ]
        with self._explained(worker_group, None):
            self._offload(sharing)
            self._workers[worker_group] = Worker(self._program, seat.model and worker_group, mesh, lambda: None)
            self._offload([worker_group] if sharing else [])

    @contextmanager
    def _explained(self, worker_group: str, task: TaskId | None) -> Iterator[None]:
        try:
            yield
        except bdb.BdbQuit:
            raise RunFailed("stopped from the debugger") from None
        except (Exception, SystemExit) as error:
            failure = describe_failure(
                error, self.placement.worker_groups[worker_group].model, task.node if task else ""
            )
            if task is None and failure.kind == "refused":
                raise Refused(f"models.{worker_group}: {failure.message}") from error
            raise RunFailed(f"{task or f'starting {worker_group}'} failed on rank 0:\n{failure.message}") from error
