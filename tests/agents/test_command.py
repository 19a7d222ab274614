import asyncio
import datetime
import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import chatflow as cf
from chatflow.agents.chat import Endpoint
from chatflow.agents.command import CommandFailed
from chatflow.config.source import import_file
from chatflow.job import code_records
from chatflow.job.live_code import describe
from tests.waiting import wait_until

ENDPOINT = Endpoint("http://127.0.0.1:9/v1", "http://127.0.0.1:9", "made-up-key")
# Each process notes its pid. One has a session of its own and no parent, and all hold the pipes and ignore SIGTERM.
FAMILY = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.alarm(60)
def note():
    open(f"pid-{os.getpid()}", "w").close()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        note()
        time.sleep(60)
    os._exit(0)
if os.fork() == 0:
    note()
    time.sleep(60)
    os._exit(0)
note()
while len(os.listdir()) < 3:
    time.sleep(0.01)
"""


def python(code, **options):
    return cf.Command(["python", "-S", "-c", code], **options)


def play(command, row=None):
    return asyncio.run(pickle.loads(pickle.dumps(command))(row or {}, ENDPOINT))


def noted(folder):
    return [int(path.name.removeprefix("pid-")) for path in folder.glob("pid-*")]


def alive(folder):
    assert len(noted(folder)) == 3
    return [pid for pid in noted(folder) if psutil.pid_exists(pid)]


@pytest.mark.parametrize(
    ("output", "reward"),
    [("0.5", 0.5), ("1\nlog\n -2e-1 \r\n\n", -0.2), ("10%\r1", 1), ("null\n", None), ("None", None), ("nan", None)],
)
def test_the_last_line_is_the_reward(output, reward):
    assert play(cf.Command(["printf", "%s", output])) == reward


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 1; echo done", "printed 'done' last"),
        ("echo inf", "printed 'inf' last"),
        (r"printf '\377'", "its last line must be the reward"),
        ("true", "printed nothing"),
        ("echo 1; exit 3", "exited with status 3"),
        ("echo 1; kill -KILL $$", "was killed by SIGKILL"),
    ],
)
def test_a_failure_says_what_happened_and_quotes_standard_error(script, message):
    with pytest.raises(CommandFailed, match=message) as caught:
        play(cf.Command(["sh", "-c", f"echo trouble with $OPENAI_API_KEY >&2; {script}"]))
    assert str(caught.value).endswith("trouble with <the episode's key>")


def test_the_row_arrives_as_strict_json(tmp_path):
    row = {"text": "é\ud800\n" * 300_000, "when": datetime.date(2024, 1, 2), "raw": b"\xff\xfe"}
    row |= {"numbers": np.array([1.5, np.nan]), "set": {2, 1}, "nested": {1: (np.int64(2), True)}}
    assert play(cf.Command(["sh", "-c", "cat > row; echo 1"], cwd=tmp_path), row) == 1
    plain = {"when": "2024-01-02", "raw": "//4=", "numbers": [1.5, None], "set": [1, 2], "nested": {"1": [2, True]}}
    assert json.loads((tmp_path / "row").read_text()) == row | plain
    assert play(cf.Command("echo 2"), row) == 2  # which never reads it


def test_the_endpoint_replaces_the_providers_and_the_rank_is_hidden(tmp_path, monkeypatch):
    hidden = ["ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID", "AZURE_OPENAI_ENDPOINT", "RANK", "LOCAL_RANK", "MASTER_PORT"]
    for name in [*hidden, "OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OPENAI_MODEL", "NO_PROXY"]:
        monkeypatch.setenv(name, "planted")
    monkeypatch.delenv("no_proxy", raising=False)
    code = "import os; open('env', 'w').write(repr(dict(os.environ))); print(1)"
    play(python(code, cwd=tmp_path, env={"MINE": "yes"}))
    seen = eval((tmp_path / "env").read_text())
    assert not seen.keys() & hidden
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"] == ENDPOINT.api_key
    assert (seen["OPENAI_BASE_URL"], seen["ANTHROPIC_BASE_URL"]) == (ENDPOINT.base_url, ENDPOINT.anthropic_base_url)
    assert seen["no_proxy"] == seen["NO_PROXY"] == "planted,localhost,127.0.0.1"
    assert (seen["OPENAI_MODEL"], seen["MINE"]) == ("planted", "yes")


def test_output_is_bounded_in_memory():
    command = cf.Command(["sh", "-c", "head -c 30000000 /dev/zero | tee /dev/stderr; echo; echo 1"])
    tracemalloc.start()
    try:
        assert play(command) == 1
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_children_end_with_the_command(tmp_path):
    assert play(python(FAMILY + "print(1)", cwd=tmp_path)) == 1
    assert not alive(tmp_path)


@pytest.mark.parametrize("ending", ["time.sleep(60)", "while True: pass", "os.close(1); os.close(2); time.sleep(60)"])
def test_a_cancellation_returns_once_the_processes_are_gone(tmp_path, ending):
    async def cancel():
        task = asyncio.create_task(python(FAMILY + ending, cwd=tmp_path)({}, ENDPOINT))
        while len(noted(tmp_path)) < 3 and not task.done():
            await asyncio.sleep(0.01)
        while task.cancel():  # again and again
            await asyncio.sleep(0)
        assert task.cancelled() and not alive(tmp_path)

    asyncio.run(cancel())


def test_a_killed_worker_leaves_no_process(tmp_path):
    code = "import asyncio, pickle, sys; c, e = pickle.load(sys.stdin.buffer); asyncio.run(c({}, e))"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as worker:
        worker.stdin.write(pickle.dumps((python(FAMILY + "time.sleep(60)", cwd=tmp_path), ENDPOINT)))
        worker.stdin.close()
        wait_until(lambda: len(noted(tmp_path)) == 3)
        for process in [*psutil.Process(worker.pid).children(), worker]:  # a Ray worker kills its children
            process.kill()
    wait_until(lambda: not alive(tmp_path), 20)


def flow_file(folder, command):
    folder.mkdir(parents=True)
    (folder / "flow.py").write_text(f"import chatflow as cf\ndef make(): return cf.Command({command})")
    return folder / "flow.py"


@pytest.mark.parametrize("command", ["['python', 'agent.py']", "'python -m agent'", "['sh', '-c', '. ./agent.sh']"])
def test_a_relative_path_is_beside_the_flow_or_else_in_the_working_directory(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    make = import_file(flow_file(tmp_path / "flows", command)).make
    for reward, folder in enumerate([tmp_path, tmp_path / "flows"]):
        (folder / "agent.py").write_text(f"print({reward})")
        (folder / "agent.sh").write_text(f"echo {reward}")
        assert play(make()) == reward


@pytest.mark.parametrize("command", ["['python', 'agent.py']", "['python', __file__.replace('flow.py', 'agent.py')]"])
def test_a_worker_uses_its_own_copy_of_a_ray_jobs_directory(tmp_path, monkeypatch, command):
    head, node = (tmp_path / name / "working_dir_files/package" for name in ("head", "node"))
    flow = flow_file(head / "flows", command)
    (head / "flows/agent.py").write_text("print(1)")
    monkeypatch.chdir(head)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    made = import_file(flow).make()
    shutil.move(tmp_path / "head", tmp_path / "node")
    monkeypatch.chdir(node)
    assert play(made) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["no-such-program"], "no program no-such-program on the PATH"),
        (["python", "-u", "absent.py"], "no file absent.py in "),
        (["./absent"], "no file ./absent in "),
        (["./text"], "not executable"),
        (["text"], r"write \./text"),
        ([], "takes a program"),
        ([None], "takes a program"),
        ("echo 1 | cat", "starts no shell"),
    ],
)
def test_a_command_that_cannot_start_is_refused_when_it_is_made(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("")
    with pytest.raises(cf.Refused, match=message):
        cf.Command(args)


def test_a_program_that_the_worker_lacks_fails_the_episode(tmp_path):
    (program := tmp_path / "program").touch(0o755)
    command = cf.Command([program])
    os.remove(program)
    with pytest.raises(CommandFailed, match=r"cannot start .*program: No such file"):
        play(command)


@pytest.mark.parametrize("words", ["python agent.py", "python -m agent", "sh -c 'python agent.py'"])
def test_a_resume_notices_an_edited_script(tmp_path, words):
    def record(source):
        (tmp_path / "agent.py").write_text(source)
        node = SimpleNamespace(name="actor.generate", kwargs={"agent": cf.Command(words, cwd=tmp_path)})
        job = SimpleNamespace(config=SimpleNamespace(compute_flow="flow.py:flow"), roles=())
        job.graph = SimpleNamespace(nodes={node.name: node})
        return {key: describe(value) for key, value, _ in code_records._named_code(job)}

    assert record("print(1)") == record("print(1)  # a comment") != record("print(2)")
