"""The printed script, under bash with stand-ins for Python, srun and scontrol. test_slurm_cluster.py has real ones."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from chatflow.cli.main import main
from chatflow.config.load import load_config
from chatflow.deploy.slurm import sbatch_script
from chatflow.deploy.slurm_options import Options
from chatflow.records.errors import Refused
from tests.plans import saved

pytestmark = pytest.mark.needs("ray")

STAND_INS = {
    "python": """
echo $$ >>"$RECORD/pids"
if [[ $3 == chatflow ]]; then
  printf '%s\\0' "$PWD" "$RAY_ADDRESS" "$RAY_USAGE_STATS_ENABLED" "${@:5}" >"$RECORD/run"
  trap "$ON_TERM" TERM
  echo started
  while [[ -z $STATUS ]]; do sleep 0.05; done
  exit "$STATUS"
fi
[[ $5 == head ]] && echo 127.0.0.1:1 >"$6.part" && mv "$6.part" "$6" && exec sleep 600
while [[ -z $NODE_FAILS ]] && kill -0 "$(head -n 1 "$RECORD/pids")" 2>/dev/null; do sleep 0.05; done
""",
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scontrol": 'echo "scontrol $*"',
}
TWO_POOLS = ["models.ref.pool=other", "models.actor.parallel.tp=2"]


@pytest.fixture
def config(shelf, tmp_path):
    return Path(saved(tmp_path, shelf.grpo(tmp_path / "run")))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a script, and gives its process. Afterwards, none of the script's own processes may be left."""
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    def start(script, **env):
        (tmp_path / "job.sh").write_text(script)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RECORD": str(tmp_path), "SLURM_JOB_ID": "7", **env}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(["bash", tmp_path / "job.sh"], cwd="/", env=env, **output)

    yield start
    assert not [pid for pid in (tmp_path / "pids").read_text().split() if psutil.pid_exists(int(pid))]


def directives(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE))


def offers(script):
    return re.search(r"^nodes=\((.*)\)", script, re.MULTILINE)[1].split()


@pytest.mark.parametrize(
    ("sent", "env", "status", "requeued"),
    [
        (signal.SIGUSR1, {"ON_TERM": "exit 1"}, 1, True),
        (signal.SIGUSR1, {"ON_TERM": ":"}, 137, True),
        (signal.SIGUSR1, {"ON_TERM": "exit 0"}, 0, False),
        (signal.SIGUSR1, {"ON_TERM": "exit 1", "SLURM_RESTART_COUNT": "20"}, 1, False),
        (signal.SIGUSR2, {"ON_TERM": "exit 1"}, 1, False),
        (signal.SIGTERM, {}, 143, False),
        (None, {"STATUS": "1"}, 1, False),
        (None, {"NODE_FAILS": "1"}, 137, False),
    ],
    ids=["saves", "saves too slowly", "ends", "requeued too often", "stopped", "cancelled", "fails", "node fails"],
)
def test_only_an_unfinished_run_at_its_time_limit_is_requeued(config, start, sent, env, status, requeued):
    job = start(sbatch_script(config, save_seconds=1 if env.get("ON_TERM") == ":" else 600)[0], **env)
    if sent:
        assert job.stdout.readline() == "started\n"
        job.send_signal(sent)
    output = job.communicate(timeout=60)[0]
    assert (job.returncode, "scontrol requeue 7" in output) == (status, requeued), output


def test_text_stays_text(shelf, tmp_path, start, monkeypatch):
    odd = "$(touch made) `touch made` 'a' \"b\" \\ %j é\r\n#SBATCH --nodes=9\n"
    (folder := tmp_path / odd).mkdir()
    monkeypatch.chdir(folder)
    config = Path(saved(folder, shelf.grpo("unused")))
    overrides = ["output_dir=$(touch made) 'x'\n#y", "tracking.name=it's $HOME; `id`"]
    script, _ = sbatch_script(Path("config.yaml"), overrides, cpu=True)
    assert script.isascii() and "\r" not in script and directives(script)["nodes"] == "1"
    assert all(re.fullmatch(r"[\w:@-]*", value) for value in directives(script).values())
    job = start(script, STATUS="0")
    assert job.communicate(timeout=60)[0] == "started\n" and job.returncode == 0
    here, address, reports, *arguments = (tmp_path / "run").read_bytes().decode().split("\0")[:-1]
    assert (here, address, reports) == (str(folder), "127.0.0.1:1", "0") and os.listdir(folder) == ["config.yaml"]
    assert arguments[:3] == [str(config), *overrides]
    in_job = load_config(arguments[0], arguments[1:])
    assert in_job.device == "cpu" and in_job.pools["main"].node_group == "main-0"


@pytest.mark.parametrize(
    ("pools", "options", "expected"),
    [
        ((16, 4), {}, ["main-0:32:8", "main-0:32:8", "other-1:16:4"]),
        ((4, 2), {}, ["main-0:24:6"]),
        ((4, 2), {"nodes": 3}, ["main-0:8:2", "main-0:8:2", "other-1:8:2"]),
        ((12, 1), {"nodes": 1, "cpu": True}, ["main-0:13:0"]),
    ],
)
def test_pools_are_divided_over_nodes(config, pools, options, expected):
    sizes = [f"pools.{name}.devices={size}" for name, size in zip(("main", "other"), pools, strict=True)]
    script, _ = sbatch_script(config, [*TWO_POOLS, *sizes], **options)
    assert offers(script) == expected and directives(script)["nodes"] == str(len(expected))
    assert directives(script).get("gpus-per-node", "0") == expected[0].rpartition(":")[2]


def test_without_pools_the_nodes_are_filled(config, capsys):
    assert main(["slurm", str(config), "--nodes", "2", "--time", "8", "--partition", "a,b", "--account", "c"]) == 0
    script, warnings = capsys.readouterr()
    assert "pools.main.devices=16" in script and len(offers(script)) == 2 and "--time leaves 240 s" in warnings
    expected = {"time": "8", "signal": "B:USR1@240", "partition": "a,b", "account": "c", "requeue": ""}
    assert directives(script).items() >= expected.items()


def test_a_number_of_nodes_that_would_split_a_tensor_group_is_refused(config):
    with pytest.raises(Refused, match=r"--nodes: .* choose from 1, 2, 3,"):
        sbatch_script(config, [*TWO_POOLS, "pools={main: {devices: 4}, other: {devices: 2}}"], nodes=6)


def test_without_pools_there_are_devices_for_a_whole_replica(config):
    script, _ = sbatch_script(config, ["models.actor.parallel={tp: 2, cp: 8}"])
    assert directives(script)["nodes"] == "2"


def test_no_secret_is_in_the_script(shelf, tmp_path, monkeypatch):
    monkeypatch.setenv("SET", "from-the-environment")
    changes = {"models": {"actor": {"env": {"API_KEY": "written-in-the-config"}}}}
    config = Path(saved(tmp_path, shelf.grpo("s3://id:also-written@bucket/run", **changes)))
    script, warnings = sbatch_script(config, ["models.ref.env={A: '${env:SET}', B: '${env:UNSET}'}"])
    assert not re.search("from-the|written", script) and warnings == ["the config needs UNSET; export it before sbatch"]


@pytest.mark.parametrize(
    "override",
    [
        "models.ref.env.API_KEY=hidden-text",
        "models.ref.env={API_KEY: hidden-text}",
        "output_dir=s3://id:hidden-text@bucket/run",
        "models.reward.functions.0=http://user:hidden-text@127.0.0.1:9/score",
    ],
)
def test_an_override_with_a_secret_is_refused(config, override):
    with pytest.raises(Refused, match=r"holds a secret.*\$\{env:NAME\}") as refusal:
        sbatch_script(config, [override, "models.ref.env={}"])
    assert "hidden-text" not in str(refusal.value)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "a\n#SBATCH --exclusive"},
        {"partition": "a b"},
        {"account": "a\n"},
        {"time": "1h"},
        {"nodes": 0},
        {"devices_per_node": 10**9},
        {"save_seconds": 600, "time": "10"},
        {"max_requeues": -1},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(Refused, match="--" + next(iter(options)).replace("_", "-")):
        Options(**options)


def test_a_time_is_read_as_slurm_reads_it():
    seconds = {"5": 300, "5:10": 310, "1:02:03": 3723, "2-1": 176400, "0-1:30": 5400, "1-0:0:5": 86405}
    assert {time: Options(time=time).limit_seconds for time in seconds} == seconds
