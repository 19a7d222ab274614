import gzip
import io
import json
import pickle
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import chatflow as cf
from chatflow.cli.main import main
from chatflow.data.batch import Batch, columns_of, ids_of
from chatflow.runtime.recordings import Recording, read_recordings, record
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder
from scripts.harness.runs import metrics, samples

FLOW = """
import chatflow as cf

@cf.op(scope="row")
def invert(answer):
    shifted = answer - 5
    return 1 / shifted

def flow(models, batch):
    invert(batch.answer)
"""
NODES = ["actor.generate", "ref.logprobs", "reward.score", "actor.train"]


@pytest.fixture(scope="module")
def run(shelf, tmp_path_factory):
    """Its first step ran without the debug settings, which a resume may change."""
    folder = tmp_path_factory.mktemp("recorded")
    config = shelf.grpo(folder, params={"mini_batches": 2}, checkpoint={"every": 2})
    cf.run(config | {"steps": 1}, local=True)
    debug = {"record": NODES, "record_steps": [2, 4], "profile_steps": 3}
    cf.run(config | {"steps": 4, "debug": debug, "schedule": {"chunks": 2}, "checkpoint": {"keep": 9}}, local=True)
    return folder


@pytest.fixture
def failed(shelf, tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    config = shelf.grpo(tmp_path / "run", compute_flow=f"{tmp_path}/flow.py:flow", params=None, data={"shuffle": False})
    with pytest.raises(cf.RunFailed, match="ZeroDivisionError"):
        cf.run(config | {"models": {}, "debug": {"record": "invert"}}, local=True)
    return tmp_path / "run"


def replay(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["replay", *map(str, arguments)]) == status
    return "".join(capsys.readouterr())


def figures(output, name):
    return [float(value) for value in re.findall(rf"^{name}: (.*)$", output, re.MULTILINE)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_update_repeats_from_the_checkpoint_before_it_and_nothing_is_unpickled_or_written(run, capsys, monkeypatch):
    before = contents(run)
    with monkeypatch.context() as patch:
        for name in ("load", "loads", "Unpickler"):
            patch.delattr(pickle, name)
        assert len(read_recordings(Folder(run), 2, "actor.train")[0].mini_batches) == 2
    output = replay(capsys, run, "actor.train", "--step", 2)
    assert "actor has the checkpoint of step 1, as the recorded call had." in output
    for name in ("loss", "grad_norm"):
        assert figures(output, name) == [pytest.approx(metrics(run)[1][f"actor/{name}"], rel=1e-6)]
    assert contents(run) == before
    assert len(list(run.glob("recordings/step-2/actor.train/*/*.safetensors"))) == 1


def test_it_says_when_the_weights_are_older(run, capsys):
    output = replay(capsys, run, "actor.generate")
    assert "of step 4. actor has the checkpoint of step 1. The recorded call had later ones" in output
    assert "ref is frozen" in replay(capsys, run, "ref.logprobs")


def test_each_chunk_of_a_reward_repeats(run, capsys):
    output = replay(capsys, run, "reward.score")
    scores = [float(value) for value in re.findall(r"^row .*\): (.*), parts=", output, re.MULTILINE)]
    assert scores == pytest.approx([row["reward"] for row in samples(run, 4)])
    assert len(figures(output, "score")) == 2


@pytest.mark.parametrize(("node", "function"), [("actor.train", "clip"), ("reward.score", "letters")])
def test_the_debugger_stops_in_the_loss_or_the_reward_function(run, capsys, monkeypatch, node, function):
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\ny\n"))
    output = replay(capsys, run, node, "--pdb", status=1)
    assert re.search(rf"^> .*\){function}\(\)", output, re.MULTILINE) and "stopped from the debugger" in output


def test_the_call_that_ended_a_run_fails_again_under_the_debugger_and_works_once_mended(failed, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("p 'first', answer\ncontinue\np 'last', answer, shifted\ncontinue\n"))
    output = replay(capsys, failed, "invert", "--step", 2, "--pdb", status=1)
    assert "('first', 4)" in output and "('last', 5, 0)" in output and "ZeroDivisionError" in output
    (failed.parent / "flow.py").write_text(FLOW.replace("- 5", "- 3"))
    assert "row (0,): 1.0\nrow (1,): 0.5\n" in replay(capsys, failed, "invert", "--step", 2)


def test_a_resume_drops_the_recordings_of_the_steps_that_it_repeats(failed):
    (failed.parent / "flow.py").write_text(FLOW.replace("- 5", "+ 1"))
    cf.run(failed / "config.yaml", overrides=["schedule.chunks=2", "steps=1"], local=True, allow_changes=True)
    assert [len(each.mini_batches[0]) for each in read_recordings(Folder(failed), 1, "invert")] == [2, 2]
    assert not (failed / "recordings/step-2").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format": {"value": 1}', '"format": {"value": 2}'), "a newer chatflow wrote"),
        (lambda text: text[:50], "unfinished or damaged"),
        (lambda text: "[]", "unfinished or damaged"),
    ],
)
def test_a_recording_that_cannot_be_read_is_refused(run, tmp_path, capsys, damage, message):
    copy = shutil.copytree(run, tmp_path / "copy")
    (state,) = copy.glob("recordings/step-4/actor.train/*/state.json")
    state.write_text(damage(state.read_text()))
    assert message in replay(capsys, copy, "actor.train", status=2)


def test_what_was_not_recorded_is_refused(run, shelf, tmp_path, capsys):
    assert 'did you mean "actor.train"' in replay(capsys, run, "actor.trian", status=2)
    assert "the last are 2, 4" in replay(capsys, run, "actor.train", "--step", 3, status=2)
    assert "name a run's output_dir" in replay(capsys, tmp_path, "actor.train", status=2)
    with pytest.raises(cf.Refused, match=r'debug\.record: .*did you mean "actor\.train"'):
        cf.run(shelf.grpo(tmp_path, debug={"record": "actor.trian"}), local=True)


def test_the_shares_of_replicas_join_and_values_keep_their_types(tmp_path, caplog):
    values = [np.arange(3, dtype=np.int32), {1: (2.5, None)}, {3}]
    first = Recording(TaskId(1, "a/b"), [[(0,)], [(2,)]], {"x": Batch([(0,), (2,)], {0: values[::2]})})
    second = replace(first, mini_batches=[[(1,)], []], inputs={"x": Batch([(0,), (1,)], {0: values[:2]})})
    record(Folder(tmp_path), first, 0, 2)
    read_recordings(Folder(tmp_path), 1, "a/b")
    assert "only 1 of 2 replicas" in caplog.text and "type set were recorded as text" in caplog.text
    record(Folder(tmp_path), second, 1, 2)
    (joined,) = read_recordings(Folder(tmp_path), 1, "a/b")
    assert joined.mini_batches == [[(0,), (1,)], [(2,)]] and ids_of(joined.inputs["x"]) == ((0,), (1,), (2,))
    array, *others = columns_of(joined.inputs["x"])[0]
    assert (array.dtype, array.tolist(), others) == (np.int32, [0, 1, 2], [{1: (2.5, None)}, "{3}"])


def test_a_profile_has_the_operators_of_the_chosen_step(run):
    assert [path.name for path in (run / "profiles").iterdir()] == ["step-3"]
    assert {path.name for path in (run / "profiles/step-3").iterdir()} >= set(NODES)
    trace = json.loads(gzip.decompress((run / "profiles/step-3/actor.train/chunk-0-rank-0.json.gz").read_bytes()))
    assert {"actor.train", "aten::mm", "_LinearBackward"} <= {event["name"] for event in trace["traceEvents"]}
