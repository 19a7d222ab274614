"""What a release promises: names that programs use, and stored runs. Add to these, and never take away."""

import inspect
import json
import re
import shutil
import tomllib
from pathlib import Path
from typing import get_type_hints

import pytest
import torch
from safetensors.torch import load_file

import chatflow as cf
from chatflow import losses, ops
from chatflow.cli.main import build_parser, main
from chatflow.cli.recipes import recipe_names
from chatflow.compiler.flows import built_in_flows, find_flow
from chatflow.config.load import load_config
from chatflow.flow.graph import MethodKind
from chatflow.roles.protocols import Interruptible, Offloadable, WeightSync
from chatflow.roles.registry import BUILT_IN
from scripts.harness.runs import samples, weights, write_rows
from scripts.write_config_reference import page

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests/released"
JUDGE = {
    "base_url": "http://127.0.0.1:9/v1",
    "model": "judge",
    "rubric": "{completion}",
    "api_key": "made-up",
    "headers": {"team": "a"},
    "scale": [0, 10],
    "pattern": r"(\d+)",
    "request": {"max_tokens": 8},
}


def with_arguments(name, member):
    """The name, a function's arguments, and the places of those that a caller can give by position."""
    yield name
    if inspect.isfunction(member):
        parameters = inspect.signature(member).parameters.values()
        yield from (f"{name}({each.name})" for each in parameters)
        positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL and each.name != "self"]
        yield from (f"{name}({argument}) is argument {place}" for place, argument in enumerate(positional, 1))


def python_names():
    for module in (cf, ops, losses):
        for name in module.__all__:
            yield from with_arguments(f"{module.__name__}.{name}", getattr(module, name))
    for kind in (cf.Command, cf.MCP, cf.OpenEnv, cf.Sandbox, cf.Tool):
        yield from with_arguments(f"chatflow.{kind.__name__}", kind.__init__)
    yield from with_arguments("Sandbox.run", cf.Sandbox.run)
    # A user meets these two only as an agent's second argument and as what a sandbox returns.
    endpoint = get_type_hints(cf.Command.__call__)["endpoint"]
    result = get_type_hints(cf.Sandbox.run)["return"]
    for kind in (cf.Rows, cf.Env, endpoint, result, WeightSync, Offloadable, Interruptible):
        annotated = dict.fromkeys(inspect.get_annotations(kind))
        for name, member in (annotated | dict(vars(kind))).items():
            if not name.startswith("_"):
                yield from with_arguments(f"{kind.__name__}.{name}", member)
    for name in built_in_flows():
        yield from with_arguments(f"flow {name}", find_flow(name))
    for role, kind in [("Role", cf.Role), *BUILT_IN.items()]:
        for name, member in inspect.getmembers(kind):
            if hasattr(member, "method_spec") or (kind is cf.Role and not name.startswith(("_", "plan_call"))):
                yield from with_arguments(f"role {role}.{name}", member)
    yield from (f"method kind {kind.value}" for kind in MethodKind)


def command_names():
    top = build_parser()
    yield from (f"chatflow {flag}" for flag in top._option_string_actions)
    for command, parser in top._subparsers._group_actions[0].choices.items():
        for flag, action in parser._option_string_actions.items():
            yield f"chatflow {command} {flag}"
            yield from (f"chatflow {command} {flag} {choice}" for choice in action.choices or ())
    yield from (f"recipe {name}" for name in recipe_names())


def config_names():
    for section, table in re.findall(r"## (.*)\n\n\| Key .*\n((?:\|.*\n)+)", page()):
        for key, allowed in re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)", table, re.MULTILINE):
            yield (name := f"config {section.strip('`')}: {key}")
            choices = set(re.findall(r"`([\w-]+)`", allowed)) - {"null", "true", "false"}
            yield from (f"{name} = {choice}" for choice in choices)


def installation_names():
    """The extras, and the environment variables that are both in the manual and in the package."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    yield from (f"extra {name}" for name in extras.keys() - {"benchmark", "lint", "test"})
    documented, read = (
        {name for path in ROOT.glob(files) for name in re.findall(pattern, path.read_text())}
        for files, pattern in (("docs/*.md", r"CHATFLOW_\w+"), ("chatflow/**/*.py", r'"(CHATFLOW_\w+)"'))
    )
    yield from (f"variable {name}" for name in documented & read)


def public_names():
    return {*python_names(), *command_names(), *config_names(), *installation_names()}


def test_the_public_names_are_those_on_record():
    recorded, present = set((RELEASED / "names.txt").read_text().splitlines()), public_names()
    assert not sorted(recorded - present), "these were released, and must keep working"
    assert not sorted(present - recorded), "these become a promise: add them to tests/released/names.txt"


def test_a_program_that_reads_every_documented_attribute_and_field_runs(shelf, tmp_path):
    """`released/program.py` has the names that exist only while a run does."""
    program = RELEASED / "program.py"
    models = {"actor": {"role": f"{program}:Actor"}, "reward": {"functions": [f"{program}:reward"]}}
    config = shelf.grpo(tmp_path / "run", compute_flow=f"{program}:flow", params=None, steps=1, models=models)
    (row,) = cf.run(config, local=True)
    headline = {"step", "reward", "kl", "logprob_gap", "completion_tokens", "step_seconds"}
    assert row.keys() >= {*headline, "actor/loss", "actor/grad_norm", "actor/skipped_updates", "reward/unscored"}
    assert samples(tmp_path / "run")[0].keys() >= {
        *("step", "model", "prompt_index", "sample_index", "prompt", "completion", "prompt_ids", "completion_ids"),
        *("logprobs", "reward", "reward_parts", "reward_reasons", "finish_reason", "policy_version", "token_versions"),
    }


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param({"function": "math"}, marks=pytest.mark.needs("math_verify")),
        pytest.param({"function": "code"}, marks=pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")),
        {"function": "judge", "params": JUDGE},
    ],
    ids=lambda entry: entry["function"],
)
def test_a_built_in_reward_is_found_by_its_name(shelf, tmp_path, entry):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "1", "tests": ["assert True"]}] * 4)
    config = shelf.grpo(tmp_path / "run", data={"train": rows}, models={"reward": {"functions": [entry]}})
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert main(["check", str(tmp_path / "config.yaml")]) == 0


def state(checkpoint):
    """Its whole tensors, by safetensors and the names that the docs give to pieces."""
    stored = {name: value for path in checkpoint.glob("*.safetensors") for name, value in load_file(path).items()}
    for name in [name for name in stored if name.endswith("]")]:
        key, _, indices = name[:-1].partition("[")
        whole = stored.setdefault(
            key, torch.zeros(json.loads((checkpoint / "items.json").read_text())[key]["torch"][1])
        )
        whole[tuple(slice(*map(int, each.split(":"))) for each in indices.split(","))] = stored.pop(name)
    return stored


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_exports_and_resumes(tmp_path, version):
    """Each stored job was ended after its checkpoint of step 1. They have the same model and data."""
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "stored", ignore=shutil.ignore_patterns("run"))
    run = shutil.copytree(RELEASED / f"format-{version}/run", folder / "run")
    assert json.loads((run / "checkpoints/step-1/manifest.json").read_text())["format"] == version
    config = load_config(run / "config.yaml", [f"output_dir={run}"]).model_dump()
    saved = {name: state(run / "checkpoints/step-1" / name) for name in ("actor", "critic")}

    cf.run(config | {"steps": 1}, local=True)
    for name, tensors in saved.items():
        stored = {k.removeprefix("weights/model."): v for k, v in tensors.items() if k.startswith("weights/")}
        torch.testing.assert_close(weights(run / "export" / name), stored, rtol=0, atol=0)

    rows = cf.run(config | {"steps": 2}, local=True)
    assert [row["step"] for row in rows] == [1, 2]
    assert rows[1]["critic/kl_coef"] == pytest.approx(0.05 * 0.98)  # lowered once, as step 1's KL was 0
    assert sorted(row["prompt_index"] for row in samples(run)) == [0, 1, 2, 3]
    assert {row["policy_version"] for row in samples(run, 2)} == {1}
    assert state(run / "checkpoints/step-2/actor")["optimizer/step"] == 2
