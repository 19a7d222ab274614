"""The printed script under a real Slurm of two nodes on the loopback, through its time limit's signal and a requeue.

It takes minutes, and needs root and Slurm's and munge's programs. Set CHATFLOW_TEST_SLURM=1 to run it.
"""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed

import chatflow as cf
from chatflow.deploy.slurm import sbatch_script
from chatflow.runtime.ports import reserved_port
from scripts.harness.runs import assert_same_run, metrics
from tests.plans import saved

MISSING = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]
pytestmark = [
    pytest.mark.needs("ray"),
    pytest.mark.skipif("CHATFLOW_TEST_SLURM" not in os.environ, reason="set CHATFLOW_TEST_SLURM=1, as root"),
    pytest.mark.skipif(bool(MISSING), reason=f"not on PATH: {', '.join(MISSING)}"),
]
SAVE_SECONDS = 600
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=30
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=16 RealMemory=64000
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=16 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE
"""
CODE = """
import os, time
from pathlib import Path
from chatflow.roles.policy import Policy

HERE = Path(__file__).parent

def note(who):
    if node := os.environ.get("SLURMD_NODENAME"):
        place = node if "SLURM_STEP_ID" in os.environ else "batch"
        with (HERE / "places").open("a") as file:
            print(who, place, file=file)

class Located(Policy):
    def setup(self):
        note(self.name)
        super().setup()

def gate(completions):
    "Holds the second step of the first start, until the test lets it go."
    note("reward")
    while (HERE / "run/metrics.jsonl").exists() and (HERE / "run/metrics.jsonl").stat().st_size:
        if (HERE / "go").exists():
            break
        (HERE / "waiting").touch()
        time.sleep(0.2)
    return [0.0] * len(completions)
"""


def until(condition, seconds=900):
    Retrying(retry=retry_if_not_result(bool), stop=stop_after_delay(seconds), wait=wait_fixed(1))(condition)


@pytest.fixture
def logs(monkeypatch):
    """Where the job's Ray nodes have their temporary folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


@pytest.fixture
def slurm(logs):
    """Gives a function that runs one of Slurm's commands."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        folder.chmod(0o755)
        host, ports = socket.gethostname().partition(".")[0], [reserved_port() for _ in range(3)]
        (folder / "slurm.conf").write_text(SETTINGS.format(host=host, ports=ports, folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

        def command(*arguments, check=True, **options):
            done = subprocess.run(arguments, env=env, capture_output=True, text=True, **options)
            assert not (check and done.returncode), done.stderr
            return done.stdout

        def end(daemon):
            for process in [*daemon.children(recursive=True), daemon]:
                with suppress(psutil.Error):
                    process.kill()
            daemon.wait()

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        for daemon in (munged, ["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in ("first", "second"))):
            stack.callback(end, psutil.Popen(daemon, env=env, cwd=folder))
            until((folder / "munge.socket").exists, 30)
        until(lambda: command("sinfo", "--noheader", "--format=%D %t", check=False).strip() == "2 idle", 120)
        try:
            yield command
        finally:
            command("scancel", "--user=root")
            until(lambda: not command("squeue", "--noheader"), 120)


def test_a_job_saves_at_its_time_limit_and_is_requeued_to_the_undisturbed_result(logs, slurm, shelf, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    models = {
        "actor": {"role": "code.py:Located", "pool": "small"},
        "ref": {"role": "code.py:Located", "pool": "large"},
        "reward": {"functions": [shelf.letters, "code.py:gate"]},
    }
    settings = {"steps": 4, "pools": {"small": {"devices": 1}, "large": {"devices": 2}}, "checkpoint": {"every": 100}}
    settings["faults"] = {"hang_seconds": 900, "placement_seconds": 900}
    config = saved(tmp_path, shelf.grpo(run := tmp_path / "run", models=models, **settings))
    cf.run(config, overrides=[f"output_dir={tmp_path}/local"], local=True)
    script, _ = sbatch_script(Path(config), nodes=2, cpu=True, time="1:00:00", save_seconds=SAVE_SECONDS)
    job = slurm("sbatch", "--parsable", input=script, cwd=tmp_path).strip()
    log = tmp_path / f"slurm-{job}.out"

    def field(name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]

    def wait_for(condition):
        until(lambda: condition() or field("JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
        assert condition(), log.read_text()

    # The limit is moved to just ahead of the signal's time, so Slurm itself sends it.
    wait_for((tmp_path / "waiting").exists)
    hours, minutes, _ = map(int, field("RunTime").split(":"))
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={60 * hours + minutes + SAVE_SECONDS // 60}")
    wait_for(lambda: "Stopping after a checkpoint" in log.read_text())
    (tmp_path / "go").touch()
    wait_for(lambda: field("Restarts") == "1" and field("JobState") == "PENDING")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    (checkpoint,) = os.listdir(run / "checkpoints")
    wait_for(lambda: field("JobState") == "COMPLETED")

    assert f"Resuming after step {checkpoint.removeprefix('step-')}" in log.read_text() and field("Restarts") == "1"
    assert [row["step"] for row in metrics(run)] == [1, 2, 3, 4]
    assert_same_run(run, tmp_path / "local", shelf.lm)
    assert set((tmp_path / "places").read_text().splitlines()) == {"ref first", "actor second", "reward batch"}
    left = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            left += [process.cmdline()] * (process.environ().get("SLURM_SUBMIT_DIR") == str(tmp_path))
    assert not left and not list(logs.iterdir())
