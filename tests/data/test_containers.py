import datetime
import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.records.errors import Refused
from tests.data.samples import assistant, calling, result, tool, user

TEXT, COUNT, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
PLACE = {"type": "object", "properties": {"lat": NUMBER, "floor": COUNT}, "required": ["lat"]}
TOOLS = [
    tool("forecast", ["city"], city=TEXT, days=COUNT | {"default": 3}, note=TEXT | {"default": None}),
    tool("wait", reason=TEXT, days=NUMBER | {"default": 0.5}),
    tool("find", places={"type": "array", "items": PLACE}, city=TEXT),
    tool("now"),
]
ROWS = [
    {
        "messages": [user("q"), calling("forecast", city="Oslo", days=2), result("42"), assistant("a")],
        "tools": TOOLS[:1],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    {
        "messages": [user("r"), calling("wait", reason="rain", days=1.5) | {"reasoning_content": "t"}],
        "tools": TOOLS[:2],
        "chat_template_kwargs": {"reasoning_effort": "low"},
    },
    {
        "messages": [user("s"), calling("find", places=[{"lat": 0.5}, {"lat": 1.5, "floor": 2}], city=None)],
        "tools": TOOLS[2:],
        "chat_template_kwargs": {},
    },
    {"messages": [user("t"), calling("now")], "tools": TOOLS[3:], "chat_template_kwargs": None},
]


def read(path, **settings):
    return read_dataset(DataConfig(train=str(path), **settings), "train")


@pytest.fixture
def from_parquet(tmp_path):
    def from_parquet(rows, schema=None, **settings):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), tmp_path / "a.parquet")
        return read(tmp_path / "a.parquet", **settings)

    return from_parquet


def spelled(dataset):
    """Each row's messages, tools and variables as JSON text, which shows nulls, the order of keys and 2.0 for 2."""
    return [
        json.dumps(
            [
                [sorted(m.items()) for m in row["prompt"] + row["completion"]],
                row.get("tools"),
                row.get("chat_template_kwargs"),
            ]
        )
        for row in dataset.rows(range(len(dataset)))
    ]


def as_written(rows):
    return [
        json.dumps([[sorted(m.items()) for m in row["messages"]], row.get("tools"), row.get("chat_template_kwargs")])
        for row in rows
    ]


def test_json_lines_keep_their_nulls(dataset_of):
    assert spelled(dataset_of(*ROWS)) == as_written(ROWS)


def test_parquet_structs_give_back_what_was_written(from_parquet):
    assert spelled(from_parquet(ROWS)) == as_written(ROWS)


def test_renamed_and_nested_columns_are_restored_and_their_neighbours_are_not(from_parquet):
    rows = [{"chat": row["messages"], "extra": {"apis": row["tools"], "id": None}} for row in ROWS]
    dataset = from_parquet(rows, columns={"messages": "chat", "tools": "extra.apis"})
    assert spelled(dataset) == as_written([row | {"chat_template_kwargs": None} for row in ROWS])
    assert dataset.rows([0])[0]["extra"]["id"] is None


def test_openai_pairs_are_restored(from_parquet):
    rows = [
        {
            "input": {"messages": row["messages"][:1], "tools": row["tools"]},
            "preferred_output": row["messages"][1:2],
            "non_preferred_output": [assistant("no")],
        }
        for row in ROWS
    ]
    for got, row in zip(from_parquet(rows).rows(range(4)), ROWS, strict=True):
        expected = [row["tools"], row["messages"][1]["tool_calls"]]
        assert json.dumps([got["tools"], got["chosen"][0]["tool_calls"]]) == json.dumps(expected)


@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_a_saved_dataset_and_its_parquet_give_back_what_was_written(tmp_path, mixed):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(ROWS, on_mixed_types=mixed)
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    for name in ("saved", "a.parquet"):
        assert spelled(read(tmp_path / name)) == as_written(ROWS)


def test_text_that_is_valid_json_stays_text_in_a_column_of_the_json_type(tmp_path):
    datasets = pytest.importorskip("datasets")
    answers = ["42", '{"a": 1}', "[1, 2]", "null", "plain", [{"type": "text", "text": "parts"}]]
    rows = [{"messages": [user("q"), assistant(answer)], "extra": {str(answer): 1}} for answer in answers]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(tmp_path)
    got = read(tmp_path).rows(range(len(rows)))
    assert [row["completion"][0]["content"] for row in got] == [*answers[:-1], "parts"]
    assert [row["extra"] for row in got] == [row["extra"] for row in rows]


def test_maps_keep_their_order_and_their_nulls(from_parquet):
    text = pyarrow.string()
    function = pyarrow.struct({"name": text, "arguments": pyarrow.map_(text, pyarrow.int64())})
    calls = pyarrow.list_(pyarrow.struct({"type": text, "function": function}))
    messages = pyarrow.list_(pyarrow.struct({"role": text, "content": text, "tool_calls": calls}))
    schema = pyarrow.schema({"messages": messages, "chat_template_kwargs": pyarrow.map_(text, text)})
    rows = [
        {"messages": [user("q"), calling("f", **arguments)], "chat_template_kwargs": {"k": "v"}}
        for arguments in ({"b": 1, "a": None}, {"a": 1, "b": 2}, {})
    ]
    dataset = from_parquet(rows, schema)
    assert spelled(dataset) == as_written(rows) and dataset.notes == []


def calls_of(*arguments):
    return [{"messages": [user("q"), calling(f"f{i}", **each)]} for i, each in enumerate(arguments)]


@pytest.mark.parametrize(
    ("rows", "row", "lost"),
    [
        (calls_of({"x": 0.5}, {"x": 2}), 2, "as 2 or as 2.0"),
        (calls_of({"x": 1}, {"y": 1, "x": 1}), 2, "the order of an object's keys"),
        (calls_of({"x": 1, "y": None}, {"x": 1}), 1, "null or absent"),
        (calls_of({"x": datetime.datetime(2024, 1, 2)}), 1, "how a date was written"),
    ],
)
def test_what_arrow_has_lost_gets_a_warning(from_parquet, rows, row, lost):
    dataset = from_parquet(rows)
    (note,) = dataset.notes
    assert f"a.parquet, row {row}: " in note and lost in note
    json.dumps(dataset.rows(range(len(rows))))


def test_what_is_restored_gets_no_warning(from_parquet):
    assert from_parquet(ROWS).notes == []


FORMATS = [
    {"text": "t"},
    {"prompt": "p", "completion": "c"},
    {"Prompt": "p", "Completion": "c"},
    {"input": "i", "output": "o"},
    {"instruction": "do", "output": "o", "System": "s"},
    {"instruction": "", "input": "i", "response": "r"},
    {"messages": [user("q"), assistant("a")], "system": "s"},
    {"conversations": [{"from": "human", "value": "q"}], "chat_template_kwargs": {"tone": "dry"}},
    {"chosen": "x y", "rejected": "x z"},
    {"prompt": "p", "chosen": "c"},
]


def test_rows_of_different_formats_do_not_mind_each_others_null_columns(dataset_of, from_parquet):
    def filled(dataset):
        return [{name: value for name, value in row.items() if value is not None} for row in dataset.rows([0, 1])]

    for rows in itertools.combinations(FORMATS, 2):
        padded = [dict.fromkeys(rows[0] | rows[1]) | row for row in rows]
        assert filled(from_parquet(padded)) == filled(dataset_of(*padded)) == filled(dataset_of(*rows)), rows


def test_a_pair_with_a_null_answer_is_refused_where_pairs_are_needed(from_parquet):
    dataset = from_parquet([{"prompt": "p", "chosen": "c", "rejected": each} for each in ("r", None)])
    with pytest.raises(Refused, match='row 2: "rejected" is missing'):
        dataset.require(["chosen", "rejected"])
