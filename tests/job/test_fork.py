import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import chatflow as cf
from chatflow.cli.main import main
from chatflow.job.loop import MainLoop
from chatflow.job.recovery import RollBack
from chatflow.job.run_folder import RunFolder
from chatflow.storage.checkpoints import Checkpoints
from chatflow.storage.folder import Folder
from scripts.harness.runs import exported, metrics, samples, weights
from scripts.harness.tiny import save_tiny_lm
from tests.job.test_export import contents
from tests.test_promises import RELEASED

ADAMW = {"name": "adamw", "lr": 1e-3, "schedule": "cosine"}
KEYED = """
def letters(completions, api_key):
    assert api_key == "sk-live-0123456789abcdef"
    return [sum(map(str.isalpha, text)) / 8 for text in completions]
"""


def fork(parent, folder, *changes, step=1):
    return main(["fork", str(parent), "--step", str(step), f"output_dir={folder}", *changes, "--local"])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def parent(shelf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    changes = {"checkpoint": {"every": 1, "keep": 3}, "models": {"actor": {"optimizer": ADAMW}}}
    cf.run(shelf.grpo(folder, steps=3, **changes), local=True)
    return folder


def test_without_a_change_it_is_its_parent_which_it_does_not_touch(parent, tmp_path):
    def state():
        return contents(parent), {path: path.stat().st_mtime_ns for path in [parent, *parent.rglob("*")]}

    before = state()
    assert fork(parent, tmp_path) == 0
    assert_equal(exported(tmp_path), exported(parent))
    assert samples(tmp_path) == samples(parent, 2) + samples(parent, 3)
    assert [row["reward"] for row in metrics(tmp_path)] == [row["reward"] for row in metrics(parent)]
    assert json.loads((tmp_path / "run.json").read_text())["forked_from"] == {"run": str(parent), "step": 1}
    assert state() == before


def test_a_fork_that_is_killed_early_goes_on_without_its_parent(parent, tmp_path, monkeypatch, capsys):
    def die(*_):
        raise KeyboardInterrupt

    copy = shutil.copytree(parent, tmp_path / "parent")
    for victim in ("begin_fork", "begin"):  # before it has a config, and before its first step
        with monkeypatch.context() as patch:
            patch.setattr(RunFolder, victim, die)
            assert fork(copy, tmp_path / "fork") == 1
    assert fork(copy, tmp_path / "fork") == 2
    assert f"chatflow run {tmp_path}/fork/config.yaml" in capsys.readouterr().err
    shutil.rmtree(copy)
    cf.run(tmp_path / "fork/config.yaml", local=True)
    assert_equal(exported(tmp_path / "fork"), exported(parent))
    assert [row["step"] for row in metrics(tmp_path / "fork")] == [1, 2, 3]


def test_a_changed_rate_scales_the_update(parent, tmp_path, capsys):
    assert fork(parent, tmp_path / "fork", "models.actor.optimizer.lr=3e-3", step=2) == 0
    assert "models.actor.optimizer.lr was 0.001 and is now 0.003" in capsys.readouterr().out
    assert main(["export", str(parent), "--step", "2", "-o", str(tmp_path / "start")]) == 0
    start, ours, theirs = (
        weights(each / "actor") for each in (tmp_path / "start", tmp_path / "fork/export", parent / "export")
    )
    updates = [torch.cat([(each[name] - start[name]).flatten() for name in start]) for each in (ours, theirs)]
    assert (updates[0] - 3 * updates[1]).norm() < 1e-3 * updates[0].norm()


def test_another_flow_sees_the_same_samples_and_its_new_model_survives_a_rollback(
    shelf, parent, tmp_path, monkeypatch, capsys
):
    ppo = "compute_flow=ppo", f"models.critic={json.dumps(shelf.policy(lr=0.05) | {'role': 'critic'})}"
    assert fork(parent, tmp_path / "ppo", *ppo, "debug.record=critic.values") == 0
    assert "models.critic is new\n" in capsys.readouterr().out
    assert main(["replay", str(tmp_path / "ppo"), "critic.values", "--step", "2"]) == 0
    assert "critic has its first weights, as the recorded call had" in capsys.readouterr().out
    assert samples(tmp_path / "ppo", 2) == samples(parent, 2)
    ours, theirs = ([row["prompt_index"] for row in samples(run, 3)] for run in (tmp_path / "ppo", parent))
    assert ours == theirs
    assert not torch.equal(*(weights(run / "export/actor")["model.norm.weight"] for run in (tmp_path / "ppo", parent)))

    end_step, losses = MainLoop._end_step, [RollBack]

    def lose_workers_once(loop, step):
        if losses:
            raise losses.pop()
        end_step(loop, step)

    monkeypatch.setattr(MainLoop, "_end_step", lose_workers_once)
    assert fork(parent, tmp_path / "disturbed", *ppo) == 0
    assert_equal(exported(tmp_path / "disturbed"), exported(tmp_path / "ppo"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--step", "9"], "has no checkpoint of step 9; choose from steps 1, 2, 3"),
        (["--step", "3", "steps=2"], "raise steps"),
        (["output_dir={parent}/inner"], "never writes to its parent"),
        (["output_dir={wider}"], "holds files"),
        (["models.actor.path={wider}"], "config.json has changed in"),
        (["models.actor.lora.rank=2"], "models.actor.lora was None"),
        (["models.actor.optimizer.name=sgd"], "models.actor.optimizer.name was 'adamw' and is now 'sgd'"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(parent, tmp_path, capsys, changes, message):
    wider = save_tiny_lm(tmp_path / "wider", hidden_size=64) if "wider" in str(changes) else None
    assert fork(parent, tmp_path / "fork", *(each.format(parent=parent, wider=wider) for each in changes)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "fork").exists() and not (parent / "inner").exists()


@pytest.mark.parametrize("command", ["fork", "export"])
def test_a_parent_that_goes_on_may_prune_the_chosen_checkpoint(parent, tmp_path, monkeypatch, capsys, command):
    """Step 3 is pruned before the command reads it, and then step 2 as it is read."""
    copy, new = shutil.copytree(parent, tmp_path / "parent"), tmp_path / "new"
    arguments = [command, str(copy), *(["-o", str(new)] if command == "export" else [f"output_dir={new}", "--local"])]
    choose, reader = Checkpoints.at, "read_range" if command == "export" else "open"
    read = getattr(Folder, reader)

    def choose_and_prune(checkpoints, step):
        chosen = choose(checkpoints, step)
        shutil.rmtree(copy / "checkpoints/step-3", ignore_errors=True)
        return chosen

    def prune_and_read(folder, name, *more):
        if name.endswith(".safetensors"):
            shutil.rmtree(copy / "checkpoints/step-2", ignore_errors=True)
        return read(folder, name, *more)

    monkeypatch.setattr(Checkpoints, "at", choose_and_prune)
    monkeypatch.setattr(Folder, reader, prune_and_read)
    assert main(arguments) == 1
    assert "has pruned its checkpoint of step 2 while that was being read" in capsys.readouterr().err
    assert main(arguments) == 0


def test_a_masked_secret_is_asked_for_and_a_reference_serves_the_resume(shelf, tmp_path, capsys, monkeypatch):
    (tmp_path / "keyed.py").write_text(KEYED)
    secret, key = "sk-live-0123456789abcdef", "models.reward.functions.0.params.api_key"
    reward = {"functions": [{"function": f"{tmp_path}/keyed.py:letters", "params": {"api_key": secret}}]}
    cf.run(shelf.grpo(parent := tmp_path / "parent", steps=1, models={"reward": reward}), local=True)
    assert fork(parent, tmp_path / "fork", "steps=2") == 2
    assert f"pass {key}=VALUE" in capsys.readouterr().err
    assert fork(parent, tmp_path / "given", "steps=2", f"{key}={secret}") == 0
    assert "steps was 1 and is now 2" in (printed := capsys.readouterr()).out and secret not in str(printed)
    assert not any(secret.encode() in data for data in contents(tmp_path / "given").values())
    monkeypatch.setenv("JUDGE_KEY", secret)
    assert fork(parent, tmp_path / "fork", f"{key}=${{env:JUDGE_KEY}}") == 0
    cf.run(tmp_path / "fork/config.yaml", overrides=["steps=2"], local=True)
    assert_equal(exported(tmp_path / "fork"), exported(tmp_path / "given"))
    assert secret not in str(capsys.readouterr())


def test_a_run_of_format_1_forks_as_it_resumes(tmp_path):
    run = shutil.copytree(RELEASED / "format-1", tmp_path / "stored") / "run"
    assert fork(run, tmp_path / "fork") == 0
    cf.run(run / "config.yaml", overrides=[f"output_dir={run}"], local=True)
    assert_equal(exported(tmp_path / "fork"), exported(run))


def test_a_fork_goes_into_an_object_store_and_comes_out_of_it(parent, s3_uri, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "begin", lambda run: signal.default_int_handler(signal.SIGINT, None))
        assert fork(parent, s3_uri, step=2) == 1
    assert main(["run", s3_uri, "--local"]) == 2
    assert "name it as RUN_DIR/config.yaml" in capsys.readouterr().err
    assert main(["run", str(Folder(s3_uri) / "config.yaml"), "--local"]) == 0
    assert_equal(load(Folder(s3_uri).read("export/actor/model.safetensors")), weights(parent / "export/actor"))
    assert main(["export", s3_uri, "-o", str(tmp_path / "out")]) == fork(s3_uri, tmp_path / "fork", step=2) == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "fork/export") == contents(Path(parent, "export"))
