import json
import shutil

import pytest

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from scripts.harness.runs import samples, write_rows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compute_flow": "grpoo"}, 'compute_flow: unknown flow "grpoo"; did you mean "grpo"'),
        ({"compute_flow": None}, "compute_flow: missing"),
        ({"compute_flow": "grpo", "params": {"samples_per_prompt": 1}}, "params.samples_per_prompt: .* 2"),
        ({"models": {"critic": None}}, 'no model "critic"'),
        ({"models": {"actor": {"role": "polcy"}}}, 'models.actor.role: .*did you mean "policy"'),
        ({"models": {"actor": {"path": "nobody/no-such-model"}}}, "models.actor.path: "),
        ({"models": {"actor": {"path": None}}}, "models.actor.path: missing"),
        ({"models": {"actor": {"pool": "mian"}}}, 'models.actor.pool: .*did you mean "main"'),
        ({"models": {"actor": {"label": "POSITIVE"}}}, "models.actor.label: only a reward"),
        ({"models": {"reward": {"label": "POSITIV"}}}, 'models.reward.label: .*did you mean "POSITIVE"'),
        ({"models": {"reward": {"label": None}}}, "models.reward.label: missing.*NEGATIVE, POSITIVE"),
        ({"sampling": {"max_new_tokens": 256}}, "sampling.max_new_tokens: .*256 positions"),
        ({"sampling": {"stop_ids": [300]}}, "sampling.stop_ids: "),
        ({"data": {"max_prompt_tokens": 6}}, r"prompts.jsonl:3: this prompt has \d+ tokens; \d+ of 12"),
    ],
)
def test_a_bad_config_is_refused_with_its_key(shelf, tmp_path, changes, message):
    with pytest.raises(cf.Refused, match=message):
        preflight(load_config(shelf.ppo(tmp_path, **changes)))


def test_a_model_of_the_wrong_kind_is_refused(shelf, tmp_path):
    for name, path, message in [
        ("ref", shelf.classifier, "causal"),
        ("reward", shelf.lm, "no classifier head"),
    ]:
        with pytest.raises(cf.Refused, match=f"models.{name}.path: .*{message}"):
            preflight(load_config(shelf.ppo(tmp_path, models={name: {"path": path}})))


def test_a_folder_without_weights_passes_check_and_is_refused_by_run(shelf, tmp_path):
    bare = shutil.copytree(shelf.lm, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    config = shelf.grpo(tmp_path / "run", models={"ref": {"path": str(bare)}})
    assert "ref" in preflight(load_config(config)).roles
    with pytest.raises(cf.Refused, match=r"models\.ref\.path: .* has no weight files"):
        cf.run(config, local=True)


@pytest.mark.parametrize("name", ["ref", "critic"])
def test_a_reader_of_token_ids_with_another_vocabulary_is_refused(shelf, tmp_path, name):
    other = shutil.copytree(shelf.lm, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(cf.Refused, match=f"models.{name}.path: its vocabulary is not that of actor"):
        preflight(load_config(shelf.ppo(tmp_path, models={name: {"path": str(other)}})))


@pytest.mark.parametrize(("policy", "indices"), [("drop", {0}), ("truncate", {0, 1})])
def test_long_prompts_are_dropped_or_truncated_and_counted(shelf, tmp_path, capsys, policy, indices):
    chats = [{"prompt": [{"role": "user", "content": text}]} for text in ("hi", "long " * 40)]
    data = {"train": write_rows(tmp_path / "d.jsonl", chats), "max_prompt_tokens": 30, "long_prompts": policy}
    cf.run(shelf.ppo(tmp_path / "run", data=data, steps=1), local=True)
    assert "1 of 2 prompts are over 30 tokens" in capsys.readouterr().err
    rows = samples(tmp_path / "run")
    assert {row["prompt_index"] for row in rows} == indices
    assert all(len(row["prompt_ids"]) <= 30 and row["prompt_ids"][:2] == [0, 2] for row in rows)


STATEFUL_ROLES = """
import chatflow as cf

class Saves(cf.Policy):
    def state_dict(self):
        yield "mine", 1
        yield from super().state_dict()

class Inherits(Saves):
    pass

class Restores(Saves):
    def load_state_dict(self, state):
        super().load_state_dict(state)
"""


@pytest.mark.parametrize(("role", "warned"), [("Saves", True), ("Inherits", True), ("Restores", False)])
def test_state_that_is_saved_and_never_restored_is_warned_of(shelf, tmp_path, role, warned):
    (tmp_path / "stateful.py").write_text(STATEFUL_ROLES)
    config = shelf.grpo(tmp_path / "run", models={"actor": {"role": f"{tmp_path}/stateful.py:{role}"}})
    found = [each.split(",")[0] for each in preflight(load_config(config)).warnings if "state_dict" in each]
    assert found == ["models.actor: Saves has a state_dict and no load_state_dict"] * warned
