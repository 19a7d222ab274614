"""The benchmarks' stand-ins use the package's internals, and so must follow them."""

import pytest

from scripts.benchmark_staleness import run, stand_in_config


@pytest.mark.parametrize("staleness", [0, 1])
def test_the_sleeping_policy_samples_and_trains(staleness):
    config = stand_in_config(2, staleness)
    config["data"]["prompts_per_step"], config["sampling"]["max_new_tokens"] = 1, 3
    rows, tasks, _ = run(config, local=True)
    assert [row["actor/completion_length"] for row in rows] == [pytest.approx(3, abs=1)] * 2
    assert [task["step"] for task in tasks if task["name"] == "actor.train"] == [1, 2]
