"""The driver's work grows with the ranks and the chunks, and no faster. It is counted, and no Ray is started."""

import random
import sys
from types import SimpleNamespace

import pytest

from chatflow.config.schema import Config, ScheduleConfig
from chatflow.data.batch import Batch
from chatflow.flow.graph import BATCH, Graph, Node, Ref
from chatflow.records.errors import RunFailed
from chatflow.records.groups import GroupId
from chatflow.records.header import Header
from chatflow.runtime.driver import Driver
from chatflow.runtime.lowered_budgets import LoweredBudgets
from chatflow.runtime.messages import Failure, Program, Request
from chatflow.runtime.ray.wire import pack_output, unpack_request
from chatflow.schedule.placement import Placement, WorkerGroupSpec
from chatflow.schedule.tasks import TaskId

pytestmark = pytest.mark.needs("ray")
A, B = GroupId("a"), GroupId("b")
NODES = [
    Node(BATCH, "source"),
    Node("first", "call", "a", args=(Ref(BATCH),), scope="row"),
    Node("second", "call", "b", args=(Ref("first"), Ref(BATCH)), scope="group"),
    Node("train", "call", "a", args=(Ref("first"), Ref("second")), scope="row", writes=True),
]


class Answer:
    def __init__(self, value):
        self.value, self.has_come = value, False


class Cluster:
    """Stands in for Ray and the ranks. Answers come one at a time, in a random order, while the driver waits."""

    def __init__(self, monkeypatch, ranks):
        from chatflow.runtime.ray.executor import RayExecutor
        from chatflow.runtime.ray.group import ActorGroup

        self.coming, self.listed, self.rng = [], 0, random.Random(0)
        monkeypatch.setattr("gc.freeze", lambda: None)
        monkeypatch.setattr("ray.put", lambda value: value)
        monkeypatch.setattr("ray.get", lambda refs: [ref.value for ref in refs])
        monkeypatch.setattr("ray.wait", self.wait)
        monkeypatch.setattr("chatflow.runtime.ray.key_value.get_all", lambda keys: [None] * len(keys))
        start = SimpleNamespace(remote=lambda *_: self.answer(None))
        rank = SimpleNamespace(listen=start, start=start, load=start, run=SimpleNamespace(remote=self.run))
        monkeypatch.setattr(ActorGroup, "_spawn", lambda *_: rank)
        config = Config(steps=1, output_dir="-", data={"train": "-"}, models={"a": {"role": "policy", "path": "-"}})
        specs = {name: WorkerGroupSpec(name, name.model, name.model, tuple(range(ranks))) for name in (A, B)}
        program = Program(config, Graph(NODES).nodes, int)
        self.executor = RayExecutor(program, b"", Placement({}, specs), None, LoweredBudgets(config))
        for name in specs:
            self.executor.replace(name)
        while self.executor.busy:
            self.executor.wait(1)
        self.listed = 0

    def answer(self, value):
        self.coming.append(Answer(value))
        return self.coming[-1]

    def run(self, pickled, *fetched):
        ids = tuple(row for rows in unpack_request(pickled, fetched)[0].mini_batches for row in rows)
        return self.answer(pack_output(Header(ids, (3,) * len(ids)), None)), "payload"

    def wait(self, refs, num_returns=1, timeout=None):
        self.listed += len(refs)
        wanted, woken = set(refs), any(ref.has_come for ref in refs)
        while timeout and self.coming and not woken:
            answer = self.coming.pop(self.rng.randrange(len(self.coming)))
            answer.has_come, woken = True, answer in wanted
        return [ref for ref in refs if ref.has_come][:num_returns], []

    def submit(self, group_id, node):
        ranks = len(self.executor.placement.worker_groups[group_id].slots)
        self.executor.submit(group_id, [(Request(TaskId(1, node), [], [], {}), [])] * ranks)
        answers, self.coming = self.coming, []
        return answers


def work_of_a_step(monkeypatch, ranks, chunks):
    """The lines of chatflow that one step runs, and the answers that it lists for `ray.wait`."""
    cluster, lines = Cluster(monkeypatch, ranks), 0
    driver = Driver(Graph(NODES), cluster.executor, ScheduleConfig(chunks=chunks), None)

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count if frame.f_globals["__name__"].startswith("chatflow.") else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        driver.admit(1, NODES, {BATCH: Batch([(index,) for index in range(ranks * chunks)], {})}, {})
        while driver.has_work(1):
            driver.advance(1)
    finally:
        sys.settrace(before)
    return lines, cluster.listed


def test_ten_times_the_ranks_are_about_ten_times_the_work(monkeypatch):
    (few_lines, _), (lines, listed) = work_of_a_step(monkeypatch, 102, 2), work_of_a_step(monkeypatch, 1024, 2)
    assert lines < 12 * few_lines
    assert listed < 4 * 5 * 1024  # five tasks. Taking one answer a turn would list each 512 times


def test_sixteen_times_the_chunks_are_at_most_about_sixteen_times_the_work(monkeypatch):
    assert work_of_a_step(monkeypatch, 2, 256)[0] < 17 * work_of_a_step(monkeypatch, 2, 16)[0]


def test_any_ranks_error_is_seen_while_the_others_never_answer(monkeypatch):
    cluster = Cluster(monkeypatch, 100)
    answers = cluster.submit(A, "first")
    answers[7].value, answers[7].has_come = Failure("failed", "boom", "rank 7"), True
    with pytest.raises(RunFailed, match="failed on a rank 7:\nboom"):
        cluster.executor.wait(1)


def test_a_task_that_has_ended_is_not_lost_to_another_groups_error(monkeypatch):
    cluster = Cluster(monkeypatch, 2)
    answers = cluster.submit(A, "first") + cluster.submit(B, "second")
    answers[-1].value = Failure("failed", "boom")
    for answer in answers:
        answer.has_come = True
    assert [(task.node, len(outputs)) for task, outputs in cluster.executor.wait(1)] == [("first", 2)]
    with pytest.raises(RunFailed, match="boom"):
        cluster.executor.wait(1)
