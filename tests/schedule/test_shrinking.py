import random

import pytest

from chatflow.compiler.checks.placement import check_elastic_pools
from chatflow.config.schema import Config
from chatflow.records.errors import Refused
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import place
from chatflow.schedule.shrinking import pool_sizes, shrunk


def config_of(devices, min_devices, checkpoint=None, **models):
    return Config(
        steps=1,
        output_dir="-",
        data={"train": "-"},
        checkpoint=checkpoint or {},
        pools={"main": {"devices": devices, "min_devices": min_devices}, "other": {"devices": 4}},
        models={name: {"role": "policy", "path": "-", **settings} for name, settings in models.items()},
    )


def slots(config):
    groups = [GroupId(name, method) for name, model in config.models.items() for method in ("", *model.calls)]
    return {str(spec.id): spec.slots for spec in place(config, groups, 1).worker_groups.values() if spec.model}


def test_a_pool_shrinks_by_whole_replicas_of_all_its_models():
    config = config_of(64, 40, actor={"parallel": {"tp": 4, "pp": 2}}, ref={"parallel": {"tp": 2}})
    assert pool_sizes(config, "main") == [64, 56, 48, 40]
    assert pool_sizes(config, "other") == [4]


def test_a_size_keeps_whole_groups_of_the_replicas_that_divide_the_experts():
    config = config_of(24, 1, actor={"parallel": {"cp": 2, "ep": 4}}, ref={"parallel": {"cp": 2}})
    assert pool_sizes(config, "main") == [24, 16, 8]


def test_ranges_shrink_in_proportion_and_other_pools_stay():
    calls = {"generate": {"devices": [12, 16], "parallel": {"tp": 1}}, "logprobs": {"pool": "other", "devices": [1, 4]}}
    config = config_of(16, 4, actor={"devices": [0, 12], "parallel": {"tp": 2}, "calls": calls}, ref={})
    assert slots(shrunk(config, {"main": 8})) == {
        "actor": (0, 1, 2, 3, 4, 5),
        "actor@generate": (6, 7),
        "actor@logprobs": (1, 2, 3),
        "ref": tuple(range(8)),
    }


def test_a_model_on_part_of_the_pool_does_not_stop_it_shrinking_to_one_device():
    config = config_of(3, 1, actor={}, critic={"devices": [2, 3]})
    assert pool_sizes(config, "main") == [3, 2, 1]
    assert slots(shrunk(config, {"main": 1})) == {"actor": (0,), "critic": (0,)}


def test_at_every_size_each_model_keeps_whole_replicas_and_gains_no_neighbour():
    rng, shrinks = random.Random(0), 0
    for _ in range(200):
        devices, models = rng.randint(4, 24), {}
        for name in "abc":
            tp = rng.choice([1, 1, 2, 4])
            length = tp * rng.randint(1, devices // tp)
            start = rng.randint(0, devices - length)
            models[name] = {"devices": [start, start + length], "parallel": {"tp": tp}}
        config = config_of(devices, 1, **models)
        full = slots(config)
        for size in pool_sizes(config, "main"):
            now, shrinks = slots(shrunk(config, {"main": size})), shrinks + 1
            for name, used in now.items():
                assert 0 < len(used) <= len(full[name]) and used[-1] < size
                assert len(used) % models[name]["parallel"]["tp"] == 0
                assert all(set(full[name]) & set(full[other]) for other in now if set(used) & set(now[other]))
    assert shrinks > 1000


@pytest.mark.parametrize(
    ("devices", "least", "tp", "message"),
    [(4, 5, 1, "5 is more than the pool's 4"), (8, 6, 4, "lower it to 4"), (4, 1, 4, "remove it")],
)
def test_a_least_size_that_can_have_no_effect_is_refused(devices, least, tp, message):
    with pytest.raises(Refused, match=f"pools.main.min_devices: .*{message}"):
        check_elastic_pools(config_of(devices, least, actor={"parallel": {"tp": tp}}))


def test_an_elastic_pool_without_checkpoints_is_warned_of():
    assert check_elastic_pools(config_of(4, 2, actor={})) == []
    assert "never grows" in check_elastic_pools(config_of(4, 2, {"every": None}, actor={}))[0]
