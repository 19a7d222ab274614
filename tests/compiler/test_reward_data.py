import pytest

from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.records.errors import Refused
from scripts.harness.runs import write_rows


def check_function(shelf, tmp_path, entry, answers):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": answer} for answer in answers])
    changes = {"data": {"train": rows, "prompts_per_step": 1}, "models": {"reward": {"functions": [entry]}}}
    return preflight(load_config(shelf.grpo(tmp_path / "run", **changes))).warnings


@pytest.mark.parametrize("margin", ["wide", "inf", True, [1]])
def test_a_margin_that_is_no_number_is_refused_with_its_line(shelf, tmp_path, margin):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b", "margin": each} for each in (1, None, " 0.5", margin)]
    config = {
        "compute_flow": "reward_model",
        "steps": 1,
        "output_dir": str(tmp_path / "run"),
        "data": {"train": write_rows(tmp_path / "rows.jsonl", rows), "prompts_per_step": 1},
        "models": {"reward": shelf.policy(lr=1) | {"role": "reward"}},
    }
    with pytest.raises(Refused, match=r'rows.jsonl:4: "margin" is .*; make it a finite number'):
        preflight(load_config(config))


@pytest.mark.needs("math_verify")
def test_unreadable_references_are_counted_and_the_first_is_named(shelf, tmp_path):
    assert check_function(shelf, tmp_path, "math", ["4", "Monday", 1e-7]) == []
    [warning] = check_function(shelf, tmp_path, "math", ["4", "???", None, "5"])
    assert "rows.jsonl:2: the math reward cannot read the reference '???'" in warning and "2 of 4" in warning


def test_concurrency_without_a_batch_size_gets_a_warning(shelf, tmp_path):
    server = {"function": "http://127.0.0.1:1/never-called", "concurrency": 4}
    assert "set batch_size too" in check_function(shelf, tmp_path, server, ["4"])[0]
    assert check_function(shelf, tmp_path, server | {"batch_size": 1}, ["4"]) == []
