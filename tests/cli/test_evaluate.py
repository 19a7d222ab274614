import json
import sys

import pytest
import yaml

import chatflow as cf
from chatflow.cli.held_out import held_out_lines
from chatflow.cli.main import main
from chatflow.roles.loaded_model import LoadedModel
from chatflow.storage.folder import Folder
from scripts.harness.runs import PROMPTS, metrics, read_rows, write_rows

REWARD = """
def short(completions):
    print("this must not spoil the JSON")
    return [None if len(text) % 3 == 0 else float(len(text) % 2) for text in completions]
"""


@pytest.fixture(scope="module")
def config(shelf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    (folder / "reward.py").write_text(REWARD)
    few = write_rows(folder / "few.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:3]])
    settings = shelf.ppo(
        folder / "run",
        steps=1,
        data={"eval": [{"name": "few", "path": few}, {"name": "many", "path": shelf.prompts}]},
        eval={"samples_per_prompt": 2, "pass_at": [2]},
        models={"reward": {"path": None, "label": None, "functions": [f"{folder}/reward.py:short"]}},
    )
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    cf.run(folder / "config.yaml", local=True)
    return folder / "config.yaml"


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), err


def untimed(row):
    return {key: value for key, value in row.items() if key != "time/eval"}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_gives_step_0_loads_only_what_it_needs_and_leaves_a_run_alone(config, capsys, monkeypatch):
    run, loaded, load = config.parent / "run", {}, LoadedModel.load

    def recording(read, settings, name, *more):
        loaded[name] = load(read, settings, name, *more)
        return loaded[name]

    monkeypatch.setattr(LoadedModel, "load", recording)
    before = contents(run)
    row, err = evaluate(capsys, config, "--local", "debug.profile_steps=1")
    assert row.keys() == metrics(run)[0].keys() and untimed(row) == untimed(metrics(run)[0])
    assert {name: model.train_backend for name, model in loaded.items()} == {"actor": None, "ref": None}
    assert contents(run) == before and "holds a run, which is left as it is" in err


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_new_folder_gets_the_completions_and_can_then_take_a_run(config, store, request, tmp_path, capsys):
    place = request.getfixturevalue("s3_uri") if store == "s3" else tmp_path / "new"
    folder, run = Folder(place), config.parent / "run"
    evaluate(capsys, config, "--local", f"output_dir={place}", "data.eval.0.name=old", "eval.max_prompts=1")
    row, _ = evaluate(capsys, config, "--local", f"output_dir={place}")
    assert json.loads(folder.read("eval_result.json")) == row and (folder / "eval").names() == ["few", "many"]
    assert folder.read("eval/few/step-000000.jsonl") == (run / "eval/few/step-000000.jsonl").read_bytes()
    cf.run(config, overrides=[f"output_dir={place}", "data.eval.0.name=new", "checkpoint.every=null"], local=True)
    assert (folder / "eval").names() == ["many", "new"] and not folder.exists("eval_result.json")


def test_a_folder_of_other_files_is_not_written(config, tmp_path, capsys):
    (tmp_path / "eval/few").mkdir(parents=True)
    write_rows(tmp_path / "eval/few/step-000000.jsonl", [{"mine": 1}])
    before = contents(tmp_path)
    assert "holds other files" in evaluate(capsys, config, "--local", f"output_dir={tmp_path}")[1]
    assert contents(tmp_path) == before


def test_a_large_set_shows_its_progress_and_ends_in_a_table(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("chatflow.job.evaluate._CHUNK_SAMPLES", 8)
    assert main(["eval", str(config), "--local", f"output_dir={tmp_path}"]) == 0
    out, err = capsys.readouterr()
    assert [f"eval/many/actor.generate: {done}/12 prompts" in err for done in (0, 4, 8)] == [True] * 3
    shares = [int(line.partition("%")[0]) for line in err.splitlines() if line.endswith(" prompts")]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 100)
    row = metrics(config.parent / "run")[0]
    line = next(line for line in out.splitlines() if line.startswith("many "))
    assert f"{row['eval/many/scored']} of 24  " in line
    assert f"{row['eval/many/pass@2']:.3f} ± {row['eval/many/pass@2_stderr']:.3f}" in line

    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "━" in evaluate(capsys, config, "--local", f"output_dir={tmp_path}", "eval.max_prompts=1")[1]


def test_a_config_without_held_out_rows_is_refused(config, tmp_path, capsys):
    assert main(["eval", str(config), "data.eval=null", f"output_dir={tmp_path}/new", "--json"]) == 2
    out, err = capsys.readouterr()
    assert not out and "data.eval: missing" in err and not (tmp_path / "new").exists()


def test_the_lines_of_a_run_give_the_scored_count():
    figures = {"reward": 1.0, "reward_stderr": 0.0, "scored": 4, "samples": 16, "prompts": 16, "reward/unscored": 12}
    row = {"step": 3} | {f"eval/{prefix}{key}": value for prefix in ("", "a/") for key, value in figures.items()}
    line = "reward 1.000 ± 0.000  4 of 16 scored"
    assert held_out_lines(row | {"eval/my_op/prompts": 2}) == [
        f"held out, step 3:  {line}",
        f"held out, step 3, a:  {line}",
    ]
    assert held_out_lines({"step": 0, "eval/prompts": 2, "eval/actor/loss": 0.5}) == ["held out, step 0:  loss 0.500"]
    assert not held_out_lines({"step": 1, "reward": 1.0})


@pytest.mark.ray
def test_several_ranks_and_a_rollout_replica_give_the_same_samples(config, tmp_path, capsys):
    """It starts its own Ray, as the command does. One that outlives the command may print a worker's lines late."""
    layout = ["pools.main.devices=3", "models.actor.devices=[2,3]", "models.actor.calls.generate.devices=[0,2]"]
    layout += ["models.ref.devices=[2,3]", "schedule.chunks=2"]
    row, _ = evaluate(capsys, config, f"output_dir={tmp_path}", *layout)
    assert untimed(row) == pytest.approx(untimed(metrics(config.parent / "run")[0]), rel=1e-4)
    ours, theirs = (read_rows(run / "eval/many/step-000000.jsonl") for run in (tmp_path, config.parent / "run"))
    assert [each["completion_ids"] for each in ours] == [each["completion_ids"] for each in theirs]
