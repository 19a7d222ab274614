"""What is run, and what is not, of the turns that a model may write."""

import copy
import json

import pytest

from chatflow.tokenization.tokenizer import Tokenizer
from tests.chats import message
from tests.envs.playing import Desk, play, tokenizer_for

pytestmark = pytest.mark.needs("trl")

END = "<|im_end|>"
PING = '{"name": "ping", "arguments": {}}'
TAGGED = f"<tool_call>\n{PING}\n</tool_call>"
XML = "<tool_call>\n<function=ping>\n</function>\n</tool_call>"
HARMONY = " to=functions.ping<|channel|>commentary json<|message|>{}"
DEEPSEEK = "<\uff5ctool\u2581call\u2581begin\uff5c>ping<\uff5ctool\u2581sep\uff5c>"


def changed(template, tokens=(), **attributes):
    """A template's tokenizer with further special tokens, or other attributes."""
    original = tokenizer_for(template)
    hf = copy.deepcopy(original.hf)
    hf.add_tokens(list(tokens), special_tokens=True)
    for name, value in attributes.items():
        setattr(hf, name, value)
    return Tokenizer(hf, original.stop_ids)


def names(played):
    return [name for name, _ in played.calls]


@pytest.mark.parametrize("template", ["smollm2", "qwen3_coder", "glm4moe"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<tool_call>\n{"name": "a", "arguments": {"x": {"name": "b", "arguments": {}}}}\n</tool_call>', ["a"]),
        ('[{"name": "a", "arguments": {}}, {"name": "b", "parameters": {}}]', ["a", "b"]),
        ('{"type": "function", "function": {"arguments": {}, "name": "a"}}', ["a"]),
        (f"<tool_call>\n```json\n{PING}\n```\n</tool_call>", ["ping"]),
        (f"<tool_call>{PING}{PING}", ["ping", "ping"]),
        ('<tool_call>{"name": "ping", "arguments": "{}"}</tool_call>', ["ping"]),
        ('{"name": "a", "arguments": 1} {"name": "Ann"} {x} {"a": ', []),
        pytest.param('{"a":' * 1100, [], id="deep"),
        pytest.param(json.dumps({"name": "echo", "arguments": {"text": "é\\" * 999}}), ["echo"], id="long"),
    ],
)
def test_a_json_object_with_a_name_and_arguments_is_a_call_in_any_wrapping(template, text, expected):
    played = play(template, text, "Done.")
    assert names(played) == expected and len(played.results) == len(expected)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", f"<think>{TAGGED}</think>No."),
        ("qwen3", f"<think>{TAGGED}"),
        ("qwen3", f"{TAGGED}</think>No."),
        ("qwen3", f"<think>a</think>No.<think>{TAGGED}"),
        ("qwen3", f"<think>a</think>{TAGGED}</think>No."),
        ("qwen3", "<think><tool_call>{broken</think>No."),
        ("qwen3_5_think", XML),
        ("qwen3_5_think", f"{XML}</think>No."),
        ("deepseek_r1_distill", PING),
        ("glm4_7", "<tool_call>ping</tool_call>"),
        ("mistral_medium_3_5", "[THINK][TOOL_CALLS]ping[ARGS]{}[/THINK]No."),
        ("mistral_medium_3_5", f"[THINK]{PING}"),
        ("gemma4", "<|channel>thought\n<|tool_call>call:ping{}<tool_call|><channel|>No."),
        ("gemma4", f"<|channel>thought\n{PING}"),
        ("gptoss", f"<|channel|>analysis<|message|>{PING}<|end|><|start|>assistant<|channel|>final<|message|>No."),
        ("gptoss", f"<|channel|>analysis<|message|>{HARMONY}"),
        ("gptoss", "<|channel|>analysis to=functions.ping<|message|>{}<|call|>"),
        ("gptoss", " to=functions.ping<|channel|>analysis<|message|>{}<|call|>"),
        ("muse_spark", ' to=self<|message|><atem:invoke name="ping"></atem:invoke>'),
        ("inkling", f"<|content_thinking|>{PING}<|end_message|>"),
    ],
)
def test_nothing_inside_reasoning_is_run(template, text):
    played = play(template, text, "Done.")
    assert (played.calls, played.results, played.result.reward) == ([], [], 1)


def test_reasoning_in_special_tokens_is_kept_apart_and_cannot_be_closed_by_spelling():
    tokenizer = changed("qwen3", ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    played = play(tokenizer, f"<think>{TAGGED}</think>Well.{TAGGED}{END}", f"<think>a</think>b{END}")
    call = {"type": "function", "function": {"name": "ping", "arguments": {}}}
    assert played.result.transcript == [
        message("assistant", "Well.", reasoning_content=f"\n{PING}\n".strip(), tool_calls=[call]),
        message("tool", "pong", name="ping"),
        message("assistant", "b", reasoning_content="a"),
    ]
    assert played.result.text == "ab"
    hf = tokenizer.hf
    spelled = hf.encode("</think>", split_special_tokens=True)
    assert not play(tokenizer, hf.encode("<think>") + spelled + hf.encode(TAGGED), "Done.").results


def test_reasoning_that_the_prompt_began_is_not_run_and_a_users_tag_begins_none():
    begun = {"prompt": [message("user", "Go."), message("assistant", "<think>I might")]}
    assert not play("qwen2_5", TAGGED, "Done.", row=begun).results
    assert play("qwen2_5", f"</think>{TAGGED}", TAGGED, "Done.", row=begun).results == ["pong", "pong"]
    assert play("qwen2_5", TAGGED, "Done.", row={"prompt": [message("user", "Use <think>")]}).results == ["pong"]


def test_a_templates_own_reasoning_tags_are_learned():
    source = tokenizer_for("qwen3").hf.chat_template.replace("think>", "muse>")
    assert names(play(changed("qwen3", chat_template=source), f"<muse>{TAGGED}</muse>{TAGGED}", "Done.")) == ["ping"]


def test_an_answer_keeps_its_text_where_the_template_reads_reasoning_from_it():
    text = "<think>\na\n</think>\n\nb"
    played = play("qwen3", text + END)
    assert (played.result.transcript, played.result.text) == ([message("assistant", text)], text)


@pytest.mark.parametrize(
    ("template", "text", "name", "cause"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "echo", "arguments": {"text": }}\n</tool_call>', "echo", "not valid JSON"),
        ("qwen2_5", "<tool_call>ping()</tool_call>", "unknown", "not valid JSON"),
        ("qwen2_5", '<tool_call>{"name": "ping", "arguments": [1]}</tool_call>', "ping", "not an object"),
        ("smollm2", '<tool_call>{"name": "echo", "text": "a"}</tool_call>', "echo", 'not under "arguments"'),
        ("llama3_1", '{"name": "echo", "parameters": {"text": "a}', "echo", "Unterminated string"),
        ("qwen3_coder", "<tool_call>\n<function=echo>\n<parameter=text>\nrm -r", "echo", "</parameter>"),
        ("glm4moe", "<tool_call>echo\n<arg_value>a</arg_value>\n</tool_call>", "echo", "expected <arg_key>"),
        ("gptoss", HARMONY[:-1], "ping", "not valid JSON"),
        ("mistral_medium_3_5", "[TOOL_CALLS]ping[ARGS]", "ping", "not valid JSON"),
        ("deepseekv3_v5", DEEPSEEK + "[", "ping", "not valid JSON"),
        ("gemma4", "<|tool_call>call:echo{text:a}<tool_call|>", "echo", "expected a value"),
        ("lfm2_v2", "<|tool_call_start|>[echo('a')]<|tool_call_end|>", "echo", "expected key=value"),
        ("lfm2_v2", "<|tool_call_start|>[echo(text=open('f'))]<|tool_call_end|>", "echo", "expected a value"),
        pytest.param("qwen2_5", PING.replace("{}", '{"a":' * 99 + "1" + "}" * 99), "ping", "nested", id="deep"),
    ],
)
def test_a_broken_call_is_shown_to_the_model_as_an_error_and_counted(template, text, name, cause):
    played = play(template, text + tokenizer_for(template).hf.eos_token, "Done.")
    turn, result, _ = played.result.transcript
    assert turn == message("assistant", text.strip()) and (result["role"], result["name"]) == ("tool", name)
    assert cause in result["content"] and "the tool call cannot be read" in played.observation()
    assert (played.count("tool_calls"), played.count("tool_errors")) == (1, 1)


def test_calls_around_a_broken_one_run_and_endless_broken_ones_get_few_answers():
    played = play("qwen2_5", f"{TAGGED}<tool_call>{{</tool_call>{TAGGED}", "<tool_call>" * 999, "Done.")
    assert [result[:5] for result in played.results] == ["pong", "Error", "pong"] + ["Error"] * 16


def test_a_turn_that_repeats_a_call_without_end_has_only_its_first_calls_run():
    played = play("qwen2_5", TAGGED * 130, "Done.")
    assert len(played.calls) == played.results.count("pong") == 128 and "the 2 after them" in played.results[-1]


@pytest.mark.parametrize(
    ("template", "text", "calls"),
    [
        ("gptoss", '<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{"text": "a"}<|call|>', 1),
        ("mistral_medium_3_5", '[TOOL_CALLS] [{"name": "echo", "arguments": {"text": "a"}, "id": "1"}]', 1),
        ("llama3_1", '{"name": "echo", "parameters": {"text": "a"}}; ' * 2, 2),
        ("lfm2", '<|tool_call_start|>[echo(text="a")]<|tool_call_end|>', 1),
        ("qwen3_coder", "<function=echo><parameter=text>a</parameter></function>", 1),
    ],
)
def test_forms_that_a_template_does_not_write_itself_are_read(template, text, calls):
    played = play(template, text, "Done.")
    assert (played.calls, played.results) == ([("echo", {"text": "a"})] * calls, ["a"] * calls)
    assert "echo" not in played.result.transcript[0]["content"]


def test_unquoted_values_take_the_types_of_the_tools_schema():
    def pick(either: int | str, maybe: str | None, whole: int, flag: bool):
        """Picks.

        Args:
            either: Any.
            maybe: Any.
            whole: Any.
            flag: Any.
        """

    class Picking(Desk):
        tools = (pick,)

    def read(*texts):
        pairs = zip(("either", "maybe", "whole", "flag"), texts, strict=True)
        inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in pairs)
        ((_, arguments),) = play("qwen3_coder", f"<function=pick>{inner}</function>", "Done.", env=Picking).calls
        return repr(list(arguments.values()))

    assert read("7", "null", "3.0", "True") == "[7, None, 3, True]"
    assert read("007", "7", "007", "maybe") == "['007', '7', 7, 'maybe']"
    assert read("a</parameter>b", "'a'", "1 2", "false") == """['a</parameter>b', "'a'", '1 2', False]"""


def test_an_unknown_format_is_read_by_the_tokenizers_own_response_template():
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<run {{ c.function.name }}>{{ c.function.arguments | tojson }}</run>"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<run (?P<name>\w+)>", "close": "</run>", "content": "json", "repeats": True}
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>", "content": "text"},
        "tool_calls": calls | {"transform": call},
        "content": {"close": END, "content": "text"},
    }
    own = {"defaults": {"role": "assistant"}, "start_anchor": "<|im_start|>assistant\n", "fields": fields}
    tokenizer = changed("qwen2_5", chat_template=source, response_template=own)
    played = play(tokenizer, f'So<run echo>{{"text": "a"}}</run><run ping>{{}}</run>{END}', f"Done.{END}")
    assert played.results == ["a", "pong"]
    chat = [message("user", "Go."), *played.result.transcript]
    assert played.ids == tokenizer.hf.apply_chat_template(chat, list(Desk.tools), return_dict=False)[:-1]
    assert "cannot be read" in play(tokenizer, f"<run ping>{{</run>{END}", "Done.").results[0]
    assert "cut off" in play(tokenizer, "<run ping>{}", "Done.").results[0]
    for thought in (f"<hm>{PING}<run ping>{{}}</run></hm>No.", "<think><run ping>{}</run></think>No."):
        assert not play(tokenizer, thought + END, "Done.").results


@pytest.mark.parametrize(
    ("template", "unclosed", "whole"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=echo>\n<parameter=text>\n{}\n{}</function>\n</tool_call>",
            "</parameter>",
        ),
        ("glm4moe", "<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>{}\n{}</tool_call>", "</arg_value>"),
    ],
)
def test_an_argument_without_its_end_does_not_swallow_the_next_call(template, unclosed, whole):
    played = play(template, unclosed.format("a", "") + unclosed.format("b", whole), "Done.")
    assert [arguments["text"].strip() for _, arguments in played.calls] == ["b"]
    assert "is missing" in played.results[0] and played.count("tool_errors") == 1


@pytest.mark.parametrize("tag", ["thinking", "reasoning"])
def test_reasoning_in_tags_that_a_prompt_asks_for_is_not_run_and_stays_in_the_message(tag):
    thought = f"<{tag}>Perhaps {TAGGED}</{tag}>"
    played = play("qwen3", thought + TAGGED + END, f"<{tag}>Again {TAGGED}{END}")
    assert played.calls == [("ping", {})]
    assert [each["content"] for each in played.result.transcript] == [thought, "pong", f"<{tag}>Again {TAGGED}"]


@pytest.mark.parametrize(
    ("opener", "call", "between", "closer"),
    [
        ("<TOOLCALL>[", '{"name": "NAME", "arguments": {"KEY": VALUE}}', ", ", "]</TOOLCALL>"),
        ("<a:call>\n", '<invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>', "\n", "</a:call>"),
        ("<b:tool_call>\n", "<function=NAME><parameter=KEY>VALUE</parameter></function>", "\n", "\n</b:tool_call>"),
    ],
)  # fmt: skip
def test_the_tags_around_a_turns_calls_are_no_words_and_are_not_written_twice(opener, call, between, closer):
    for name, source in {"NAME": "c.function.name", "KEY": "key", "VALUE": "value"}.items():
        call = call.replace(name, f"{{{{ {source} }}}}")
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}"
        f"{opener}{{% for c in m.tool_calls %}}{{% set key, value = c.function.arguments | dictsort | first %}}"
        f"{call}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}{closer}{{% endif %}}{END}{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    tokenizer = changed("qwen2_5", chat_template=source)
    calls = [{"type": "function", "function": {"name": "echo", "arguments": {"times": times}}} for times in (1, 2)]
    calling = message("assistant", "", tool_calls=calls)
    turn = tokenizer.hf.apply_chat_template([calling], tokenize=False).rpartition("assistant:")[2]
    played = play(tokenizer, turn, "Done.")
    assert played.result.transcript[0] == calling
    assert played.observation().startswith("<|im_start|>tool:")
