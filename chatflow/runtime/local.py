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
from chatflow.runtime.messages import Order, Program, Shard
from chatflow.runtime.weight_sync import carried_state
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
        for site in sorted(placement.sites.values(), key=lambda site: not site.offloads):
            self.replace(site.name)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def put(self, batch: Any) -> Any:
        return batch

    def get(self, payload: Any) -> Any:
        return payload

    def submit(self, site: str, orders: Sequence[tuple[Order, Sequence[Any]]]) -> None:
        ((order, payloads),) = orders

        def run() -> tuple[Header, Any]:
            self._offload_other_pools(site)
            return self._workers[site].run(order, payloads)

        self._queue.append((site, order.task, run))

    def sync(self, task: TaskId, source: str, target: str, mix: float | None) -> None:
        def send() -> None:
            self._offload_other_pools(source, target)
            sender, receiver = self._workers[source], self._workers[target]
            for worker in (sender, receiver):
                worker.ensure("onload")
            receiver.take_weights(sender.role._weights(), carried_state(sender.role), mix)

        self._perform(task, target, send)

    def move(self, task: TaskId, site: str, direction: str) -> None:
        def move() -> None:
            if direction == "onload":
                self._offload_other_pools(site)
            self._workers[site].move(direction)

        self._perform(task, site, move)

    def _offload_other_pools(self, *working: str) -> None:
        """The driver orders moves within a pool, but here all pools are the same device."""
        if pools := {self.placement.sites[site].pool for site in working} - {None}:
            self._offload(name for name, site in self.placement.sites.items() if site.pool not in pools)

    def _offload(self, sites: Iterable[str]) -> None:
        for name in sites:
            if self.placement.sites[name].offloads and name in self._workers:
                self._workers[name].ensure("offload")

    def _perform(self, task: TaskId, site: str, action: Callable[[], Any]) -> None:
        self._queue.append((site, task, partial(self._workers[site].perform, task, action)))

    def wait(self, seconds: float) -> list[tuple[TaskId, list[Shard]]]:
        if not self._queue:
            return []
        site, task, run = self._queue.popleft()
        with self._explained(site, task):
            return [(task, [Shard(*run())])]

    def replace(self, site: str) -> None:
        seat = self.placement.sites[site]
        mesh = local_mesh(self._device if seat.pool else torch.device("cpu")) if seat.model else None
        if self._workers.pop(site, None) is not None:
            gc.collect()  # the old model must be gone before the new one loads
        sharing = [name for name, other in self.placement.sites.items() if seat.pool and other.pool and name != site]
        with self._explained(site, None):
            self._offload(sharing)
            self._workers[site] = Worker(self._program, seat.model and site, mesh, lambda: None)
            self._offload([site] if sharing else [])

    @contextmanager
    def _explained(self, site: str, task: TaskId | None) -> Iterator[None]:
        try:
            yield
        except bdb.BdbQuit:
            raise RunFailed("stopped from the debugger") from None
        except (Exception, SystemExit) as error:
            failure = describe_failure(error, self.placement.sites[site].model, task.node if task else "")
            if task is None and failure.kind == "refused":
                raise Refused(f"models.{site}: {failure.message}") from error
            raise RunFailed(f"{task or f'starting {site}'} failed on rank 0:\n{failure.message}") from error
