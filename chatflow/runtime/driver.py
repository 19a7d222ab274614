"""Drives the scheduler with an executor. It reads headers, and passes payloads on unopened."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from chatflow.config.schema import ScheduleConfig
from chatflow.data.batch import Batch, ids_of
from chatflow.flow.graph import BATCH, Graph, Node
from chatflow.records.errors import TaskFailed
from chatflow.records.groups import GroupId
from chatflow.records.header import Header
from chatflow.runtime.allocator import collecting_seldom
from chatflow.runtime.messages import Executor, RankOutput, RankRequest, Request, Slice
from chatflow.runtime.step_state import StepRecord, StepState
from chatflow.schedule.dispatch import Dispatcher, Launch
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.slices import Report
from chatflow.schedule.tasks import Lowering, Task, TaskId, repeat


@dataclass(frozen=True)
class _Running:
    """A task that has been handed to the executor."""

    launch: Launch
    since: float
    replicated: bool = True  # every rank computes the same result


class StopCall(NamedTuple):
    """A call of `cf.stop`. Of several, the one that sorts first counts, whatever the order in which tasks end."""

    step: int
    reason: str


class Driver:
    """The single controller of a run: it sends each task that may start to its ranks, and files what they return."""

    def __init__(
        self,
        graph: Graph,
        executor: Executor,
        schedule: ScheduleConfig,
        draw: Callable[[int, int], Batch],
        may_stop: Collection[str] = (),
    ) -> None:
        """`draw(step, first_group)` gives the prompts of a further round, when a gate asks for one.

        No later step changes a model before a step's tasks of the nodes that `may_stop` have ended.
        """
        self.stop_call: StopCall | None = None
        self._graph, self._executor, self._draw = graph, executor, draw
        devices = {spec.id: spec.devices for spec in executor.placement.worker_groups.values()}
        self._lowering = Lowering(graph, devices, schedule, may_stop)
        self._dispatcher = Dispatcher(graph, executor.placement)
        self._scheduler = self._dispatcher.scheduler
        self._steps: dict[int, StepState] = {}
        self._running: dict[TaskId, _Running] = {}
        self._returned: dict[TaskId, list[RankOutput]] = defaultdict(list)  # the rows of open tasks that are back
        self._id = uuid.uuid4().hex

    @property
    def last_written_step(self) -> int:
        """The latest step that has begun to change a model."""
        return self._dispatcher.last_written_step

    def admit(
        self,
        step: int,
        nodes: Sequence[Node],
        sources: Mapping[str, Batch],
        extras: Mapping[str, Mapping[str, Any]],
        held: Collection[str] = (),
    ) -> None:
        """Adds a step. `extras` are its system tasks' keyword arguments, by node. `held` nodes wait for `release`.

        A step whose tasks have all ended can be given further nodes, which add to its record.
        """
        tasks = self._lowering.lower(step, nodes, {name: len(batch) for name, batch in sources.items()})
        earlier, self._steps[step] = self._steps.get(step), StepState(self._graph, tasks, extras)
        if earlier:
            self._steps[step].record = earlier.record
        for name, batch in sources.items():
            self._supply(step, name, batch)
        self._scheduler.admit([task for task in tasks if task.id.node not in held])
        self._scheduler.hold([task for task in tasks if task.id.node in held])

    def release(self, step: int) -> StepRecord:
        """Lets the step's held nodes run. Returns its record, to which they will add."""
        self._scheduler.release(step)
        return self._steps[step].record

    def dispatch(self) -> None:
        """Starts every task that can start."""
        resyncs = self._dispatcher.resyncs
        if resyncs.are_owed and (steps := [step for step in self._steps if self.has_work(step)]):
            self._scheduler.admit(resyncs.take(min(steps)))
        with collecting_seldom():
            for launch in self._dispatcher.launches():
                self._submit(launch)

    def advance(self, seconds: float) -> None:
        """Starts what it can, then waits up to `seconds` for tasks to end."""
        self.dispatch()
        for task, outputs in self._executor.wait(seconds):
            self._finish(task, outputs)

    def has_work(self, step: int) -> bool:
        """Whether some task of the step has yet to end, other than those that are held."""
        return self._scheduler.has_work(step)

    def tasks(self, step: int) -> list[tuple[Task, bool]]:
        """The tasks with which a step was admitted, each with whether it has ended."""
        state = self._steps[step]
        ended = {TaskId(step, event.name, event.chunk) for event in state.record.events}
        return [(task, task.id in ended) for task in state.tasks]

    def is_running(self, step: int) -> bool:
        """Whether a worker is at a task of the step."""
        return any(task.step == step for task in self._running)

    def record(self, step: int) -> StepRecord:
        """What a step's tasks have reported so far."""
        return self._steps[step].record

    def take(self, step: int) -> StepRecord:
        """The record of a step whose tasks have all ended. Its payloads are freed."""
        self._lowering.forget(step)
        return self._steps.pop(step).record

    def can_resync(self, group_id: GroupId) -> bool:
        """Whether the worker group is a rollout replica whose lost weights its model can give it again."""
        tasks = (task.id for state in self._steps.values() for task in state.tasks if task.id in self._scheduler)
        return self._dispatcher.resyncs.suffices(group_id, tasks)

    def retry(self, group_id: GroupId) -> None:
        """Runs a worker group's tasks again, after workers of it were replaced. A rollout replica is synced first."""
        self._dispatcher.replaced(group_id)
        for task in [task for task in self._returned if self._graph.nodes[task.node].group == group_id]:
            del self._returned[task]
        for task, running in list(self._running.items()):
            if running.launch.worker_group.id == group_id:
                del self._running[task]
                if not running.launch.move:
                    self._scheduler.retry(task)

    def cancel_after(self, step: int) -> None:
        """Drops the tasks of later steps that have not started."""
        self._scheduler.cancel_after(step)
        self._lowering.cancel_after(step)

    def drop_failed_op(self, failure: TaskFailed) -> bool:
        """If the task was an op worker's, frees that worker, and drops what has not started from the task's step on.

        A model's task cannot be dropped, since its other ranks may be waiting for the one that failed.
        """
        running = self._running.get(task := TaskId(failure.step, failure.node, failure.chunk))
        if running is None or running.launch.worker_group.model is not None:
            return False
        del self._running[task]
        self.cancel_after(task.step - 1)
        self._scheduler.finish(task)
        return True

    def _supply(self, step: int, source: str, batch: Batch) -> None:
        rounds = self._steps[step].outputs[source]
        rounds.add(len(rounds.chunks), [RankOutput(Header(ids_of(batch)), self._executor.put(batch))])

    def _submit(self, launch: Launch) -> None:
        task, spec, since, replicated = launch.task, launch.worker_group, time.time(), True
        if launch.move:
            outdated = self._lowering.is_outdated(spec.id, self._scheduler.__contains__)
            self._executor.move(task.id, spec.id, launch.move, outdated)
        elif (node := self._graph.nodes[task.id.node]).source:
            self._executor.sync(task.id, GroupId(node.source), spec.id, node.mix)
        elif task.form == "slice":
            self._executor.submit(spec.id, self._slice_requests(task.id, spec))
        else:
            requests, replicated = self._steps[task.id.step].requests(task, spec)
            self._executor.submit(spec.id, requests)
        self._running[task.id] = _Running(launch, since, replicated)

    def _finish(self, task: TaskId, outputs: list[RankOutput]) -> None:
        running, state = self._running.pop(task), self._steps[task.step]
        launch, spec = running.launch, running.launch.worker_group
        self._record(launch, running.since, max(output.header.seconds for output in outputs))
        if launch.move:
            return self._dispatcher.offload_tracker.moved(spec.id)
        node = self._graph.nodes[task.node]
        if reasons := [output.header.stop_reason for output in outputs if output.header.stop_reason]:
            call = StopCall(max(task.step, 1), min(reasons))  # step 0 only evaluates, and a run has a step
            self.stop_call = min(call, self.stop_call or call)
            self.cancel_after(self.stop_call.step)
        if node.gate and not self._passes_gate(task, node, [row[0] for row in outputs[0].header.ids]):
            return None
        self._scheduler.finish(task)
        if node.sliced:
            return self._finish_slice(launch, outputs[:: spec.ranks_per_replica])
        state.record.results[task.node] = outputs[0].header.result
        state.store(task, outputs[:1] if running.replicated else outputs[:: spec.ranks_per_replica])
        state.release(task)

    def _record(self, launch: Launch, since: float, busy: float) -> None:
        self._steps[launch.task.id.step].record.events.append(self._dispatcher.event(launch, since, time.time(), busy))

    def _slice_requests(self, task: TaskId, spec: WorkerGroupSpec) -> list[RankRequest]:
        """Has every replica go on with its partial rollouts, and gives some the prompts of a new task."""
        slices = self._dispatcher.slices[spec.id]
        (new, seconds), attempt = slices.begin(), f"{self._id}/{slices.attempt}"
        requests: list[RankRequest] = [(Request(task, [], [], {}, Slice(attempt, None, seconds)), [])] * spec.replicas
        if new:
            state, beginning = self._steps[new.id.step], Slice(attempt, new.id, seconds)
            shares = slices.assign(new.id, state.rows(new), self._graph.nodes[new.id.node].samples)
            for replica, (request, payloads) in enumerate(state.requests_for(new.id, [[rows] for rows in shares])):
                if shares[replica]:
                    requests[replica] = replace(request, task=task, slice=beginning), payloads
        return [request for request in requests for _ in range(spec.ranks_per_replica)]

    def _finish_slice(self, launch: Launch, outputs: list[RankOutput]) -> None:
        """Files the rows that the replicas returned, and ends each open task whose rows are now all back."""
        reports: list[Report] = [output.header.result for output in outputs]
        for report, output in zip(reports, outputs, strict=True):
            if report.returned:
                self._returned[report.returned].append(output)
        for task in self._dispatcher.slices[launch.worker_group.id].end(reports):
            self._record(launch._replace(task=task), time.time(), 0.0)  # its slices took the time
            self._scheduler.finish(task.id)
            self._steps[task.id.step].store(task.id, self._returned.pop(task.id, []))
            self._steps[task.id.step].release(task.id)

    def _passes_gate(self, task: TaskId, node: Node, passed: list[int]) -> bool:
        """Lets the step go on with the groups that `passed`, or else starts another round of the nodes before."""
        assert node.gate
        state = self._steps[task.step]
        drawn = state.outputs[BATCH].chunks
        rounds, wanted = len(drawn), len(drawn[0][0].header.ids)
        if not node.gate.wants_more(len(passed), wanted, rounds):
            cause = next(iter(state.record.unscored_causes.values()), "")
            state.record.metrics[node.name] = node.gate.close(task.step, len(passed), wanted, rounds, cause)
            state.admitted[node.name] = passed[:wanted]
            return True
        repeated = {each.name for each in self._graph.downstream(BATCH)}.intersection(node.after)
        again = repeat([each for each in state.tasks if each.id.node in repeated], rounds, wanted)
        self._supply(task.step, BATCH, self._draw(task.step, rounds * wanted))
        self._scheduler.admit(again)
        self._scheduler.retry(task, [each.id for each in again])
        return False
