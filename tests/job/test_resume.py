import functools
import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.flow.call import current_call
from chatflow.roles.policy import Policy
from chatflow.storage.folder import Folder
from chatflow.storage.nested_state import Nested, flatten
from chatflow.storage.tensors import read_state, write_state
from scripts.harness.runs import assert_identical_run, merge, metrics, samples, write_rows

ADAMW = {"optimizer": {"name": "adamw", "lr": 1e-3, "schedule": "cosine", "warmup_steps": 2, "max_grad_norm": 1.0}}


class Baseline(cf.Role):
    def setup(self):
        self.mean, self.calls = torch.zeros(()), 0

    @cf.method(writes=True, scope="batch")
    def centre(self, score):
        self.mean, self.calls = (self.mean + score.mean()) / 2, self.calls + 1
        cf.log("calls", self.calls)
        return score - self.mean + 0.01 * torch.randn(len(score))

    def state_dict(self):
        return {"mean": self.mean, "calls": self.calls}

    def load_state_dict(self, state):
        self.mean, self.calls = state["mean"], state["calls"]


def flow_with(action=lambda step: None):
    action = Mock(side_effect=action)  # a resume does not look into a library's object, so all are the same flow

    @cf.op(scope="batch")
    def act(version):
        action(int(version[0]) + 1)

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2)
        with cf.after(act(seqs.policy_version)):
            advantages = ops.whiten(models.baseline.centre(models.reward.score(seqs)))
            models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs)

    return flow


def crash_in(crash_step):
    def action(step):
        if step == crash_step:
            raise RuntimeError("crash")

    return flow_with(action)


def config(shelf, folder, **changes):
    """12 prompts, so 3 steps an epoch."""
    models = {"actor": ADAMW, "ref": None, "baseline": {"role": f"{__name__}:Baseline"}}
    base = shelf.grpo(folder, steps=6, params=None, models=models, checkpoint={"every": 1})
    return merge(merge(base, {"data": {"eval": shelf.prompts}, "eval": {"every": 3}}), changes)


@pytest.fixture(scope="module")
def straight(shelf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    cf.run(config(shelf, folder), flow_with(), local=True)
    return folder


def untimed(run):
    return [{k: v for k, v in row.items() if not k.startswith(("time/", "step_s"))} for row in metrics(run)]


def test_each_epoch_takes_every_prompt_once_in_its_own_order(straight):
    taken = [row["prompt_index"] for row in samples(straight) if row["sample_index"] == 0]
    assert sorted(taken[:12]) == sorted(taken[12:]) == list(range(12))
    assert taken[:12] != taken[12:]
    assert sorted(os.listdir(straight / "checkpoints")) == ["step-5", "step-6"]
    state = json.loads((straight / "checkpoints/step-5/manifest.json").read_text())["state"]
    assert (state["data"]["epoch"], state["data"]["offset"]) == (1, 8)


@pytest.mark.parametrize(("crash_step", "every"), [(1, 1), (3, 1), (4, 1), (5, 1), (6, 3), (3, None)])
def test_a_resumed_run_is_the_straight_run(shelf, tmp_path, straight, crash_step, every):
    settings = config(shelf, tmp_path) | {"checkpoint": {"every": every}}
    with pytest.raises(cf.RunFailed, match="crash"):
        cf.run(settings, crash_in(crash_step), local=True)
    cf.run(settings, flow_with(), local=True)
    assert_identical_run(tmp_path, straight)
    assert untimed(tmp_path) == untimed(straight)
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [span["args"]["step"] for span in spans if span["name"] == "actor.train"] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("step", "killed"), [(3, False), (3, True), (6, False)])
def test_a_failed_evaluation_loses_no_checkpoint_and_is_made_up_for(
    shelf, tmp_path, straight, monkeypatch, step, killed
):
    generate, settings = Policy.generate, config(shelf, tmp_path, checkpoint={"every": 3})

    @functools.wraps(generate)
    def failing(*args, **kwargs):
        if current_call().evaluating and current_call().step == step:
            raise RuntimeError("crash")
        return generate(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(cf.RunFailed, match="crash"):
        patch.setattr(Policy, "generate", failing)
        cf.run(settings, flow_with(), local=True)
    assert (tmp_path / f"checkpoints/step-{step}").is_dir()
    assert untimed(tmp_path)[-1] == {key: value for key, value in untimed(straight)[step].items() if "eval/" not in key}
    if killed:  # before it could write the step's row
        write_rows(tmp_path / "metrics.jsonl", metrics(tmp_path)[:-1])
    cf.run(settings, crash_in(step), local=True)
    assert_identical_run(tmp_path, straight)
    assert untimed(tmp_path) == untimed(straight)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_the_run_resumes(shelf, tmp_path, straight, number):
    settings, before = config(shelf, tmp_path, checkpoint={"every": 100}), signal.getsignal(number)
    with pytest.raises(cf.RunFailed, match="stopped by a signal after step 2"):
        cf.run(settings, flow_with(lambda step: step == 3 and signal.raise_signal(number)), local=True)
    assert os.listdir(tmp_path / "checkpoints") == ["step-2"]
    assert signal.getsignal(number) == before
    cf.run(settings, crash_in(2), local=True)
    assert_identical_run(tmp_path, straight)


def test_a_second_signal_stops_at_once(shelf, tmp_path):
    def twice(step):
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
        pytest.fail("the run went on")

    with pytest.raises(cf.RunFailed, match="stopped by a signal"):
        cf.run(config(shelf, tmp_path), flow_with(twice), local=True)


def test_a_damaged_checkpoint_is_passed_over_for_an_older_one(shelf, tmp_path, straight, capsys):
    with pytest.raises(cf.RunFailed):
        cf.run(config(shelf, tmp_path), crash_in(5), local=True)
    shard = next((tmp_path / "checkpoints/step-4/actor").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    cf.run(config(shelf, tmp_path), crash_in(3), local=True)
    assert "step-4 is damaged" in capsys.readouterr().err
    assert_identical_run(tmp_path, straight)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"models": {"actor": {"optimizer": {"lr": 0.5}}}}, "models.actor.optimizer.lr was 0.001"),
        ({"sampling": {"top_k": 5}}, "sampling.top_k was None"),
        ({"data": {"prompts_per_step": 2}}, "data.prompts_per_step"),
        ({"models": {"actor": {"lora": {"rank": 2}}}}, "models.actor.lora was None"),
        ({"models": {"baseline": {"params": {"new": 1}}}}, "models.baseline.params.new was None"),
        ({"steps": 3}, "steps: .* has reached step 6"),
    ],
)
def test_a_change_that_alters_the_training_is_refused_and_loses_nothing(shelf, straight, changes, message):
    before = contents(straight)
    with pytest.raises(cf.Refused, match=message):
        cf.run(config(shelf, straight, **changes), flow_with(), local=True)
    assert contents(straight) == before


def test_files_are_compared_by_content_not_by_place(shelf, tmp_path, straight):
    run, moved = (
        shutil.copytree(straight, tmp_path / "run"),
        shutil.copytree(shelf.folder, tmp_path / "moved"),
    )
    settings = json.loads(json.dumps(config(shelf, run, steps=7)).replace(str(shelf.folder), str(moved)))
    with (moved / "rewards.py").open("a") as file:
        file.write("# a comment\n")
    assert len(cf.run(settings, flow_with(), local=True)) == 8

    write_rows(moved / "prompts.jsonl", [{"prompt": "other"}])
    (moved / "rewards.py").write_text("def letters(completions):\n    return [0] * len(completions)")
    shutil.copy(moved / "other_lm/model.safetensors", moved / "lm")
    with pytest.raises(cf.Refused) as refusal:
        cf.run(settings | {"steps": 8}, flow_with(), local=True)
    for key in ("data.train was", "models.actor.path: model.safetensors", "models.reward.functions.0.function was"):
        assert key in str(refusal.value)


def test_allow_changes_resumes_with_the_new_setting(shelf, tmp_path, straight):
    run = shutil.copytree(straight, tmp_path / "run")
    settings = config(shelf, run, steps=7, models={"actor": {"optimizer": {"lr": 0.5, "schedule": "constant"}}})
    rows = cf.run(settings, flow_with(), local=True, allow_changes=True)
    assert (rows[-1]["step"], rows[-1]["actor/lr"], rows[-1]["baseline/calls"]) == (7, 0.5, 7)


def test_a_finished_run_is_left_alone(shelf, straight):
    before = contents(straight)
    assert cf.run(config(shelf, straight), crash_in(1), local=True) == metrics(straight)
    assert contents(straight) == before


def test_a_finished_run_without_a_checkpoint_is_never_started_again(shelf, tmp_path):
    settings = shelf.grpo(tmp_path, steps=1) | {"checkpoint": {"every": None}}
    cf.run(settings, local=True)
    before = contents(tmp_path)
    with pytest.raises(cf.Refused, match="no whole checkpoint"):
        cf.run(settings | {"steps": 2}, local=True)
    assert contents(tmp_path) == before


def test_a_folder_that_holds_other_files_is_never_written(shelf, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(cf.Refused, match="not a chatflow run"):
        cf.run(shelf.grpo(tmp_path), local=True)
    assert contents(tmp_path) == {tmp_path / "metrics.jsonl": b"mine"}


def test_a_second_job_cannot_write_the_folder(shelf, tmp_path, straight):
    def second_job(step):
        if step == 2:
            with pytest.raises(cf.Refused, match="is in use by"):
                cf.run(config(shelf, tmp_path), flow_with(), local=True)

    cf.run(config(shelf, tmp_path), flow_with(second_job), local=True)
    assert samples(tmp_path) == samples(straight)


def test_a_signal_during_the_move_before_an_update_lets_that_update_end(shelf, tmp_path, monkeypatch):
    def settings(name):
        return shelf.grpo(tmp_path / name, steps=3, models={"actor": {"offload": True}})

    cf.run(settings("straight"), local=True)
    onloads = iter(range(100))  # before the first generate, and then before each train
    with monkeypatch.context() as patch, pytest.raises(cf.RunFailed, match="after step 2"):
        patch.setattr(Policy, "onload", lambda self: next(onloads) == 2 and signal.raise_signal(signal.SIGTERM))
        cf.run(settings("stopped"), local=True)
    cf.run(settings("stopped"), local=True)
    assert_identical_run(tmp_path / "stopped", tmp_path / "straight")


def test_a_failed_export_loses_no_training(shelf, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(cf.RunFailed, match="ZeroDivisionError"):
        patch.setattr(Policy, "export", lambda self, folder: 1 / 0)
        cf.run(shelf.grpo(tmp_path), local=True)
    trained = metrics(tmp_path)
    assert cf.run(shelf.grpo(tmp_path), local=True) == trained and (tmp_path / "export/actor").is_dir()


def test_code_counts_with_its_imports_once_a_step_was_trained(shelf, tmp_path):
    (tmp_path / "r.py").write_text("from resume_scale import SCALE\ndef f(completions):\n    return [SCALE] * 1")
    (tmp_path / "resume_scale.py").write_text("SCALE = 1")
    settings = shelf.grpo(tmp_path / "run", steps=1, models={"reward": {"functions": [f"{tmp_path}/r.py:f"]}})
    with pytest.raises(cf.RunFailed):
        cf.run(settings, local=True)
    (tmp_path / "r.py").write_text((tmp_path / "r.py").read_text().replace("* 1", "* 12"))
    cf.run(settings, local=True)
    (tmp_path / "resume_scale.py").write_text("SCALE = 2")
    with pytest.raises(cf.Refused, match="function was"):
        cf.run(settings, local=True)


def test_a_flow_function_counts_by_its_source_and_constants(shelf, tmp_path):
    def flow_of(bonus):
        return lambda models, batch: models.actor.train(losses.nll, models.actor.generate(batch), entropy_coef=bonus)

    cf.run(shelf.grpo(tmp_path, params=None, steps=1), flow_of(1), local=True)
    with pytest.raises(cf.Refused, match="compute_flow: the value of bonus in"):
        cf.run(shelf.grpo(tmp_path, params=None, steps=1), flow_of(-1), local=True)


class Unloadable(Baseline):
    load_state_dict = cf.Role.load_state_dict


class Unmarked(Baseline):
    centre = cf.method(lambda self, score: score)


@pytest.mark.parametrize(("role", "message"), [("Unloadable", "needs both"), ("Unmarked", "writes=True")])
def test_a_role_whose_state_a_resume_would_lose_is_refused(shelf, tmp_path, role, message):
    with pytest.raises(cf.Refused, match=message):
        cf.run(config(shelf, tmp_path, models={"baseline": {"role": f"{__name__}:{role}"}}), flow_with(), local=True)


def test_nested_state_comes_back_as_it_was(tmp_path):
    state = {"net": {"weight": torch.ones(2), "$odd": 1}, "optimizer": {0: {"m": torch.zeros(1)}}, "betas": [(1, 2)]}
    write_state(Folder(tmp_path), flatten(state.items()))
    with read_state(Folder(tmp_path)) as flat:
        torch.testing.assert_close(dict(Nested(flat)), state)
        assert Nested(flat)["betas"] == [(1, 2)]
