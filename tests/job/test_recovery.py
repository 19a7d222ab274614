"""A short version of scripts/faults.py."""

import random

import pytest

import chatflow as cf
from scripts.harness.faults import Job, running_nodes
from scripts.harness.runs import assert_identical_run


@pytest.mark.ray
def test_a_run_that_loses_workers_and_a_node_ends_as_the_undisturbed_one(shelf, tmp_path):
    def config(name):
        return shelf.grpo(
            tmp_path / name,
            steps=50,
            checkpoint={"every": 8},
            models={"actor": {"optimizer": {"name": "adamw", "lr": 1e-3}}},
        )

    rng = random.Random(0)
    with running_nodes(1) as nodes:
        job = Job(nodes, config("disturbed"))
        cf.run(config("straight"), local=True)
        job.wait_until(job.step, poll=0.005)
        for target, how in [("actor", "kill"), ("ref", "hang"), ("node", "kill"), ("saving driver", "kill")]:
            assert job.strike(target, how, rng)
        job.finish()

    assert_identical_run(tmp_path / "disturbed", tmp_path / "straight")
    log = job.log.read_text()
    assert "ref hung in ref.logprobs of step" in log and "has not answered" in log
    assert "Resuming after step" in log
