import random
from dataclasses import replace

import pytest

from chatflow.config.schema import ScheduleConfig
from chatflow.flow.graph import BATCH, Graph, Node, Ref, When
from chatflow.records.groups import GroupId
from chatflow.schedule.scheduler import Scheduler
from chatflow.schedule.tasks import Lowering, Task, TaskId, repeat

PROMPTS, STEPS = 5, 4
ACTOR, CRITIC, ROLLOUT = GroupId("actor"), GroupId("critic"), GroupId("actor", "generate")


def random_flow(rng):
    nodes = [Node(BATCH, "source")]
    for index in range(rng.randint(1, 12)):
        model, when = (
            rng.choice(["a", "b", "c", "d", None]),
            rng.choice([When(), When(), When(2), When(1, 3)]),
        )
        usable = [node.name for node in nodes if when.within(node.when)]
        nodes.append(
            Node(
                f"n{index}",
                "call" if model else "op",
                model,
                args=tuple(map(Ref, rng.sample(usable, rng.randint(1, min(3, len(usable)))))),
                scope=rng.choice(["row", "group", "batch"]),
                writes=bool(model) and rng.random() < 0.3,
                after=tuple(node.name for node in nodes if rng.random() < 0.1),
                when=when,
            )
        )
    return nodes


def must_precede(nodes, first, second):
    """The rules of the flow, stated apart from the lowering."""
    order = list(nodes)
    a, b = nodes[first.id.node], nodes[second.id.node]
    earlier = (first.id.step, order.index(a.name)) < (second.id.step, order.index(b.name))
    if earlier and a.model and a.model == b.model and (a.writes or b.writes):
        return True
    shared_rows = set(first.groups or range(PROMPTS)) & set(second.groups or range(PROMPTS))
    return first.id.step == second.id.step and (a.name in b.after or (a.name in b.inputs and shared_rows))


@pytest.mark.parametrize("seed", range(300))
def test_random_flows_placements_and_finishing_orders_run_safely_to_the_end(seed):
    rng = random.Random(seed)
    graph = Graph(random_flow(rng))
    devices = {GroupId(model): rng.sample("01234", rng.randint(1, 3)) for model in "abcd"}
    lowering = Lowering(graph, devices, ScheduleConfig(chunks=rng.choice([1, 1, 2, 3, 9])))
    scheduler = Scheduler(["ops-0", "ops-1"][: rng.randint(1, 2)])
    tasks, running, done, step = [], {}, set(), 0

    while step < STEPS or len(done) < len(tasks):
        if step < STEPS and (len(done) == len(tasks) or rng.random() < 0.3):
            step += 1
            active = [node for node in graph.nodes.values() if node.when.includes(step)]
            new = lowering.lower(step, active, {BATCH: PROMPTS})
            for node in active[1:]:
                covered = [group for t in new if t.id.node == node.name for group in t.groups or range(PROMPTS)]
                assert covered == list(range(PROMPTS))
            tasks += new
            scheduler.admit(new)
        for task, held in scheduler.start():
            model = graph.nodes[task.id.node].model
            assert held == set(devices[GroupId(model)]) if model else len(held) == 1
            assert all(held.isdisjoint(other) for other in running.values()), "two tasks on one device"
            assert all(other.id in done for other in tasks if must_precede(graph.nodes, other, task))
            assert task.id not in done
            running[task.id] = held
        assert running or len(done) == len(tasks), "deadlock"
        if running:
            ended = rng.choice(sorted(running))
            del running[ended]
            if rng.random() < 0.05:
                scheduler.retry(ended)
            else:
                scheduler.finish(ended)
                done.add(ended)
    assert not any(map(scheduler.has_work, range(1, STEPS + 1)))


def task(name, devices, priority):
    return Task(TaskId(1, name), frozenset(), frozenset(devices), (priority,))


def started(scheduler):
    return [task.id.node for task, _ in scheduler.start()]


def test_tasks_on_other_devices_run_together_and_colocated_ones_take_turns():
    scheduler = Scheduler([])
    scheduler.admit([task("a", "01", 0), task("b", "1", 1), task("c", "2", 2)])
    assert started(scheduler) == ["a", "c"]
    scheduler.finish(TaskId(1, "a"))
    assert started(scheduler) == ["b"]


def test_a_wide_task_is_not_starved_by_later_narrow_ones():
    scheduler = Scheduler([])
    scheduler.admit([task("first", "0", 0), task("wide", "01", 1), task("narrow", "1", 2)])
    assert started(scheduler) == ["first"]
    scheduler.finish(TaskId(1, "first"))
    assert started(scheduler) == ["wide"]


def test_the_next_step_samples_while_the_critic_still_trains():
    generate = Node("generate", "call", "actor", args=(Ref(BATCH),))
    trains = [Node(name, "call", name, args=(Ref("generate"),), writes=True) for name in ("actor", "critic")]
    nodes = [Node(BATCH, "source"), generate, *trains]
    lowering, scheduler = Lowering(Graph(nodes), {ACTOR: ["0"], CRITIC: ["1"]}, ScheduleConfig()), Scheduler([])
    for step in (1, 2):
        scheduler.admit(lowering.lower(step, nodes, {BATCH: 1}))
    assert started(scheduler) == ["generate"]
    scheduler.finish(TaskId(1, "generate"))
    assert started(scheduler) == ["actor", "critic"]
    scheduler.finish(TaskId(1, "actor"))
    assert [task.id for task, _ in scheduler.start()] == [TaskId(2, "generate")]


def test_a_rollout_replica_is_synced_only_after_its_model_has_changed():
    nodes = [
        Node("sync", "sync", "actor", "generate", writes=True, source="actor", on_replica=True),
        Node("generate", "call", "actor", "generate", on_replica=True),
        Node("train", "call", "actor", writes=True, when=When(every=2)),
    ]
    lowering = Lowering(Graph(nodes), {ACTOR: ["0"], ROLLOUT: ["1"]}, ScheduleConfig())
    tasks = [t for step in range(1, 6) for t in lowering.lower(step, [n for n in nodes if n.when.includes(step)], {})]
    syncs = [task for task in tasks if task.id.node == "sync"]
    assert [task.id.step for task in syncs] == [3, 5]
    assert syncs[0].devices == {"0", "1"}
    assert {TaskId(2, "train"), TaskId(2, "generate")} <= syncs[0].needs
    assert TaskId(3, "sync") in next(task.needs for task in tasks if task.id == (4, "train", 0))


def test_a_further_round_takes_new_groups_and_waits_only_for_itself():
    calls = [Node(name, "op", args=(Ref(source),), scope="row") for name, source in (("a", BATCH), ("b", "a"))]
    nodes = [Node(BATCH, "source"), *calls]
    again = repeat(Lowering(Graph(nodes), {}, ScheduleConfig(chunks=2)).lower(1, nodes, {BATCH: 4}), 2, 4)
    assert [task.groups for task in again] == [range(8, 10), range(10, 12)] * 2
    assert [task.needs for task in again] == [set(), set(), {again[0].id}, {again[1].id}]


def test_a_task_waits_for_one_that_is_held_and_no_longer_for_one_that_is_cancelled():
    first, later = task("first", "0", 0), replace(task("later", "0", 1), id=TaskId(2, "later"))
    scheduler = Scheduler([])
    scheduler.admit([replace(task("last", "1", 2), needs=frozenset([first.id, later.id])), later])
    scheduler.hold([first])
    scheduler.release(1)
    assert started(scheduler) == ["first"]
    scheduler.cancel_after(1)
    assert started(scheduler) == [] and not scheduler.has_work(2)
    scheduler.finish(first.id)
    assert started(scheduler) == ["last"]
