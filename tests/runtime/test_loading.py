"""Colocated models that offload never hold their device together. The device is simulated by a log."""

from pathlib import Path

import pytest

import chatflow as cf
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.roles.policy import Policy
from chatflow.runtime.local import LocalExecutor
from chatflow.runtime.messages import Program
from chatflow.schedule.placement import place
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder
from scripts.harness.runs import assert_same_run, merge

# Every worker imports the flow's file, so on Ray too these hooks note each model's comings and goings.
FLOW = """
import functools, os, pathlib
from chatflow.algorithms.grpo import compute_flow as flow
from chatflow.roles.policy import Policy

def noted(name, event):
    plain = getattr(Policy, name)

    @functools.wraps(plain)
    def method(self, *args, **kwargs):
        log = pathlib.Path(self.config.env["LOG"])
        died = log.with_suffix(".died")
        if name == "logprobs" and self.config.env.get("DIE") and self.step == 2 and not died.exists():
            died.touch()
            with log.open("a") as file:
                file.write(f"{self.name} leaves\\n")
            os._exit(1)
        result = plain(self) if event == "leaves" else None
        with log.open("a") as file:
            file.write(f"{self.name} {event}\\n")
        return result if event == "leaves" else plain(self, *args, **kwargs)

    return method

HOOKS = {"setup": "loads", "onload": "comes", "offload": "leaves", "generate": "works", "logprobs": "works"}
for name, event in HOOKS.items():
    setattr(Policy, name, noted(name, event))
"""


@pytest.fixture
def config(shelf, tmp_path, monkeypatch):
    for name in ("setup", "onload", "offload", "generate", "logprobs"):
        monkeypatch.setattr(Policy, name, getattr(Policy, name))  # so that the hooks end with the test
    (tmp_path / "flow.py").write_text(FLOW)

    def build(ref=(), **changes):
        model = {"offload": True, "env": {"LOG": str(tmp_path / "log")}}
        models = {"actor": model, "ref": merge(model, dict(ref))}
        return shelf.grpo(tmp_path / "run", compute_flow=f"{tmp_path}/flow.py:flow", models=models, **changes)

    return build


def loads_if_alone(folder):
    """The models in the order of their loading. Fails where two are on the device, or one works without it."""
    holder, loads = None, []
    for line in Path(folder, "log").read_text().splitlines():
        model, event = line.split()
        assert holder == (model if event in ("works", "leaves") else None), f"{line} while {holder} has the device"
        holder = None if event == "leaves" else model
        loads += [model] * (event == "loads")
    return loads


@pytest.mark.parametrize("pool", ["main", "other"])
def test_in_process_models_take_turns_from_the_start_whatever_their_pools(config, shelf, tmp_path, pool):
    cf.run(config({"pool": pool}, pools={"main": {"devices": 1}, "other": {"devices": 1}}), local=True)
    assert loads_if_alone(tmp_path) == ["actor", "ref"]


def test_in_process_a_replacement_loads_after_the_model_in_its_way_has_left(config, tmp_path):
    job = preflight(load_config(config()))
    execution = ExecutionGraph(job, job.config, Folder(job.config.output_dir))
    placement = place(job.config, execution.worker_groups, 1, one_rank=True)
    executor = LocalExecutor(Program(job.config, execution.graph.nodes, int), placement)
    executor.move(TaskId(1, "onload:actor"), GroupId("actor"), TaskKind.ONLOAD)
    executor.wait(0)
    executor.replace(GroupId("ref"))
    assert loads_if_alone(tmp_path) == ["actor", "ref", "ref"]


@pytest.mark.ray
def test_on_ray_models_take_turns_from_the_start_and_when_one_is_replaced(config, shelf, tmp_path, shared_ray):
    cf.run(shelf.grpo(tmp_path / "plain", steps=3), local=True)
    cf.run(config({"env": {"DIE": "1"}}, steps=3))
    assert sorted(loads_if_alone(tmp_path)) == ["actor", "ref", "ref"]
    assert_same_run(tmp_path / "run", tmp_path / "plain", shelf.lm)
