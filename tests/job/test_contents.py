"""A run is refused when its model files or its code have changed, and is untouched by files that change under it."""

import json
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch

import chatflow as cf
from chatflow.records.errors import Refused, RunFailed, WorkerLost
from chatflow.records.groups import GroupId
from chatflow.runtime.local import LocalExecutor
from chatflow.training import frozen
from scripts.harness.runs import assert_identical_run, metrics

CELL = """
API_KEY, SCALE, CALLS = "first-key-1234", 1.0, {}

def bump(counts):
    counts["n"] = counts.get("n", 0) + 1

def reward(completions):
    bump(CALLS)
    return [SCALE * len(text) * bool(API_KEY) for text in completions]
"""


def flip_last_byte(folder):
    with open(Path(folder, "model.safetensors"), "r+b") as file:
        byte = file.read()[-4]
        file.seek(-4, 2)
        file.write(bytes([byte ^ 1]))


@pytest.fixture
def config(shelf, tmp_path):
    models = {
        name: {"path": str(shutil.copytree(path, tmp_path / name))}
        for name, path in (("actor", shelf.lm), ("ref", shelf.other_lm))
    }
    return shelf.grpo(tmp_path / "run", models=models, checkpoint={"every": 1})


def after_first_step(monkeypatch, action):
    wait, pending = LocalExecutor.wait, [action]

    def waiting(executor, seconds):
        if (
            pending
            and executor._queue
            and executor._queue[0][1].node.startswith("ref")
            and executor._queue[0][1].step > 1
        ):
            pending.pop()(executor)
        return wait(executor, seconds)

    monkeypatch.setattr(LocalExecutor, "wait", waiting)


def test_a_resume_names_a_changed_file_and_an_older_run_gains_the_record(config, tmp_path):
    cf.run(config | {"steps": 1}, local=True)
    status = json.loads((file := tmp_path / "run/run.json").read_text())
    del status["contents"]
    file.write_text(json.dumps(status))
    moved = config["models"]["ref"]["path"] = str(shutil.move(tmp_path / "ref", tmp_path / "moved"))
    cf.run(config, local=True)
    Path(moved, "README.md").write_text("A model.")
    assert len(cf.run(config, local=True)) == 2
    flip_last_byte(moved)
    (tmp_path / "actor/chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(Refused) as refusal:
        cf.run(config, local=True)
    assert "models.ref.path: model.safetensors (weights) has changed" in str(refusal.value)
    assert "models.actor.path: chat_template.jinja (chat template)" in str(refusal.value)


def test_a_replacement_refuses_other_weights_and_the_run_loses_nothing(config, tmp_path, monkeypatch):
    def swap_and_lose(executor):
        flip_last_byte(tmp_path / "ref")
        executor._queue.popleft()
        raise WorkerLost("ref died", GroupId("ref"))

    cf.run(config | {"output_dir": str(tmp_path / "straight")}, local=True)
    after_first_step(monkeypatch, swap_and_lose)
    with pytest.raises(RunFailed, match=r"not the model that the run began with: model.safetensors \(weights\)"):
        cf.run(config, local=True)
    assert len(metrics(tmp_path / "run")) == 1
    flip_last_byte(tmp_path / "ref")
    cf.run(config, local=True)
    assert_identical_run(tmp_path / "run", tmp_path / "straight")


class OwnNetwork(cf.Role):
    def setup(self):
        from transformers import AutoModel

        self.network = AutoModel.from_pretrained(self.config.path)

    @cf.method
    def score(self, seqs):
        return [float(len(text)) for text in seqs["text"]]


@pytest.mark.parametrize("kind", ["ppo", pytest.param("lora", marks=pytest.mark.needs("peft"))])
def test_no_weight_follows_its_file_after_loading(shelf, config, tmp_path, monkeypatch, kind):
    def tensors(executor):
        roles = [worker.role for worker in executor._workers.values() if worker.role]
        networks = [getattr(role, "model", role).network for role in roles]
        return [tensor for network in networks for tensor in (*network.parameters(), *network.buffers())]

    def overwrite(executor):
        before = [tensor.detach().clone() for tensor in tensors(executor)]
        for file in tmp_path.glob("*/model.safetensors"):
            file.write_bytes(bytes(file.stat().st_size))
        compared.extend(torch.equal(*pair) for pair in zip(before, tensors(executor), strict=True))

    compared = []
    monkeypatch.setattr(frozen, "LARGE_TABLE_BYTES", 0)
    models = config["models"]
    if kind == "ppo":
        classifier = str(shutil.copytree(shelf.classifier, tmp_path / "classifier"))
        models["actor"]["calls"] = {"generate": {}}
        models |= {"critic": {"path": models["actor"]["path"]}, "reward": {"path": classifier, "functions": None}}
        config = shelf.ppo(tmp_path / "run", models=models)
    else:
        models["actor"]["lora"] = {"rank": 2}
        models["reward"] = {"role": f"{__name__}:OwnNetwork", "path": models["ref"]["path"]}
    after_first_step(monkeypatch, overwrite)
    cf.run(config, local=True)
    assert compared and all(compared)


def test_an_edited_notebook_reward_is_refused_and_no_value_is_shown(shelf, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    exec(CELL, vars(notebook))
    config = shelf.grpo(tmp_path / "run", steps=1, models={"reward": {"functions": ["notebook:reward"]}})
    rows = cf.run(config, local=True)
    notebook.API_KEY = "other-key-5678"
    assert notebook.CALLS and cf.run(config, local=True) == rows
    exec(CELL.replace("1.0", "31337.5"), vars(notebook))
    with pytest.raises(Refused, match=r"models.reward.functions.0: the value of SCALE has changed") as refusal:
        cf.run(config, local=True)
    assert "31337" not in str(refusal.value) and "-key-" not in (tmp_path / "run/run.json").read_text()
