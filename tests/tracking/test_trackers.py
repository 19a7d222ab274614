"""Each tracker's real client, offline. What it stored is read back by that tracker's own code."""

import json
import os
import struct
import sys

import psutil
import pytest

import chatflow as cf
from chatflow.config.load import load_config
from chatflow.tracking.trackers import tracking
from scripts.harness.runs import metrics

ALL = ["tensorboard", "wandb", "mlflow"]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def stand_in(folder, monkeypatch, **modules):
    """Clients that misbehave, which the trackers' processes then import."""
    for name, code in modules.items():
        (folder / f"{name}.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))


def tensorboard_curve(run, tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload().Tensors(tag)
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def wandb_records(path):
    """The file is LevelDB's log: blocks of 32 KiB, which hold the fragments of records behind 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        if (room := -at % 32768) in range(1, 7):
            at += room
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(record)
            record = b""


@pytest.mark.needs(*ALL)
def test_every_tracker_continues_its_run_after_a_failure_and_a_roll_back(shelf, tmp_path):
    run = tmp_path / "first"
    server = {"functions": ["http://me:hunter2@127.0.0.1:9/score"], "env": {"KEY": "hunter2"}}
    config = load_config(shelf.grpo(run, tracking={"trackers": ALL}, models={"reward": server}))
    jobs = [[(1, 0.5), (2, 1.0), (3, 1.5)], [(3, 2.0), (4, 2.5), (3, 3.0), (4, 3.5)]]

    def job(points, error=None):
        with tracking(config) as track:
            for step, value in points:
                track({"step": step, "reward": value, "kl": None, "<lambda>/x#2": -value})
            if error:
                raise error

    with pytest.raises(cf.RunFailed):
        job(jobs[0], cf.RunFailed())
    job(jobs[1])

    assert tensorboard_curve(run, "reward") == [(1, 0.5), (2, 1.0), (3, 3.0), (4, 3.5)]

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["step"], row["reward"]) for row in rows] == jobs[0] + jobs[1]
    starts = {(each.run.run_id, each.run.project, each.run.display_name) for each in records if each.HasField("run")}
    assert starts == {((run / "tracker-id").read_text(), "chatflow", "first")}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]

    from mlflow import MlflowClient

    client = MlflowClient()
    (stored,) = client.search_runs([client.get_experiment_by_name("chatflow").experiment_id])
    assert (stored.info.run_name, stored.info.status) == ("first", "FINISHED")
    history = client.get_metric_history(stored.info.run_id, "reward")
    assert sorted((point.step, point.value) for point in history) == sorted(jobs[0] + jobs[1])
    assert stored.data.metrics.keys() == {"reward", "_lambda_/x_2"}
    assert stored.data.params["models.actor.optimizer.lr"] == "0.05"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.needs("tensorboard", "wandb")
def test_a_run_reaches_one_tracker_while_another_fails_and_may_add_them_on_a_resume(
    shelf, tmp_path, monkeypatch, capfd
):
    stand_in(tmp_path, monkeypatch, wandb="raise ConnectionError('no route')")
    run = tmp_path / "run"
    cf.run(shelf.grpo(run, steps=1), local=True)
    cf.run(shelf.grpo(run, steps=3, tracking={"trackers": ["wandb", "tensorboard"]}), local=True)
    expected = [(row["step"], pytest.approx(row["actor/grad_norm"])) for row in metrics(run)[1:]]
    assert len(expected) == 2 and tensorboard_curve(run, "actor/grad_norm") == expected
    assert "wandb failed, and training goes on without it: ConnectionError('no route')" in capfd.readouterr().err


@pytest.mark.needs("mlflow")
def test_a_client_that_freezes_holds_nothing_up_and_is_ended(shelf, tmp_path, monkeypatch, caplog):
    stand_in(tmp_path, monkeypatch, mlflow="import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    before = set(psutil.Process().children())
    with tracking(load_config(shelf.grpo(tmp_path, tracking={"trackers": "mlflow", "flush_seconds": 1}))) as track:
        (client,) = set(psutil.Process().children()) - before
        while client.status() != psutil.STATUS_STOPPED:
            track({"step": 1})
        for step in range(200):  # far more than a pipe holds
            track({"step": step, "x" * 10_000: 0.0})
    assert "mlflow did not finish within tracking.flush_seconds" in caplog.text
    assert not client.is_running()


@pytest.mark.parametrize("name", ALL)
def test_a_missing_package_is_refused_before_any_work(shelf, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(cf.Refused, match=rf'tracking.trackers: {name} is not installed.*"\.\[{name}\]"'):
        cf.run(shelf.grpo(tmp_path / "run", tracking={"trackers": [name]}), local=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.needs("tensorboard")
def test_tensorboard_needs_a_folder_beside_an_object_store(shelf):
    config = load_config(shelf.grpo("s3://bucket/run", tracking={"trackers": "tensorboard"}))
    with pytest.raises(cf.Refused, match=r"tracking\.folder: output_dir is an object store"), tracking(config):
        pass


@pytest.mark.parametrize("address", ["me:hunter2@127.0.0.1:9/a", "hunter2@127.0.0.1:9/a", "127.0.0.1:9/a?key=hunter2"])
def test_a_reward_servers_password_is_not_in_the_run_folder(shelf, tmp_path, address):
    config = shelf.grpo(tmp_path, params=None, steps=1, models={"reward": {"functions": [f"http://{address}"]}})
    cf.run(config, lambda models, batch: cf.op(scope="row")(lambda answer: answer)(batch.answer), local=True)
    assert address.replace("me:", "").replace("hunter2", "<masked>") in (tmp_path / "config.yaml").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
