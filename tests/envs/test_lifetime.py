"""An environment keeps one thread, and is closed once however its episode ends."""

import asyncio
import json
import sqlite3
import threading
from functools import partial

import pytest

import chatflow as cf
from chatflow import losses, ops
from tests.engines import prompts
from tests.envs.playing import call, play
from tests.envs.test_episodes import scripted

END = "Done.<|im_end|>"


def test_a_sqlite_connection_is_made_used_and_closed_on_one_thread_that_then_ends(shelf):
    threads = []

    class Database(cf.Env):
        def __init__(self):
            self.db, self.tools = sqlite3.connect(":memory:"), [self.query]

        def start(self, row):
            self.db.execute("create table t as select ? as x", [row["sample_index"]])

        def query(self):
            """Reads."""
            return self.db.execute("select x from t").fetchone()[0]

        def step(self, text):
            return None, self.query()

        def close(self):
            self.db.close()
            threads.append(threading.current_thread())

    driven = scripted(shelf.lm, json.dumps({"name": "query", "arguments": {}}), "a", concurrency=2)
    seqs = driven.call(1, "generate", prompts("a"), 12, env=Database)
    assert [each[1]["content"] for each in seqs["env_transcript"]] == [str(index) for index in range(12)]
    assert seqs["env_reward"] == tuple(range(12)) and len(set(threads)) == 12
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("is_async", [False, True])
def test_close_is_called_once_at_every_ending_and_its_failure_keeps_the_reward(shelf, is_async, caplog):
    endings, closed = ["stop", "start", "step", "max_turns", "timeout", "close"], []

    class Ending(cf.Env):
        def start(self, row):
            self.ending = endings[row["sample_index"]]
            assert self.ending != "start"

        async def step(self, text):
            assert self.ending != "step"
            await asyncio.sleep(600 * (self.ending == "timeout"))
            return "more" if self.ending == "max_turns" else None, 1.0

        def close(self):
            closed.append(self.ending)
            assert self.ending != "close"

    class AsyncEnding(Ending):
        async def close(self):
            await asyncio.sleep(0.01)
            super().close()

    driven = scripted(shelf.lm, "a", "b", max_turns=2, max_seconds=1)
    seqs = driven.call(1, "generate", prompts("a"), len(endings), env=AsyncEnding if is_async else Ending)
    assert seqs["finish_reason"] == ("stop", "error", "error", "max_turns", "timeout", "stop")
    assert sorted(closed) == sorted(endings) and seqs["env_reward"][-1] == 1
    assert driven.metrics[1]["close_errors"].value == 1 and "failed to close" in caplog.text


@pytest.mark.parametrize(("stuck_in", "returns"), [("__init__", True), ("step", True), ("step", False)])
def test_a_stuck_environment_is_closed_on_its_thread_when_that_returns_or_else_at_the_end(shelf, stuck_in, returns):
    released, threads = threading.Event(), []

    class Stuck(cf.Env):
        def __init__(self):
            threads.append(threading.current_thread())
            assert stuck_in != "__init__" or released.wait()

        def step(self, text):
            released.wait()

        def close(self):
            threads.append(threading.current_thread())

    driven = scripted(shelf.lm, "a", max_seconds=0.3)
    assert driven.call(1, "generate", prompts("a"), env=Stuck)["finish_reason"] == ("timeout",) and len(threads) == 1
    if returns:
        released.set()
    driven.role.generator.close()
    released.set()
    made_on, closed_on = threads
    assert (made_on is closed_on) == returns


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_episodes_that_wait_for_the_model_are_closed_when_abandoned_and_at_the_end(shelf, is_abandoned):
    started, closed = [], threading.Semaphore(0)

    class Endless(cf.Env):
        def start(self, row):
            started.append(1)

        def step(self, text):
            return "more", 0.0

        def close(self):
            closed.release()

    driven = scripted(shelf.lm, *["a"] * 10**4, max_turns=10**4)
    driven.call(1, "begin_rollouts", "key", prompts("a"), 3, env=Endless)
    while len(started) < 3:
        driven.call(1, "advance_rollouts", 0.01)
    (driven.role.abandon_rollouts if is_abandoned else driven.role.generator.close)()
    assert all(closed.acquire(timeout=30 * is_abandoned) for _ in range(3))
    driven.role.generator.close()
    assert not closed.acquire(blocking=False)


def test_a_run_that_fails_has_closed_its_environments_when_it_returns(shelf, tmp_path):
    made, closed, all_started = [], [], threading.Barrier(4, timeout=60)

    class Slow(cf.Env):
        def start(self, row):
            made.append(self)
            all_started.wait()
            self.tools = [lambda: 0] if self is made[0] else []

        async def step(self, text):
            await asyncio.sleep(600)

        async def close(self):
            await asyncio.sleep(0.3 * (self is not made[0]))
            closed.append(self)

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2, env=Slow)
        models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)

    changes = {"compute_flow": None, "params": None, "models": {"ref": None, "reward": None}}
    with pytest.raises((cf.RunFailed, cf.Refused), match="cannot be described"):
        cf.run(shelf.grpo(tmp_path, steps=1, data={"prompts_per_step": 2}, **changes), flow, local=True)
    assert len(made) == 4 and sorted(map(id, closed)) == sorted(map(id, made))


def test_a_close_that_means_something_else_is_left_alone():
    used = []

    class Door:
        def close(self):
            """Closes the door."""
            used.append("door")
            return "closed"

    class AsTool(cf.Env, Door):
        def start(self, row):
            self.tools = [self.close]

    class WithArguments(cf.Env):
        def close(self, ticket):
            used.append(ticket)

    class AsPrice(cf.Env):
        close = property(lambda self: used.append("price"))

    class AsValue(cf.Env):
        def __init__(self, close):
            self.close = close

    assert play("qwen3", call("close"), END, env=AsTool).results == ["closed"]
    for env in (WithArguments, AsPrice, partial(AsValue, 3.5)):
        played = play("qwen3", END, env=env)
        assert played.result.finish_reason == "stop" and not played.count("close_errors")
    assert used == ["door"]


def test_a_task_group_that_fails_in_a_tool_is_no_cancellation_of_the_episode():
    async def lose():
        raise KeyError("lost")

    async def search(hangs: bool):
        """Searches.

        Args:
            hangs: Any.
        """
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(lose())
        finally:
            await asyncio.sleep(3600 if hangs else 0)

    class Searching(cf.Env):
        tools = (search,)

    turns = [call("search", hangs=hangs) for hangs in (False, False, True)]
    played = play("qwen2_5", *turns, END, env=Searching, max_seconds=1)
    assert [each.split()[1] for each in played.results] == ["ExceptionGroup:"] * 2
    assert played.result.finish_reason == "timeout"
