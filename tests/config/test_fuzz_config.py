"""Any config, as a file, a mapping or overrides, loads and can be stored, or is refused with its place."""

import json
import re

import pytest
import yaml

from chatflow.config.load import dump_config, load_config
from chatflow.records.errors import Refused
from tests.mutations import ODD_VALUES, cases, damaged, mutated, places

TEXT = """\
compute_flow: grpo
params: {kl_coef: 2e-5, nested: {1: [a, "b"]}}
steps: 3
output_dir: runs/café
data:
  train: [rows.jsonl, {path: "*.jsonl", encoding: cp1252, columns: {prompt: q}}]
  template: "Q: {q}"
  template_date: 2026-03-01
sampling: {stop: [x], stop_ids: [1]}
pools: {main: {devices: 2}}
models:
  actor: &actor
    role: policy
    path: owner/name
    optimizer: {lr: 1, betas: [0.9, 0.99]}
    calls: {generate: {devices: [0, 1], parallel: {tp: 1}}}
    env: {A: b}
    micro_batch_tokens: auto
  ref: {<<: *actor, optimizer: null}
  reward:
    role: reward
    functions: [math, {function: "http://127.0.0.1:9/r", params: {a: 1}}]
tracking: {folder: logs}
"""
VALUES = json.loads(json.dumps(yaml.safe_load(TEXT), default=str))
NAMES = [
    *dict.fromkeys(key for _, key in places(VALUES) if isinstance(key, str)),
    "",
    "a.b",
    "<<",
    1,
    None,
    "eval",
    "lora",
]


def dotted_keys(value, key=""):
    for name in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield f"{key}{name}"
        yield from dotted_keys(value[name], f"{key}{name}.")


KEYS = list(dotted_keys(VALUES))


def damaged_file(path, rng):
    path.write_bytes(damaged(TEXT.encode(), rng))
    return path, []


def odd_file(path, rng):
    path.write_text(json.dumps(mutated(VALUES, rng, NAMES), indent=1))
    return path, []


def odd_mapping(path, rng):
    return mutated(VALUES, rng, NAMES), []


def odd_overrides(path, rng):
    path.write_text(TEXT)
    key = rng.choice(KEYS) + rng.choice(["", "", "", ".0", ".²", f".{rng.choice(NAMES)}"])
    value = rng.choice(ODD_VALUES)
    override = f"{key}={rng.choice([json.dumps(value), value])}"
    if rng.random() < 0.3:  # as Python decodes the command line
        override = damaged(override.encode(errors="replace"), rng).decode(errors="surrogateescape")
    return path, [override]


@pytest.mark.parametrize("make", [damaged_file, odd_file, odd_mapping, odd_overrides])
def test_a_config_loads_or_is_refused_with_its_place(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").touch()
    place, outcomes = r"[^\n]*: " if make is odd_mapping else r'\S*config\.yaml\b|override "', set()
    for seed, rng in cases(30):
        try:
            config = load_config(*make(tmp_path / "config.yaml", rng))
        except Refused as error:
            assert re.match(place, str(error)), f"seed {seed}: {error}"
            outcomes.add("refusal")
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        else:
            (tmp_path / "stored.yaml").write_text(stored := dump_config(config))
            assert dump_config(load_config(tmp_path / "stored.yaml")) == stored, f"seed {seed}"
            outcomes.add("result")
    assert outcomes == {"result", "refusal"}


def test_an_override_reaches_an_integer_key(tmp_path):
    (tmp_path / "config.yaml").write_text(TEXT)
    assert load_config(tmp_path / "config.yaml", ["params.nested.1=c"], must_exist=False).params["nested"] == {1: "c"}


def test_repeats_count_towards_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("chatflow.config.load.MAX_PYTHON_VALUES", 1000)
    with pytest.raises(Refused, match=r"^params\.bomb: more than 1,000 values"):
        load_config(VALUES | {"params": {"bomb": [[[0] * 1000] * 1000] * 1000}})
    keys = ", ".join(f"k{index}: 1" for index in range(500))
    (tmp_path / "config.yaml").write_text(f"a: &a {{{keys}}}\nb: {{<<: [{'*a, ' * 500}]}}")
    with pytest.raises(Refused, match=r"config\.yaml:1: more than 20,000 values"):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(("key", "message"), [("", '"": unknown key'), (None, "the key None: must be text")])
def test_a_key_that_is_no_name_is_shown(key, message):
    with pytest.raises(Refused, match=f"^{message}"):
        load_config(VALUES | {key: 1}, must_exist=False)
