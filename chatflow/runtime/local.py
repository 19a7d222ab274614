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
        for spec in sorted(placement.worker_groups.values(), key=lambda spec: not spec.offloads):
            self.replace(spec.name)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def put(self, batch: Any) -> Any:
        return batch

    def get(self, payload: Any) -> Any:
        return payload

    def submit(self, group_id: str, requests: Sequence[tuple[Request, Sequence[Any]]]) -> None:
        ((request, payloads),) = requests

        def run() -> tuple[Header, Any]:
            self._offload_other_pools(group_id)
            return self._workers[group_id].run(request, payloads)

        self._queue.append((group_id, request.task, run))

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

    def move(self, task: TaskId, group_id: str, direction: str) -> None:
        def move() -> None:
            if direction == "onload":
                self._offload_other_pools(group_id)
            self._workers[group_id].move(direction)

        self._perform(task, group_id, move)

    def _offload_other_pools(self, *working: str) -> None:
        """The driver orders moves within a pool, but here all pools are the same device."""
        if pools := {self.placement.worker_groups[group_id].pool for group_id in working} - {None}:
            self._offload(name for name, spec in self.placement.worker_groups.items() if spec.pool not in pools)

    def _offload(self, worker_groups: Iterable[str]) -> None:
        for name in worker_groups:
            if self.placement.worker_groups[name].offloads and name in self._workers:
                self._workers[name].ensure("offload")

    def _perform(self, task: TaskId, group_id: str, action: Callable[[], Any]) -> None:
        self._queue.append((group_id, task, partial(self._workers[group_id].perform, task, action)))

    def wait(self, seconds: float) -> list[tuple[TaskId, list[RankOutput]]]:
        if not self._queue:
            return []
        group_id, task, run = self._queue.popleft()
        with self._explained(group_id, task):
            return [(task, [RankOutput(*run())])]

    def replace(self, group_id: str) -> None:
        spec = self.placement.worker_groups[group_id]
        mesh = local_mesh(self._device if spec.pool else torch.device("cpu")) if spec.model else None
        if self._workers.pop(group_id, None) is not None:
            gc.collect()  # the old model must be gone before the new one loads
        sharing = [
            name
            for name, other in self.placement.worker_groups.items()
            if spec.pool and other.pool and name != group_id
        ]
        with self._explained(group_id, None):
            self._offload(sharing)
            self._workers[group_id] = Worker(self._program, spec.model and group_id, mesh, lambda: None)
            self._offload([group_id] if sharing else [])

    @contextmanager
    def _explained(self, group_id: str, task: TaskId | None) -> Iterator[None]:
        try:
            yield
        except bdb.BdbQuit:
            raise RunFailed("stopped from the debugger") from None
        except (Exception, SystemExit) as error:
            failure = describe_failure(error, self.placement.worker_groups[group_id].model, task.node if task else "")
            if task is None and failure.kind == "refused":
                raise Refused(f"models.{group_id}: {failure.message}") from error
            raise RunFailed(f"{task or f'starting {group_id}'} failed on rank 0:\n{failure.message}") from error
