"""Each tracker's real client, offline. What it stored is read back by that tracker's own code."""

import json
import os
import signal
import socket
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

import chatflow as cf
from chatflow.config.load import load_config
from chatflow.storage.folder import Folder
from chatflow.tracking import setup, tracker_clients
from chatflow.tracking.tracker_clients import MLflowKeys, probe
from chatflow.tracking.trackers import _run_id, tracking
from scripts.harness.runs import metrics, read_rows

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
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",  # a probe sets these two
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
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
    assert (
        "wandb failed, and training goes on without it until it can start: ConnectionError('no route')"
        in capfd.readouterr().err
    )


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
    with pytest.raises(cf.Refused, match=f"tracking.trackers: {name} is not installed; pip install {name}"):
        cf.run(shelf.grpo(tmp_path / "run", tracking={"trackers": [name]}), local=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.needs("tensorboard")
def test_tensorboard_needs_a_folder_beside_an_object_store(shelf):
    config = load_config(shelf.grpo("s3://bucket/run", tracking={"trackers": "tensorboard"}))
    with pytest.raises(cf.Refused, match=r"tracking\.folder: output_dir is an object store"), tracking(config):
        pass


def released_row():
    row = read_rows(Path(__file__).parents[1] / "released/format-1/run/metrics.jsonl")[0]
    return row | {"eval/reward/score": 1.0, "eval/reward": 2.0, "reward/length/words": 3.0}


@pytest.mark.needs("mlflow")
def test_all_of_a_real_row_arrives_in_mlflows_files_and_sigterm_ends_the_run(shelf, tmp_path, caplog):
    from mlflow import MlflowClient

    row, before = released_row(), set(psutil.Process().children())
    with tracking(load_config(shelf.grpo(tmp_path / "run", tracking={"trackers": "mlflow"}))) as track:
        (process,) = set(psutil.Process().children()) - before
        track(row)
        while not list(tmp_path.glob("mlruns/*/*/metrics/*")):
            assert process.status() != psutil.STATUS_ZOMBIE
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        client = MlflowClient()
        (stored,) = client.search_runs([client.get_experiment_by_name("chatflow").experiment_id])
    del row["step"]
    assert stored.info.status == "FAILED" and caplog.messages == [
        "mlflow ended early, and may lack steps that metrics.jsonl has"
    ]
    assert sorted(stored.data.metrics.values()) == sorted(row.values())
    kept = ("reward", "actor/loss", "eval/reward")
    renamed = {"reward.score": "reward/score", "eval/reward.score": "eval/reward/score"}
    assert all(stored.data.metrics[key] == row[renamed.get(key, key)] for key in (*kept, *renamed))


def test_mlflow_keys_change_only_where_they_must():
    row = released_row()
    assert MLflowKeys(in_files=False).of(row) == {name: name.replace(":", "_") for name in row}
    odd = ["a#2", "a_2", "b//c", "../d", "e/", "x" * 300, "x" * 301]
    assert list(MLflowKeys(in_files=False).of(odd).values()) == [
        *("a_2", "a_2_", "x" * 250, "x" * 240 + "_1", "_/d", "e/_", "b/_/c")
    ]
    first = MLflowKeys(in_files=True)
    first.of(["late/part", *row])
    keys = first.of(["late"])
    assert keys["late"] == "late_" and not [key for key in keys.values() if os.path.dirname(key) in keys.values()]
    assert MLflowKeys(in_files=True, stored=keys.values()).of(reversed(keys)) == keys


def test_a_client_that_could_not_start_is_tried_again_and_gets_the_earlier_rows(monkeypatch):
    attempts, steps, warnings = [], [], []

    class ComesBack:
        def __init__(self, run):
            attempts.append(run)
            if len(attempts) < 3:
                raise ConnectionError("down")

        def log(self, step, values):
            steps.append(step)

    monkeypatch.setitem(tracker_clients.CLIENTS, "mlflow", ComesBack)
    monkeypatch.setattr(tracker_clients, "RETRY_SECONDS", 0)
    sender = tracker_clients._Sender("mlflow", {}, warnings.append)
    for step in (1, 2, 3):
        sender.send({"step": step})
    assert steps == [1, 2, 3] and len(attempts) == 3 and len(warnings) == 1


@pytest.fixture
def answering():
    """The URL of a server on the loopback. Its path begins with the status that it is to answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(int(self.path[1:4]))
            self.end_headers()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def nobody():
    """The URL of a port that is taken, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.needs("mlflow")
def test_a_probe_tells_a_wrong_mlflow_from_one_that_is_down(tmp_path, monkeypatch, answering, nobody):
    from mlflow import MlflowClient

    client = MlflowClient()
    client.delete_experiment(client.create_experiment("gone"))
    assert probe("mlflow", "chatflow") == ("fine", "")
    assert probe("mlflow", "gone")[0] == "wrong"
    (tmp_path / "file").touch()
    verdicts = {
        "fine": [tmp_path / "new/store"],
        "wrong": [
            "htp://127.0.0.1",
            "http://",
            "127.0.0.1:9",
            tmp_path / "file/store",
            f"{answering}/401",
            f"{answering}/404",
        ],
        "silent": [nobody, f"{answering}/503"],
    }
    for verdict, uris in verdicts.items():
        for uri in uris:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", str(uri))
            assert probe("mlflow", "chatflow")[0] == verdict, uri
    assert not (tmp_path / "new").exists()


@pytest.mark.needs("wandb")
@pytest.mark.parametrize(("key", "problem"), [(None, "it has no key"), ("0" * 40, "does not accept its key")])
def test_wandb_without_a_good_key_is_refused(shelf, tmp_path, monkeypatch, answering, key, problem):
    for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": f"{answering}/401", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    with pytest.raises(cf.Refused, match=f"tracking.trackers: wandb is wrongly set up: .*{problem}"):
        setup.probe_trackers(load_config(shelf.grpo(tmp_path / "run", tracking={"trackers": "wandb"})))
    assert not (tmp_path / "netrc").exists()


@pytest.mark.needs("mlflow", "tensorboard")
@pytest.mark.parametrize(
    ("name", "problem"), [("mlflow", "needs MLFLOW_TRACKING_URI"), ("tensorboard", "tracking.folder: .* cannot write")]
)
def test_a_wrong_setup_is_refused_before_any_work(shelf, tmp_path, monkeypatch, name, problem):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (tmp_path / "file").touch()
    with pytest.raises(cf.Refused, match=problem):
        cf.run(shelf.grpo(tmp_path / "run", tracking={"trackers": name, "folder": tmp_path / "file/in"}), local=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.needs("mlflow")
def test_a_silent_server_stops_only_a_new_run(shelf, tmp_path, monkeypatch, caplog):
    stand_in(tmp_path, monkeypatch, mlflow="import signal; signal.pause()")
    monkeypatch.setattr(setup, "PROBE_SECONDS", 0.2)
    config, before = load_config(shelf.grpo(tmp_path, tracking={"trackers": "mlflow"})), psutil.Process().children()
    with pytest.raises(cf.Refused, match="mlflow does not answer"):
        setup.require_trackers(config, has_begun=False)
    setup.require_trackers(config, has_begun=True)
    assert "mlflow does not answer" in caplog.text and psutil.Process().children() == before


@pytest.mark.parametrize("stored", [b"", b"0123abc", b"\xb0" + b"0" * 31])
def test_a_damaged_run_id_is_named_and_replaced_once(tmp_path, caplog, stored):
    (tmp_path / "tracker-id").write_bytes(stored)
    assert _run_id(Folder(tmp_path)) == _run_id(Folder(tmp_path)) == (tmp_path / "tracker-id").read_text()
    assert len((tmp_path / "tracker-id").read_text()) == 32 and caplog.text.count("tracker-id is damaged") == 1
