"""Any data gives rows, or a refusal that names its file."""

import csv
import gzip
import io
import json
import re
from contextlib import contextmanager

import pyarrow
import pyarrow.parquet
import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.data.row_file import MAX_NESTING
from chatflow.records.errors import Refused
from chatflow.tokenization.examples import encode_row
from chatflow.tokenization.survey import Survey
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.tiny import tiny_tokenizer
from tests.data.samples import assistant, calling, result, system, tool, user
from tests.mutations import cases, damaged, mutated

TOOLS = [tool("find", ["city"], city={"type": "string"}, days={"type": "number", "default": 2.0})]
ROWS = [
    {"prompt": "Café, 5 €", "completion": "two\nlines", "answer": 7},
    {"prompt": [system("s"), user("q")], "reward_model": {"ground_truth": "1"}, "chat_template_kwargs": {"a": 1}},
    {"messages": [user("q"), calling("find", city="Oslo", days=1.5), result("42"), assistant("a")], "tools": TOOLS},
    {"messages": [user([{"type": "text", "text": "q"}]), assistant([{"type": "thinking", "thinking": "t"}], weight=1)]},
    {"conversations": [{"from": "human", "value": "q"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {"instruction": "do", "input": "i", "output": "o", "system": "s", "history": [["q", "a"]]},
    {"prompt": "p", "chosen": [user("p"), assistant("a")], "rejected": [user("p"), assistant("b")]},
    {
        "input": {"messages": [user("q")], "tools": TOOLS},
        "preferred_output": [assistant("a")],
        "non_preferred_output": [assistant("b")],
    },
    {"text": "plain"},
]
NAMES = [
    *{name: None for row in ROWS for name in row},
    "",
    "Prompt",
    "role",
    "content",
    "from",
    "value",
    "name",
    "type",
]
NAMES += ["function", "functions", "function_call", "tool_calls", "arguments", "properties", "image", "weight", "0"]
SETTINGS = [{}] * 6 + [{"columns": {"prompt": "input.messages"}}, {"template": "Q: {prompt}"}, {"quoted": False}]


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(errors="surrogatepass")


def parquet(rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(rows if hasattr(rows, "schema") else pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


WRITERS = {
    "a.jsonl": lines,
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows), mtime=0),
    "list.json": lambda rows: json.dumps(rows, indent=1).encode("utf-16"),
    "wrapped.json": lambda rows: json.dumps({"data": rows}).encode(),
    "columns.json": lambda rows: json.dumps({name: [row.get(name) for row in rows] for name in rows[0]}).encode(),
    "a.csv": table,
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.txt": lines,
    "a.parquet": lambda rows: parquet(rows, compression="none"),
}


@contextmanager
def result_or_refusal(seed, name, outcomes):
    try:
        yield
        outcomes.add("result")
    except Refused as error:
        assert re.search(rf"{re.escape(name)}\b|^data\.train: ", str(error)), f"seed {seed}: {error}"
        outcomes.add("refusal")
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


def read(path, content, **settings):
    path.write_bytes(content)
    return read_dataset(DataConfig(train=str(path), **settings), "train")


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files_and_odd_rows(tmp_path, name):
    outcomes = set()
    for seed, rng in cases(150):
        rows = [rng.choice(ROWS)] * 2
        if seed % 2:
            rows = [mutated(row, rng, NAMES, json.dumps) for row in rows[: rng.randint(1, 2)]]
        try:
            content = WRITERS[name](rows)
        except (pyarrow.ArrowException, OverflowError, UnicodeError):  # Parquet cannot hold every row
            continue
        with result_or_refusal(seed, name, outcomes):
            dataset = read(tmp_path / name, content if seed % 2 else damaged(content, rng), **rng.choice(SETTINGS))
            assert all(isinstance(row["prompt"], str | list) for row in dataset.rows(range(len(dataset))))
    assert outcomes == {"result", "refusal"}


def test_a_row_that_is_read_and_checked_can_be_encoded(tmp_path):
    tokenizer, outcomes = Tokenizer(tiny_tokenizer()), set()
    for seed, rng in cases(300):
        with result_or_refusal(seed, "a.jsonl", outcomes):
            dataset = read(tmp_path / "a.jsonl", lines([mutated(rng.choice(ROWS), rng, NAMES, json.dumps)]))
            columns = ["chosen", "rejected"] if "chosen" in dataset.columns else ["completion"] * (seed % 3 > 0)
            dataset.require(columns)
            survey = Survey(dataset, tokenizer, "actor", None, samples=not columns, encodes=[columns] * bool(columns))
            survey.warnings(survey.read(0, 1))
            assert all(any(mask) for _, mask in encode_row(tokenizer, dataset.rows([0])[0], columns))
    assert outcomes == {"result", "refusal"}


def nested(levels):
    return b'{"prompt": "p", "deep": ' + b"[" * (levels - 1) + b"1" + b"]" * (levels - 1) + b"}"


def test_nesting_is_limited(tmp_path):
    assert len(read(tmp_path / "a.jsonl", nested(MAX_NESTING))) == 1
    for levels in (MAX_NESTING + 1, 100_000):
        with pytest.raises(Refused, match=r"a\.jsonl:1: this row .*nest"):
            read(tmp_path / "a.jsonl", nested(levels))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_blank_rows_are_limited(tmp_path, monkeypatch, name):
    for module in ("text_files", "json_files"):
        monkeypatch.setattr(f"chatflow.data.{module}.MAX_BLANK_ROWS", 10)
    start = {"a.jsonl": b'"p"', "a.json": b"["}.get(name, b"prompt")
    with pytest.raises(Refused, match=rf"{name}:\d+: over the limit of 10 blank rows"):
        read(tmp_path / name, start + b"\n" * 100_000)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_double_spaced_file_may_have_any_length(tmp_path, monkeypatch, name):
    monkeypatch.setattr("chatflow.data.text_files.MAX_BLANK_ROWS", 10)
    header = b"prompt\n\n" if name == "a.csv" else b""
    assert len(read(tmp_path / name, header + b'"p"\n\n' * 50)) == 50


@pytest.mark.parametrize(("name", "start", "line"), [("a.csv", b"prompt,n\n", b'"x\n",'), ("a.json", b"[\n[", b"1,\n")])
def test_a_row_that_never_ends_is_refused(tmp_path, monkeypatch, name, start, line):
    for module in ("text_files", "json_files", "tables"):
        monkeypatch.setattr(f"chatflow.data.{module}.MAX_ROW_LINES", 100)
    with pytest.raises(Refused, match=f"{name}:2: this row is over the limit of 100 lines"):
        read(tmp_path / name, start + line * 1000)


def test_empty_rows_are_limited(dataset_of, monkeypatch):
    monkeypatch.setattr("chatflow.data.row_file.MAX_EMPTY_ROWS", 3)
    with pytest.raises(Refused, match=r"a\.jsonl:4: over the limit of 3 empty rows"):
        dataset_of(*[{}, {"prompt": None}] * 3)


def test_messages_are_limited(dataset_of):
    with pytest.raises(Refused, match=r'a\.jsonl:1: "messages" has 20,002 messages, over the limit'):
        dataset_of({"messages": [user("q"), assistant("a")] * 10_001})


def test_a_gzip_bomb_is_refused_before_its_rows_are_read(tmp_path):
    with pytest.raises(Refused, match=r"a\.jsonl\.gz:1: from about here the file expands more than 200 times"):
        read(tmp_path / "a.jsonl.gz", gzip.compress(b"{ broken\n" * 2**17) * 60)


def test_a_parquet_bomb_is_refused_by_its_own_figures(tmp_path, monkeypatch):
    monkeypatch.setattr("chatflow.data.arrow_files.LARGE_GROUP_BYTES", 1 << 20)
    rows = [{"prompt": "p"}, {"prompt": "x" * (4 << 20)}]
    with pytest.raises(Refused, match=r"a\.parquet, row 2: from here the file expands more than 1,000 times"):
        read(tmp_path / "a.parquet", parquet(rows, compression="zstd", row_group_size=1))


def test_parquet_that_python_would_misread_is_refused(tmp_path):
    prompts = pyarrow.array(["a", "b"])
    with pytest.raises(Refused, match=r'a\.parquet: two columns are named "n"'):
        read(tmp_path / "a.parquet", parquet(pyarrow.table([prompts] * 3, ["prompt", "n", "n"])))
    days = pyarrow.array([0, 10**9], pyarrow.date32())
    with pytest.raises(Refused, match=r"a\.parquet, row 2: "):
        read(tmp_path / "a.parquet", parquet(pyarrow.table([prompts, days], ["prompt", "day"])))
