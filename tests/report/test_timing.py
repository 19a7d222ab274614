import random
from dataclasses import replace

import pytest

from chatflow.report.bottlenecks import bottlenecks
from chatflow.report.timing import measure
from chatflow.schedule.scheduler import Scheduler
from chatflow.schedule.tasks import Task, TaskId
from tests.folders import task, write_run


def simulate(tasks, seconds):
    """The real scheduler on a virtual clock."""
    scheduler, running, events, now = Scheduler(["ops-0", "ops-1"]), [], [], 0.0
    scheduler.admit(tasks)
    while len(events) < len(tasks):
        for each, devices in scheduler.start():
            running.append(task(1, each.id.node, " ".join(devices), now, now + seconds[each.id.node], each.needs))
        running.sort(key=lambda event: event.end)
        events.append(running.pop(0))
        now = events[-1].end
        scheduler.finish(TaskId(1, events[-1].name))
    return events


@pytest.mark.parametrize("seed", range(20))
def test_the_critical_tasks_are_those_whose_delay_delays_the_end(seed):
    draw, tasks = random.Random(seed), []
    for index in range(25):
        needs = frozenset(each.id for each in draw.sample(tasks, min(len(tasks), draw.randrange(3))))
        devices = frozenset(draw.sample(["a:0", "a:1", "a:2", "b:0"], draw.randrange(3)))
        tasks.append(Task(TaskId(1, f"t{index}"), needs, devices, (index,)))
    seconds = {each.id.node: draw.uniform(100, 1000) for each in tasks}
    events = simulate(tasks, seconds)
    delaying = {
        name for name in seconds if simulate(tasks, seconds | {name: seconds[name] + 1e-4})[-1].end > events[-1].end
    }
    for recorded in (events, [replace(event, needs=()) for event in events]):
        assert {event.name for event in measure(recorded).path} == delaying


def test_of_tasks_that_end_together_the_input_is_critical():
    tasks = [task(1, "input", "a:0", 0, 1), task(1, "other", "b:0", 0, 1.001)]
    tasks.append(task(1, "last", "c:0", 1.002, 2, [(1, "input", 0)]))
    assert [each.name for each in measure(tasks).path] == ["input", "last"]


def test_shares_and_idle_time_leave_out_the_pause_before_a_resume():
    timing = measure(
        [
            task(1, "actor.generate", "main:0", 0, 5),
            task(1, "restore:actor", "main:0", 990, 1000),
            task(2, "actor.generate", "gen:0 gen:1", 1000, 1006),
            task(2, "samples:actor.generate", "ops-0", 1006, 1008),
            task(2, "actor.train", "main:0", 1007, 1010),
            task(2, "export:actor", "main:0", 1010, 1050),
        ]
    )
    assert timing.shares() == pytest.approx({"sampling": 0.6, "training": 0.3, "time between tasks": 0.1})
    assert timing.idle() == pytest.approx({"gen:0": 0.4, "gen:1": 0.4, "main:0": 0.7, "ops-0": 0.8})


def test_the_wait_for_a_checkpoints_write_counts_as_saving(tmp_path):
    tasks = [
        task(1, "samples:actor.generate", "ops-0", 0, 1),
        task(1, "actor.train", "main:0", 1.5, 2.5),
        task(1, "save:actor", "main:0", 2.5, 3),
        task(1, "eval/actor.generate", "main:0", 9, 10),
    ]
    expected = {"saving": 0.75, "training": 0.1, "evaluation": 0.1, "time between tasks": 0.05}
    assert measure(tasks).shares() == pytest.approx(expected)
    assert "led by `save:actor`. Raise `checkpoint.every`" in findings(tmp_path, tasks)[0]


def test_in_one_process_a_queued_task_is_not_blamed_for_the_one_ahead():
    queued = replace(task(1, "reward.score", "ops-0", 0, 10), busy=1)
    timing = measure([task(1, "ref.logprobs", "main:0", 0, 9), queued])
    assert timing.one_process
    assert timing.shares() == pytest.approx({"scoring": 0.9, "ops and reward functions": 0.1, "time between tasks": 0})


def findings(path, tasks, **config):
    run = write_run(path, [{"completion_tokens": 1000}], tasks, config)
    return [f"{each.headline} {each.advice}" for each in bottlenecks(run, measure(run.tasks))]


@pytest.mark.parametrize(
    ("name", "devices", "config", "said", "unsaid"),
    [
        ("actor.generate", "main:0", {}, "`models.actor.calls.generate.pool`", "kv_cache_tokens"),
        ("actor.generate", "main:0", {"models": {"actor": {"kv_cache_tokens": 512}}}, "tokens` (now 512)", "chunks"),
        ("actor.generate", "gen:0", {}, "`schedule.max_staleness: 1`", "generate.pool"),
        (
            "actor.generate",
            "gen:0",
            {"models": {"actor": {"calls": {"generate": {"engine": "vllm"}}}}},
            "sampl",
            "vllm",
        ),
        ("critic.train", "main:0", {}, "`models.critic.micro_batch_tokens`", "max_staleness"),
        ("critic.train", "main:0", {"models": {"critic": {"micro_batch_tokens": "auto"}}}, "margin", "now auto"),
        ("reward.score", "rm:0", {}, "`schedule.chunks`", "op_workers"),
        ("reward.score", "main:0", {}, "micro_batch_tokens", "chunks"),
        ("reward.score", "ops-0", {"schedule": {"op_workers": 2}}, "`schedule.op_workers` (now 2)", "micro_batch"),
        ("reward.score", "ops-0", {"schedule": {"chunks": 4}}, "`schedule.prompts_per_call`", "chunks"),
        ("offload:ref", "main:0", {}, "`models.ref.offload`", "micro_batch"),
        ("actor.generate#2:sync", "main:0 gen:0", {}, "moving weights", "offload"),
        ("eval/actor.generate", "main:0", {"eval": {"every": 2}}, "`eval.every` (now 2)", "vllm"),
        ("save:actor", "main:0", {}, "`checkpoint.every`", "eval"),
        ("eval/actor.generate", "main:0", {"steps": 3, "eval": {"every": 10}}, "only before and after", "Raise"),
        ("save:actor", "main:0", {"steps": 3, "checkpoint": {"every": 10}}, "only at the end", "Raise"),
    ],
)
def test_the_advice_fits_the_slow_node_and_the_settings(tmp_path, name, devices, config, said, unsaid):
    sampler = devices if name == "actor.generate" else "main:0"
    tasks = [task(1, "actor.generate", sampler, 0, 1), task(1, name, devices, 1, 19, chunk=1)]
    first = findings(tmp_path, [*tasks, task(1, "actor.train", "main:0", 19, 20)], **config)[0]
    assert f"`{name}`." in first and said in first and unsaid not in first


@pytest.mark.parametrize(("train", "limit"), [(0.5, "sampling"), (2.0, "training")])
def test_under_staleness_the_slower_side_is_the_limit(tmp_path, train, limit):
    """Sampling a step takes ten slices of 0.1 s, and runs at most two steps ahead."""
    tasks, sampled, trained = [], 0.0, [0.0] * 3
    for step in range(1, 41):
        for chunk in range(10):
            start = max(sampled, trained[-3])
            sampled = start + 0.1
            tasks.append(task(step, "actor.generate", "gen:0", start, sampled, chunk=chunk))
        start = max(sampled, trained[-1])
        trained.append(start + train)
        tasks.append(task(step, "actor.train", "main:0", start, trained[-1], [(step, "actor.generate", 9)]))
    (said,) = findings(tmp_path, tasks, schedule={"max_staleness": 2})
    assert said.startswith(f"The run is limited by {limit}: 99%") and "max_staleness: 1" not in said


def test_slow_episodes_point_to_their_environments(tmp_path):
    run = write_run(tmp_path, [{"actor/turns": 2}], [task(1, "actor.generate", "main:0", 0, 1)])
    assert "`episodes.concurrency`" in bottlenecks(run, measure(run.tasks))[0].advice


def test_slow_agents_do_not_point_to_a_setting_of_environments(tmp_path):
    run = write_run(tmp_path, [{"actor/turns": 2, "actor/branches": 1}], [task(1, "actor.generate", "main:0", 0, 1)])
    advice = bottlenecks(run, measure(run.tasks))[0].advice
    assert "agents" in advice and "episodes.concurrency" not in advice


def test_idle_devices_point_to_the_planner(tmp_path):
    said = findings(tmp_path, [task(1, "actor.generate", "gen:0", 0, 1), task(1, "actor.train", "main:0", 1, 2)])
    assert said[-1].startswith("The devices are idle 50% of the time. `chatflow plan`")
