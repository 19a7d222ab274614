import asyncio
import copy
import gzip
import json
import logging
import resource

import aiohttp
import pytest

from chatflow.agents.api import limits
from chatflow.agents.chat import BadRequest
from tests.agents.api.endpoints import Served, answer_on, turn
from tests.waiting import wait_until

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = ("chat/completions", {"messages": HELLO})
APIS = pytest.mark.parametrize(("path", "body"), [CHAT, ("responses", {"input": HELLO}), ("messages", CHAT[1])])
RETRY = {"x-stainless-retry-count": "1"}


def text_of(answer):
    return answer.json["choices"][0]["message"]["content"]


def waiting(episode):
    """How many connections the server holds for the episode's answers."""
    answers = episode.served.server._episodes[episode.endpoint.api_key].answers._by_digest
    return episode.served.call(lambda: sum(answer.waiting for equal in answers.values() for answer in equal))


def leave(episode, *connections):
    wait_until(lambda: waiting(episode) == len(episode.requests) == len(connections))
    for connection in connections:
        connection.close()
    wait_until(lambda: not waiting(episode))


@APIS
def test_a_retry_gets_the_stored_answer_and_an_equal_request_a_new_one(served, path, body):
    episode = served.episode()
    first = episode.ask(path, body, {"x-stainless-retry-count": "0"})
    assert episode.ask(path, body, RETRY).text == first.text
    assert "turn 1" in episode.ask(path, body, {"x-stainless-retry-count": "0"}).text
    assert "turn 2" in episode.ask(path, body, {"x-stainless-retry-count": "many"}).text
    assert "turn 3" in episode.ask(path, body | {"model": "its first attempt never came"}, RETRY).text


def test_a_retry_does_not_get_the_error_of_an_equal_request(served):
    episode = served.episode(turn("first"), BadRequest("No more turns."))
    assert [episode.ask(*CHAT).status for _ in range(2)] == [200, 400]
    assert text_of(episode.ask(*CHAT, RETRY)) == "first"


def test_a_retry_waits_for_the_pending_answer(served):
    episode = served.episode(held=True)
    first = episode.send(*CHAT)
    wait_until(lambda: episode.requests)
    retry = episode.send(*CHAT, RETRY)
    wait_until(lambda: waiting(episode) == 2)
    episode.release()
    assert text_of(answer_on(first)) == text_of(answer_on(retry)) == "turn 0"
    assert len(episode.requests) == 1


def test_the_retries_of_equal_requests_each_get_their_own_answer(served):
    episode = served.episode(held=True)
    leave(episode, *(episode.send(*CHAT) for _ in range(3)))
    episode.release()
    assert text_of(episode.ask(*CHAT)) == "turn 3"
    assert {text_of(episode.ask(*CHAT, RETRY)) for _ in range(3)} == {"turn 0", "turn 1", "turn 2"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_whose_client_left_is_delivered_only_if_it_comes_back(served, stream):
    episode, body = served.episode(held=True), {"messages": HELLO, "stream": stream}
    leave(episode, episode.send("chat/completions", body))
    episode.release()
    assert "turn 1" in episode.ask("chat/completions", body).text
    assert episode.delivered == ["t1"]
    assert "turn 0" in episode.ask("chat/completions", body, RETRY).text
    assert episode.delivered == ["t1", "t0"]


@APIS
def test_the_end_of_an_episode_cancels_its_turns_and_expires_its_key(served, path, body):
    episode, other = served.episode(held=True), served.episode()
    pending = episode.send(path, body)
    wait_until(lambda: episode.requests)
    episode.end()
    episode.end()
    for answer in (answer_on(pending), episode.ask(path, body), episode.ask(path, body, RETRY), episode.ask("models")):
        assert (answer.status, answer.headers["x-should-retry"]) == (401, "false")
    assert (episode.session.cancelled, episode.delivered) == (1, [])
    assert other.ask(path, body).status == 200


def test_stopping_the_server_answers_pending_requests():
    with Served() as served:
        episode = served.episode(held=True)
        pending = episode.send("chat/completions", {"messages": HELLO, "n": 3})
        wait_until(lambda: len(episode.requests) == 3)
    assert (answer_on(pending).status, episode.session.cancelled) == (401, 3)


def test_a_choice_that_fails_cancels_the_others(served):
    episode = served.episode(turn("a"), BadRequest("No more turns."), held=True)
    assert episode.ask("chat/completions", {"messages": HELLO, "n": 2}).status == 400
    assert (episode.session.cancelled, episode.delivered) == (1, [])


@pytest.mark.parametrize("key", ["", "Bearer", "Bearer ", "Bearer sk-wrong", "Bearer caf\xe9"])
def test_a_wrong_key_gets_401_in_each_provider_s_form(served, key):
    episode, headers = served.episode(), {"authorization": key}
    openai, anthropic = (episode.ask(path, CHAT[1], headers) for path in ("chat/completions", "messages"))
    assert (openai.status, openai.json["error"]["code"]) == (401, "invalid_api_key")
    assert (anthropic.status, anthropic.json["error"]["type"]) == (401, "authentication_error")
    assert episode.requests == []
    assert episode.ask("messages", CHAT[1], headers | {"x-api-key": episode.endpoint.api_key}).status == 200


def test_no_episode_reads_another_s_answers_responses_or_items(served):
    first, second = served.episode(turn("secret", reasoning="secret")), served.episode()
    response = first.ask("responses", {"input": "Hello"}).json
    reasoning, message = response["output"]
    assert first.ask(f"responses/{response['id']}").json == response
    assert second.ask(f"responses/{response['id']}").status == 404
    assert second.ask("responses", {"input": "More", "previous_response_id": response["id"]}).status == 400
    assert second.ask("responses", {"input": [{"type": "item_reference", "id": message["id"]}]}).status == 400
    assert "turn 0" in second.ask("responses", {"input": "Hello"}, RETRY).text
    second.ask("responses", {"input": [{"type": "reasoning", "id": reasoning["id"], "summary": []}, *HELLO]})
    assert "secret" not in str(second.requests)


def test_a_body_may_have_64_mib_and_no_more(served):
    episode = served.episode()
    frame = json.dumps({"messages": [{"role": "tool", "tool_call_id": "a", "content": "%"}]}).encode()
    length = 64 * 2**20 - len(frame) + 1
    body = frame.replace(b"%", b"x" * length)
    assert episode.ask("chat/completions", body).status == 200
    assert len(episode.requests[0].messages[0]["content"]) == length
    for too_large, headers in (
        (body + b" ", {}),
        (iter([body, b" "]), {}),
        (gzip.compress(body + b" ", 1), {"content-encoding": "gzip"}),
    ):
        answer = episode.ask("messages", too_large, headers)
        assert (answer.status, answer.json["error"]["type"]) == (413, "request_too_large")


def test_a_body_that_cannot_be_decompressed_gets_400(served):
    assert served.episode().ask("messages", b"plain text", {"content-encoding": "gzip"}).status == 400


def test_a_client_that_waits_for_leave_to_send_its_body_is_given_it(served):
    episode, body = served.episode(), json.dumps(CHAT[1]).encode()
    connection = episode.send(CHAT[0], b"", {"expect": "100-continue", "content-length": str(len(body))})
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.send(body)
    assert text_of(answer_on(connection)) == "turn 0"


def nested(depth):
    return "[" * depth + "]" * depth


@APIS
def test_json_that_a_template_or_tokenizer_could_not_take_gets_400(served, path, body):
    episode = served.episode()

    def with_metadata(value):
        return json.dumps(body | {"metadata": {"key": "%"}}).replace('"%"', value).encode(errors="surrogatepass")

    many = f"[{'0,' * limits.MAX_VALUES}0]"
    values = ['"\\ud800"', '"\\udc00x"', '{"\\ud800": 1}', '"\ud800"', "NaN", "-Infinity", "1e999", "9" * 5000, many]
    bodies = [with_metadata(value) for value in (*values, nested(limits.MAX_NESTING - 1), nested(100_000))]
    for bad in (*bodies, b"", b"[]", b"null", b"{", b"\xff"):
        assert episode.ask(path, bad).status == 400, bad[:200]
    assert episode.requests == []
    for value in ('"\\ud83d\\ude00"', nested(limits.MAX_NESTING - 2)):
        assert episode.ask(path, with_metadata(value)).status == 200


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": "\\ud800"}', f'{{"a": {nested(64)}}}', "[1]", "{"])
def test_the_json_inside_a_call_s_arguments_is_checked_too(served, arguments):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}
    answer = served.episode().ask("responses", {"input": [call]})
    assert (answer.status, answer.json["error"]["param"]) == (400, "input[0].arguments")


TEXT = [{"type": "text", "text": "a"}]
FUNCTION = {"name": "f", "description": "d", "parameters": {}}
COMMON = {"model": "m", "stream": True, "temperature": 1, "metadata": {}}
FULL_REQUESTS = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {
                "role": "assistant",
                "content": "a",
                "reasoning_content": "r",
                "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "stop": ["a"],
        "n": 1,
        "max_tokens": 3,
        "logit_bias": {},
        "stream_options": {"include_usage": True},
    },
    "responses": {
        "instructions": "i",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
            {"type": "item_reference", "id": "msg_t0"},
        ],
        "previous_response_id": "resp_t0",
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "text"}},
        "include": ["reasoning.encrypted_content"],
    },
    "messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "auto"},
        "stop_sequences": ["a"],
        "output_config": {"effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
}


def with_one_value_changed(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        for other in (None, True, -1, 1.5, "", [[]], {"type": []}, *with_one_value_changed(value[key])):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.parametrize("path", FULL_REQUESTS)
def test_a_wrong_type_anywhere_gets_400_or_leaves_a_request_in_the_contract_s_form(served, path):
    episode, full = served.episode(), FULL_REQUESTS[path] | COMMON
    episode.ask("responses", {"input": "Hello"})
    assert episode.ask(path, full).status == 200
    assert {episode.ask(path, body).status for body in with_one_value_changed(full)} == {200, 400}
    for request in episode.requests:
        calls = [call for message in request.messages for call in message.get("tool_calls", ())]
        texts = [value for message in request.messages for name, value in message.items() if name != "tool_calls"]
        texts += [*request.stop, *(each["function"]["name"] for each in (*calls, *request.tools))]
        assert all(isinstance(text, str) for text in texts)
        assert all(isinstance(call["function"]["arguments"], dict) for call in calls)
        assert request.max_tokens in (None, 3)


def test_an_unknown_route_gets_404_with_the_routes(served):
    answer = served.episode().ask("embeddings", {"input": "a"})
    assert answer.status == 404
    assert "/v1/chat/completions" in answer.json["error"]["message"]


def test_the_run_s_sampling_settings_are_imposed_with_one_warning(served, caplog):
    with caplog.at_level(logging.WARNING):
        served.episode().ask(*CHAT)
        assert caplog.messages == []
        for name, value in (("temperature", 0), ("top_p", 0.5), ("top_k", 5), ("seed", 1)):
            assert served.episode().ask("chat/completions", {"messages": HELLO, name: value}).status == 200
    (warning,) = caplog.messages
    assert "temperature" in warning


def test_a_thousand_episodes_wait_at_once_from_the_usual_limit_of_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def ask_all(episodes):
        async def ask(endpoint):
            headers = {"x-api-key": endpoint.api_key}
            async with client.post(f"{endpoint.base_url}/chat/completions", json=CHAT[1], headers=headers) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
            answers = asyncio.gather(*(ask(episode.endpoint) for episode in episodes))
            while not (answers.done() or all(episode.requests for episode in episodes)):
                await asyncio.sleep(0.01)
            for episode in episodes:
                episode.session.released.set()
            return await answers

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with Served() as served:
            episodes = [served.episode(turn(str(number)), held=True) for number in range(1000)]
            assert served.run(ask_all(episodes)) == [str(number) for number in range(1000)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
