"""Reward functions in a pool of processes, against the same functions in this process."""

import os
import random
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing, suppress
from math import nan

import psutil
import pytest

import chatflow as cf
from chatflow.config.schema import ModelConfig
from chatflow.flow.call import Call, running
from chatflow.records.errors import Refused, RunFailed
from chatflow.rewards.functions import RewardFunctions
from scripts.harness.runs import metrics
from tests.rewards.rows import ROWS, same, sampled
from tests.waiting import wait_until

# Starts a process that leaves its session and its parent, and notes that one's pid and its own in the file $PIDS.
SPAWN = """
def spawn():
    subprocess.run(["sh", "-c", f"echo {os.getpid()} >> $PIDS; sleep 600 & echo $! >> $PIDS"], start_new_session=True)
"""


@pytest.fixture
def rewards(tmp_path):
    def rewards(code, function=None, **settings):
        file = tmp_path / "rewards.py"
        file.write_text("import asyncio, os, random, re, subprocess, sys, time\n" + SPAWN + textwrap.dedent(code))
        entry = {"function": function or f"{file}:f", "processes": 1} | settings
        config = ModelConfig(role="reward", functions=[entry], env={"PIDS": str(tmp_path / "pids")})
        return opened.enter_context(closing(RewardFunctions(config, "models.reward")))

    with ExitStack() as opened:
        yield rewards


def noted(tmp_path):
    return [int(pid) for pid in (tmp_path / "pids").read_text().split()]


def alive(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.mark.parametrize(
    "code",
    [
        """
        def f(completions, answer, scale, trainer_state, log_metric):
            log_metric("step", trainer_state.global_step)
            return [scale * (c == a) if c != "bb" else None for c, a in zip(completions, answer)]
        """,
        """
        loops = set()
        async def f(solution_str, ground_truth, scale):
            loops.add(asyncio.get_running_loop())
            return {"score": scale * (solution_str == ground_truth), "loops": len(loops)}
        """,
        """
        def f(queries, prompts, labels, scale):
            return {"rewards": [scale * len(q) for q in queries], "extra_logs": {"label": [*map(len, labels)]}}
        """,
    ],
)
def test_each_signature_scores_as_in_this_process(rewards, code):
    settings = {"params": {"scale": 2}, "batch_size": 2, "weight": 3}
    pooled, plain = (rewards(code, processes=count, **settings).score(ROWS, step=5) for count in (2, None))
    assert repr(pooled) == repr(plain) and pooled.total[0] >= 6 and pooled.extras


def test_a_timeout_kills_the_call_with_its_descendants_and_a_slow_start_is_no_timeout(rewards, tmp_path):
    code = """
    if "PIDS" in os.environ:  # only in the pool
        time.sleep(1.2)
    def f(solution_str):
        if solution_str == "ccc":
            spawn()
            re.match(r"(a+)+$", "a" * 99 + "b")
        return 1
    """
    scores = rewards(code, timeout=1, on_error="unscored").score(ROWS)
    assert scores.total == same([1, 1, nan]) and scores.failures[0].endswith("(completion 'ccc'): it took over 1 s")
    assert len(noted(tmp_path)) == 2 and not alive(noted(tmp_path))


def test_a_crash_or_an_exception_fails_only_its_row(rewards, capfd):
    code = """
    def f(completions):
        print("scoring", *completions)
        if completions == ["bb"]:
            os.kill(os.getpid(), 11)
        if completions == ["dddd"]:
            os._exit(3)
        return [1 / (len(c) - 3) for c in completions]
    """
    scores = rewards(code, on_error="unscored").score([*ROWS, sampled(9, "dddd"), sampled(4, "bb")])
    assert scores.total == same([-0.5, -1, nan, nan, nan])
    raised, exited, crashed = scores.failures
    assert "(completion 'ccc'):\nTraceback" in raised and "ZeroDivisionError" in raised and "chatflow/" not in raised
    assert exited.endswith("it ended its process with status 3") and crashed.endswith("it lost its process to SIGSEGV")
    printed = capfd.readouterr()
    assert "scoring dddd" in printed.out and 'rewards.py", line' in printed.err


def test_a_retry_gets_a_new_process_which_must_load_the_same_code(rewards, tmp_path):
    code = """
    def f(solution_str):
        if solution_str == "bb" or not os.path.exists(os.environ["PIDS"]):
            spawn()
            os._exit(1)
        return 1
    """
    functions = rewards(code, retries=1, on_error="unscored")
    assert functions.score(ROWS[:1]).total == [1] and not alive(noted(tmp_path))
    (tmp_path / "rewards.py").write_text("def f(solution_str): return 2")
    with pytest.raises(RunFailed, match=r"rewards\.py has changed during the run"):
        functions.score(ROWS[1:2])


def test_a_function_that_a_process_cannot_load_ends_the_run(rewards):
    functions = rewards("assert 'PIDS' not in os.environ\ndef f(solution_str): ...", on_error="unscored")
    with pytest.raises(RunFailed, match=r"(?s)functions.0: a process of its pool cannot load .*AssertionError"):
        functions.score(ROWS)


def test_processes_work_at_once_import_little_and_draw_the_same_numbers_on_any_pool(rewards, tmp_path, monkeypatch):
    code = """
    def f(solution_str, count):
        assert not {"torch", "numpy", "ray", "pydantic"} & set(sys.modules)
        os.makedirs(f"{os.environ['PIDS']}{count}/{os.getpid()}", exist_ok=True)
        while len(os.listdir(f"{os.environ['PIDS']}{count}")) < count:
            time.sleep(0.01)
        return random.random()
    """
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "rewards", raising=False)
    drawn = []
    for count in (1, 2):
        random.seed(7)
        drawn.append(rewards(code, "rewards:f", processes=count, params={"count": count}, timeout=60).score(ROWS).total)
    del sys.modules["rewards"]
    assert drawn[0] == drawn[1] and len(set(drawn[0])) == 3


@pytest.mark.needs("math_verify")
def test_math_verify_keeps_its_own_time_limit_and_a_function_can_log(rewards):
    code = """
    import chatflow as cf
    async def f(solution_str, ground_truth):
        assert "math_verify" in sys.modules  # so that importing it takes none of the timeout
        from math_verify import parse, verify
        cf.log("seen", 1, reduce="sum")
        return verify(parse(ground_truth), parse(solution_str), timeout_seconds=1)
    """
    rows = [sampled(0, rf"\boxed{{{answer}}}", answer="1/2") for answer in (r"\frac12", "9^{9^{9^9}}", "2")]
    with running(call := Call("score", 1)):
        assert rewards(code, timeout=60).score(rows).total == [1, 0, 0]
    assert call.metrics["seen"].value == 3
    assert rewards("", "math").score(rows[::2]).total == [1, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": "http://127.0.0.1:9/a"}, "processes: a server runs its own code"),
        ({"params": {"scale": lambda: 1}}, "params cannot be sent"),
    ],
)
def test_what_cannot_run_in_a_pool_is_refused(rewards, settings, message):
    with pytest.raises(Refused, match=message):
        rewards("def f(solution_str, scale): ...", **settings)


def test_processes_that_would_stay_idle_get_a_warning(rewards):
    assert "set batch_size too" in rewards("def f(completions): ...", processes=2).warnings[0]
    assert "so 2 run at once" in rewards("def f(solution_str): ...", processes=2, concurrency=8).warnings[0]


@pytest.mark.parametrize("with_children", [False, True])
def test_nothing_outlives_a_script_without_a_main_guard_that_is_killed(rewards, tmp_path, with_children):
    """An exiting Ray worker kills its children too."""
    rewards("def f(solution_str):\n    spawn()\n    while True: pass")
    (tmp_path / "pids").touch()
    (tmp_path / "script.py").write_text(
        "from chatflow.rewards.pool import ProcessPool, Request, Setup\n"
        "pool = ProcessPool(Setup('rewards.py:f', {}, ''), {'PIDS': 'pids'}, None)\n"
        "pool.call(Request({'solution_str': ['']}, 1, 0, 0))"
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as script:
        try:
            wait_until(lambda: len(noted(tmp_path)) == 2, seconds=60)
            descendants = [each.pid for each in psutil.Process(script.pid).children(recursive=True)]
            for child in psutil.Process(script.pid).children() if with_children else ():
                os.kill(script.pid, signal.SIGSTOP)
                child.kill()
        finally:
            script.kill()
    assert set(noted(tmp_path)) < set(descendants)
    wait_until(lambda: not alive(descendants), seconds=60)


def test_a_run_resumes_with_a_pool_to_the_same_rewards_and_leaves_no_process(shelf, tmp_path):
    before = set(psutil.Process().children())
    cf.run(shelf.grpo(tmp_path / "plain"), local=True)
    cf.run(shelf.grpo(tmp_path / "pooled", steps=1), local=True)
    pooled = {"reward": {"functions": [{"function": shelf.letters, "processes": 2, "batch_size": 3}]}}
    cf.run(shelf.grpo(tmp_path / "pooled", models=pooled), local=True)
    assert set(psutil.Process().children()) <= before
    ours, theirs = (
        [(row["reward"], row["actor/loss"]) for row in metrics(tmp_path / run)] for run in ("pooled", "plain")
    )
    assert ours == theirs and len(ours) == 2
