import pytest

from chatflow.compiler.flows import find_flow
from chatflow.compiler.reward_data import check_reward_data
from chatflow.config.schema import Config
from chatflow.data.dataset import read_dataset
from chatflow.flow.trace import trace_flow
from chatflow.records.errors import Refused
from chatflow.roles.registry import role_class
from scripts.harness.runs import write_rows

TRAINED = {"path": "unread", "optimizer": {"lr": 1}}


def check(tmp_path, flow, models, rows, **params):
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "prompts_per_step": 1}
    config = Config.model_validate({"steps": 1, "output_dir": "unused", "data": data, "models": models})
    dataset = read_dataset(config.data, "train")
    roles = {name: (role_class(name, model), model) for name, model in config.models.items()}
    return check_reward_data(config, trace_flow(find_flow(flow), roles, params, dataset.columns), models, [dataset])


def check_function(tmp_path, entry, answers):
    models = {"actor": {"role": "policy", **TRAINED}, "reward": {"role": "reward", "functions": [entry]}}
    return check(tmp_path, "grpo", models, [{"prompt": "q", "answer": answer} for answer in answers], kl_coef=0)


@pytest.mark.parametrize("margin", ["wide", "inf", True, [1]])
def test_a_margin_that_is_no_number_is_refused_with_its_line(tmp_path, margin):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b", "margin": each} for each in (1, None, " 0.5", margin)]
    with pytest.raises(Refused, match=r'rows.jsonl:4: "margin" is .*; make it a finite number'):
        check(tmp_path, "reward_model", {"reward": {"role": "reward", **TRAINED}}, rows)


@pytest.mark.needs("math_verify")
def test_unreadable_references_are_counted_and_the_first_is_named(tmp_path):
    assert check_function(tmp_path, "math", ["4", "Monday", 1e-7]) == []
    [warning] = check_function(tmp_path, "math", ["4", "???", None, "5"])
    assert "rows.jsonl:2: the math reward cannot read the reference '???'" in warning and "2 of 4" in warning


def test_concurrency_without_a_batch_size_gets_a_warning(tmp_path):
    server = {"function": "http://127.0.0.1:1/never-called", "concurrency": 4}
    assert "set batch_size too" in check_function(tmp_path, server, ["4"])[0]
    assert check_function(tmp_path, server | {"batch_size": 1}, ["4"]) == []
