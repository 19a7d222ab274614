"""With made-up durations, whose schedule can be worked out on paper."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from chatflow.planner.devices import DATA_SHEETS
from chatflow.planner.estimator import Estimator
from tests.plans import llama_config, planning

APART = {"actor": {"devices": [0, 1], "calls": {"generate": {"devices": [1, 2]}}}, "ref": {"devices": [2, 3]}}
SECONDS = {"actor.generate": 8, "actor.generate:sync": 1, "ref.logprobs": 4, "actor.train": 6}


def simulate(folder, flow, seconds, **changes):
    own = planning(llama_config(folder, "1b", flow, **changes), 4).as_is()
    durations = own.estimator.durations(own.at.allocations, own.at.budgets)
    durations = {(name, prompts): seconds.get(name, 0) * prompts / 64 for name, prompts in durations}
    step, events = own.estimator.simulate(own.at.allocations, durations, own.at.devices)
    spans, ends = defaultdict(list), {(event.step, event.name, event.chunk): event.end for event in events}
    for event in events:
        assert all(ends.get(need, 0) <= event.start for need in event.needs)
        for device in event.devices:
            spans[device].append((event.start, event.end))
    assert all(a[1] <= b[0] for on_device in spans.values() for a, b in pairwise(sorted(on_device)))
    return step, events


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 8 + 4 + 6),
        ({"models": APART}, 1 + 8 + 4 + 6),
        ({"models": APART, "schedule": {"chunks": 4}}, 1 + 8 + 4 / 4 + 6),
        ({"models": APART, "schedule": {"chunks": 64}}, 1 + 8 + 4 / 16 + 6),
        ({"models": APART, "schedule": {"max_staleness": 2}}, 1 + 8),
        ({"schedule": {"max_staleness": 1}}, 8 + 4 + 6),
    ],
    ids=["colocated", "apart", "chunks", "more-chunks-than-are-simulated", "staleness", "staleness-colocated"],
)
def test_a_step_takes_what_its_schedule_allows(tmp_path, changes, expected):
    assert simulate(tmp_path, "grpo", SECONDS, **changes)[0] == pytest.approx(expected)


def test_a_critics_update_overlaps_the_next_steps_sampling(tmp_path):
    models = {
        name: {"devices": [1, 2] if name == "critic" else [0, 1]} for name in ("actor", "critic", "ref", "reward")
    }
    seconds = {"actor.generate": 8, "critic.values": 1, "actor.train": 2, "critic.train": 9}
    assert simulate(tmp_path, "ppo", seconds, models=models)[0] == pytest.approx(8 + 1 + 2)


def test_a_sync_does_not_wait_for_a_whole_stale_call(tmp_path):
    _, events = simulate(tmp_path, "grpo", SECONDS, models=APART, schedule={"max_staleness": 2})
    trained = {event.step: event.end for event in events if event.name == "actor.train"}
    waits = [event.start - trained[event.step - 1] for event in events if event.name.endswith(":sync")]
    assert waits and max(waits) <= 0.25


def test_an_offloading_model_pays_for_its_moves(tmp_path):
    step, events = simulate(tmp_path, "grpo", SECONDS, models={"ref": {"offload": True}})
    moves = [event for event in events if event.step == 2 and "load:" in event.name]
    assert [event.name for event in moves] == ["onload:ref", "offload:ref"]
    assert step == pytest.approx(18 + sum(event.busy for event in moves))
    assert moves[0].busy == pytest.approx(2 * 1.498e9 / (0.75 * 64e9), abs=0.005)


def test_a_cpu_device_is_faster_while_the_other_is_idle(tmp_path):
    """The critic's update has the machine to itself but for the 2 s of the actor's and the 6 s of the next sampling."""
    models = {
        name: {"devices": [1, 2] if name == "critic" else [0, 1]} for name in ("actor", "critic", "ref", "reward")
    }
    own = planning(llama_config(tmp_path, "1b", "ppo", models=models), 2).as_is()
    speeds = replace(DATA_SHEETS["h200"].speeds(), alone=2.0)
    estimator = Estimator(own.estimator.workload, own.estimator.cluster, speeds)
    seconds = {"actor.generate": 6, "actor.train": 2, "critic.train": 12}
    durations = {key: seconds.get(key[0], 0) for key in estimator.durations(own.at.allocations, own.at.budgets)}
    assert estimator.simulate(own.at.allocations, durations)[0] == pytest.approx(8 + 4 / 2)
    speedups = estimator.speedups(own.at.allocations, durations)
    assert speedups["actor.train"] == pytest.approx(1) and speedups["critic.train"] == pytest.approx(12 / 10)
