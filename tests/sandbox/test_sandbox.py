"""Every mishap here is bounded, so that a guard which is broken fails its test and does no harm."""

import os
import pickle
import site
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import chatflow as cf
from chatflow.sandbox import bubblewrap
from tests.waiting import wait_until

SPIN = "import time\nwhile time.process_time() < 20: pass"
FORKS = """
import os, time
made = 0
try:
    for _ in range(40):
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
        made += 1
except BlockingIOError:
    print(made)
else:
    time.sleep(20)
"""


def marked(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]


def sleeper():
    """An argument by which one `sleep` can be told from all others."""
    return f"60.{uuid.uuid4().int % 10**9}"


def test_it_runs_python_with_input_files_and_installed_packages():
    code = "import helper, psutil; print(helper.x, open('data/a').read(), open('/dev/stdin').read()); exit(3)"
    sandbox = pickle.loads(pickle.dumps(cf.Sandbox()))
    result = sandbox.run(code, stdin="é", files={"helper.py": "x = 1", "data/a": b"a"})
    assert (result.stdout, result.stderr, result.exit_code, result.limit, result.ok) == ("1 a é\n", "", 3, None, False)


def test_it_has_a_user_and_the_packages_of_pip_install_user(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    (tmp_path / "mine.py").write_text("x = 1")
    monkeypatch.setattr(site, "ENABLE_USER_SITE", True)
    monkeypatch.setattr(site, "USER_SITE", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "_installed_software", bubblewrap._installed_software.__wrapped__)
    assert cf.Sandbox().run("import getpass, mine; print(getpass.getuser(), mine.x)").stdout == "sandbox 1\n"


def test_it_runs_a_command_and_keeps_nothing_between_runs():
    sandbox = cf.Sandbox()
    first = sandbox.run(["sh", "-c", "echo a > kept; echo b > /tmp/kept; cat kept /tmp/kept > /dev/stderr"])
    assert first.ok and first.stderr == "a\nb\n"
    assert not sandbox.run(["sh", "-c", "test -e kept || test -e /tmp/kept"]).ok
    assert sandbox.run(["no-such-program"]).exit_code == 127


def test_ordinary_threads_and_processes_work():
    code = """
import multiprocessing, subprocess, threading
def square(x): return x * x
with multiprocessing.Pool(2) as pool: print(pool.map(square, [2, 3]), flush=True)
subprocess.run(["python", "-S", "-c", "print(1)"])
threading.Timer(0.05, print, ["late"]).start()
"""
    assert cf.Sandbox().run(code).stdout == "[4, 9]\n1\nlate\n"


@pytest.mark.parametrize(
    "code",
    [SPIN, "import time; time.sleep(20)", f"import os\nif os.fork(): os.wait()\n{SPIN}"],
    ids=["spins", "sleeps", "waits for a child that spins"],
)
def test_an_endless_program_ends_at_the_time_limit(code):
    result = cf.Sandbox(timeout=0.2).run(code)
    assert result.limit == "time" and not result.ok


def test_a_wait_for_a_processor_does_not_count_as_time():
    """Eight programs share one core, so by the clock each takes twice its limit."""

    def run(_):
        os.sched_setaffinity(threading.get_native_id(), [min(os.sched_getaffinity(0))])
        return cf.Sandbox(timeout=0.6).run("import time\nwhile time.process_time() < 0.15: pass")

    with ThreadPoolExecutor(8) as threads:
        assert all(result.ok for result in threads.map(run, range(8)))


def test_memory_is_limited_in_one_process_and_over_all():
    sandbox = cf.Sandbox(memory_mb=64)
    assert "MemoryError" in sandbox.run("x = b'x' * 200_000_000").stderr
    assert sandbox.run("import os, time; os.fork(); os.fork(); x = b'x' * 30_000_000; time.sleep(5)").limit == "memory"
    shared = "import mmap, time\nm = mmap.mmap(-1, 10**8)\nfor i in range(0, len(m), 4096): m[i] = 1\ntime.sleep(5)"
    assert sandbox.run(shared).limit == "memory"
    assert sandbox.run("import os, time; x = b'x' * 30_000_000; os.fork(); os.fork(); time.sleep(0.1)").ok


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(stream):
    result = cf.Sandbox(output_bytes=1000).run(f"import sys\nfor _ in range(5000): sys.{stream}.write('x' * 1000)")
    assert result.limit == "output" and not result.ok and getattr(result, stream) == "x" * 1000


def test_processes_are_limited_for_root_too_and_for_each_sandbox_alone():
    if not bubblewrap.counts_own_processes():
        pytest.skip("needs Linux 5.14")
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(cf.Sandbox(processes=8).run, [FORKS + "time.sleep(0.2)"] * 2)
    assert [result.stdout for result in results] == ["7\n", "7\n"]


def test_processes_are_limited_on_an_old_kernel(monkeypatch):
    monkeypatch.setattr(bubblewrap, "counts_own_processes", lambda: False)
    assert cf.Sandbox(processes=8).run(FORKS).limit == "processes"


@pytest.mark.parametrize("has_size_option", [True, False])
@pytest.mark.parametrize("folder", [".", "/tmp", "/dev/shm"])
def test_the_size_of_files_is_limited(monkeypatch, folder, has_size_option):
    if not has_size_option:
        monkeypatch.setattr(bubblewrap, "_has_size_option", lambda _: False)
    code = f"import time\nfor i in range(20):\n with open(f'{folder}/{{i}}', 'wb') as f: f.write(bytes(500_000))"
    result = cf.Sandbox(disk_mb=1).run(code + "\ntime.sleep(5)")
    assert result.limit == "files" or "No space left" in result.stderr


def test_given_files_that_do_not_fit_are_not_the_codes_failure():
    with pytest.raises(cf.SandboxFailed, match=r"2 MB, so raise the sandbox's disk_mb"):
        cf.Sandbox(disk_mb=1).run("pass", files={"data": bytes(2**21)})


def test_the_number_of_files_is_limited():
    code = "import os, time\nfor i in range(12_000): os.mkdir(str(i))\ntime.sleep(5)"
    assert cf.Sandbox().run(code).limit == "files"


def test_it_sees_no_file_or_variable_of_the_user_and_writes_nothing_outside(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    (planted := tmp_path / "planted").write_text("planted text")
    planted.chmod(0o666)
    monkeypatch.setenv("PLANTED", "planted value")
    monkeypatch.chdir(tmp_path)
    sandbox = cf.Sandbox()
    for path in (str(planted), "planted"):
        assert "FileNotFoundError" in sandbox.run(f"open({path!r})").stderr
    shown = sandbox.run("import os; print(os.environ, open('/proc/self/environ').read())")
    assert shown.ok and "planted" not in shown.stdout
    assert sandbox.run(f"import os; os.makedirs({str(tmp_path)!r}); open({str(planted)!r}, 'w')").limit is None
    reader = cf.Sandbox(readable=[tmp_path])
    assert reader.run(f"print(open({str(planted)!r}).read())").stdout == "planted text\n"
    assert "Read-only file system" in reader.run(f"open({str(planted)!r}, 'w')").stderr
    assert list(tmp_path.iterdir()) == [planted] and planted.read_text() == "planted text"


def test_it_has_no_privilege_and_only_its_own_folders_are_writable():
    code = """
import os, sys
print([line.split()[1] for line in open("/proc/self/status") if line.startswith(("CapPrm", "CapEff", "NoNewPrivs"))])
paths = filter(os.path.exists, ("/", "/dev", "/usr/bin", *sys.path))
print([path for path in paths if not os.statvfs(path).f_flag & os.ST_RDONLY])
print(sorted(os.listdir("/proc/self/fd")))
"""
    lines = cf.Sandbox().run(code).stdout.splitlines()
    assert lines == [str(["0" * 16, "0" * 16, "1"]), "['/sandbox']", "['0', '1', '2', '3']"]


def test_it_cannot_reach_a_server_on_the_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = cf.Sandbox().run(f"import socket; socket.create_connection({server.getsockname()}, 2)")
        assert "ConnectionRefusedError" in result.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("ending", ["", "import time; time.sleep(20)", "print('x' * 10_000)"])
def test_no_process_outlives_a_run(ending):
    code = f"import subprocess; subprocess.Popen(['sleep', '{(mark := sleeper())}'], start_new_session=True); print(1)"
    assert cf.Sandbox(timeout=0.3, output_bytes=1000).run(f"{code}\nimport sys; sys.stdout.flush()\n{ending}").stdout
    assert not marked(mark)


def test_no_process_outlives_a_killed_worker():
    code = f"import chatflow as cf; cf.Sandbox(timeout=60).run(['sleep', '{(mark := sleeper())}'])"
    with subprocess.Popen([sys.executable, "-c", code]) as worker:
        wait_until(lambda: marked(mark))
        worker.kill()
    wait_until(lambda: not marked(mark), 20)


def test_signalling_its_parent_is_the_codes_failure_and_not_the_sandboxs():
    result = cf.Sandbox().run("import os\nfor s in (2, 15, 19, 9): os.kill(os.getppid(), s)\nos.kill(os.getpid(), 9)")
    assert (result.exit_code, result.limit) == (-9, None)


def test_a_sandbox_that_is_killed_from_outside_has_failed():
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(cf.Sandbox(timeout=60).run, ["sleep", mark := sleeper()])
        wait_until(lambda: marked(mark))
        marked(mark)[0].parent().kill()
        with pytest.raises(cf.SandboxFailed, match="its supervisor died"):
            running.result()


def test_without_isolation_it_refuses_and_runs_nothing(tmp_path, monkeypatch):
    made_before = cf.Sandbox()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(cf.Refused, match=r"(?s)bwrap is not on the PATH.*apt-get install bubblewrap"):
        cf.Sandbox()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(cf.Refused, match=r"(?s)No permissions to create.*Docker.*Kubernetes"):
        cf.Sandbox()
    with pytest.raises(cf.SandboxFailed, match="No permissions"):
        made_before.run(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "settings",
    [{"timeout": 0}, {"timeout": "5"}, {"memory_mb": 1}, {"processes": 1.5}]
    + [{"readable": path} for path in ("/no/such", "/tmp/", "/")],
)
def test_a_bad_setting_is_refused(settings):
    with pytest.raises(cf.Refused, match=next(iter(settings))):
        cf.Sandbox(**settings)


def test_the_tool_returns_what_a_model_needs():
    tool = cf.Sandbox(timeout=0.3)
    assert tool("x = 6\nprint('a')\nx * 7") == "a\n42"
    assert tool("x = 1") == "[The program printed nothing.]"
    assert tool("print('before')\n" + SPIN) == "before\n[The program exceeded the limit on time (0.3 s).]"
    failed = tool("1 / 0")
    assert failed.startswith('Traceback (most recent call last):\n  File "/sandbox/main.py", line 1')
    assert failed.endswith("ZeroDivisionError: division by zero\n[The program exited with status 1.]")
    assert "SyntaxError" in tool("def (")
    assert "[40,000 characters are left out.]" in tool("print('x' * 50_000)")
