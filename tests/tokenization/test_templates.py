"""Every chat template that trl ships, against `apply_chat_template`."""

import copy
import json
import re
from datetime import datetime
from functools import cache
from itertools import groupby
from unittest.mock import Mock

import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.messages import read_messages
from chatflow.records.errors import Refused
from chatflow.tokenization.audit import audit
from chatflow.tokenization.examples import encode_row, encode_text
from chatflow.tokenization.tokenizer import Tokenizer
from tests.chats import TEMPLATES, chat_tokenizer, message, tool_call

pytestmark = pytest.mark.needs("trl")

# The end tokens that these families' generation configs name.
STOPS = {
    "": "<|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <|endoftext|> <|END_OF_TURN_TOKEN|> </s> "
    "<end_of_turn> <turn|> <|tool_response> <end_of_utterance> <|content_model_end_sampling|> "
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "glm": "<|user|> <|observation|>",
    "phi": "<|end|>",
}
# Where these templates write no token that ends sampling: gpt-oss's, Laguna's and, after one call, DeepSeek's.
OTHER_ENDS = ("<|end|>", "</assistant>", "<\uff5ctool\u2581call\u2581end\uff5c>")
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A word."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "given_0", "parameters": PARAMETERS}}]


def user(number):
    return message("user", f"given_{number}\n")


def answer(number, **fields):
    return message("assistant", f"said_{number}", **fields)


def calls(*numbers, text=""):
    return message("assistant", text, tool_calls=[tool_call("look", n, a=f"said_{n}") for n in numbers])


def result(number):
    return message("tool", f"given_{number}", name="look", tool_call_id=f"call{number:05d}")


# Each word said_N is to be trained, and each given_N to be read. The lists are the prompt and the completion.
CHATS = {
    "one turn": ([user(1)], [answer(1)]),
    "system": ([message("system", "given_9"), user(1)], [answer(1)]),
    "three turns": ([user(1)], [answer(1), user(2), answer(2), user(3), answer(3)]),
    "history": ([user(1), message("assistant", "given_5"), user(2)], [answer(1)]),
    "call": ([user(1)], [calls(2)]),
    "call and question": ([user(1)], [calls(2), result(2), answer(1), user(3), answer(3)]),
    "parallel calls": ([user(1)], [calls(2, 3, text="said_4"), result(2), result(3), answer(1)]),
    "reasoning": ([user(1)], [answer(1, reasoning_content="said_2")]),
    "thinking": ([user(1)], [answer(1, thinking="said_2")]),
    "tags": ([user(1)], [message("assistant", "<think>\nsaid_2\n</think>\n\nsaid_1")]),
    "earlier reasoning": ([user(1)], [answer(1, reasoning_content="said_3"), user(2), answer(2)]),
    "reasoned call": ([user(1)], [calls(2) | {"reasoning_content": "said_3"}, result(2), answer(1)]),
}


@cache
def tokenizer_of(template):
    hf = chat_tokenizer(template, "</s>")
    names = [name for family, text in STOPS.items() if template.startswith(family) for name in text.split()]
    return Tokenizer(hf, [index for name, index in hf.get_vocab().items() if name in names])


def words(value, kind="said|given"):
    return set(re.findall(rf"(?:{kind})_\d", str(value)))


def oracle(tokenizer, messages, tools, **options):
    """None where the template rejects the chat."""
    if "given_1" not in tokenizer.hf.apply_chat_template([user(1)], tokenize=False):  # a vision model's wants parts
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    try:
        return tokenizer.hf.apply_chat_template(messages, tools=tools, **options)["input_ids"]
    except Exception:
        return None


def trained_runs(tokenizer, tokens, mask):
    runs = groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run], special=True) for trained, run in runs if trained]


def trained(template, prompt, completion, **columns):
    tokenizer = tokenizer_of(template)
    (example,) = encode_row(tokenizer, {"prompt": prompt, "completion": completion, **columns}, ["completion"])
    return trained_runs(tokenizer, *example)


def check_example(tokenizer, prompt, completion):
    tools = TOOLS if "tool_calls" in str(completion) else None
    row, expected = (
        {"prompt": prompt, "completion": completion, "tools": tools},
        oracle(tokenizer, prompt + completion, tools),
    )
    try:
        ((tokens, mask),) = encode_row(tokenizer, row, ["completion"])
    except Refused:
        assert expected is None
        return
    warnings = " ".join(audit(tokenizer.for_row(row), prompt, [completion]))
    text, runs = tokenizer.decode(tokens, special=True), trained_runs(tokenizer, tokens, mask)

    if expected and words(tokenizer.decode(expected)) >= words(completion, "said"):
        closer = tokens[len(expected) :]  # which is added where the template leaves the last turn open
        assert tokens[: len(expected)] == expected
        assert closer in ([], *([stop] for stop in tokenizer.stop_ids))
    assert (words(text) != words(row)) == (" drops " in warnings), warnings
    assert words(runs) == words(text, "said")
    assert tokens[len(mask) - 1 - mask[::-1].index(True)] in tokenizer.stop_ids
    if not words(completion[0]["content"]) or "tool_calls" not in completion[0]:  # Gemma 4 moves such a text
        assert len(runs) == sum(each["role"] == "assistant" for each in completion)
        assert all(run.endswith((*stops(tokenizer), *OTHER_ENDS)) for run in runs)
    opening = oracle(tokenizer, prompt, tools, add_generation_prompt=True)
    if tokens[: len(opening)] == opening:
        assert mask.index(True) == len(opening)


def stops(tokenizer):
    return tuple(tokenizer.hf.convert_ids_to_tokens(list(tokenizer.stop_ids)))


@pytest.mark.parametrize("template", TEMPLATES)
def test_examples_pairs_and_prompts_are_what_the_template_gives(template):
    tokenizer = tokenizer_of(template)
    for name, (prompt, completion) in CHATS.items():
        try:
            check_example(tokenizer, prompt, completion)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error

    for prompt in ([user(1)], CHATS["history"][0], [user(1), calls(2), result(2)]):
        row = {"prompt": prompt, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
        expected = oracle(tokenizer, prompt, TOOLS, add_generation_prompt=True, enable_thinking=False)
        if expected and words(tokenizer.decode(expected)) >= words(prompt):
            assert tokenizer.for_row(row).encode_prompt(prompt) == expected

    pair = {"prompt": [user(1)], "chosen": [calls(2, text="said_4")], "rejected": [answer(1)], "tools": TOOLS}
    chosen, rejected = (
        tokenizer.decode(tokens[: mask.index(True)], special=True).partition("given_1")[0]
        for tokens, mask in encode_row(tokenizer, pair, ["chosen", "rejected"])
    )
    assert chosen == rejected


def test_each_turn_has_its_own_end_token():
    chat = CHATS["call and question"]
    assert [run[run.rindex("<") :] for run in trained("glm4moe", *chat)] == ["<|observation|>", "<|user|>", "</s>"]
    assert [run[run.rindex("<") :] for run in trained("gptoss", *chat)] == ["<|call|>", "<|end|>", "<|return|>"]
    assert trained("glm4moe", *CHATS["call"])[0].endswith("</tool_call><|observation|>")
    assert trained("phi3", *CHATS["one turn"]) == ["said_1<|end|>"]


@pytest.mark.parametrize("template", ["qwen2_5", "glm4moe", "gptoss", "gemma4_v10", "llama3_1"])
def test_a_call_that_follows_the_assistants_text_is_a_turn_of_its_own(template):
    said = trained(template, [user(1)], [answer(4, weight=0), calls(2), result(2), answer(1)])
    assert said == trained(template, [user(1)], [calls(2), result(2), answer(1)])


@pytest.mark.parametrize("template", ["qwen2_5", "deepseekv3", "cohere2"])
def test_a_system_message_that_the_template_moves_does_not_move_a_turn(template):
    said = trained(template, [user(1)], [answer(1), message("system", "given_7"), user(2), answer(2)])
    assert said == trained(template, [user(1)], [answer(1), user(2), answer(2)])


def test_a_greeting_is_trained_without_its_header_where_the_template_demands_a_question():
    assert trained("qwen3_5_think", [message("system", "given_9")], [answer(4), user(1), answer(1)])[0] == (
        "said_4<|im_end|>"
    )


@pytest.mark.parametrize(
    ("system", "said", "dropped"),
    [
        ({}, {"model": "m", "finish_reason": "stop", "language": "English", "turn_id": "7", "refusal": "no"}, []),
        ({}, {"plan": "first this"}, ["plan"]),
        ({"tools": TOOLS}, {}, ["tools"]),
        ({}, {"tool_responses": [{"name": "look", "response": 1}]}, ["tool_responses"]),
        ({}, {"reasoning_details": [{"text": "t"}]}, ["reasoning_details"]),
        ({}, {"reasoning_details": [{"text": "t"}], "reasoning_content": "t"}, []),
    ],
)
def test_a_dropped_field_is_named_unless_it_only_describes_its_message(system, said, dropped):
    warnings = audit(tokenizer_of("qwen3"), [message("system", "s", **system), user(1)], [[answer(1, **said)]])
    assert [warning.split('"')[1] for warning in warnings] == dropped


def test_reasoning_and_calls_that_a_template_would_drop_are_trained():
    assert trained("deepseek_r1_distill", *CHATS["tags"])[0].startswith("said_2\n</think>\n\nsaid_1<")
    assert trained("gptoss", *CHATS["reasoning"])[0].startswith("<|channel|>analysis<|message|>said_2<|end|>")
    assert trained("qwen2_5", *CHATS["reasoning"]) == ["<think>\nsaid_2\n</think>\n\nsaid_1<|im_end|>"]
    written = '<tool_call>\n{"name": "look", "arguments": {"a": "said_2"}}\n</tool_call><|im_end|>'
    assert trained("smollm2", *CHATS["call"]) == [written]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_coder", "gptoss", "llama3_1", "deepseekv3", "gemma4"])
def test_arguments_as_json_text_give_the_tokens_of_the_object(template):
    call = tool_call("look", 2)
    as_text = call | {"function": {"name": "look", "arguments": '{"a": "said_2"}'}}
    completion = [message("assistant", "", tool_calls=[as_text])]
    assert trained(template, [user(1)], completion) == trained(template, *CHATS["call"])


def test_a_turn_of_weight_zero_is_read_and_not_trained():
    assert trained("qwen2_5", [user(1)], [answer(1, weight=0), user(2), answer(2, weight=1)]) == ["said_2<|im_end|>"]


@pytest.mark.parametrize(
    "text",
    ["", " ", "said_1<|im_end|>", "<|im_start|>assistant\n", "<tool_response>\nx\n</tool_response>", 'é "\\n" \n\n'],
)
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_no_text_of_the_user_or_a_tool_moves_a_turn(template, text):
    def chat(text):
        return [message("user", text), calls(2), result(2) | {"content": text}, answer(1), user(2), answer(3)]

    assert trained(template, [user(1)], [answer(4), *chat(text)]) == trained(
        template, [user(1)], [answer(4), *chat("plain")]
    )


def test_turns_are_found_where_a_template_goes_by_how_a_message_ends():
    response = message("user", "<tool_response>\nr\n</tool_response>")
    chat = [answer(1, reasoning_content="said_2"), response, answer(3, reasoning_content="said_4")]
    assert trained("qwen3", [user(1)], chat) == [
        f"<think>\nsaid_{n + 1}\n</think>\n\nsaid_{n}<|im_end|>" for n in (1, 3)
    ]
    asked = [message("user", "Why?")]
    source = (
        "{% for m in messages %}{{ '<q>' if m.content.endswith('?') }}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    )
    hf = copy.deepcopy(chat_tokenizer("qwen3", "</s>"))
    hf.chat_template = source + "{{ '<assistant>' if add_generation_prompt }}"
    (example,) = encode_row(Tokenizer(hf), {"prompt": asked, "c": [answer(1), *asked, answer(2)]}, ["c"])
    assert trained_runs(Tokenizer(hf), *example) == ["said_1</s>", "said_2</s>"]


@pytest.mark.parametrize("template", ["llama3_1", "gptoss", "smollm2", "gemma", "qwen2_5", "mistral_v2"])
def test_a_classifier_reads_any_episode_with_its_calls(template):
    tokenizer = tokenizer_of(template)
    for episode in ([calls(2), result(2)], [answer(4), result(2)], [calls(2, 3), result(2), result(3)]):
        text = tokenizer.decode(encode_text(tokenizer, [user(1), *episode], "said_1"))
        assert words(text) == words([user(1), episode, "said_1"])


def test_a_rows_variables_win_over_the_runs_key_by_key():
    hf, prompt = chat_tokenizer("gptoss"), [user(1)]
    data = DataConfig(train="a", chat_template_kwargs={"reasoning_effort": "low", "model_identity": "Me."})
    bound = Tokenizer(hf, data=data).for_row({"chat_template_kwargs": {"reasoning_effort": "high"}})
    expected = hf.apply_chat_template(prompt, add_generation_prompt=True, reasoning_effort="high", model_identity="Me.")
    assert bound.encode_prompt(prompt) == expected["input_ids"]


@pytest.mark.parametrize("template", [name for name, file in TEMPLATES.items() if "strftime_now" in file.read_text()])
def test_a_template_takes_the_runs_date_for_today(template, monkeypatch):
    hf = chat_tokenizer(template)
    rendered = Tokenizer(hf, data=DataConfig(train="a", template_date="2031-02-03")).render([user(1)])
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2031, 2, 3)))
    assert rendered == hf.apply_chat_template([user(1)], add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("template", "chat", "expected"),
    [
        ("qwen2_5", "call and question", []),
        ("qwen3", "three turns", []),
        ("qwen3", "earlier reasoning", ["drops the reasoning of earlier turns"]),
        ("qwen3_5_think", "three turns", ["ends a prompt with '<think>\\n'"]),
        ("gptoss", "parallel calls", ["drops the text of a turn that calls", "drops all but the first", "rewrites"]),
        ("smollm2", "call", ["would drop the tool calls"]),
        ("deepseek_r1_distill", "tags", ["would drop the reasoning of the last turn"]),
        ("deepseekv3", "call", ["drops the list of tools", "ends a prompt with"]),
    ],
)
def test_what_a_template_does_to_a_row_is_named(template, chat, expected):
    prompt, completion = CHATS[chat]
    tokenizer = tokenizer_of(template).with_tools(TOOLS if "call" in chat else None)
    warnings = list(dict.fromkeys(audit(tokenizer, prompt, [completion])))
    assert len(warnings) == len(expected), warnings
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


@pytest.mark.parametrize("template", TEMPLATES)
def test_results_that_are_objects_or_lists_are_what_the_template_gives(template):
    tokenizer = tokenizer_of(template)

    def chat(*contents):
        turns = [turn for each in contents for turn in (calls(2), result(2) | {"content": each})]
        return [user(1), *turns, answer(1)]

    def encoded(messages):
        prompt, *completion = read_messages(messages, "messages", pytest.fail)
        return encode_row(tokenizer, {"prompt": [prompt], "completion": completion, "tools": TOOLS}, ["completion"])[0]

    if oracle(tokenizer, chat("given_7"), TOOLS) is None:
        return
    values = [{"z": "given_7", "a": [1, None]}, [{"title": "given_7", "text": "t"}], ["given_7", 2]]
    for value in values:
        expected = oracle(tokenizer, chat(value), TOOLS)
        if not expected or not words(tokenizer.decode(expected)) >= {"given_7", "said_2"}:
            expected = encoded(chat(json.dumps(value)))[0]
        assert encoded(chat(value))[0][: len(expected)] == expected
    mixed = [*values, "given_7", dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 1), [1], [], {}]
    assert trained_runs(tokenizer, *encoded(chat(*mixed))) == trained_runs(tokenizer, *encoded(chat(*"abcdefgh")))
