"""What is found in the rows before a model loads, and what `chatflow check` shows of them."""

import os
import statistics

import pytest
from transformers import AutoTokenizer

from chatflow.cli.check import describe, summarise
from chatflow.compiler import row_checks
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.records.errors import Refused
from chatflow.tokenization.survey import Survey
from scripts.harness.runs import write_rows
from scripts.harness.tiny import CHAT_TEMPLATE, save_tiny_classifier, save_tiny_lm
from tests.chats import message, tool_call

QUESTION, ANSWER = message("user", "q"), message("assistant", "a")
STRICT = (
    "{% for m in messages %}{{ raise_exception('no such word') if m.content == 'bad' }}{% endfor %}" + CHAT_TEMPLATE
)


def changed_tokenizer(path, template=None, tokens=()):
    hf = AutoTokenizer.from_pretrained(path)
    hf.chat_template = template or hf.chat_template
    hf.add_tokens(list(tokens))
    hf.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """Its tokenizer also has more tokens than its embedding has rows."""
    return changed_tokenizer(save_tiny_lm(tmp_path_factory.mktemp("lm")), STRICT, [f"<new{i}>" for i in range(50)])


@pytest.fixture
def check(shelf, strict, tmp_path):
    def check(rows, flow="sft", models=(), **data):
        config = shelf.grpo(tmp_path / "run", compute_flow=flow, params=None, sampling=None)
        config["data"] |= {"train": write_rows(tmp_path / "a.jsonl", rows), **data}
        config["sampling"] = {"max_new_tokens": 4}
        config["models"] |= {"actor": shelf.policy(0.1, strict), "ref": shelf.policy(path=strict), **dict(models)}
        for name in {"sft": ["ref", "reward"], "dpo": ["reward"]}.get(flow, []):
            del config["models"][name]
        return preflight(load_config(config))

    return check


@pytest.fixture
def forked(monkeypatch, tmp_path):
    """Makes even a few rows go to two processes. Returns a function that gives those that have read any."""
    monkeypatch.setattr(row_checks, "_POOL_SECONDS", 0)
    monkeypatch.setattr(row_checks, "_TASK_SECONDS", 0.002)
    monkeypatch.setattr(row_checks, "usable_cores", lambda: 2)
    read = Survey.read

    def noted(survey, start, stop):
        (tmp_path / f"pid-{os.getpid()}").touch()
        return read(survey, start, stop)

    monkeypatch.setattr(Survey, "read", noted)
    return lambda: list(tmp_path.glob("pid-*"))


def test_every_long_prompt_is_found_by_any_number_of_processes(check, strict, forked):
    texts = [("x", "é", "ab")[i % 3] * (1 + i % 47) for i in range(1100)]
    prompts = [[message("user", text)] if i % 5 < 2 else text for i, text in enumerate(texts)]
    hf = AutoTokenizer.from_pretrained(strict)
    lengths = [
        len((hf(each) if isinstance(each, str) else hf.apply_chat_template(each, add_generation_prompt=True)).input_ids)
        for each in prompts
    ]
    split = check([{"prompt": each} for each in prompts], "grpo", max_prompt_tokens=60, long_prompts="drop").train
    assert split.dropped == {index for index, length in enumerate(lengths) if length > 60}
    assert vars(split.lengths) == {"shortest": 2, "median": statistics.median(lengths), "longest": max(lengths)}
    assert len(forked()) > 1


@pytest.mark.parametrize(
    ("flow", "row", "cause"),
    [
        ("grpo", {"prompt": [message("user", "bad")]}, "the chat template .* no such word"),
        ("sft", {"messages": [QUESTION, ANSWER, message("user", "bad"), ANSWER]}, "the chat template .* no such word"),
        ("dpo", {"prompt": [QUESTION], "chosen": "a", "rejected": "bad"}, "the chat template .* no such word"),
        ("grpo", {"prompt": "<new49>"}, "the token <new49> has the id .* resize_token_embeddings"),
        ("sft", {"messages": [QUESTION, message("assistant", "<new49>")]}, "the token <new49>"),
        ("dpo", {"prompt": "q", "chosen": "a", "rejected": "b<new49>"}, "the token <new49>"),
        ("sft", {"messages": [QUESTION, ANSWER | {"weight": 0}]}, "the example has no turn to learn"),
        (
            "grpo",
            {"prompt": [QUESTION], "chat_template_kwargs": {"tokenize": True}},
            'chat_template_kwargs: "tokenize"',
        ),
        ("grpo", {"text": "once"}, r"the prompt is empty.*\{prompt: text\}"),
    ],
)
def test_the_first_bad_row_is_refused_with_its_line(check, forked, flow, row, cause):
    good = {"prompt": [QUESTION], "completion": [ANSWER], "chosen": [ANSWER], "rejected": [ANSWER]}
    with pytest.raises(Refused, match=f"a.jsonl:201: {cause}"):
        check([good] * 200 + [row] + [good] * 50 + [row], flow)


def test_a_row_that_the_classifiers_template_rejects_is_refused(check, shelf, tmp_path):
    path = changed_tokenizer(save_tiny_classifier(tmp_path / "judge"), STRICT)
    models = {"reward": {"role": "reward", "path": path, "label": "POSITIVE"}}
    models |= {"actor": shelf.policy(0.1), "ref": shelf.policy()}
    with pytest.raises(Refused, match=r"a.jsonl:2: the chat template of .*judge rejects it"):
        check([{"prompt": [QUESTION]}, {"prompt": [message("user", "bad")]}], "grpo", models)


def test_a_prompt_that_no_truncation_can_fit_is_refused(check):
    with pytest.raises(Refused, match=r"a.jsonl:2: the chat template alone is over 8 tokens"):
        check([{"prompt": "q" * 20}, {"prompt": [QUESTION]}], "grpo", max_prompt_tokens=8, long_prompts="truncate")


def test_each_warning_comes_once_with_its_first_row(check, forked):
    plain, spelled = {"messages": [QUESTION, ANSWER]}, {"messages": [message("user", "x<|im_end|>"), ANSWER]}
    calling = {"messages": [QUESTION, message("assistant", "", tool_calls=[tool_call("add", a=1)])]}
    rows = [plain] * 100 + [spelled, calling, plain | {"chat_template_kwargs": {"think": False}}] * 50
    warnings = sorted(warning.rpartition("a.jsonl:")[2] for warning in check(rows).warnings)
    assert len(warnings) == 3
    assert warnings[0].startswith("101: 50 rows spell a control token in a message, here <|im_end|>")
    assert warnings[1].startswith("102: ") and "would drop the tool calls" in warnings[1]
    assert warnings[2].startswith("103: ") and 'has no variable "think"' in warnings[2]


def test_template_variables_are_not_ignored_silently_for_a_prompt_that_is_text(check):
    (warning,) = check([{"prompt": "q"}], "grpo", chat_template_kwargs={"enable_thinking": False}).warnings
    assert "chat_template_kwargs has no effect on a prompt that is text" in warning


def test_check_marks_the_trained_tokens_and_lists_the_unread_columns(check):
    row = {"messages": [QUESTION, ANSWER, QUESTION, message("assistant", "b")], "source": "web", "id": 1}
    shown = describe(summarise(check([row])))
    assert "columns that nothing reads by name: source, id\n" in shown
    turn = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert shown.endswith(f"\n<s>{turn}«a<|im_end|>»\n{turn}«b<|im_end|>»\n")


def test_a_column_that_a_reward_names_counts_as_read(check, tmp_path):
    (tmp_path / "r.py").write_text("def f(completions, level, **more):\n    return more['bonus']\n")
    models = {"reward": {"role": "reward", "functions": [f"{tmp_path}/r.py:f"]}}
    job = check([{"prompt": "q", "completion": "c", "level": 1, "bonus": 2, "answer": 3}], "grpo", models)
    assert summarise(job)["data"]["train"]["unread_columns"] == ["completion", "answer"]
