"""Episodes on real OpenEnv servers on the loopback."""

import asyncio
import itertools
import json
import math
import os
import pickle
import time

import pytest

import chatflow as cf
from chatflow.envs.adapters.openenv_text import ActionReader
from tests.chats import message
from tests.engines import prompts
from tests.envs.playing import QUESTION, call, play, tokenizer_for
from tests.envs.serving import refusing, serving
from tests.envs.test_episodes import scripted

pytestmark = pytest.mark.needs("openenv")
os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")


def said(*texts):
    return [f"{text}<|im_end|>" for text in texts]


@pytest.fixture(scope="module")
def game():
    """A server with the default of one session, which drops a client that misses a ping."""
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Guess(Action):
        number: int

    class Hint(Observation):
        hint: str

    class Game(Environment):
        state, serials, resets = State(), itertools.count(), []

        def reset(self, seed=None, secret=5, varies=False, pause=0):
            self.secret, self.guesses, self.pause = secret, 0, pause
            self.resets.append(seed)
            return Hint(hint=f"Guess{next(self.serials) if varies else ''}.", metadata={"secret": secret})

        def step(self, action):
            self.guesses += 1
            time.sleep(self.pause)
            if action.number == self.secret:
                return Hint(hint="Yes.", reward=True, done=True)
            return Hint(hint=f"No, {self.guesses}.", reward=-1 / action.number if action.number != 1 else None)

    with serving(create_fastapi_app(Game, Guess, Hint), ws_ping_interval=0.1, ws_ping_timeout=1) as Game.url:
        yield Game


def test_turns_become_actions_and_rewards_add_up(game):
    env = pickle.loads(pickle.dumps(cf.OpenEnv(game.url.replace("http", "ws") + "/ws")))
    played = play("qwen3", *said("1", "two", 'So: {"number": 4}', " 7 "), env=env, row={"secret": 7, "other": {1}})
    assert played.result.prompt == [message("user", "Go.\n\nGuess.")] and game.resets[-1] == 0
    first, invalid, second = (each["content"] for each in played.result.transcript[1::2])
    assert (first, second) == ("No, 1.", "No, 2.") and "number: Input should be a valid integer" in invalid
    assert (played.result.reward, played.result.finish_reason) == (0.75, "stop")


@pytest.fixture(scope="module")
def recorder():
    """A server that keeps the actions that it gets."""
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Code(Action):
        code: str

    class Recorder(Environment):
        state, actions = State(), []

        def reset(self):
            return Observation()

        def step(self, action):
            self.actions.append(action.code)
            return Observation(done=True)

    with serving(create_fastapi_app(Recorder, Code, Observation)) as Recorder.url:
        yield Recorder


DRAFT = 'Perhaps {"code": "a"}, or'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("template", "prompt", "turn", "actions"),
    [
        ("qwen3", None, f"<think>{DRAFT}</think>b<|im_end|>", ["b"]),
        ("qwen3", None, f"\n<think>{DRAFT}", []),
        ("qwen3", None, f"<think>a</think>\n<think>{DRAFT}", []),
        ("qwen3", None, 'print("<think>")<|im_end|>', ['print("<think>")']),
        ("qwen3", None, "<think>a</think><tool_call>b</tool_call><|im_end|>", ["<tool_call>b</tool_call>"]),
        ("qwen3_5_think", None, DRAFT, []),
        ("qwen3_5_think", None, f"{DRAFT}</think>\n\nb<|im_end|>", ["b"]),
        ("qwen2_5", [*QUESTION, message("assistant", "<think>Well.")], DRAFT, []),
        ("mistral_medium_3_5", None, f"[THINK]{DRAFT}[/THINK] b</s>", ["b"]),
        ("mistral_medium_3_5", None, f"[THINK]{DRAFT}", []),
        ("gptoss", None, f"{ANALYSIS}{DRAFT}<|end|><|start|>assistant{FINAL}b<|return|>", ["b"]),
        ("gptoss", None, f"{FINAL}b<|return|>", ["b"]),
        ("gptoss", None, f"{ANALYSIS}{DRAFT}", []),
        ("qwen3", "Go.", f"<think>{DRAFT}</think> b<|im_end|>", ["b"]),
        ("qwen3", "Go. <think>", DRAFT, []),
        ("qwen3_5_think", None, f"{DRAFT}<|im_end|>", []),
        ("mistral_medium_3_5", None, f"Hm. [THINK]{DRAFT}", []),
        ("mistral_medium_3_5", "Go.", f"[THINK]{DRAFT}[/THINK]b</s>", ["b"]),
        ("mistral_medium_3_5", "Go. [THINK]", DRAFT, []),
        ("gptoss", "Go.", f"{ANALYSIS}{DRAFT}<|end|><|start|>assistant{FINAL}b<|return|>", ["b"]),
        ("qwen3", "Go. <think>", f"{DRAFT}</think>b<|im_end|>", ["b"]),
        ("qwen3", None, f"{ANALYSIS}{DRAFT}<|end|>b<|im_end|>", ["b"]),
        ("qwen3", None, f"{ANALYSIS} <think>{DRAFT}", []),
        ("qwen3", None, f"<think>a</think>{ANALYSIS}<think>{DRAFT}", []),
        ("gptoss", f"Go.{ANALYSIS}", DRAFT, []),
    ],
)
def test_an_action_is_read_only_from_what_follows_reasoning(recorder, template, prompt, turn, actions):
    recorder.actions.clear()
    result = play(template, turn, env=cf.OpenEnv(recorder.url), row={"prompt": prompt or QUESTION}).result
    assert (recorder.actions, result.error) == (actions, None)


@pytest.mark.parametrize("prompt", [QUESTION, "Go."])
def test_an_action_keeps_ordinary_tokens_that_spell_a_special_one(recorder, prompt):
    hf, action = tokenizer_for("mistral_medium_3_5").hf, 'html = "<s>old</s>"'
    pieces = ["[THINK]a[/THINK]", *action, "</s>"]
    turn = [token for piece in pieces for token in hf.encode(piece, add_special_tokens=False)]
    recorder.actions.clear()
    play("mistral_medium_3_5", turn, env=cf.OpenEnv(recorder.url), row={"prompt": prompt})
    assert recorder.actions == [action]


def test_the_model_reads_that_it_has_not_ended_its_reasoning(game):
    played = play("qwen3_5_think", *said("5", "</think>5"), env=cf.OpenEnv(game.url))
    assert "ended inside its reasoning" in played.observation() and played.result.reward == 1


def test_an_observation_that_ends_in_an_opener_begins_no_reasoning(game):
    env = cf.OpenEnv(game.url, observation=lambda fields: "<think>" * fields["hint"].startswith("No") or "Guess.")
    assert play("qwen3", *said("1", "5"), env=env, row={"prompt": "Go."}).result.reward == 1


def test_functions_replace_the_defaults(game):
    env = cf.OpenEnv(
        game.url,
        reset=lambda row: {"secret": len(row["word"]), "seed": 9},
        action=lambda text: {"number": len(text)},
        observation=lambda fields: fields["hint"].upper(),
    )
    result = play("qwen3", *said("ab", "abc"), env=env, row={"word": "one"}).result
    assert (result.transcript[1]["content"], result.reward, game.resets[-1]) == ("NO, 1.", 0.5, 9)


def test_a_session_outlasts_a_turn_that_is_longer_than_the_servers_patience_with_pings(game):
    assert (
        play("qwen3", *said("5"), env=cf.OpenEnv(game.url), before_turn=lambda: asyncio.sleep(1.5)).result.reward == 1
    )


def test_episodes_queue_for_the_only_session_off_their_clocks(shelf, game):
    env = cf.OpenEnv(game.url, reset=lambda row: {"pause": 0.1}, max_wait=0.5)
    seqs = scripted(shelf.lm, "5", max_seconds=1).call(1, "generate", prompts("a"), 12, env=env)
    assert seqs["env_reward"] == (1.0,) * 12


@pytest.mark.parametrize("varies", [False, True])
def test_a_paused_episode_gives_its_session_to_an_evaluation_and_is_played_again(shelf, game, varies):
    turns = []
    env = cf.OpenEnv(
        game.url, reset=lambda row: {"varies": varies}, action=lambda text: turns.append(1) or {"number": text}
    )
    driven = scripted(shelf.lm, "2", "4", "1", "5")
    driven.call(1, "begin_rollouts", "key", prompts("a"), 2, env=env)
    while not turns:
        driven.call(1, "advance_rollouts", 1e-6)
    assert driven.call(1, "generate", prompts("b"), 2, env=env)["env_reward"] == (0.25, 0.25)
    while driven.role.unfinished_rollouts()["key"]:
        driven.call(1, "advance_rollouts", 0.01)
    seqs = driven.call(1, "collect_rollouts", "key")
    errors = [error for error in seqs["env_error"] if error]
    assert len(errors) == varies and all("answered otherwise" in error for error in errors)
    for reward, transcript, error in zip(seqs["env_reward"], seqs["env_transcript"], seqs["env_error"], strict=True):
        hints = [each["content"] for each in transcript[1::2]]
        assert math.isnan(reward) if error else (reward, hints) == (0.25, ["No, 1.", "No, 2.", "No, 3."])


def test_a_server_that_fails_leaves_the_episode_unscored_with_the_cause(game):
    from websockets.sync.client import connect

    def error_of(url, turn="5", **settings):
        result = play("qwen3", *said(turn), env=cf.OpenEnv(url, **settings)).result
        assert math.isnan(result.reward)
        return result.error

    with refusing() as nowhere:
        assert f"the OpenEnv server at {nowhere}: ClientConnectorError" in error_of(nowhere)
    assert "/other/schema answered 404" in error_of(f"{game.url}/other")
    assert "division by zero (EXECUTION_ERROR)" in error_of(game.url, "0")
    assert "action returned '5'; return a dict" in error_of(game.url, action=str)
    with connect(game.url.replace("http", "ws") + "/ws", proxy=None) as other:
        other.send(json.dumps({"type": "state"}))
        assert json.loads(other.recv())["type"] == "state"
        assert "no free session for 0.2 s" in error_of(game.url, max_wait=0.2)
    with pytest.raises(cf.Refused, match="such as http://localhost:8000"):
        cf.OpenEnv("localhost:8000")


def test_a_tool_environments_calls_give_rewards_and_may_end_the_episode():
    from fastmcp import FastMCP
    from openenv.core.env_server import Observation, State, create_fastapi_app
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    class Desk(MCPEnvironment):
        state = State()

        def __init__(self):
            server = FastMCP("desk")

            @server.tool
            def halve(number: int) -> float:
                """Halves a number."""
                return number / 2

            @server.tool
            def submit() -> str:
                return "submitted"

            super().__init__(server)

        def reset(self, **kwargs):
            return Observation(metadata={"status": "ready"})

        def _step_impl(self, action, **kwargs):
            raise NotImplementedError

        async def step_async(self, action, **kwargs):
            observation = await super().step_async(action)
            if isinstance(action, CallToolAction) and not observation.error:
                observation.done = action.tool_name == "submit"
                observation.reward = 1 if observation.done else 0.25
            return observation

    with serving(create_fastapi_app(Desk, CallToolAction, CallToolObservation)) as url:
        turns = call("halve", number=5), call("halve"), call("submit"), *said("Never.")
        played, gave_up = (play("qwen3", *each, env=cf.OpenEnv(url)) for each in (turns, [turns[0], turns[-1]]))
    assert "Halves a number." in played.observation(0) and played.result.prompt == [message("user", "Go.")]
    assert played.results[0] == "2.5" and played.results[1].startswith("Error: ") and played.count("tool_errors") == 1
    assert (played.result.reward, played.result.finish_reason, len(played.sampled)) == (1.25, "stop", 3)
    assert (gave_up.result.reward, gave_up.result.finish_reason) == (0.25, "stop")


@pytest.mark.parametrize(
    ("required", "text", "action"),
    [
        (["code"], "007", {"code": "007"}),
        (["code"], 'x = {"code": 1, "other": 2}', {"code": 'x = {"code": 1, "other": 2}'}),
        (
            ["code", "at"],
            '{"code": "a"}? No:\n```json\n{"code": "b", "at": {"at": 1}}\n```',
            {"code": "b", "at": {"at": 1}},
        ),
        (["code", "at"], 'b at {"at": ', None),
    ],
)
def test_a_turn_is_read_as_json_or_as_the_only_required_field(required, text, action):
    reader = ActionReader({"properties": {"metadata": {}, "code": {"type": "string"}, "at": {}}, "required": required})
    assert reader.read(text) == action and bool(reader.instruction) == (len(required) > 1)
