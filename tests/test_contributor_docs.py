"""The pages for contributors: the walk through a step is the one that runs, and each extension works as printed."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import chatflow as cf
from scripts.harness.runs import merge, metrics, read_rows
from scripts.harness.tiny import save_tiny_lm
from tests.test_docs import text_of

ROOT = Path(__file__).parent.parent
ARCHITECTURE = text_of("docs/architecture.md")
EXTENDING = text_of("docs/flows.md#extending-a-built-in-role") + text_of("docs/architecture.md#extending")


def linked_code(text):
    """The file and the qualified name of each link to a class or function."""
    return [(path, name) for name, path in re.findall(r"\[`([\w.]+)`\]\(\.\./(chatflow/[\w/]+\.py)\)", text)]


def section(title):
    return ARCHITECTURE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_every_linked_name_is_defined_in_its_file():
    for path, name in linked_code(ARCHITECTURE + EXTENDING):
        scope = ast.parse((ROOT / path).read_text())
        for part in name.split("."):
            scope = next((each for each in scope.body if getattr(each, "name", None) == part), None)
            assert scope, f"{path} has no {name}"


@pytest.mark.parametrize("title", ["Life of a step", "Life of a weight sync"])
def test_a_step_runs_the_functions_that_the_walk_names(shelf, tmp_path, title):
    called, replica = set(), {"calls": {"generate": {"devices": [1, 2]}}}
    config = shelf.grpo(tmp_path / "run", pools={"main": {"devices": 2}}, models={"actor": replica})
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
    try:
        cf.run(config, local=True)
    finally:
        sys.setprofile(None)
    called = {(code.co_filename, code.co_qualname) for code in called}
    only_on_ray = re.compile("runtime/ray/|plan_routes|LinkSender|LinkReceiver|parallel/(direct|parts)|direct_receiver")
    named = [(str(ROOT / path), name) for path, name in linked_code(section(title))]
    named = [each for each in named if not only_on_ray.search(" ".join(each))]
    assert len(named) > 5 and [each for each in named if each not in called] == []


def test_the_table_of_packages_is_the_import_contract():
    rows = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| (`.*?) \|", section("Packages"), re.MULTILINE)]
    layers = (ROOT / "pyproject.toml").read_text().split("layers = [")[1].split("]")[0]
    assert rows == [re.findall(r"\w+", layer) for layer in layers.strip().splitlines()]


def examples():
    """The code of each example, by the file that its first line names."""
    return dict(re.findall(r"```python\n# (\S+)\n(.*?)```", EXTENDING, re.DOTALL))


def test_the_example_role_adds_a_method(shelf, tmp_path):
    (tmp_path / "roles.py").write_text(examples()["roles.py"])

    def flow(models, batch):
        models.actor.perplexity(models.actor.generate(batch))

    config = shelf.grpo(tmp_path / "run", params=None, steps=1, sampling={"max_new_tokens": 1})
    actor = shelf.policy(role=f"{tmp_path}/roles.py:Measured")
    (row,) = cf.run(config | {"models": {"actor": actor}}, flow, local=True)
    # A token's perplexity is e to its surprise, and the mean of those is at least e to their mean.
    assert row["actor/perplexity"] >= 2.718 ** row["actor/entropy"] > 1


@pytest.fixture
def extended(tmp_path):
    """Runs commands in a copy of the package, to which the examples have been added."""
    shutil.copytree(ROOT / "chatflow", tmp_path / "chatflow")
    for path, code in examples().items():
        with (tmp_path / path).open("a") as file:
            file.write(code)

    def run(command, config, *arguments):
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        line = [sys.executable, "-m", "chatflow", command, "config.yaml", *arguments]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_example_engine_samples_with_the_trained_weights(shelf, tmp_path, extended):
    config = shelf.grpo(tmp_path / "run", steps=3, models={"actor": {"calls": {"generate": {"engine": "toy"}}}})
    verdict = json.loads(extended("verify", config, "--local", "--json"))
    assert {node["status"] for node in verdict["nodes"]} == {"agrees"}
    extended("run", merge(config, {"schedule": {"max_staleness": 1}}), "--local")
    assert [row["actor/grad_norm"] > 0 for row in metrics(tmp_path / "run")] == [True] * 3
    assert "sync" in {task["kind"] for task in read_rows(tmp_path / "run/tasks.jsonl")}


@pytest.mark.ray
def test_the_example_family_agrees_when_it_is_sharded(shelf, tmp_path, extended):
    actor = {"path": save_tiny_lm(tmp_path / "lm", "helium", head_dim=8)}
    config = shelf.grpo(tmp_path / "run", models={"actor": actor})
    (command,) = re.findall(r"^chatflow verify config.yaml (.*)", EXTENDING, re.MULTILINE)
    verdict = json.loads(extended("verify", config, *command.split(), "--json"))
    assert {node["status"] for node in verdict["nodes"]} == {"agrees"}
