import csv
import json
import re

import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.records.errors import Refused
from tests.data.samples import assistant, call, calling, result, sharegpt, system, tool, user

Q, A, R, B, S = user("q"), assistant("a"), user("r"), assistant("b"), system("s")
TOOL = tool("f", x={"type": "integer"})
BARE = TOOL["function"]
F, G = {"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": "</think>"}}
CALL_F, CALL_G = call("f", {"x": 1}), call("g", {"y": "</think>"})
STANDARD = ("prompt", "completion", "chosen", "rejected", "tools", "chat_template_kwargs")


def standard(dataset):
    return {name: value for name, value in dataset.rows([0])[0].items() if name in STANDARD and value is not None}


FORMATS = {
    "trl-tools": (
        {"messages": [Q, calling("f", x=None)], "tools": [BARE], "chat_template_kwargs": {"k": None}},
        {"prompt": [Q], "completion": [calling("f", x=None)], "tools": [BARE], "chat_template_kwargs": {"k": None}},
    ),
    "trl-json-text": (
        {"messages": json.dumps([Q, A]), "tools": json.dumps([TOOL]), "chat_template_kwargs": '{"k": false}'},
        {"prompt": [Q], "completion": [A], "tools": [TOOL], "chat_template_kwargs": {"k": False}},
    ),
    "each-tool-as-text": ({"prompt": [Q], "Tools": [json.dumps(TOOL)]}, {"prompt": [Q], "tools": [TOOL]}),
    "other-fields": (
        {"messages": [Q | {"name": "n"}, assistant(None, reasoning_content="t", weight=0, mine=[None])]},
        {"prompt": [Q | {"name": "n"}], "completion": [assistant("", reasoning_content="t", weight=0, mine=[None])]},
    ),
    "flat-call-and-no-call": (
        {"messages": [Q, assistant("", tool_calls=[F]), result("1"), assistant("a", tool_calls=[])]},
        {"prompt": [Q], "completion": [calling("f", x=1), result("1"), A]},
    ),
    "an-answer-that-spells-a-message": (
        {"prompt": [Q], "completion": json.dumps(A)},
        {"prompt": [Q], "completion": json.dumps(A)},
    ),
    "sharegpt-tools": (
        {
            "conversations": sharegpt(
                ("human", "q"), ("function_call", json.dumps(F)), ("observation", "2"), ("gpt", "a")
            ),
            "system": "s",
            "tools": json.dumps([BARE]),
        },
        {"prompt": [S, Q], "completion": [calling("f", x=1), result("2", name="f"), A], "tools": [TOOL]},
    ),
    "sharegpt-speakers-and-fields": (
        {"conversations": [*sharegpt(("System", "s"), ("User", "q")), {"from": "bard", "value": "a", "weight": 0}]},
        {"prompt": [S, Q], "completion": [A | {"weight": 0}]},
    ),
    "sharegpt-by-field": (
        {"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}},
        {"prompt": [Q], "completion": [A]},
    ),
    "sharegpt-pair": (
        {
            "conversations": sharegpt(("human", "q"), ("gpt", "a"), ("human", "r")),
            "chosen": {"from": "function_call", "value": json.dumps(F)},
            "rejected": {"from": "gpt", "value": "b"},
            "system": "s",
        },
        {"prompt": [S, Q, A, R], "chosen": [calling("f", x=1)], "rejected": [B]},
    ),
    "sharegpt-pair-with-text": (
        {"conversations": sharegpt(("human", "q")), "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
    ),
    "pair-after-an-answered-conversation": (
        {"messages": [Q, A, R, B], "chosen": "b", "rejected": "c"},
        {"prompt": [Q, A, R], "completion": [B], "chosen": "b", "rejected": "c"},
    ),
    "pair-that-repeats-the-conversation": (
        {"system": "s", "messages": [Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": [S, Q], "chosen": [A], "rejected": [B]},
    ),
    "pair-that-parts-at-a-result": (
        {"chosen": [Q, calling("f"), result("1"), A], "rejected": [Q, calling("f"), result("2"), B]},
        {"prompt": [Q], "chosen": [calling("f"), result("1"), A], "rejected": [calling("f"), result("2"), B]},
    ),
    "alpaca": (
        {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [], "text": "### q"},
        {"prompt": [S, user("q\ni")], "completion": "a"},
    ),
    "alpaca-pair": (
        {"instruction": "r", "input": "", "history": [["q", "a"]], "chosen": "b", "rejected": "c"},
        {"prompt": [Q, A, R], "chosen": "b", "rejected": "c"},
    ),
    "alpaca-two-outputs": ({"instruction": "q", "output": ["a", "b"]}, {"prompt": [Q], "chosen": "a", "rejected": "b"}),
    "alpaca-beside-its-conversation": (
        {"instruction": "q", "response": "a", "conversations": sharegpt(("human", "q"), ("gpt", "a"))},
        {"prompt": [Q], "completion": [A]},
    ),
    "openai": (
        {
            "messages": [
                {"role": "developer", "content": [{"type": "text", "text": "s"}, {"type": "text", "text": "t"}]},
                assistant(None, tool_calls=[{"id": "1"} | call("f", '{"x":1}')], weight=1),
                result("2", tool_call_id="1"),
                assistant(None, refusal="no"),
            ],
            "tools": [TOOL],
        },
        {
            "prompt": [{"role": "developer", "content": "st"}],
            "completion": [
                assistant("", tool_calls=[{"id": "1"} | call("f", '{"x":1}')], weight=1),
                result("2", tool_call_id="1"),
                assistant("no", refusal="no"),
            ],
            "tools": [TOOL],
        },
    ),
    "openai-functions": (
        {
            "messages": [
                Q,
                assistant(None, function_call={"name": "f", "arguments": "{}"}),
                {"role": "function", "name": "f", "content": "2"},
                A,
            ],
            "functions": [BARE],
        },
        {
            "prompt": [Q],
            "completion": [assistant("", tool_calls=[call("f", "{}")]), result("2", name="f"), A],
            "tools": [TOOL],
        },
    ),
    "openai-pair": (
        {"input": {"messages": [Q], "tools": [TOOL]}, "preferred_output": [A], "non_preferred_output": [B]},
        {"prompt": [Q], "chosen": [A], "rejected": [B], "tools": [TOOL]},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_whole(dataset_of, name):
    row, expected = FORMATS[name]
    dataset = dataset_of(row)
    assert standard(dataset) == expected
    assert dataset.notes == []
    assert set(dataset.columns) - dataset.read_columns <= {"text", "history", "instruction", "response"}


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith(("sharegpt", "openai", "trl"))])
@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_table_may_hold_a_format_as_text(tmp_path, name, spell):
    row, expected = FORMATS[name]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, [cell if isinstance(cell, str) else spell(cell) for cell in row.values()]])
    assert standard(read_dataset(DataConfig(train=file.name), "train")) == expected


@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        (json.dumps([F, G]), "", [CALL_F, CALL_G]),
        (f"<think>\nhm {{}}\n</think>\n\n{json.dumps(G)}", "<think>\nhm {}\n</think>", [CALL_G]),
        (
            f"Wait.<tool_call>{json.dumps(F)}</tool_call>\n<tool_call>{json.dumps(G)}</tool_call>",
            "Wait.",
            [CALL_F, CALL_G],
        ),
        ('{"name": "f", "parameters": {"x": 1}}', "", [CALL_F]),
        ('{"name": "f"}', "", [call("f", {})]),
        (F, "", [CALL_F]),
    ],
)
def test_a_function_call_turn_gives_its_thought_and_its_calls(dataset_of, text, said, calls):
    dataset = dataset_of({"conversations": sharegpt(("human", "q"), ("function_call", text))})
    assert standard(dataset)["completion"] == [assistant(said, tool_calls=calls)]


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"messages": [Q, A, R]}, [Q, A, R], [A, R]),
        ({"messages": [Q, calling("f"), result("1")]}, [Q, calling("f"), result("1")], [calling("f"), result("1")]),
        ({"messages": [Q, A, R], "response": "b"}, [Q, A, R], [A, R, B]),
        ({"instruction": "r", "history": [["q", "a"]], "output": "b"}, [Q, A, R], [A, R, B]),
        ({"prompt": "q", "messages": [Q, A, R, B]}, "q", [A, R, B]),
    ],
)
def test_sampling_answers_the_last_turn_and_supervised_training_learns_each_answer(dataset_of, row, prompt, completion):
    dataset = dataset_of(row)
    assert standard(dataset)["prompt"] == prompt
    dataset.require(["completion"])
    assert standard(dataset) == {"prompt": [Q], "completion": completion}
    assert list(dataset.scan(["completion"])) == [{"completion": completion}]


def test_a_pair_keeps_its_prompt_in_supervised_training(dataset_of):
    dataset = dataset_of({"prompt": "q", "messages": [Q, A, R, B], "chosen": [Q, A, R, B], "rejected": [Q, A, R, A]})
    dataset.require(["completion"])
    assert standard(dataset) == {"prompt": [Q, A, R], "completion": [B], "chosen": [B], "rejected": [A]}


def test_a_conversation_without_an_answer_is_no_example(dataset_of):
    with pytest.raises(Refused, match=r'a.jsonl:2: "completion" is missing'):
        dataset_of({"messages": [Q, A, R]}, {"messages": [Q]}).require(["completion"])


@pytest.mark.parametrize("tools", [["search", "add"], '["search"]', "search", {"search": 1}, 3])
def test_a_tools_column_of_another_kind_stays_for_rewards(dataset_of, tools):
    dataset = dataset_of({"prompt": [Q], "tools": tools})
    assert dataset.rows([0])[0]["tools"] == tools
    assert "tools" not in dataset.read_columns and '"tools"' in dataset.notes[0]


def test_tools_that_the_template_quotes_are_not_offered_twice(dataset_of):
    dataset = dataset_of({"query": "q", "tools": json.dumps([TOOL])}, template=[system("{tools}"), user("{query}")])
    assert standard(dataset) == {"prompt": [system(json.dumps([TOOL])), Q], "tools": json.dumps([TOOL])}
    assert dataset.notes == []


UNSEEN = [
    ({"prompt": "Say hi", "system": "S"}, "system"),
    ({"prompt": [Q], "completion": [A], "System Prompt": "s"}, "System Prompt"),
    ({"messages": [Q, A], "system_prompt": "s"}, "system_prompt"),
    ({"messages": [S, Q, A], "system": "another"}, "system"),
    ({"chosen": [Q, A], "rejected": [Q, B], "system": "s"}, "system"),
    ({"prompt": "q", "history": [["x", "y"]]}, "history"),
    ({"prompt": "q", "completion": "a", "reasoning": "because"}, "reasoning"),
    ({"prompt": "q", "input": "the passage"}, "input"),
    ({"instruction": "q", "context": "the passage", "response": "a"}, "context"),
    ({"prompt": "other", "messages": [Q, A]}, "messages"),
    ({"prompt": "q", "earlier_turns": [R, B]}, "earlier_turns"),
    ({"messages": [Q, A], "completion": "b"}, "completion"),
    ({"messages": [Q, A], "conversations": [R, B]}, "conversations"),
    ({"prompt": "q", "tools": [TOOL]}, "tools"),
    ({"prompt": "q", "chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
    ({"prompt": [Q], "enable_thinking": False}, "enable_thinking"),
]


@pytest.mark.parametrize(("row", "column"), UNSEEN)
def test_a_column_that_the_model_would_miss_is_named_once_at_its_first_row(dataset_of, row, column):
    (note,) = dataset_of(row | {column: None}, row, row).notes
    assert f'a.jsonl:2: the model does not see the column "{column}"' in note
    assert dataset_of(row, columns={column: None}).notes == []


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "q", "answer": "7", "system": "", "history": [], "tools": "[]"}, {}),
        ({"prompt": "q", "input": [1, 2], "output": [3]}, {}),
        ({"messages": [S, Q, A], "system_prompt": "s"}, {}),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, {}),
        ({"question": "q", "system": "s"}, {"template": [system("{System}"), user("{question}")]}),
        ({"prompt": "q", "reasoning": "because"}, {"columns": {"solution": "reasoning"}}),
    ],
)
def test_a_column_that_is_empty_repeated_or_configured_gets_no_warning(dataset_of, row, settings):
    assert dataset_of(row, **settings).notes == []


def test_a_lost_prompt_and_an_unknown_speaker_get_warnings(dataset_of):
    assert "prompt is left out" in dataset_of({"prompt": "x", "chosen": [Q, A], "rejected": [Q, B]}).notes[0]
    assert "a speaker other" in dataset_of({"conversations": sharegpt(("human", "q"), ("Ann", "a"))}).notes[0]


def test_read_columns_leaves_out_what_only_rewards_can_use(dataset_of):
    row = {"Question": "q", "extra": {"gold": "7"}, "id": 1}
    dataset = dataset_of(row, template="{question}", columns={"answer": "extra.gold"})
    assert dataset.read_columns == {"prompt", "Question", "extra"}


def with_calls(calls):
    return {"messages": [Q, assistant("", tool_calls=calls)]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (with_calls([CALL_F, {"function": {"arguments": {}}}]), 'call 2 in message 2 of "messages" needs a function'),
        (with_calls("f(1)"), "needs a function"),
        (with_calls([call("f", '{"x": ')]), 'as its "arguments"'),
        (with_calls([call("f", [1])]), 'as its "arguments"'),
        (
            {"conversations": sharegpt(("human", "q"), ("function_call", "f(1)"))},
            "is a function_call, so it needs JSON",
        ),
        ({"prompt": [Q], "tools": json.dumps([TOOL])[:-3]}, '"tools" starts as JSON does'),
        ({"prompt": [Q], "chat_template_kwargs": "fast"}, '"chat_template_kwargs" must be an object'),
        ({"instruction": "q", "history": ["q", "a"]}, '"history" must be a list of [question, answer] pairs'),
        ({"input": {"messages": [Q]}, "preferred_output": [A]}, '"non_preferred_output" must be'),
        ({"dialog": [Q, A]}, "data.columns: {messages: dialog}"),
        ({"prompt": "q", "Video": "a.mp4"}, "data.columns: {Video: null}"),
        ({"prompt": [user([{"type": "video"}, {"type": "text", "text": "q"}])]}, 'holds "video"'),
        ({"prompt": [Q | {"images": ["a.png"]}]}, 'message 1 of "prompt" holds "images"'),
    ],
)
def test_a_bad_row_is_refused_with_its_line(dataset_of, row, message):
    with pytest.raises(Refused, match=f"a.jsonl:2: .*{re.escape(message)}"):
        dataset_of({"prompt": "q"}, row)


def test_a_containers_image_is_no_picture(dataset_of):
    for name in ("python:3.12", "python:3.12.1", "localhost:5000/tasks/sympy-1:latest", "ubuntu@sha256:0a1b"):
        assert dataset_of({"prompt": "q", "image": name}).rows([0])[0]["image"] == name
    for name in ("cat.png", "c:cat.png", "https://example.com/cat", "data:image/png;base64,AAAA"):
        with pytest.raises(Refused, match=r"a\.jsonl:1: image 1"):
            dataset_of({"prompt": "q", "image": name})


def test_text_can_be_had_without_its_images(dataset_of):
    assert len(dataset_of({"prompt": "q", "images": [], "audio": None, "image": {"bytes": None, "path": None}})) == 1
    assert dataset_of({"prompt": "q", "images": ["a.png"]}, columns={"images": None}).rows([0]) == [{"prompt": "q"}]


def test_a_template_must_name_a_column(dataset_of):
    for template in ("User: {}\nAssistant: ", [user("{}")]):
        with pytest.raises(Refused, match=r"data.template names no column.*as in \{input\}"):
            dataset_of({"input": "q"}, template=template)
    assert "data.template names no column" in dataset_of({"input": "q"}, template="q {{input}} {0}").notes[0]
    assert dataset_of({"input": "q"}, template=r"{input} \boxed{}").notes == []


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "q", "completion": "a"},
        {"prompt": [Q], "completion": sharegpt(("gpt", "a"))},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"messages": [S, Q, A, R, B], "id": 1},
        {"conversations": sharegpt(("gpt", "a"), ("human", "q"), ("gpt", "b"))},
    ],
)
def test_a_fast_path_gives_what_the_general_reader_does(dataset_of, row):
    fast, general = dataset_of(row), dataset_of(row, columns={"absent": None})
    assert fast.rows([0]) == general.rows([0])
    assert (fast.fingerprint, fast.read_columns) == (general.fingerprint, general.read_columns)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "t"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "t"}]},
        {"type": "reasoning", "text": "t"},
    ],
)
def test_reasoning_among_the_parts_of_a_content_is_no_part_of_the_answer(dataset_of, part):
    (row,) = dataset_of({"messages": [Q, assistant([part, {"type": "text", "text": "a"}])]}).rows([0])
    assert row["completion"] == [assistant("a", reasoning_content="t")]


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": False}, {"training": False}, {"weight": "0"}])
def test_other_marks_of_an_untrained_turn_give_it_no_weight(dataset_of, mark):
    (row,) = dataset_of({"messages": [Q, A | mark, Q, B | {"loss": True}]}).rows([0])
    assert [each.get("weight") for each in row["completion"]] == [0, None, None]


def test_a_weight_that_is_not_applied_gets_a_warning(dataset_of):
    assert "trained as if it were 1" in dataset_of({"messages": [Q, A | {"weight": 0.5}]}).notes[0]


def test_a_question_that_a_row_without_a_prompt_leaves_out_gets_a_warning(dataset_of):
    (note,) = dataset_of({"question": "Why?", "chosen": "It is so", "rejected": "It is not"}).notes
    assert "data.columns: {prompt: question}" in note
    assert dataset_of({"question": "Why?", "chosen": "Why? So", "rejected": "Why? Not so"}).notes == []
    assert dataset_of({"question": "Why?", "prompt": "q", "output": "a", "reasoning": "on"}).notes == []
    with pytest.raises(Refused, match="the pair has no prompt"):
        dataset_of({"question": "Why?", "chosen": [A], "rejected": [B]})


def test_a_greeting_is_trained_but_not_sampled_again(dataset_of):
    dataset = dataset_of({"messages": [S, B, Q, A]})
    assert dataset.rows([0])[0]["prompt"] == [S, B, Q]
    dataset.require(["completion"])
    assert dataset.rows([0])[0]["completion"] == [B, Q, A]


@pytest.mark.parametrize("prompt", ["q", "s", "q\n"])
def test_supervised_training_reads_a_conversation_that_opens_with_more_than_the_prompt(dataset_of, prompt):
    dataset = dataset_of({"prompt": prompt, "messages": [S, Q, A]})
    assert 'does not see the column "messages"' in dataset.notes[0]
    dataset.require(["completion"])
    (row,) = dataset.rows([0])
    assert (row["prompt"], row["completion"], dataset.notes) == ([S, Q], [A], [])


def test_a_lone_row_is_not_taken_for_a_wrapper_around_its_messages(dataset_of):
    with pytest.raises(Refused, match="messages: chat"):
        dataset_of({"id": 1, "chat": [Q, A]})
