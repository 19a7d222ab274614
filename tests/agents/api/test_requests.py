import pytest

from chatflow.agents.api import limits
from tests.agents.api.endpoints import turn

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"
HELLO = {"role": "user", "content": "Hello"}
BODIES = {CHAT: {"messages": [HELLO]}, RESPONSES: {"input": [HELLO]}, MESSAGES: {"messages": [HELLO]}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {}}}


def ask(episode, path, **fields):
    return episode.ask(path, BODIES[path] | fields)


def request_for(served, path, **fields):
    episode = served.episode()
    answer = ask(episode, path, **fields)
    assert answer.status == 200, answer.text
    return episode.requests[0]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = [
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"logprobs": True}, "logprobs"),
    (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty"),
    (CHAT, {"logit_bias": {"5": 1}}, "logit_bias"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"guided_regex": "a+"}, "guided_regex"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    (CHAT, {"messages": user({"type": "input_audio", "input_audio": {"data": ""}})}, "messages[0].content[0].type"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [HELLO] * (limits.MAX_MESSAGES + 1)}, "messages"),
    (CHAT, {"tools": [{"function": {"name": "f"}}] * (limits.MAX_TOOLS + 1)}, "tools"),
    (CHAT, {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
    (CHAT, {"n": limits.MAX_CHOICES + 1}, "n"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (RESPONSES, {"tool_choice": "required"}, "tool_choice"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}}, "text.format"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"input": user({"type": "input_file", "file_id": "a"})}, "input[0].content[0].type"),
    (RESPONSES, {"input": [{"type": "web_search_call", "id": "a"}]}, "input[0].type"),
    (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice.type"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.format"),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
    (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0].type"),
    (
        MESSAGES,
        {"messages": user({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "document"}]})},
        "messages[0].content[0].content[0].type",
    ),
]


@pytest.mark.parametrize(("path", "fields", "place"), REFUSED, ids=[f"{path}-{place}" for path, _, place in REFUSED])
def test_what_cannot_be_honoured_gets_400_in_the_api_s_form(served, path, fields, place):
    episode = served.episode()
    answer = ask(episode, path, **fields)
    error = answer.json["error"]
    assert (answer.status, error["type"], episode.requests) == (400, "invalid_request_error", [])
    assert error["message"].startswith(f"`{place}` ")
    assert answer.json["type"] == "error" if path == MESSAGES else error["param"] == place


NEUTRAL = {
    CHAT: {
        "frequency_penalty": 0.0,
        "logprobs": False,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "audio": None,
        "stop": [""],
        "reasoning_effort": "low",
        "user": "me",
    },
    RESPONSES: {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "truncation": "disabled",
        "tools": [],
        "prompt_cache_key": "a",
    },
    MESSAGES: {
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "metadata": {"user_id": "me"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tool_choice": {"type": "auto"},
        "system": [],
    },
}


@pytest.mark.parametrize("path", BODIES)
def test_values_that_ask_for_nothing_change_nothing(served, path):
    assert request_for(served, path, **NEUTRAL[path]) == request_for(served, CHAT)


def test_the_limit_stop_strings_and_tool_choice_reach_the_episode(served):
    for path, fields, stop in (
        (CHAT, {"max_completion_tokens": 7, "max_tokens": 9, "stop": "END", "tool_choice": "none"}, ("END",)),
        (RESPONSES, {"max_output_tokens": 7, "tool_choice": "none"}, ()),
        (MESSAGES, {"max_tokens": 7, "stop_sequences": ["a", "b"], "tool_choice": {"type": "none"}}, ("a", "b")),
    ):
        request = request_for(served, path, **fields)
        assert (request.max_tokens, request.stop, request.may_call_tools) == (7, stop, False)


@pytest.mark.parametrize(
    ("line", "finish_reason", "status", "stop_reason"),
    [
        (turn("a"), "stop", "completed", ("end_turn", None)),
        (turn("a", stop_string="END"), "stop", "completed", ("stop_sequence", "END")),
        (turn("a", finish_reason="length"), "length", "incomplete", ("max_tokens", None)),
        (turn("a", ("f", {})), "tool_calls", "completed", ("tool_use", None)),
    ],
)
def test_each_api_says_why_a_turn_ended_and_what_it_used(served, line, finish_reason, status, stop_reason):
    episode = served.episode(line, line, line)
    completion, response, message = (ask(episode, path, model="any/name").json for path in BODIES)
    assert completion["model"] == response["model"] == message["model"] == "any/name"
    assert (completion["choices"][0]["finish_reason"], response["status"]) == (finish_reason, status)
    assert (message["stop_reason"], message["stop_sequence"]) == stop_reason
    assert completion["usage"] == {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
    for usage in (response["usage"], message["usage"]):
        assert (usage["input_tokens"], usage["output_tokens"]) == (11, 5)


def test_an_agent_that_takes_one_call_a_turn_is_given_the_first(served):
    episode = served.episode(*[turn("", ("first", {}), ("second", {}))] * 3)
    for answer in (
        ask(episode, CHAT, parallel_tool_calls=False),
        ask(episode, RESPONSES, parallel_tool_calls=False),
        ask(episode, MESSAGES, tool_choice={"type": "auto", "disable_parallel_tool_use": True}),
    ):
        assert "first" in answer.text and "second" not in answer.text


def test_several_streamed_calls_come_in_one_chunk_with_their_indices(served):
    events = ask(served.episode(turn("", ("f", {"a": 1}), ("g", {}))), CHAT, stream=True).events
    (calls,) = filter(None, (event["choices"][0]["delta"].get("tool_calls") for event in events))
    assert [(call["index"], call["function"]["arguments"]) for call in calls] == [(0, '{"a": 1}'), (1, "{}")]


def test_the_billing_line_that_changes_in_every_request_is_dropped(served):
    line = "x-anthropic-billing-header: cc_version=2.1; cch=5f3a1;"
    expected = [{"role": "system", "content": "Be brief."}, HELLO]
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    assert request_for(served, MESSAGES, system=blocks).messages == expected
    assert request_for(served, MESSAGES, system=f"{line}\n\nBe brief.").messages == expected
    assert request_for(served, CHAT, messages=[{"role": "system", "content": line}, *expected]).messages == expected
    quoted = [{"role": "user", "content": line}]
    assert request_for(served, MESSAGES, messages=quoted).messages == quoted


@pytest.mark.parametrize(("path", "name"), [(CHAT, "messages"), (RESPONSES, "input")])
def test_a_developer_s_message_is_a_system_message_wherever_it_stands(served, path, name):
    developer, system = ({"role": role, "content": "Be brief."} for role in ("developer", "system"))
    assert request_for(served, path, **{name: [developer, HELLO, developer]}).messages == [system, HELLO, system]


@pytest.mark.parametrize("arguments", ["", " ", "{}", "{ }", "null", None, {}])
def test_a_turn_that_is_echoed_in_pieces_or_reserialised_is_one_message(served, arguments):
    call = CALL | {"function": {"name": "f", "arguments": arguments}}
    text, calls = {"role": "assistant", "content": "a"}, {"role": "assistant", "content": None, "tool_calls": [call]}
    for pieces in ([text, calls], [calls, text], [calls | text]):
        assert request_for(served, CHAT, messages=[HELLO, *pieces]).messages == [HELLO, text | {"tool_calls": [CALL]}]


def test_two_texts_of_the_assistant_are_two_turns_except_in_anthropic_s_api(served):
    messages = [HELLO, {"role": "assistant", "content": "It is"}, {"role": "assistant", "content": " 5."}]
    assert request_for(served, CHAT, messages=messages).messages == messages
    assert request_for(served, MESSAGES, messages=messages).messages[1:] == [messages[1] | {"content": "It is 5."}]


def test_anthropic_s_tool_results_and_the_text_after_them_are_separate_messages(served):
    text = {"type": "text", "text": "a"}
    blocks = [{"type": "tool_result", "tool_use_id": "c", "content": [text, text]}, text]
    assert request_for(served, MESSAGES, messages=user(*blocks)).messages == [
        {"role": "tool", "content": "a\na", "tool_call_id": "c"},
        {"role": "user", "content": "a"},
    ]


def test_a_response_continues_alike_by_its_id_its_items_or_references_to_them(served):
    episode = served.episode(turn("a", ("f", {}), reasoning="r"))
    response = ask(episode, RESPONSES, instructions="These are not carried over.").json
    output, result = response["output"], {"type": "function_call_output", "call_id": "call_0_0", "output": "5"}
    ask(episode, RESPONSES, previous_response_id=response["id"], input=[result])
    for items in (
        output,
        [{"type": "item_reference", "id": item["id"]} for item in output],
        [{"id": item["id"]} for item in output],
        [output[0] | {"content": None}, *output[1:]],
    ):
        ask(episode, RESPONSES, input=[HELLO, *items, result])
    expected = [
        HELLO,
        {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [CALL | {"id": "call_0_0"}]},
        {"role": "tool", "content": "5", "tool_call_id": "call_0_0"},
    ]
    assert [request.messages for request in episode.requests[1:]] == [expected] * 5


def test_a_response_that_was_not_to_be_stored_cannot_be_continued(served):
    episode = served.episode()
    response = ask(episode, RESPONSES, store=False).json
    error = ask(episode, RESPONSES, previous_response_id=response["id"]).json["error"]
    assert error["code"] == "previous_response_not_found"
