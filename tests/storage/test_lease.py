import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from chatflow.records.errors import Refused, RunFailed
from chatflow.storage.folder import Folder
from chatflow.storage.lease import LEASE_FILE, lease

# Holds a folder, and checks its lease when told to. With "mid-beat" it freezes between a read and a write.
HOLDER = """
import os, signal, sys
from chatflow.storage.folder import Folder
from chatflow.storage.lease import lease

def freeze_then_write(*args):
    del run.write
    os.kill(os.getpid(), signal.SIGSTOP)
    run.write(*args)

run = Folder(sys.argv[1])
with lease(run, float(sys.argv[2])) as held:
    print("held", flush=True)
    if input() == "mid-beat":
        run.write = freeze_then_write
        input()
    held.check()
"""


@contextmanager
def other_job(folder, lease):
    command = [sys.executable, "-c", HOLDER, str(folder), str(lease)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, bufsize=1) as job:
        try:
            assert job.stdout.readline() == "held\n"
            yield job
        finally:
            job.kill()


def test_a_second_job_is_refused_until_the_first_lets_go(any_folder):
    with lease(any_folder, 3) as held:
        assert any_folder.names() == [LEASE_FILE]
        with pytest.raises(Refused, match=f"in use by process {os.getpid()} on "), lease(any_folder, 3):
            pass
        held.check()
    assert any_folder.names() == []
    with lease(any_folder, 3) as held:
        held.check()


def test_a_killed_job_on_this_host_is_succeeded_without_waiting_for_its_lease(folder, caplog):
    with other_job(folder, lease=15) as job:
        job.kill()
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)  # dead, and not yet reaped
        with lease(folder, 1) as held:
            held.check()
    assert "silent" not in caplog.text


@pytest.mark.parametrize("since", ["1970-01-01", "2999-01-01"])
def test_a_silent_lease_from_another_host_expires_whatever_its_clock_said(folder, since, caplog):
    holder = {"id": "x", "host": "far", "pid": 2**22 + 1, "pid_space": "far", "since": since}
    folder.write(LEASE_FILE, json.dumps({**holder, "lease_seconds": 0.3}).encode())
    with lease(folder, 0.6) as held:
        held.check()
    assert "on far" in caplog.text and "silent" in caplog.text


@pytest.mark.parametrize("fields", [None, {"lease_seconds": "x"}, {"lease_seconds": 1e99}, {"pid": []}, {"id": {}}])
def test_a_damaged_lease_is_named_and_expires(tmp_path, caplog, fields):
    with lease(Folder(tmp_path), 0.2):
        whole = json.loads((tmp_path / LEASE_FILE).read_text())
    (tmp_path / LEASE_FILE).write_text(json.dumps(whole | fields) if fields else "")
    with lease(Folder(tmp_path), 0.2):
        assert json.loads((tmp_path / LEASE_FILE).read_text())["pid"] == os.getpid()
    assert f"{LEASE_FILE} is damaged" in caplog.text


def test_a_holder_mends_its_damaged_lease(tmp_path):
    with lease(Folder(tmp_path), 3000) as held:
        (tmp_path / LEASE_FILE).write_text("{")
        held._renew()
        held.check()
        assert json.loads((tmp_path / LEASE_FILE).read_text())["pid"] == os.getpid()


@pytest.mark.parametrize("moment", ["between beats", "mid-beat"])
def test_a_job_that_was_frozen_finds_its_lease_lost_and_leaves_the_successor_alone(folder, moment):
    with other_job(folder, lease=1) as job:
        if moment == "mid-beat":
            job.stdin.write("mid-beat\n")
        else:
            job.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, job.pid, os.WSTOPPED)
        with lease(folder, 0.5) as held:
            job.send_signal(signal.SIGCONT)
            _, errors = job.communicate("check\n", timeout=30)
            assert f"lost its lease on {folder}: process {os.getpid()} on " in errors
            held.check()
            assert json.loads(folder.read(LEASE_FILE))["pid"] == os.getpid()


def test_a_frozen_job_that_nobody_succeeded_carries_on(tmp_path):
    with other_job(Folder(tmp_path), lease=0.2) as job:
        job.send_signal(signal.SIGSTOP)
        time.sleep(0.4)
        job.send_signal(signal.SIGCONT)
        job.communicate("check\n", timeout=30)
        assert job.returncode == 0


def test_one_of_several_jobs_that_start_together_wins(any_folder):
    start = threading.Barrier(4)

    def wins(stack):
        start.wait()
        try:
            return bool(stack.enter_context(lease(any_folder, 3)))
        except Refused:
            return False

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(wins, [stack] * 4)) == 1


def test_a_check_does_no_io_while_the_lease_is_fresh(tmp_path, monkeypatch):
    with lease(Folder(tmp_path), 3000) as held, monkeypatch.context() as patch:
        patch.setattr(Folder, "open", lambda *_: pytest.fail("read the lease"))
        held.check()
    with pytest.raises(RunFailed, match="released"):
        held.check()


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match="output_dir: cannot write"), lease(Folder(tmp_path / "file/run")):
        pass
