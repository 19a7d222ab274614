"""How an agent's episode begins and ends, in whole runs."""

import asyncio
import json
import sys
import threading
import urllib.request

import psutil
import pytest

import chatflow as cf
from chatflow.rollout.builtin.model_runner import ModelRunner
from scripts.harness.runs import samples
from scripts.harness.tiny import save_tiny_lm
from tests.agents.clients import agent_config, ask, episodes, post, training, user
from tests.engines import Echo


def run(shelf, folder, agent, n=2, prompts=1, **changes):
    config = agent_config(shelf, folder, data={"prompts_per_step": prompts}, **changes)
    return cf.run(config, training(agent, n), local=True)


def ask_and_block(endpoint, messages):
    body = json.dumps({"model": "any", "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)) as got:
        return json.load(got)["choices"][0]["message"]


def synchronous(row, endpoint):
    cf.log("asked", 1, reduce="sum")
    return len(ask_and_block(endpoint, [user(row["prompt"])])["content"] or "")


async def blocking(row, endpoint):
    return synchronous(row, endpoint)


async def awaiting(row, endpoint):
    cf.log("asked", 1, reduce="sum")
    return len((await ask(endpoint, [user(row["prompt"])]))["content"] or "")


def test_sync_async_and_blocking_agents_get_the_same_samples(shelf, tmp_path):
    agents = [awaiting, synchronous, blocking, lambda row, endpoint: awaiting(row, endpoint)]
    for at, agent in enumerate(agents):
        (metrics,) = run(shelf, tmp_path / str(at), agent, n=3)
        assert metrics["actor/asked"] == 3
    found = [[(row["completion_ids"], row["reward"]) for row in samples(tmp_path / str(at))] for at in range(4)]
    assert found == found[:1] * 4 and len(found[0]) == 3


def test_a_failure_ends_only_its_own_episode_unscored(shelf, tmp_path):
    cleaned = []

    async def agent(row, endpoint):
        if (index := row["sample_index"]) == 0:
            raise KeyError(endpoint.api_key)
        await ask(endpoint, [user("go")])
        if index == 1:
            sys.exit(0)
        if index == 2:
            try:
                await asyncio.sleep(3600)
            finally:
                cleaned.append(index)
        return {3: "1", 4: float("inf"), 5: None, 6: True, 7: 0}[index]

    (metrics,) = run(shelf, tmp_path, agent, n=8, episodes={"max_seconds": 3})
    rows = samples(tmp_path)
    assert [row["reward"] for row in rows] == [None] * 6 + [1, 0]
    assert [row["finish_reason"] for row in rows[:5]] == ["error", "error", "timeout", "error", "error"]
    assert "KeyError" in rows[0]["env_error"] and "sk-" not in rows[0]["env_error"] and rows[5]["env_error"] is None
    assert "episodes.max_seconds" in rows[2]["env_error"] and cleaned == [2]
    assert (rows[0]["completion_ids"], rows[0]["branch_index"], metrics["actor/episodes_error"]) == ([], 0, 4)


def test_a_failure_in_one_of_an_agent_s_tasks_ends_only_its_own_episode(shelf, tmp_path):
    cleaned = []

    async def fail(error):
        raise error

    async def agent(row, endpoint):
        await ask(endpoint, [user("go")])
        if (index := row["sample_index"]) == 0:
            await asyncio.gather(fail(SystemExit(0)))  # as a tool does that runs the model's `exit()`
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail(KeyError("lost")))
        except ExceptionGroup:
            if index == 1:
                raise
        try:
            await asyncio.sleep(3600 if index == 2 else 0)
        finally:
            cleaned.append(index)
        return 1

    run(shelf, tmp_path, agent, n=4, episodes={"max_seconds": 2})
    rows = samples(tmp_path)
    assert [row["reward"] for row in rows] == [None, None, None, 1] and cleaned == [3, 2]
    assert "SystemExit" in rows[0]["env_error"] and "lost" in rows[1]["env_error"]


def test_a_function_that_spins_is_reported_with_the_advice_to_use_a_command(shelf, tmp_path, capsys):
    released = threading.Event()

    def spins(row, endpoint):
        while row["sample_index"] and not released.wait(0.01):
            pass
        return 1

    async def spins_on_the_loop(row, endpoint):
        return spins(row, endpoint)

    limits = {"episodes": {"max_seconds": 0.5}, "faults": {"hang_seconds": 1}}
    try:
        run(shelf, tmp_path / "sync", spins, **limits)
        assert [row["reward"] for row in samples(tmp_path / "sync")] == [
            1,
            None,
        ] and "cf.Command" in capsys.readouterr().err
        threading.Timer(4, released.set).start()  # or the run's end would wait for the loop
        with pytest.raises(cf.RunFailed, match=r"(?s)an agent's async code.*in spins.*cf\.Command"):
            run(shelf, tmp_path / "async", spins_on_the_loop, **limits)
    finally:
        released.set()


PROGRAM = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": row["prompt"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
answer = urllib.request.urlopen(request)
while row["sample_index"] == 2:
    pass
assert row["sample_index"] != 3
print(len(json.load(answer)["choices"][0]["message"]["content"] or ""))
"""


def test_a_command_plays_as_a_function_does_and_leaves_no_process(shelf, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    run(shelf, tmp_path / "command", cf.Command(["python", "-S", program]), n=4, episodes={"max_seconds": 4})
    run(shelf, tmp_path / "function", awaiting, n=4)
    ours, theirs = samples(tmp_path / "command"), samples(tmp_path / "function")
    assert [row["completion_ids"] for row in ours] == [row["completion_ids"] for row in theirs]
    assert [row["reward"] for row in ours] == [theirs[0]["reward"], theirs[1]["reward"], None, None]
    assert [row["finish_reason"] for row in ours[2:]] == ["timeout", "error"]
    assert not [each for each in psutil.process_iter(["cmdline"]) if str(program) in (each.info["cmdline"] or [])]


def test_a_key_ends_with_its_episode_and_a_turn_that_nothing_waits_for_is_dropped(shelf, tmp_path):
    earlier, statuses, unheeded = [], [], []

    async def agent(row, endpoint):
        statuses.extend([(await post(old, [user("again")]))[0] for old in earlier])
        earlier.append(endpoint)
        await ask(endpoint, [user("go")], max_tokens=1)
        unheeded.append(asyncio.create_task(post(endpoint, [user("never read")])))
        return row["sample_index"]

    run(shelf, tmp_path, agent, steps=2, episodes={"max_live": 1})
    assert statuses == [401] * 6
    assert [len(row["logprobs"]) for row in samples(tmp_path)] == [1] * 4


def test_an_agent_at_the_limit_on_turns_gets_a_400_and_may_still_give_its_reward(shelf, tmp_path):
    async def agent(row, endpoint):
        chat = [user("go")]
        assert (await post(endpoint, chat, n=4))[0] == 400  # which uses up no turn
        while (answer := await post(endpoint, chat))[0] == 200:
            chat += [answer[1]["choices"][0]["message"], user("on")]
        return answer[0]

    (metrics,) = run(shelf, tmp_path, agent, episodes={"max_turns": 3})
    assert [(row["reward"], row["finish_reason"]) for row in samples(tmp_path)] == [(400, "max_turns")] * 2
    assert (metrics["actor/turns"], metrics["actor/branches"]) == (3, 1)


@pytest.mark.parametrize("kind", ["agent", "env"])
def test_only_so_many_episodes_are_live_and_the_wait_for_a_place_is_not_their_time(shelf, tmp_path, kind):
    live, most = set(), []

    async def enter(index):
        live.add(index)
        most.append(len(live))
        await asyncio.sleep(0.2)

    async def agent(row, endpoint):
        await enter(row["sample_index"])
        await ask(endpoint, [user("go")])
        live.remove(row["sample_index"])
        return 1

    class Counted(cf.Env):
        async def start(self, row):
            self.index = row["sample_index"]
            await enter(self.index)

        def close(self):
            live.remove(self.index)

    def flow(models, batch):
        return {
            "reward": models.actor.generate(batch, n=20, **{kind: {"agent": agent, "env": Counted}[kind]}).env_reward
        }

    limits = {"max_live": 2, "max_seconds": 1.5}
    cf.run(agent_config(shelf, tmp_path, data={"prompts_per_step": 1}, episodes=limits), flow, local=True)
    assert max(most) == 2 and len(most) == 20 and not any(row["env_error"] for row in samples(tmp_path))


def test_a_turn_computes_only_its_new_tokens_also_in_a_fork(shelf, tmp_path, monkeypatch):
    computed, forward = [], ModelRunner._pass

    def counting(runner, spans, *images):
        computed.append(sum(len(span.tokens) for span in spans))
        return forward(runner, spans, *images)

    monkeypatch.setattr(ModelRunner, "_pass", counting)

    async def agent(row, endpoint):
        chat = [user("a long question " * 3)]
        for _ in range(3):
            chat += [await ask(endpoint, chat), user("a long observation")]
        for ending in "xyz":
            await ask(endpoint, [*chat[:-1], user(ending)])
        return 1

    def flow(models, batch):
        return {"reward": models.actor.generate(batch, agent=agent).env_reward}

    cf.run(agent_config(shelf, tmp_path, data={"prompts_per_step": 1}), flow, local=True)
    lengths = [len(row["prompt_ids"] + row["completion_ids"]) for row in samples(tmp_path)]
    row = samples(tmp_path)[0]
    trunk = len(row["prompt_ids"]) + len("".join(map(str, row["completion_mask"])).rstrip("1").rstrip("0"))
    needed = sum(lengths) - 2 * trunk - 3  # a branch's last token is never read
    assert len(lengths) == 3 and needed <= sum(computed) <= needed + 2 * 4  # a fork shares whole blocks of 4


def test_a_flow_sees_one_row_with_the_last_branch_s_text_and_every_branch_s_tokens(shelf, tmp_path):
    seen, finals = [], {}

    async def agent(row, endpoint):
        chat = [user("go")]
        chat += [await ask(endpoint, chat), user("sum up")]
        summary = await ask(endpoint, chat)
        finals[row["sample_index"]] = (await ask(endpoint, [user(f"so: {summary['content']}")]))["content"] or ""
        return 1

    @cf.op(scope="batch")
    def look(seqs):
        seen.extend(zip(seqs.text, seqs.env_transcript, seqs.tokens, seqs.logprobs, seqs.length, strict=True))

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2, agent=agent)
        look(seqs)
        return {"reward": seqs.env_reward, "again": models.actor.logprobs(models.actor.generate(seqs))}

    cf.run(agent_config(shelf, tmp_path, data={"prompts_per_step": 1}), flow, local=True)
    played = [[row for row in rows if "branch_index" in row] for rows in episodes(tmp_path).values()]
    for index, ((text, transcript, tokens, logprobs, length), rows) in enumerate(zip(seen, played, strict=True)):
        (last,) = [row for row in rows if row["prompt"][0]["content"].startswith("so: ")]
        assert text == finals[index] and transcript == last["env_transcript"]
        assert tokens.tolist() == last["prompt_ids"] + last["completion_ids"]
        assert logprobs.tolist() == pytest.approx([each for row in rows for each in row["logprobs"]])
        assert length == len(logprobs) and [row["branch_index"] for row in rows] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agent": "my_agent.py"}, "function of"),
        ({"agent": Echo}, "function of"),
        ({"agent": lambda row: 1}, r"agent\(row, endpoint\)"),
        ({"agent": awaiting, "env": Echo}, "not both"),
    ],
)
def test_what_is_no_agent_is_refused_before_any_work(shelf, tmp_path, arguments, message):
    with pytest.raises(cf.Refused, match=message):
        cf.run(agent_config(shelf, tmp_path), lambda models, batch: models.actor.generate(batch, **arguments))


def test_a_model_without_a_chat_template_is_refused(shelf, tmp_path):
    path = save_tiny_lm(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").unlink()
    with pytest.raises(cf.Refused, match="no chat template"):
        run(shelf, tmp_path / "run", awaiting, models={"actor": {"path": path}})


def test_a_resume_notices_another_agent(shelf, tmp_path):
    run(shelf, tmp_path, awaiting)
    with pytest.raises(cf.Refused, match=r"changed|is now"):
        run(shelf, tmp_path, synchronous, steps=2)
