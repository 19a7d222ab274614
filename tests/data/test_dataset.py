import csv
import gzip
import io
import json
import re
import subprocess
import sys
from collections import Counter
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.records.errors import Refused

ROWS = [
    {"prompt": 'Café, "crème"; 5 €', "answer": "007"},
    {"prompt": "two\nlines ", "answer": "NA"},
    {"prompt": "2024-01-02", "answer": ""},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in ROWS)])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(DataConfig(train=str(tmp_path / name), **settings), "train")

    return read


def everything(dataset):
    return dataset.rows(range(len(dataset)))


FORMS = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": "".join("\ufeff" + line + "\n" for line in JSONL.splitlines()),
    "utf16.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "windows.jsonl": JSONL.encode("cp1252"),
    "zipped.JSONL.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS),
    "pretty.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "rows.parquet": parquet(ROWS),
    "rows.parquet.gz": gzip.compress(parquet(ROWS)),
    "rows.csv": table(),
    "rows.tsv": table("\t"),
    "excel.csv": ("sep=;\n" + table(";", ("Prompt", " ANSWER")) + ";\n").replace("\n", "\r\n").encode("cp1252"),
    "title.csv": "Text\nExported on Monday, by me\n\n" + table(),
    "padded-title.csv": "Text,\n" + table(),
    "unicode.csv": table("\t").encode("utf-16-le"),
    "mac.csv": table().replace("\n", "\r"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_and_fingerprint(read, name):
    dataset = read(name, FORMS[name])
    assert everything(dataset) == ROWS
    assert dataset.fingerprint == read("clean.jsonl", JSONL).fingerprint


def test_other_content_has_another_fingerprint(read):
    assert read("a.jsonl", JSONL).fingerprint != read("a.jsonl", JSONL.replace("007", "008")).fingerprint


def test_skipped_rows_are_counted_and_places_are_lines(read, tmp_path):
    dataset = read("a.csv", "Title\n\n" + table().replace("\n2024", "\n\n,\nprompt,answer\n2024"))
    assert [dataset.where(i) for i in range(3)] == [f"{tmp_path}/a.csv:{line}" for line in (4, 5, 10)]
    assert [note.partition(": ")[2] for note in dataset.notes] == [
        "skipped 2 lines above the header",
        "skipped 2 blank rows",
        "skipped 1 repeated header",
    ]


def test_one_column_keeps_its_commas(read):
    expected = [{"prompt": "Well, then"}, {"prompt": "007"}]
    assert everything(read("a.txt", "Well, then \r\n\r\n007")) == expected
    assert everything(read("a.csv", "prompt\nWell, then\n007\n")) == expected
    assert everything(read("a.csv", 'prompt\n"Well, then"\n007\n')) == expected
    assert everything(read("a.csv", "prompt\nText, please\nprompt\n")) == [
        {"prompt": "Text, please"},
        {"prompt": "prompt"},
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_a_file_of_one_short_word_keeps_its_accent(read, encoding, end):
    for word in ("é", "über", "café", "it\u2019s", "½", "€5"):
        assert everything(read("a.txt", (word + end).encode(encoding))) == [{"prompt": word}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_may_start_with_a_chinese_character(read, encoding):
    assert everything(read("a.txt", "你好 means hello".encode(encoding))) == [{"prompt": "你好 means hello"}]


def test_an_accent_far_into_a_file_decides_its_encoding(read):
    dataset = read("a.txt", ("x" * 2_000_000 + "\ncafé\n").encode("cp1252"))
    assert dataset.rows([1]) == [{"prompt": "café"}]


@pytest.mark.parametrize("form", ["ROW\n", "[ROW]", "[\nROW,\n]"])
def test_json_numbers_are_read_as_python_writes_them(read, form):
    row = {"prompt": "a", "n": [10**30, 0.1, 1.0, float("nan"), float("-inf")]}
    assert repr(everything(read("a.json", form.replace("ROW", json.dumps(row))))) == repr([row])


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("prompt;price, net\na, b;1,5\n", {"prompt": "a, b", "price, net": "1,5"}),
        ('prompt,n\n"a;b;c\td\te",1\n', {"prompt": "a;b;c\td\te", "n": "1"}),
        ("prompt\tn\nHe said, 'hi', twice\t1\n", {"prompt": "He said, 'hi', twice", "n": "1"}),
    ],
)
def test_the_delimiter_is_the_one_that_sets_the_prompt_column_apart(read, text, row):
    assert everything(read("a.csv", text)) == [row]


def test_the_content_shows_gzip_whatever_the_name(read):
    assert everything(read("a.jsonl", gzip.compress(JSONL.encode()))) == ROWS
    assert everything(read("a.jsonl.gz", JSONL)) == ROWS


def test_settings_settle_what_a_file_leaves_open(read):
    assert everything(read("a.txt", "Привет".encode("cp1251"), encoding="cp1251")) == [{"prompt": "Привет"}]
    assert everything(read("a.tsv", 'prompt\tn\n"Hi" I said\t1', quoted=False))[0]["prompt"] == '"Hi" I said'
    assert everything(read("a.dat", JSONL, format="jsonl")) == ROWS


def test_a_long_json_list_is_read_across_buffers(read, tmp_path):
    rows = [{"prompt": f"{i} " + "x" * (200_000 if i == 7 else 30), "n": [i, 0.5]} for i in range(3000)]
    dataset = read("a.json", json.dumps(rows, indent=1))
    assert everything(dataset) == rows
    assert dataset.where(2999) == f"{tmp_path}/a.json:{2 + 7 * 2999}"


def test_absent_columns_are_none_and_can_be_required(read):
    dataset = read("a.jsonl", '{"prompt": "a", "n": 1}\n{"prompt": "b", "m": {"k": [1]}}')
    assert dataset.columns == ("prompt", "n", "m")
    assert dataset.rows([1, 0]) == [
        {"prompt": "b", "n": None, "m": {"k": [1]}},
        {"prompt": "a", "n": 1, "m": None},
    ]
    assert list(dataset.scan(["n"])) == [{"n": 1}, {"n": None}]
    with pytest.raises(Refused, match=r'a.jsonl:2: "n" is missing'):
        dataset.require(["n"])


CHAT = [user("q"), assistant("a"), user("r")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input": "q", "label": "7"}, {"prompt": "q", "label": "7"}),
        ({"input": [user("q")]}, {"prompt": [user("q")]}),
        ({"input": "q", "output": "a"}, {"prompt": "q", "completion": "a"}),
        ({"Prompt": "q", "Answer": "a"}, {"prompt": "q", "Answer": "a"}),
        ({"text": "once"}, {"prompt": "", "completion": "once"}),
        ({"messages": CHAT}, {"prompt": CHAT}),
        (
            {"messages": [*CHAT, assistant("b")]},
            {"prompt": CHAT[:1], "completion": [*CHAT[1:], assistant("b")]},
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            {"prompt": [user("q")], "completion": [assistant("a")]},
        ),
        (
            {"prompt": "q", "chosen": "ab", "rejected": "ac"},
            {"prompt": "q", "chosen": "ab", "rejected": "ac"},
        ),
        (
            {"chosen": "The sky is blue", "rejected": "The sky is black"},
            {"prompt": "The sky is", "chosen": " blue", "rejected": " black"},
        ),
        (
            {"chosen": [*CHAT, assistant("b")], "rejected": [*CHAT, assistant("c")]},
            {"prompt": CHAT, "chosen": [assistant("b")], "rejected": [assistant("c")]},
        ),
        (
            {"prompt": "q", "chosen": [user("q"), assistant("b")], "rejected": [user("q"), assistant("c")]},
            {"prompt": [user("q")], "chosen": [assistant("b")], "rejected": [assistant("c")]},
        ),
    ],
)
def test_the_formats_of_other_trainers_load_as_they_are(read, row, expected):
    assert everything(read("a.jsonl", json.dumps(row))) == [row_with(expected, row)]


def row_with(expected, row):
    return {name: value for name, value in row.items() if name != "Prompt"} | expected


def test_verl_parquet(read, tmp_path):
    truth = {"style": "rule", "ground_truth": "7"}
    rows = [
        {
            "data_source": "s",
            "prompt": [user("q") | {"name": "n"}],
            "reward_model": truth,
            "extra_info": {"i": 1},
        },
        {"data_source": "s", "prompt": [user("r")], "reward_model": truth, "extra_info": None},
    ]
    dataset = read("a.parquet", parquet(rows), columns={"answer": "reward_model.ground_truth"})
    assert everything(dataset) == [row | {"answer": "7"} for row in rows]
    assert dataset.where(1) == f"{tmp_path}/a.parquet, row 2"


def test_mapping_and_templates(read):
    text = "Question;Level\nWhy?;3\n"
    assert everything(read("a.csv", text, columns={"prompt": "Question", "level": None})) == [
        {"prompt": "Why?", "question": "Why?"}
    ]
    template = r"{Question} Use \boxed{} and {{level}}: {level}"
    assert everything(read("a.csv", text, template=template))[0]["prompt"] == r"Why? Use \boxed{} and {level}: 3"
    assert everything(read("a.csv", text, template=[user("{question}")]))[0]["prompt"] == [user("Why?")]
    assert everything(read("a.csv", f'prompt,n\n"{[user("q")]}",1'))[0]["prompt"] == [user("q")]


@pytest.mark.parametrize(
    ("name", "text", "removed", "row"),
    [
        ("a.csv", "Instruction,System\nq,s\n", "System", {"instruction": "q", "prompt": [user("q")]}),
        ("a.jsonl", '{"prompt": "q", "Notes": 1}', "notes", {"prompt": "q"}),
        ("a.jsonl", '{"Prompt": "p", "input": "q"}', "Prompt", {"input": "q", "prompt": "q"}),
        ("a.jsonl", '{"prompt": "q", "Notes": 1, "notes": 2}', "notes", {"prompt": "q", "Notes": 1}),
    ],
)
def test_a_column_is_removed_in_any_letter_case_unless_one_has_the_exact_name(read, name, text, removed, row):
    assert everything(read(name, text, columns={removed: None})) == [row]


def test_a_row_that_lacks_a_removed_column_does_not_lose_its_namesake(read):
    both, one = '{"prompt": "q", "answer": 1, "Answer": "old"}\n', '{"prompt": "r", "answer": 2}\n'
    rows = everything(read("a.jsonl", both + one, columns={"Answer": None}))
    assert rows == [{"prompt": "q", "answer": 1}, {"prompt": "r", "answer": 2}]
    with pytest.raises(Refused, match=r'b\.jsonl:2: this row has both "Answer" and "answer"'):
        read("b.jsonl", one + both, columns={"Answer": None})


def test_the_first_release_kept_a_column_that_was_removed_in_another_case(read):
    text = "Prompt,Notes\nq,n\n"
    assert read("a.csv", text, columns={"Notes": None}).released_fingerprint == read("a.csv", text).fingerprint


@pytest.mark.parametrize("prompt", ["a", "a" * 2**21], ids=["in the buffer", "over the buffer"])
def test_a_full_temporary_folder_is_named(read, monkeypatch, prompt):
    monkeypatch.setattr("tempfile.TemporaryFile", partial(open, "/dev/full", "w+b"))
    with pytest.raises(Refused, match="No space left on device; set TMPDIR"):
        read("a.txt", prompt)


GOOD = '{"prompt": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"prompt": "b', "a.jsonl:2: not valid JSON"),
    ("a.jsonl", '{"prompt": "b"\n' + GOOD, "a.jsonl:1: not valid JSON"),
    ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', 'a.jsonl:2: the key "prompt" appears twice'),
    ("a.jsonl", GOOD + '{"prompt": "", "n": 1}', 'a.jsonl:2: "prompt" is empty'),
    ("a.jsonl", GOOD + '{"prompt": 5}', 'a.jsonl:2: "prompt" must be text'),
    ("a.jsonl", GOOD + "[1]", "a.jsonl:2: a row must be an object"),
    ("a.jsonl", GOOD + '{"prompt": "\\ud83d"}', "a.jsonl:2: this row holds half of a"),
    ("a.jsonl", GOOD + "[" * 100_000, "a.jsonl:2: this row is nested too deeply"),
    ("a.jsonl", '{"prompt": [{"role": "user"}]}', 'message 1 of "prompt" needs text'),
    ("a.jsonl", '{"question": "a", "choices": ["b", "c"]}', "data.columns: {prompt: question}"),
    ("a.jsonl", '{"instruction": "", "output": "b"}', '"instruction" is empty'),
    ("a.jsonl", '{"prompt": "a", "prompt_index": 4}', '"prompt_index" would hide'),
    ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": 5}', '"rejected" must be text'),
    ("a.jsonl", "\n\n", "has no rows"),
    ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', 'a.json:3: the file ends before its closing "]"'),
    ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "a.json:3: not valid JSON"),
    ("a.json", '[\n{"prompt": "a"},\n{"prompt": "\\ud83d b"}\n]', "a.json:3: this row holds half of a"),
    ("a.json", '[\n{"prompt": "a", "prompt": "b"}\n]', 'a.json:2: the key "prompt" appears twice'),
    ("a.txt", "café\ncrème ".encode() + b"\xe9\n", "a.txt:2: the file mixes encodings"),
    ("a.txt", "crème ".encode() + b"\xe9\n", "a.txt:1: this line is neither UTF-8 nor Windows-1252"),
    ("a.csv", "prompt,n\na,1\nb, c,2\n", "a.csv:3: this row has 3 cells and the header has 2"),
    ("a.csv", 'prompt,n\n"a,1\nb,2\n', "a.csv:2: a quoted cell"),
    ("a.csv", "prompt,Prompt\na,b\n", 'a.csv:1: two columns are named "prompt"'),
    ("a.csv", "question,n\na,1\n", "a.csv:1: no header names"),
    ("a.csv", b"PK\x03\x04...", "a spreadsheet"),
    ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "a.txt:2: the file mixes encodings"),
    ("a.txt", b"ok\n" + "Привет".encode("cp1251"), "a.txt:2: this line is neither UTF-8 nor Windows-1252"),
    ("a.txt.gz", gzip.compress(JSONL.encode())[:-9], "cut short"),
    ("a.parquet", parquet(ROWS)[:-9], "not a readable Parquet file"),
    ("a.dat", GOOD, "set data.format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_is_refused_with_line_and_cause(read, name, content, message):
    with pytest.raises(Refused, match=re.escape(message)):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", GOOD), ("a.json", '[\n"'), ("a.csv", "prompt\n"), ("a.txt", "a\n")]
)
def test_a_row_over_the_limit_is_refused(read, name, start):
    with pytest.raises(Refused, match=f"{name}:2: this row is over the limit of 16 MiB"):
        read(name, start + "x" * (17 << 20))


@pytest.fixture
def small_csv_limit():
    before = csv.field_size_limit(100)
    yield 100
    csv.field_size_limit(before)


def test_the_callers_csv_limit_neither_applies_nor_changes(read, small_csv_limit):
    long = "x" * 200_000
    assert everything(read("a.csv", f"prompt,n\n{long},1\n")) == [{"prompt": long, "n": "1"}]
    assert csv.field_size_limit() == small_csv_limit


@pytest.mark.parametrize("broken", [",1\nb,2\n", '"a,1\n'])
def test_a_refused_table_leaves_the_callers_csv_limit(read, small_csv_limit, broken):
    # The exception keeps the unfinished reader alive, so a limit that it restored on closing would still be raised.
    with pytest.raises(Refused) as refusal:
        read("a.csv", "prompt,n\n" + broken)
    assert "a.csv:2: " in str(refusal.value)
    assert csv.field_size_limit() == small_csv_limit


def numbered(folder, name, count):
    (folder / name).write_text("".join(f"{name} {i}\n" for i in range(count)))
    return str(folder / name)


def test_a_glob_is_read_in_natural_order(tmp_path):
    for name in ("part-10.txt", "part-9.txt"):
        numbered(tmp_path, name, 1)
    dataset = read_dataset(DataConfig(train=f"{tmp_path}/part-*.txt"), "train")
    assert [row["prompt"] for row in everything(dataset)] == ["part-9.txt 0", "part-10.txt 0"]
    assert dataset.where(1) == f"{tmp_path}/part-10.txt:1"


def test_each_epoch_is_its_own_seeded_permutation(tmp_path):
    path = numbered(tmp_path, "a.txt", 50)
    dataset = read_dataset(DataConfig(train=path), "train")
    orders = [tuple(dataset.epoch(number, seed)) for number, seed in ((0, 0), (0, 0), (1, 0), (0, 1))]
    assert orders[0] == orders[1] and len(set(orders)) == 3
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert list(read_dataset(DataConfig(train=path, shuffle=False), "train").epoch(3, 1)) == list(range(50))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_mix_keeps_its_shares_in_every_step_and_starves_no_row(tmp_path, shuffle):
    sources = [
        {"path": numbered(tmp_path, "small.txt", 10), "weight": 3},
        {"path": numbered(tmp_path, "large.txt", 30), "weight": 1},
    ]
    dataset = read_dataset(DataConfig(train=sources, shuffle=shuffle), "train")
    order = [int(index) for number in range(3) for index in dataset.epoch(number, 0)]
    assert all(sum(index < 10 for index in order[i : i + 4]) == 3 for i in range(0, 120, 4))
    assert Counter(order) == dict.fromkeys(range(10), 9) | dict.fromkeys(range(10, 40), 1)


def test_saved_folders_and_hub_layouts(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    (tmp_path / "repo/data").mkdir(parents=True)
    (tmp_path / "repo/data/train-00000-of-00001.parquet").write_bytes(parquet(ROWS))
    (tmp_path / "repo/data/test-00000-of-00001.parquet").write_bytes(parquet(ROWS[:1]))
    for folder in (f"{tmp_path}/saved", f"{tmp_path}/repo"):
        config = DataConfig(train=folder, eval=folder)
        assert everything(read_dataset(config, "train")) == ROWS
        assert everything(read_dataset(config, "eval")) == ROWS[:1]
    with pytest.raises(Refused, match='did you mean "train"'):
        read_dataset(DataConfig(train={"path": f"{tmp_path}/saved", "split": "trian"}), "train")


def test_reading_inputs_imports_nothing_heavy():
    code = (
        "import sys, chatflow.config.load, chatflow.data.dataset, chatflow.tokenization.tokenizer, "
        "chatflow.rewards.functions\n"
        "print(*{'torch', 'transformers', 'datasets', 'math_verify', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
