"""Tools of real MCP servers, over stdio and over HTTP on the loopback."""

import json
import math
import pickle
import sys
from pathlib import Path

import psutil
import pytest

import chatflow as cf
from tests.engines import prompts
from tests.envs.playing import call, play
from tests.envs.serving import refusing, serving
from tests.envs.test_episodes import scripted

pytestmark = pytest.mark.needs("mcp")
COMMAND, END = [sys.executable, Path(__file__).with_name("mcp_server.py")], "Done.<|im_end|>"


@pytest.fixture(scope="module")
def url():
    from tests.envs.mcp_server import new_server

    with serving(new_server().streamable_http_app()) as address:
        yield f"{address}/mcp"


def test_a_command_is_an_environment_by_itself_and_its_process_ends_with_the_episode():
    env = pickle.loads(pickle.dumps(cf.MCP(COMMAND, env={"WHO": "me"})))
    played = play(
        "qwen3", call("add", step=2), call("add", step="x"), call("add", step=3), call("whoami"), END, env=env
    )
    two, error, five, who = played.results
    assert (two, five, played.count("tool_errors")) == ("2", "5", 1) and "valid integer" in error
    assert (played.result.reward, played.result.finish_reason) == (0, "stop")
    assert "Adds to the count." in played.observation(0)
    assert who.endswith(" me") and not psutil.pid_exists(int(who.split()[0]))


@pytest.mark.parametrize("shared", [False, True])
def test_an_environment_sets_up_and_scores_its_episodes_session(shelf, url, shared):
    server = cf.MCP(url, only=["add"], shared=shared)

    class Task(cf.Env):
        tools = (server,)

        async def start(self, row):
            await server.call("add", step=10 * row["sample_index"])

        async def step(self, text):
            return None, int(await server.call("add", step=0))

    turns = [json.dumps({"name": name, "arguments": {"step": 1}}) for name in ("add", "whoami")]
    seqs = scripted(shelf.lm, *turns, "a").call(1, "generate", prompts("a"), 3, env=Task)
    assert max(seqs["env_reward"]) == 33 if shared else seqs["env_reward"] == (1, 11, 21)
    assert 'there is no tool "whoami"' in seqs["env_transcript"][0][3]["content"]


def test_a_server_that_fails_leaves_the_episode_unscored_with_the_cause(url):
    with refusing() as nowhere:
        cases = [
            (COMMAND, "crash", 300, "out of order"),
            ([sys.executable, "-c", "import absent_module"], "add", 300, "No module named 'absent_module'"),
            (["/no/such/server"], "add", 300, "FileNotFoundError"),
            (nowhere, "add", 300, "ConnectError"),
            (f"{url}-not", "add", 300, f"the MCP server {url}-not"),
            (url, "hang", 0.5, "episodes.max_seconds"),
        ]
        for server, tool, seconds, cause in cases:
            result = play("qwen3", call(tool), END, env=cf.MCP(server), max_seconds=seconds).result
            assert math.isnan(result.reward) and cause in result.error


def test_a_process_that_never_answers_is_ended(tmp_path):
    command = ["sh", "-c", "echo $$ > pid; exec sleep 600"]
    assert play("qwen3", END, env=cf.MCP(command, cwd=tmp_path), max_seconds=0.5).result.finish_reason == "timeout"
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_wrong_settings_are_refused(url):
    for server in ("python server.py", [], None):
        with pytest.raises(cf.Refused, match="or a command as a list"):
            cf.MCP(server)
    with pytest.raises(cf.Refused, match="env and cwd are for a command"):
        cf.MCP(url, env={"A": "1"})
    with pytest.raises(cf.Refused, match='has no tool "ad"'):
        play("qwen3", END, env=cf.MCP(url, only=["ad"]))
