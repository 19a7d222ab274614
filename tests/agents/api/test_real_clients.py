import asyncio
import runpy
from pathlib import Path

import pytest

from chatflow.agents.chat import BadRequest
from tests.agents.api.endpoints import turn
from tests.agents.api.tool_loops import LOOPS, QUESTION, SYSTEM
from tests.waiting import wait_until

HELLO = [{"role": "user", "content": "Hello"}]
FULL_TURN = turn("Let me add, café.", ("add", {"a": 2, "b": 3}), ("add", {"a": 4, "b": 5}), reasoning="I should add.")


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "add", "arguments": arguments}}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "loop", [pytest.param(loop, id=name, marks=pytest.mark.needs(module)) for name, (loop, module) in LOOPS.items()]
)
def test_every_client_s_tool_loop_comes_to_the_same_history(served, loop, stream):
    episode = served.episode(FULL_TURN, turn("", ("add", {"a": 5, "b": 9})), turn("It is 14.", reasoning="Done."))
    assert asyncio.run(loop(episode.endpoint, stream)) == "It is 14."

    first, second, last = episode.requests
    assert (first.messages, second.messages) == (last.messages[:2], last.messages[:5])
    assert first.tools == second.tools == last.tools
    assert [(tool["function"]["name"], tool["function"]["parameters"]["required"]) for tool in last.tools] == [
        ("add", ["a", "b"])
    ]
    assert last.messages[2].pop("reasoning_content", "I should add.") == "I should add."  # Some clients drop it.
    assert last.messages[0]["role"] == "system" and last.messages[0]["content"].endswith(SYSTEM)  # Some add to it.
    assert last.messages[1:] == [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": "Let me add, café.",
            "tool_calls": [call("call_0_0", a=2, b=3), call("call_0_1", a=4, b=5)],
        },
        {"role": "tool", "content": "5", "tool_call_id": "call_0_0"},
        {"role": "tool", "content": "9", "tool_call_id": "call_0_1"},
        {"role": "assistant", "content": "", "tool_calls": [call("call_1_0", a=5, b=9)]},
        {"role": "tool", "content": "14", "tool_call_id": "call_1_0"},
    ]
    assert episode.delivered == ["t0", "t1", "t2"]


@pytest.mark.needs("openai", "anthropic")
@pytest.mark.parametrize("line", [FULL_TURN, turn(""), turn("cut", finish_reason="length"), turn("a", stop_string="b")])
def test_answers_and_events_are_valid_for_the_sdks_types(served, line):
    """The clients build their objects without validation, so a missing field would otherwise go unnoticed."""
    from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
    from openai.types import Model
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response, ResponseStreamEvent
    from pydantic import TypeAdapter

    episode = served.episode(*[line] * 6)
    for path, body, whole, event in (
        ("chat/completions", {"messages": HELLO}, ChatCompletion, ChatCompletionChunk),
        ("responses", {"input": HELLO}, Response, ResponseStreamEvent),
        ("messages", {"messages": HELLO}, Message, RawMessageStreamEvent),
    ):
        whole.model_validate(episode.ask(path, body).json)
        events = episode.ask(path, body | {"stream": True}).events
        assert len(TypeAdapter(list[event]).validate_python(events)) >= 2
    Model.model_validate(episode.ask("models").json["data"][0])
    ModelInfo.model_validate(episode.ask("models", headers={"anthropic-version": "2023-06-01"}).json["data"][0])


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in ("openai", "anthropic")])
def sdk(request):
    return __import__(request.param)


def client_of(sdk, endpoint, **options):
    if sdk.__name__ == "openai":
        return sdk.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)
    return sdk.Anthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key, **options)


def text_from(client, **request):
    request |= {"model": "any", "messages": HELLO, "max_tokens": 9}
    if hasattr(client, "chat"):
        return client.chat.completions.create(**request).choices[0].message.content
    return client.messages.create(**request).content[0].text


def test_a_client_that_timed_out_gets_the_turn_that_it_first_asked_for(served, sdk):
    episode, attempts = served.episode(held=True), []

    def note(request):
        attempts.append(request)
        if len(attempts) == 2:
            wait_until(lambda: episode.requests)
            episode.release()

    http_client = sdk.DefaultHttpxClient(event_hooks={"request": [note]})
    with client_of(sdk, episode.endpoint, timeout=0.2, max_retries=8, http_client=http_client) as client:
        assert text_from(client) == "turn 0"
    assert len(attempts) >= 2
    assert (len(episode.requests), episode.delivered) == (1, ["t0"])


def test_errors_are_the_sdk_s_own_and_are_not_retried(served, sdk):
    episode = served.episode(BadRequest("Too long.", "messages", "context_length_exceeded"), RuntimeError("broken"))
    attempts = []
    http_client = sdk.DefaultHttpxClient(event_hooks={"request": [attempts.append]})
    with client_of(sdk, episode.endpoint, http_client=http_client) as client:
        with pytest.raises(sdk.BadRequestError, match="prompt is too long"):
            text_from(client)
        with pytest.raises(sdk.InternalServerError, match="broken"):
            text_from(client)
        episode.end()
        with pytest.raises(sdk.AuthenticationError, match="episode has ended"):
            text_from(client)
    assert len(attempts) == 3


@pytest.mark.needs("langchain_openai")
def test_langchain_recognises_a_full_context(served):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    endpoint = served.episode(BadRequest("Too long.", "messages", "context_length_exceeded")).endpoint
    with pytest.raises(ContextOverflowError) as raised:
        ChatOpenAI(model="any", base_url=endpoint.base_url, api_key=endpoint.api_key).invoke("Hello")
    assert raised.value.code == "context_length_exceeded"


def test_clients_list_the_policy_and_find_it_under_any_name(served, sdk):
    with client_of(sdk, served.episode().endpoint) as client:
        assert [model.id for model in client.models.list()] == ["policy"]
        assert client.models.retrieve("Qwen/Qwen3-8B").id == "Qwen/Qwen3-8B"


@pytest.mark.needs("anthropic")
def test_anthropic_s_client_counts_tokens_without_sampling(served):
    import anthropic

    episode, tools = served.episode(), [{"name": "f", "input_schema": {"type": "object"}}]
    with client_of(anthropic, episode.endpoint) as client:
        for messages in (client.messages, client.beta.messages):
            assert messages.count_tokens(model="any", system="abc", messages=HELLO, tools=tools).input_tokens == 108
    assert episode.requests == []


@pytest.mark.needs("openai")
def test_openai_s_stream_helper_assembles_several_choices_and_their_usage(served):
    import openai

    episode = served.episode(FULL_TURN, turn("second"))
    request = {"model": "any", "messages": HELLO, "n": 2, "stream_options": {"include_usage": True}}
    with client_of(openai, episode.endpoint) as client, client.chat.completions.stream(**request) as events:
        completion = events.get_final_completion()
    first, second = (choice.message for choice in completion.choices)
    assert [each.function.arguments for each in first.tool_calls] == ['{"a": 2, "b": 3}', '{"a": 4, "b": 5}']
    assert (first.reasoning_content, second.content) == ("I should add.", "second")
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (11, 10)
    assert episode.delivered == ["t0", "t1"]


@pytest.mark.needs("openai")
def test_the_recipe_s_agent_runs_calls_and_scores_the_last_number(served):
    agent = runpy.run_path(Path(__file__).parents[3] / "configs/examples/agent.py")["agent"]
    row, right_call = {"prompt": "What is 41 * 30?", "answer": 1230}, ("calculate", {"expression": "41 * 30"})
    right = served.episode(turn("", ("calculate", {}), right_call), turn("41 * 30 is 1,230."))
    others = [served.episode(*script) for script in ([turn("1230 or 5")], [turn("")], [turn("1230", right_call)] * 3)]
    assert [asyncio.run(agent(row, episode.endpoint)) for episode in (right, *others)] == [1, 0, 0, 0]
    error, result = (message["content"] for message in right.requests[1].messages[-2:])
    assert error.startswith("Error") and result == "1230"
