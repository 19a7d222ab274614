import os

import pytest

import chatflow as cf
from chatflow import losses, ops
from scripts.harness.runs import assert_identical_run, metrics

REWARD = """
import os

def judge(completion_ids, trainer_state):
    how, _, steps = os.environ.get("JUDGE_DOWN", "").partition(":")
    if str(trainer_state.global_step + 1) in steps:
        if how == "raise":
            raise ConnectionError(f"down in step {trainer_state.global_step + 1}")
        return [1.0 if how == "mostly" and at == 0 else None for at in range(len(completion_ids))]
    return [sum(ids) % 7 for ids in completion_ids]

def silent(completions):
    return [None] * len(completions)
"""


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    (path := tmp_path_factory.mktemp("judge") / "judge.py").write_text(REWARD)
    return path


@pytest.fixture(scope="module")
def config(shelf, rewards):
    def make(folder, **changes):
        reward = {"functions": [{"function": f"{rewards}:judge", "on_error": "unscored"}]}
        return shelf.grpo(folder, steps=8, checkpoint={"every": 1, "keep": 1}, models={"reward": reward}) | changes

    return make


@pytest.fixture(scope="module")
def straight(config, tmp_path_factory):
    cf.run(config(folder := tmp_path_factory.mktemp("straight")), local=True)
    return folder


@pytest.mark.parametrize(
    ("how", "cause"), [("raise", "down in step 3"), ("none", "judge of models.reward returned None")]
)
def test_a_dead_reward_ends_the_run_which_goes_on_from_before_it(
    config, straight, tmp_path, monkeypatch, capsys, how, cause
):
    monkeypatch.setenv("JUDGE_DOWN", f"{how}:345678")
    with pytest.raises(cf.RunFailed, match=f"(?s)5 steps in a row.*in step 3: .*{cause}.*checkpoint of step 2"):
        cf.run(config(tmp_path), local=True)
    shown = capsys.readouterr()
    assert "no sample of step 3 was scored" in shown.err and "equal rewards" not in shown.err
    assert "step 3/8  no sample scored" in shown.out
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-2"]
    monkeypatch.delenv("JUDGE_DOWN")
    cf.run(config(tmp_path), local=True)
    assert_identical_run(tmp_path, straight)


def test_unscored_steps_are_counted_across_a_resume_and_only_in_a_row(config, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_DOWN", "none:124567")
    faults = {"max_unscored_steps": 3}
    cf.run(config(tmp_path, steps=5, faults=faults), local=True)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-3", "step-4", "step-5"]
    with pytest.raises(cf.RunFailed, match=r"(?s)in step 4: .*checkpoint of step 3"):
        cf.run(config(tmp_path, faults=faults), local=True)
    assert metrics(tmp_path)[-1]["step"] == 6


def test_a_high_unscored_share_warns_at_once_and_once(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_DOWN", "mostly:23")
    cf.run(config(tmp_path, steps=3, faults={"max_unscored_steps": 1}), local=True)
    shown = capsys.readouterr().err
    assert "reward.score left 11 of 12 samples unscored in step 2: judge" in shown and "in step 3: judge" not in shown


def test_a_reward_model_that_is_silent_beside_another_does_not_end_the_run(config, rewards, tmp_path):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2)
        models.reward.score(seqs)
        advantages = ops.group_advantages(models.other.score(seqs))
        models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs)

    settings = config(tmp_path, steps=1, params={}, faults={"max_unscored_steps": 1})
    models = settings["models"]
    silent = {"role": "reward", "functions": [f"{rewards}:silent"]}
    cf.run(
        settings | {"models": {"actor": models["actor"], "reward": silent, "other": models["reward"]}}, flow, local=True
    )
    assert metrics(tmp_path)[-1]["other/unscored"] == 0


class Broken(cf.Env):
    def step(self, text):
        raise OSError("the game is over")


@pytest.mark.parametrize("returns_reward", [False, True])
def test_an_environment_that_always_fails_ends_the_run(shelf, tmp_path, returns_reward):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2, env=Broken)
        models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
        return {"reward": seqs.env_reward} if returns_reward else None

    settings = shelf.grpo(tmp_path, params=None, models={"ref": None, "reward": None}, faults={"max_unscored_steps": 2})
    with pytest.raises(cf.RunFailed, match=r"(?s)in step 1: an episode failed: .*the game is over.*starts again"):
        cf.run(settings, flow, local=True)


@pytest.mark.parametrize("flow", ["ppo", "online_dpo", "dapo"])
def test_every_flow_blames_the_dead_reward(shelf, rewards, tmp_path, flow):
    models = {"reward": {"path": None, "label": None, "functions": [f"{rewards}:silent"]}}
    models |= {} if flow == "ppo" else {"critic": None}
    models |= {"ref": None} if flow == "dapo" else {}
    with pytest.raises(cf.RunFailed, match=r"silent of models.reward returned None"):
        cf.run(shelf.ppo(tmp_path, compute_flow=flow, steps=6, models=models), local=True)
