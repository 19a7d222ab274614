"""Random flows through the real driver, lowering and scheduler, on workers that only keep account."""

import random
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import pytest

from chatflow.compiler.keep_groups import KeepGroups
from chatflow.config.schema import ScheduleConfig
from chatflow.data.batch import Batch, ids_of
from chatflow.flow.graph import BATCH, Graph, Node, Ref, When
from chatflow.records.groups import GroupId
from chatflow.records.header import Header
from chatflow.runtime.driver import Driver
from chatflow.runtime.messages import RankOutput
from chatflow.schedule.placement import Placement, WorkerGroupSpec
from chatflow.schedule.slices import Report
from chatflow.schedule.tasks import steps_ahead

PROMPTS, STEPS, ROUNDS = 5, 5, 4
A, REPLICA, B = GroupId("a"), GroupId("a", "generate"), GroupId("b")


@dataclass(frozen=True)
class Payload:
    step: int
    node: str
    rows: tuple


def passes(step, group):
    return group == 2 or (7 * group + step) % 3 > 0


def random_flow(rng, staleness):
    """Nothing before a keep writes or needs the whole batch, as the tracer demands."""
    nodes, count = [Node(BATCH, "source")], rng.randint(2, 10)
    keep_at, gate = rng.choice([-1, rng.randrange(1, count)]), ()
    for index in range(count):
        if index == keep_at:
            before = tuple(node.name for node in nodes if node.kind != "sync")
            nodes.append(Node("keep", "keep", args=(Ref(before[-1]),), after=before, gate=KeepGroups(ROUNDS, "")))
            gate = ("keep",)
        free, group = index >= keep_at, rng.choice([A, A, REPLICA, B, B, None])
        when = rng.choice([When(), When(), When(2)]) if free else When()
        usable = [node.name for node in nodes if node.kind not in ("sync", "keep") and when.within(node.when)]
        writes = free and group in (A, B) and rng.random() < 0.5
        stale = bool(staleness and group) and not writes and rng.random() < 0.6
        if group == REPLICA:
            sync = Node(f"n{index}:sync", "sync", *group, writes=True, source="a", on_replica=True)
            nodes.append(replace(sync, when=When() if stale else when))
        arguments = tuple(map(Ref, rng.sample(usable, rng.randint(1, min(2, len(usable))))))
        scope = rng.choice(["row", "group", "batch"][: 3 if free and not stale else 2])
        where = ("call", *group) if group else ("op",)
        node = Node(f"n{index}", *where, kwargs={"of": arguments}, scope=scope, on_replica=group == REPLICA)
        sliced = stale and rng.random() < 0.7
        nodes.append(replace(node, writes=writes, after=gate, when=when, stale=stale, sliced=sliced))
    return nodes


class Accountant:
    """An executor whose tasks end in a random order, and which notes what each call saw."""

    def __init__(self, rng, graph, placement):
        self.rng, self.nodes, self.placement = rng, graph.nodes, placement
        self.running = {}
        self.updates = Counter()  # in each worker group's weights
        self.seen = defaultdict(list)  # by step and node: each row, with the updates in the weights that met it
        self.open = defaultdict(dict)  # by worker group and replica: rows in flight, by task
        self.step = 0

    def put(self, batch):
        return Payload(self.step, BATCH, ids_of(batch))

    def hold(self, task, worker_groups, finish):
        devices = {device for name in worker_groups for device in self.placement.worker_groups[name].devices}
        assert all(devices.isdisjoint(held) for held, _ in self.running.values()), "two tasks on one device"
        self.running[task] = devices, finish

    def sync(self, task, source, target, mix):
        def finish():
            self.updates[target] = self.updates[source]
            return [RankOutput(Header(()), None)]

        self.hold(task, [source, target], finish)

    def submit(self, worker_group, requests):
        task, node = requests[0][0].task, self.nodes[requests[0][0].task.node]
        answer = self.slice if node.sliced else self.call

        def finish():
            outputs = [answer(worker_group, rank, *request) for rank, request in enumerate(requests)]
            self.updates[worker_group] += node.writes
            return outputs

        self.hold(task, [worker_group], finish)

    def take_rows(self, task, worker_group, rank, request, payloads):
        rows = tuple(row for part in request.mini_batches for row in part)
        for name in self.nodes[task.node].inputs:
            sent = [payload for source, payload in zip(request.inputs, payloads, strict=True) if source == name]
            assert all(payload.node == name and (name == BATCH or payload.step == task.step) for payload in sent)
            assert set(rows) <= {row for payload in sent for row in payload.rows}, "an input is missing"
        if rank == 0 or self.nodes[task.node].scope != "batch":
            self.seen[task[:2]] += [(row, self.updates[worker_group]) for row in rows]
        return rows

    def call(self, worker_group, rank, request, payloads):
        rows = self.take_rows(request.task, worker_group, rank, request, payloads)
        if request.task.node == "keep":
            rows = tuple(row for row in rows if passes(request.task.step, row[0]))
        return RankOutput(Header(rows), Payload(*request.task[:2], rows))

    def slice(self, worker_group, rank, request, payloads):
        held, new = self.open[worker_group, rank], request.slice.begins
        if new:
            held[new] = self.take_rows(new, worker_group, rank, request, payloads)
        task = self.rng.choice([None, *held])
        rows = held.pop(task, ())
        report = Report(task, False, sum(map(len, held.values())))
        return RankOutput(Header(rows, result=report), task and Payload(*task[:2], rows))

    def wait(self, seconds):
        assert self.running, "deadlock"
        task = self.rng.choice(sorted(self.running))
        return [(task, self.running.pop(task)[1]())]


def prompts(first=0):
    return Batch([(first + slot,) for slot in range(PROMPTS)], {})


def run(nodes, executor, schedule, meanwhile=lambda driver: None):
    driver = Driver(Graph(nodes), executor, schedule, lambda step, first: prompts(first))
    upcoming = 1
    for step in range(1, STEPS + 1):
        while upcoming <= min(STEPS, step + steps_ahead(nodes, schedule)):
            driver.admit(upcoming, [node for node in nodes if node.when.includes(upcoming)], {BATCH: prompts()}, {})
            upcoming += 1
        while driver.has_work(step):
            driver.advance(0)
            meanwhile(driver)
        driver.take(step)


def updates_before(nodes, model, step, node):
    """In a run of one call after another."""
    writers = [(at, each) for at, each in enumerate(nodes) if each.writes and each.group == GroupId(model)]
    now = step, nodes.index(node)
    return sum((s, at) < now for s in range(1, STEPS + 1) for at, each in writers if each.when.includes(s))


def groups_of(step):
    """Those that a step with a keep draws, and those that it keeps."""
    for rounds in range(1, ROUNDS + 1):
        passed = [group for group in range(rounds * PROMPTS) if passes(step, group)]
        if len(passed) >= PROMPTS:
            break
    return range(rounds * PROMPTS), passed[:PROMPTS]


def random_placement(rng):
    specs = [
        WorkerGroupSpec(group, group.model, "main", tuple(rng.sample(range(5), rng.randint(1, 3))))
        for group in (A, REPLICA, B)
    ]
    specs += [WorkerGroupSpec(GroupId.op_worker(index)) for index in range(rng.randint(1, 2))]
    return Placement({"main": 5}, {spec.id: spec for spec in specs})


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_every_row_meets_every_call_once_with_weights_no_older_than_allowed(first_seed):
    oldest = Counter()
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        staleness = rng.choice([0, 1, 2])
        nodes = random_flow(rng, staleness)
        sizes = {node.name: rng.randint(1, 4) for node in nodes if rng.random() < 0.3}
        schedule = ScheduleConfig(chunks=rng.choice([1, 2, 3, 9]), prompts_per_call=sizes, max_staleness=staleness)
        executor = Accountant(rng, Graph(nodes), random_placement(rng))
        run(nodes, executor, schedule)

        has_keep = any(node.kind == "keep" for node in nodes)
        calls = [node for node in nodes if node.kind in ("call", "op")]
        for step, node in [(s, node) for s in range(1, STEPS + 1) for node in calls if node.when.includes(s)]:
            expected = groups_of(step)[bool(node.after)] if has_keep else range(PROMPTS)
            seen = executor.seen[step, node.name]
            assert sorted(row[0] for row, _ in seen) == list(expected), (seed, step, node.name)
            if node.model:
                newest = updates_before(nodes, node.model, step, node)
                least = updates_before(nodes, node.model, step - staleness, node) if node.stale else newest
                assert all(least <= updates <= newest for _, updates in seen), (seed, step, node.name)
                oldest[staleness] = max(oldest[staleness], *(newest - updates for _, updates in seen))
    assert oldest[0] == 0 and oldest[1] >= 1 and oldest[2] >= 2


class Forgetful(Accountant):
    """Now and then loses the rollout replica's weights, its task and its rows in flight."""

    def __init__(self, *args):
        super().__init__(*args)
        self.losses = Counter()

    def perhaps_lose(self, driver):
        if self.rng.random() > 0.1:
            return
        self.losses[can_resync := driver.can_resync(REPLICA)] += 1
        if can_resync:
            self.updates[REPLICA] = -1
            self.open[REPLICA, 0].clear()  # the other replicas keep theirs, until they are told
            for task in [task for task in self.running if REPLICA in self.nodes[task.node].access]:
                del self.running[task]
            driver.retry(REPLICA)

    def slice(self, worker_group, rank, request, payloads):
        assert self.updates[worker_group] >= 0, "sampling without weights"
        if self.open["attempt"].get((worker_group, rank)) != request.slice.attempt:
            self.open["attempt"][worker_group, rank] = request.slice.attempt
            self.open[worker_group, rank].clear()
        return super().slice(worker_group, rank, request, payloads)


def test_a_rollout_replica_that_loses_its_weights_gets_the_right_ones_again_or_says_that_it_cannot():
    losses = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        staleness = rng.choice([0, 1, 2])
        nodes = random_flow(rng, staleness)
        executor = Forgetful(rng, Graph(nodes), random_placement(rng))
        schedule = ScheduleConfig(chunks=rng.choice([1, 3]), max_staleness=staleness)
        run(nodes, executor, schedule, executor.perhaps_lose)
        losses += executor.losses if any(node.on_replica for node in nodes) else Counter()

        has_keep = any(node.kind == "keep" for node in nodes)
        calls = [node for node in nodes if node.kind in ("call", "op")]
        for step, node in [(s, node) for s in range(1, STEPS + 1) for node in calls if node.when.includes(s)]:
            expected = groups_of(step)[bool(node.after)] if has_keep else range(PROMPTS)
            rows = [row[0] for row, _ in executor.seen[step, node.name]]
            is_repeated = node.on_replica and node.sliced  # later calls see each of its rows once
            assert sorted(set(rows) if is_repeated else rows) == list(expected), (seed, step, node.name)
            if node.model:
                newest = updates_before(nodes, node.model, step, node)
                least = updates_before(nodes, node.model, step - staleness, node) if node.stale else newest
                assert all(least <= updates <= newest for _, updates in executor.seen[step, node.name]), seed
    assert losses[True] > 10 * losses[False] > 0


def test_a_chunk_is_freed_when_its_last_reader_ends():
    chain = [(BATCH, "x"), ("x", "y"), ("y", "z")]
    nodes = [Node(BATCH, "source"), *(Node(name, "op", args=(Ref(of),), scope="row") for of, name in chain)]
    alive, made = [], []

    class Watcher(Accountant):
        def call(self, *args):
            alive.append("".join(ref().node for ref in made if ref()))
            output = super().call(*args)
            made.append(weakref.ref(output.payload))
            return output

    worker = GroupId.op_worker(0)
    executor = Watcher(random.Random(0), Graph(nodes), Placement({}, {worker: WorkerGroupSpec(worker)}))
    driver = Driver(Graph(nodes), executor, ScheduleConfig(chunks=2), None)
    driver.admit(1, nodes, {BATCH: prompts()}, {})
    while driver.has_work(1):
        driver.advance(0)
    assert alive == ["", "x", "xx", "xy", "yy", "y"]
