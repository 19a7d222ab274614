"""The in-process executor: one rank a model, one task at a time, and no Ray."""

import bdb
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from chatflow.distributed.rendezvous import local_mesh
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.header import Header
from chatflow.runtime.allocator import keep_freed_memory
from chatflow.runtime.failures import describe_failure
from chatflow.runtime.gpus import local_device
from chatflow.runtime.orders import Order, Program, Shard
from chatflow.runtime.transfer import carried_state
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
        for site in placement.sites:
            self.replace(site)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def put(self, batch: Any) -> Any:
        return batch

    def get(self, payload: Any) -> Any:
        return payload

    def submit(self, site: str, orders: Sequence[tuple[Order, Sequence[Any]]]) -> None:
        ((order, payloads),) = orders
        self._queue.append((site, order.task, partial(self._workers[site].run, order, payloads)))

    def sync(self, task: TaskId, source: str, target: str, mix: float | None) -> None:
        sender, receiver = self._workers[source].role, self._workers[target]
        self._perform(task, target, lambda: receiver.take_weights(sender._weights(), carried_state(sender), mix))

    def move(self, task: TaskId, site: str, direction: str) -> None:
        self._perform(task, site, partial(self._workers[site].move, direction))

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
        with self._explained(site, None):
            self._workers[site] = Worker(self._program, seat.model and site, mesh, lambda: None)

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
