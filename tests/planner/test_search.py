import json
import math
import re

import pytest

from chatflow.compiler.preflight import preflight
from chatflow.config.load import dump_config, load_config
from chatflow.planner.estimator import Estimator
from chatflow.planner.search import Search
from chatflow.planner.space import Space, device_ranges
from chatflow.records.errors import Refused
from chatflow.records.groups import GroupId
from tests.plans import llama_config, planning

ACTOR, REF = GroupId("actor"), GroupId("ref")
VLLM = {"actor": {"calls": {"generate": {"engine": "vllm", "engine_args": {"max_num_seqs": 64}}}}}


def estimator(config, per_node, nodes=1):
    made = planning(config, per_node, nodes)
    return Estimator(made.workload, made.cluster, made._speeds(made.cluster))


def test_sub_meshes_are_aligned_parts_of_a_node_or_whole_nodes():
    singles, pairs = [(i, i + 1) for i in range(8)], [(i, i + 2) for i in range(0, 8, 2)]
    assert device_ranges(2, 4) == sorted([*singles, *pairs, (0, 4), (4, 8), (0, 8)])
    assert {(0, 8), (0, 64), (64, 1024), (0, 1024)} <= set(device_ranges(128, 8))


def test_layouts_divide_the_model_stay_in_a_node_have_rows_and_fit(tmp_path):
    space = Space(estimator(llama_config(tmp_path, "70b", data={"prompts_per_step": 4}), 4, nodes=12))
    frozen = {(allocation.replicas, allocation.tp, allocation.pp) for allocation in space.layouts(REF, 16)}
    assert frozen == {(dp, tp, 16 // dp // tp) for dp in (1, 2, 4) for tp in (1, 2, 4)}
    assert space.layouts(REF, 1) == space.layouts(ACTOR, 8) == []
    assert not any(allocation.pp > 1 and allocation.zero > 1 for allocation in space.layouts(ACTOR, 32))


@pytest.mark.parametrize(
    ("size", "per_node", "changes", "colocates"),
    [
        ("1b", 2, {"schedule": {"max_staleness": 1}}, False),
        ("1b", 4, {"models": VLLM, "params": {"kl_coef": 0}, "schedule": {"max_staleness": 1}}, False),
        ("8b", 4, {"models": VLLM, "params": {"kl_coef": 0}}, True),
    ],
)
def test_both_searches_find_the_optimum_of_simulating_every_placement(tmp_path, size, per_node, changes, colocates):
    costs = estimator(llama_config(tmp_path, size, "grpo", **changes), per_node)
    space, seconds = Space(costs), {}
    for allocations in map(space.normalized, space.every(space.ranges, math.inf)):
        if costs.fullness(costs.loads(allocations, budgets := space.budgets(allocations))) <= 1:
            seconds[tuple(allocations.values())] = costs.simulate(allocations, costs.durations(allocations, budgets))[0]
    colocated = [
        time for allocations, time in seconds.items() if all(allocation.size == per_node for allocation in allocations)
    ]
    for few in (math.inf, 0):
        search = Search(costs, seed=0)
        search.run(math.inf, few)
        assert search.exhaustive == bool(few)
        assert search.best.cost == pytest.approx(min(seconds.values()))
        assert search.colocated.cost == pytest.approx(min(colocated))
    assert (min(seconds.values()) == min(colocated)) == colocates


def test_the_seed_decides_the_plan(tmp_path):
    costs = estimator(llama_config(tmp_path, "1b", "grpo"), 2)
    searches = [Search(costs, seed=3) for _ in range(2)]
    for search in searches:
        search.colocate(math.inf, few=0)
    assert list(searches[0]._costs) == list(searches[1]._costs)


@pytest.mark.parametrize(
    ("size", "flow", "nodes", "changes"),
    [
        ("70b", "ppo", 16, {}),
        ("70b", "ppo", 128, {"models": VLLM, "schedule": {"max_staleness": 1}}),
        ("8b", "grpo", 1, {"models": {"actor": {"lora": {}}}}),
        ("8b", "dapo", 1, {"pools": {"a": {"devices": 2}}, "models": {"actor": {"pool": "a"}, "ref": {"pool": "a"}}}),
    ],
)
def test_a_plan_passes_check_fits_and_leaves_alone_what_changes_the_result(tmp_path, size, flow, nodes, changes):
    config = llama_config(tmp_path, size, flow, **changes)
    outcome = planning(config, 8, nodes).search(0.5)
    assert outcome.best.step_seconds <= (outcome.baseline_seconds or math.inf)
    (tmp_path / "plan.yaml").write_text(dump_config(outcome.best.config))
    again = planning(tmp_path / "plan.yaml", 8, nodes).as_is()
    assert again.step_seconds == outcome.best.step_seconds
    assert max(load.peak for load in again.loads) < 80e9

    def results(config):
        free = {"pool", "devices", "parallel", "offload", "calls", *again.at.budgets["actor"]._fields}
        engines = [(c.engine, c.engine_args) for m in config.models.values() for c in m.calls.values() if c.engine_args]
        return config.model_dump(exclude={"pools": True, "device": True, "models": {"__all__": free}}), engines

    assert results(again.config) == results(preflight(load_config(config)).config)


def test_no_cluster_helps_a_frozen_model_that_cannot_be_cut(tmp_path):
    config = llama_config(tmp_path, "70b", "grpo")
    shape = json.loads((tmp_path / "lm/config.json").read_text())
    (tmp_path / "lm/config.json").write_text(json.dumps(shape | {"model_type": "stablelm"}))
    with pytest.raises(Refused, match="More of these devices would not help"):
        planning(config, 2).search(1)


def test_where_nothing_fits_it_names_the_shortage_and_a_cluster_that_does(tmp_path):
    config = llama_config(tmp_path, "8b", "grpo")
    with pytest.raises(Refused, match=r"main:0 needs 1\d\d\.\d GB and has 76\.0 GB to use .*actor") as refusal:
        planning(config, 1).search(10)
    count = int(re.search(r"--nodes 1 --devices-per-node (\d)", str(refusal.value))[1])
    assert planning(config, count).search(0.5).best.lacks is None
    fewer = planning(config, count - 1)
    search = Search(Estimator(fewer.workload, fewer.cluster), 0, only_fit=True)
    search.run(math.inf, few=math.inf)
    assert not search.best.fits
