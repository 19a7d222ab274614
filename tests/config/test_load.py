import re
from pathlib import Path

import pytest
import yaml

from chatflow.config.load import dump_config, load_config
from chatflow.config.paths import input_paths
from chatflow.records.errors import Refused

CONFIG = """\
compute_flow: flow.py:train
steps: 3
output_dir: runs/café
data: {train: prompts.jsonl}
models:
  actor:
    role: policy
    path: distilbert/distilgpt2
    optimizer: {lr: 2e-5}
  reward:
    role: reward
    path: classifier
    functions: ["flow.py:brevity", math, {function: "http://127.0.0.1:9/r", weight: 2}]
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes project/config.yaml, while the working directory is another folder."""
    project = tmp_path / "project"
    (project / "classifier").mkdir(parents=True)
    (project / "prompts.jsonl").touch()
    (project / "flow.py").touch()
    monkeypatch.chdir(tmp_path)

    def write(content=CONFIG):
        (project / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return "project/config.yaml"

    return write


def test_inputs_are_relative_to_the_file_and_the_output_to_the_working_directory(write, tmp_path):
    config = load_config(write())
    project = tmp_path / "project"
    assert config.compute_flow == f"{project}/flow.py:train"
    assert config.data.train[0].path == f"{project}/prompts.jsonl"
    assert config.models["reward"].path == f"{project}/classifier"
    assert config.models["actor"].path == "distilbert/distilgpt2"
    functions = [entry.function for entry in config.models["reward"].functions]
    assert functions == [f"{project}/flow.py:brevity", "math", "http://127.0.0.1:9/r"]
    assert config.output_dir == f"{tmp_path}/runs/café"
    assert set(input_paths(config).values()) == {
        f"{project}/{name}" for name in ("flow.py", "prompts.jsonl", "classifier")
    }


def test_overrides_take_yaml_values_and_paths_from_the_working_directory(write, tmp_path):
    (tmp_path / "prompts.jsonl").touch()
    overrides = [
        "data.train=prompts.jsonl",
        "models.actor.optimizer.max_grad_norm=null",
        "params.betas=[1e-3, 2]",
        "models.reward.functions.2.weight=0.5",
        "output_dir=s3://bucket/run",
        "data.template=Q: {question} #1 A:",
    ]
    config = load_config(write(), overrides)
    assert config.data.train[0].path == f"{tmp_path}/prompts.jsonl"
    assert config.models["actor"].optimizer.max_grad_norm is None
    assert config.models["actor"].optimizer.lr == 2e-5
    assert config.params == {"betas": [0.001, 2]}
    assert config.models["reward"].functions[2].weight == 0.5
    assert config.output_dir == "s3://bucket/run"
    assert config.data.template == "Q: {question} #1 A:"


def test_a_mapping_is_not_changed_and_may_hold_paths(write, tmp_path):
    mapping = {
        "steps": 1,
        "output_dir": Path("out"),
        "data": {"train": Path("project/prompts.jsonl")},
        "models": {"actor": {"role": "policy", "optimizer": {"lr": "1e-5"}}},
    }
    config = load_config(mapping, ["data.shuffle=false"])
    assert config.data.train[0].path == f"{tmp_path}/project/prompts.jsonl"
    assert config.models["actor"].optimizer.lr == 1e-5
    assert "shuffle" not in mapping["data"]
    assert load_config(config) == config


def test_a_dump_loads_back_equal_from_another_folder(write, tmp_path):
    params = """params: {a: "2e-5", b: 2e-5, c: "no", d: 007, e: {1: [x, null]}, f: "\\u00a0a\\r\\n b", g: ""}"""
    config = load_config(write(CONFIG + params), ["data.template=[{role: user, content: '{q}'}]"])
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "elsewhere/config.yaml") == config
    assert yaml.safe_load(dump_config(config))["data"]["train"] == f"{tmp_path}/project/prompts.jsonl"


def test_a_glob_works_in_a_folder_with_brackets(tmp_path):
    folder = tmp_path / "try[1]"
    folder.mkdir()
    (folder / "a.jsonl").touch()
    (folder / "c.yaml").write_text("{steps: 1, output_dir: o, data: {train: '*.jsonl'}, models: {}}")
    config = load_config(folder / "c.yaml")
    assert load_config(config) == config


def test_values_mean_what_they_look_like(write):
    extra = """\
    label: no
    env: {NCCL_DEBUG: 1, VERSION: 1.10, FLAG: true, ID: 007}
seed: 010
eval:
checkpoint: {every: 1e3, keep: 1_0}
params: {rate: 2e-5, id: 007, time: 1:30, day: 2024-01-02, text: "2e-5", on: true, tagged: !!str 5}
"""
    config = load_config(write(CONFIG + extra), ["data.shuffle=off"])
    assert config.models["reward"].label == "no"
    assert config.models["reward"].env == {"NCCL_DEBUG": "1", "VERSION": "1.10", "FLAG": "true", "ID": "007"}
    assert (config.seed, config.checkpoint.every, config.checkpoint.keep) == (10, 1000, 10)
    assert config.data.shuffle is False
    assert config.params == {
        "rate": 2e-5,
        "id": "007",
        "time": "1:30",
        "day": "2024-01-02",
        "text": "2e-5",
        "on": True,
        "tagged": "5",
    }


def test_a_bracket_or_comma_may_follow_a_colon_without_a_space(write):
    config = load_config(write(), ["params={betas:[0.9, 0.99], clip:{low: 1}, unset:, last: 2}"])
    assert config.params == {"betas": [0.9, 0.99], "clip": {"low": 1}, "unset": None, "last": 2}


def test_a_block_of_text_may_start_with_a_line_of_spaces(write):
    assert load_config(write(CONFIG + "params:\n  note: |\n  \n    text\n")).params == {"note": "\ntext\n"}


def test_an_override_of_an_alias_leaves_its_anchor_alone(write):
    text = CONFIG.replace("  actor:", "  actor: &actor") + "  other: {<<: *actor, role: critic}\n"
    models = load_config(write(text), ["models.other.optimizer.lr=1"]).models
    assert (models["other"].role, models["other"].path) == ("critic", "distilbert/distilgpt2")
    assert (models["actor"].optimizer.lr, models["other"].optimizer.lr) == (2e-5, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_from_windows_equals_a_clean_one(write, encoding):
    clean = load_config(write())
    assert load_config(write(CONFIG.replace("\n", "\r\n").encode(encoding))) == clean


def test_a_file_copied_from_a_web_page_equals_a_clean_one(write):
    clean = load_config(write())
    assert load_config(write(CONFIG.replace("  ", "\xa0 ").replace("steps: ", "steps:\xa0"))) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("optimizer", "optimiser", 'yaml:9: models.actor.optimiser: unknown key; did you mean "optimizer"?'),
        (
            "weight",
            "wieght",
            'yaml:13: models.reward.functions.2.wieght: unknown key; did you mean "weight"?',
        ),
        ("steps: 3", "steps: 3\nsteps: 4", "yaml:3: steps: duplicate key, first on line 2"),
        ("lr: 2e-5", "<<: {eps: 1}, lr: 1, lr: 2", "yaml:9: models.actor.optimizer.lr: duplicate key"),
        ("steps: 3", "steps: 2.5", "yaml:2: steps: must be a whole number, but is 2.5"),
        ("steps: 3", "steps: true", "steps: must be a whole number"),
        ("steps: 3", "steps: 0", "steps: must be greater than or equal to 1"),
        ("steps: 3", "", "config.yaml: steps: this key is required"),
        ("lr: 2e-5", "lr: .nan", "lr: must be a finite number"),
        ("lr: 2e-5", "lr: 0,5", "decimal point"),
        ("lr: 2e-5", "lr: 1, name: adam", 'did you mean "adamw"?'),
        ("lr: 2e-5", "lr: 1, betas: [0.9]", "betas.1: this key is required"),
        ("    role: policy", "\trole: policy", "yaml:7: not valid YAML: a tab"),
        ("steps: 3", "steps: 3\nparams: {whiten: no}", "yaml:3: params.whiten: no is ambiguous; write false"),
        ("steps: 3", "steps: 3\n---", "a second document"),
        ("steps: 3", "steps: !!python/name:os.getcwd", "yaml:2: the tag"),
        ("prompts.jsonl", "prompt.jsonl", "yaml:4: data.train: there is no file"),
        ("prompts.jsonl", "prompt.jsonl", 'did you mean "prompts.jsonl"?'),
        ("prompts.jsonl", "'*.csv'", "no file matches"),
        ("prompts.jsonl", "[]", "data.train: is empty"),
        ("prompts.jsonl", "project/prompts.jsonl", "relative to the config, so write /"),
        ("path: classifier", "path: ./absent", "yaml:12: models.reward.path: there is no folder"),
        ("path: classifier", "path: classifier/absent", "there is no folder"),
        ("flow.py:train", "flow.py", "write flow.py:NAME"),
        ("flow.py:brevity", "gone.py:brevity", "yaml:13: models.reward.functions.0: there is no file"),
        ("  actor:", "  my-actor:", "yaml:6: models.my-actor: must be a name of letters"),
        ("{train:", "{template: 5 +, columns: [a], train:", "data.columns: must be a mapping"),
    ],
)
def test_a_mistake_is_refused_with_its_place(write, old, new, message):
    with pytest.raises(Refused, match=re.escape(message)):
        load_config(write(CONFIG.replace(old, new)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "write key=value"),
        ("lr=1e-5", 'lr: unknown key; did you mean "models.actor.optimizer.lr"?'),
        ("models.actor.tp=2", 'unknown key; did you mean "models.actor.parallel.tp"?'),
        ("temperature=1", 'unknown key; did you mean "sampling.temperature" or "eval.temperature"?'),
        ("kl_coef=0.1", "An argument of the flow is params.kl_coef"),
        ("step=2", 'override "step=2": step: unknown key; did you mean "steps"?'),
        ("steps.x=2", "steps is one value"),
        ("models.reward.functions.7.weight=2", "is a list of 3"),
        ("params.x=[1", "not valid YAML"),
        ("data.template={question}", "in quotes"),
    ],
)
def test_a_bad_override_is_refused(write, override, message):
    with pytest.raises(Refused, match=re.escape(message)):
        load_config(write(), [override])


def doubling(first, entry):
    return f"a0: &a0 {first}\n" + "".join(f"a{i + 1}: &a{i + 1} {entry.replace('N', str(i))}\n" for i in range(28))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("#" * (2 << 20), "limited to 1 MiB"),
        ("a: " + "[" * 5000, "more than 32 levels"),
        ("a: &a [*a]", "more than 32 levels"),
        ("a: &a {<<: *a}", "more than 32 levels"),
        (doubling("[1]", "[*aN, *aN]"), "more than 20,000 values"),
        (doubling("{x: 1}", "{<<: [*aN, *aN]}"), "more than 20,000 values"),
        (doubling("x" * 10_000, "[*aN, *aN]"), "more than 4 MiB"),
    ],
    ids=range(8),
)
def test_limits(write, text, message):
    with pytest.raises(Refused, match=message):
        load_config(write(text))


def test_paths_of_another_machine_can_be_let_through(write):
    config = load_config(write(), ["data.train=/mnt/absent.jsonl"], must_exist=False)
    assert config.data.train[0].path == "/mnt/absent.jsonl"
