import json
import os
import pty
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import pytest

import chatflow as cf
from chatflow.cli.main import main
from chatflow.cli.streams import LossyStream
from chatflow.job.node_checks import check_storage
from chatflow.storage.folder import Folder
from scripts.harness.runs import metrics


def write_config(folder, config):
    (folder / "config.yaml").write_text(json.dumps(config))
    return str(folder / "config.yaml")


def test_init_writes_a_recipe_and_overwrites_nothing(tmp_path, capsys):
    assert main(["init", "ppo-sentiment", str(tmp_path)]) == 0
    assert (tmp_path / "sentiment/held_out.jsonl").is_file()
    assert main(["init", "ppo-sentiment", str(tmp_path)]) == 0
    assert main(["init", "grpo-sentiment", str(tmp_path)]) == 2
    assert "compute_flow: ppo" in (tmp_path / "config.yaml").read_text()
    assert main(["init", "ppo-sentimnet", str(tmp_path)]) == 2
    assert 'did you mean "ppo-sentiment"' in capsys.readouterr().err


def test_check_shows_levels_placement_and_batch_arithmetic(shelf, tmp_path, capsys):
    config = write_config(tmp_path, shelf.ppo(tmp_path / "run"))
    assert main(["check", config, "--json", "pools.main.devices=2", "params.epochs=3"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["levels"] == [
        ["actor.generate"],
        ["ref.logprobs", "critic.values", "reward.score"],
        *(["kl_penalty"], ["gae"], ["whiten", "critic.train"], ["actor.train"]),
    ]
    assert summary["placement"]["actor"]["ranks"] == 2
    assert summary["batch"]["updates_per_step"] == {"critic.train": 3, "actor.train": 3}
    assert main(["check", config]) == 0
    assert "<s>the cat" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_exit_statuses_tell_refused_from_failed_and_done(shelf, tmp_path, capsys):
    config = write_config(tmp_path, shelf.grpo(tmp_path / "run"))
    assert main(["run", config, "models.actor.optimiser.lr=1"]) == 2
    assert 'did you mean "optimizer"' in capsys.readouterr().err
    (tmp_path / "bad.py").write_text("def f(completions):\n    raise ValueError('\\x1b[2J')")
    assert (
        main(
            [
                "run",
                config,
                "--local",
                f"models.reward.functions=[{tmp_path}/bad.py:f]",
                f"output_dir={tmp_path}/b",
            ]
        )
        == 1
    )
    assert "ValueError: \\x1b[2J" in capsys.readouterr().err
    assert main(["run", config, "--local"]) == 0
    assert capsys.readouterr().out.splitlines()[2].startswith("step 2/2  reward 0.")


def test_a_run_ends_with_what_limited_it_and_its_warnings(shelf, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def f(completions):\n    return [1] * 12")
    reward = {"functions": [f"{tmp_path}/r.py:f"]}
    cf.run(shelf.grpo(tmp_path / "a run", sampling={"stop_ids": []}, models={"reward": reward}), local=True)
    out, err = capsys.readouterr()
    assert "The run is limited by" in out and "With `--local`" in out
    assert out.endswith(f"chatflow report '{tmp_path}/a run'\n")
    assert "warning: Most completions are cut off: `actor/cut_off` is 100%" in err
    assert "warning: Most groups have equal rewards" in err


def test_storage_that_a_node_does_not_share_is_refused(tmp_path):
    with pytest.raises(cf.Refused, match="is not the folder that the driver sees"):
        check_storage(Folder(tmp_path), "token")


def test_a_local_run_imports_no_ray_shows_a_bar_and_stops_at_a_breakpoint(shelf, tmp_path):
    (tmp_path / "r.py").write_text("import sys\ndef f(completions):\n    breakpoint()\n    return [0.0] * 12")
    config = shelf.grpo(tmp_path / "run", steps=1, models={"reward": {"functions": ["r.py:f"]}})
    ours, terminal = pty.openpty()
    command = [sys.executable, "-m", "chatflow", "run", write_config(tmp_path, config), "--local"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=terminal, env=env) as process:
        os.close(terminal)
        process.stdin.write(b"p ('ray' in sys.modules, len(completions))\nc\n")
        process.stdin.close()
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    assert process.returncode == 0
    assert all(text in shown.decode() for text in ("(False, 12)", "━", "reward 0.000", "KL", "tokens/s", "left"))


def test_a_run_goes_on_when_its_output_has_no_reader_or_no_room(shelf, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    config = write_config(tmp_path, shelf.grpo(tmp_path / "run"))
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        for arguments, output, errors, status in (
            (["run", config, "--local"], full, closed, 0),
            (["--help"], closed, closed, 0),
            (["run", config, "stepz=1"], closed, full, 2),
            (["init", "grpo-sentiment", tmp_path / "new"], full, full, 1),
        ):
            command = [sys.executable, "-m", "chatflow", *arguments]
            assert subprocess.run(command, stdout=output, stderr=errors, check=False).returncode == status
    assert len(metrics(tmp_path / "run")) == 2


def test_a_stream_drops_what_finds_no_room_and_writes_what_comes_later(tmp_path):
    with open(tmp_path / "out", "w") as file, open("/dev/full", "w") as full:
        stream, room = LossyStream(file), os.dup(file.fileno())
        for text, place in (("first", room), ("lost", full.fileno()), ("later", room)):
            os.dup2(place, file.fileno())
            print(text, file=stream, flush=True)
        os.close(room)
    assert (tmp_path / "out").read_text() == "first\nlater\n"


def test_a_stop_by_a_signal_is_not_shown_as_an_error(shelf, tmp_path, capsys):
    stop = "import signal\ndef f(completions):\n    signal.raise_signal(signal.SIGINT)\n    return [0.0] * 12"
    (tmp_path / "r.py").write_text(stop)
    config = shelf.grpo(tmp_path / "run", models={"reward": {"functions": ["r.py:f"]}})
    assert main(["run", str(write_config(tmp_path, config)), "--local"]) == 1
    shown = capsys.readouterr().err
    assert "The run was stopped by a signal" in shown and "error" not in shown


@pytest.mark.ray
def test_an_embedded_ray_keeps_to_the_loopback_and_leaves_no_process(shelf, tmp_path):
    config = shelf.grpo(tmp_path / "run", params={"kl_coef": 0}, pools={"main": {"devices": 2}}, steps=10)
    # Without the suite's own settings, so that it is the product that keeps Ray private.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    command = [sys.executable, "-m", "chatflow", "run", write_config(tmp_path, config)]
    seen, addresses, commands = set(), set(), set()
    with subprocess.Popen(command, env=env | {"RAY_AUTH_TOKEN": uuid.uuid4().hex}) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                seen.update([root := psutil.Process(driver.pid), *root.children(recursive=True)])
            pids = {process.pid for process in seen}
            for each in psutil.net_connections("tcp"):
                addresses.update(end.ip for end in (each.laddr, each.raddr) if end and each.pid in pids)
            for process in seen:
                with suppress(psutil.Error):
                    commands.add(" ".join(process.cmdline()[:3]))
            time.sleep(0.5)
    assert driver.returncode == 0 and len(metrics(tmp_path / "run")) == 10
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert any("raylet" in line for line in commands) and not any("dashboard.py" in line for line in commands)
    assert not [process for process in seen if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
