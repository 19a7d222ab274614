"""Drives the scheduler with an executor. It reads headers, and passes payloads on unopened."""

import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from chatflow.config.schema import ScheduleConfig
from chatflow.data.batch import Batch, ids_of
from chatflow.flow.graph import BATCH, Graph, Node
from chatflow.records.errors import RunFailed
from chatflow.records.events import TaskEvent
from chatflow.records.header import Header, MetricSum
from chatflow.runtime.messages import Executor, RankOutput, Request, Slice
from chatflow.runtime.step_state import StepRecord, StepState
from chatflow.schedule.dispatch import Dispatcher, Launch
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.tasks import Lowering, Task, TaskId, repeat


@dataclass(frozen=True)
class _Running:
    launch: Launch
    since: float
    replicated: bool = True  # every rank computes the same result


class Driver:
    def __init__(
        self, graph: Graph, executor: Executor, schedule: ScheduleConfig, draw: Callable[[int, int], Batch]
    ) -> None:
        """`draw(step, first_group)` gives a step further prompts."""
        self._graph, self._executor, self._draw = graph, executor, draw
        devices = {name: worker_group.devices for name, worker_group in executor.placement.worker_groups.items()}
        self._lowering = Lowering(graph, devices, schedule)
        self._dispatcher = Dispatcher(graph, executor.placement)
        self._scheduler = self._dispatcher.scheduler
        self._steps: dict[int, StepState] = {}
        self._running: dict[TaskId, _Running] = {}
        self._id = uuid.uuid4().hex

    @property
    def last_written_step(self) -> int:
        """The latest step that has begun to change a model."""
        return self._dispatcher.last_written_step

    def admit(
        self, step: int, nodes: Sequence[Node], sources: Mapping[str, Batch], extras: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Adds a step. `extras` are keyword arguments for its system tasks, by node."""
        tasks = self._lowering.lower(step, nodes, {name: len(batch) for name, batch in sources.items()})
        self._steps[step] = StepState(self._graph, tasks, extras)
        for name, batch in sources.items():
            self._supply(step, name, batch)
        self._scheduler.admit(tasks)

    def dispatch(self) -> None:
        """Starts every task that can start."""
        for launch in self._dispatcher.launches():
            self._submit(launch)

    def advance(self, seconds: float) -> None:
        """Starts what it can, then waits up to `seconds` for tasks to end."""
        self.dispatch()
        for task, outputs in self._executor.wait(seconds):
            self._finish(task, outputs)

    def take(self, step: int) -> StepRecord | None:
        """A step's record once all its tasks have ended. Its payloads are then freed."""
        if self._scheduler.has_work(step):
            return None
        self._lowering.forget(step)
        return self._steps.pop(step).record

    def retry(self, worker_group: str) -> None:
        """Runs a worker group's task again, after its workers were replaced."""
        self._dispatcher.offload_tracker.replaced(worker_group)
        for task in [
            task for task, running in self._running.items() if running.launch.worker_group.name == worker_group
        ]:
            del self._running[task]
            if task.node in self._graph.nodes:
                self._scheduler.retry(task)

    def cancel_after(self, step: int) -> None:
        self._scheduler.cancel_after(step)

    def _supply(self, step: int, source: str, batch: Batch) -> None:
        rounds = self._steps[step].results[source]
        rounds[len(rounds)] = [RankOutput(Header(ids_of(batch)), self._executor.put(batch))]

    def _submit(self, launch: Launch) -> None:
        task, worker_group, since, replicated = launch.task, launch.worker_group, time.time(), True
        if launch.move:
            self._executor.move(task.id, worker_group.name, launch.move)
        elif (node := self._graph.nodes[task.id.node]).source:
            self._executor.sync(task.id, node.source, worker_group.name, None if node.refreshes else node.args[0])
        elif task.kind == "slice":
            self._executor.submit(worker_group.name, self._slice_requests(task.id, worker_group))
        else:
            requests, replicated = self._steps[task.id.step].requests(task, worker_group)
            self._executor.submit(worker_group.name, requests)
        self._running[task.id] = _Running(launch, since, replicated)

    def _slice_requests(self, task: TaskId, worker_group: WorkerGroupSpec) -> list[tuple[Request, list[Any]]]:
        slices = self._dispatcher.slices[worker_group.name]
        new, seconds = slices.begin()
        going_on = Request(task, [], [], {}, Slice(self._id, None, seconds))
        requests: list[tuple[Request, list[Any]]] = [(going_on, [])] * worker_group.replicas
        if new:
            state, turn = self._steps[new.id.step], Slice(self._id, new.id, seconds)
            shares = slices.assign(new.id, state.rows(new), self._graph.nodes[new.id.node].samples)
            for replica, (request, payloads) in enumerate(state.requests_for(new.id, [[rows] for rows in shares])):
                if shares[replica]:
                    requests[replica] = replace(request, task=task, slice=turn), payloads
        return [request for request in requests for _ in range(worker_group.ranks_per_replica)]

    def _finish(self, task: TaskId, outputs: list[RankOutput]) -> None:
        running, state = self._running.pop(task), self._steps[task.step]
        launch, worker_group = running.launch, running.launch.worker_group
        self._record(launch.task, launch.devices, running.since, max(output.header.seconds for output in outputs))
        if launch.move:
            return self._dispatcher.offload_tracker.moved(worker_group.name)
        node = self._graph.nodes[task.node]
        if node.kind == "keep" and self._refills(task, node, [row[0] for row in outputs[0].header.ids]):
            return None
        self._scheduler.finish(task)
        if node.sliced:
            return self._finish_slice(launch, outputs[:: worker_group.ranks_per_replica])
        state.record.results[task.node] = outputs[0].header.result
        state.store(task, outputs[:1] if running.replicated else outputs[:: worker_group.ranks_per_replica])
        state.release(task)

    def _finish_slice(self, launch: Launch, outputs: list[RankOutput]) -> None:
        for output in outputs:
            if returned := output.header.result.returned:
                self._steps[returned.step].store(returned, [output])
        for task in self._dispatcher.slices[launch.worker_group.name].end([output.header.result for output in outputs]):
            self._record(task, launch.devices, time.time(), 0.0)  # its slices took the time
            self._scheduler.finish(task.id)
            self._steps[task.id.step].release(task.id)

    def _record(self, task: Task, devices: frozenset[str], since: float, busy: float) -> None:
        event = TaskEvent(*task.id, tuple(sorted(devices)), since, time.time(), busy, tuple(sorted(task.needs)))
        self._steps[task.id.step].record.events.append(event)

    def _refills(self, task: TaskId, keep: Node, passed: list[int]) -> bool:
        """Starts another round of the calls before `cf.keep_groups`, unless the step has its groups."""
        state = self._steps[task.step]
        rounds, wanted = len(state.results[BATCH]), len(state.results[BATCH][0][0].header.ids)
        if len(passed) < wanted and rounds < keep.args[1]:
            on_rows = {node.name for node in self._graph.downstream(BATCH)}
            again = repeat([t for t in state.tasks if t.id.node in on_rows.intersection(keep.after)], rounds, wanted)
            self._supply(task.step, BATCH, self._draw(task.step, rounds * wanted))
            self._scheduler.admit(again)
            self._scheduler.retry(task, [each.id for each in again])
            return True
        if len(passed) < wanted:
            shortfall = (
                f"{keep.where}: {len(passed)} of {rounds * wanted} groups passed cf.keep_groups in step {task.step}"
            )
            if not passed:
                raise RunFailed(f"{shortfall}. Check the reward and the prompts' difficulty, or raise max_rounds.")
            logging.getLogger("chatflow").warning("%s, so it trains on fewer than %d", shortfall, wanted)
        state.kept[keep.name] = passed[:wanted]
        state.record.metrics[keep.name] = {
            "rounds": MetricSum(rounds, 1, "sum"),
            "passed": MetricSum(len(passed), rounds * wanted),
        }
        return False
