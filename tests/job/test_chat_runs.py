"""Runs on chat data: what their models read, and what a resume does with it."""

import json
from datetime import date
from unittest.mock import Mock

import pytest
from transformers import AutoTokenizer

import chatflow as cf
from chatflow.config.load import load_config
from chatflow.data.dataset import read_dataset
from scripts.harness.runs import samples, write_rows
from scripts.harness.tiny import CHAT_TEMPLATE, save_tiny_lm
from tests.chats import message

QUESTION, ANSWER = message("user", "q"), message("assistant", "a")
TOOLS = [{"type": "function", "function": {"name": "add"}}]
TEMPLATE = "{{ tone }}{{ tools[0].function.name if tools }}" + CHAT_TEMPLATE


@pytest.fixture
def configure(shelf, tmp_path):
    def configure(rows, template=TEMPLATE, **changes):
        hf = AutoTokenizer.from_pretrained(path := save_tiny_lm(tmp_path / "lm"))
        hf.chat_template = template.replace("{{ bos_token }}", "")
        hf.save_pretrained(path)
        data = {"train": write_rows(tmp_path / "a.jsonl", rows), "prompts_per_step": len(rows), "shuffle": False}
        config = {"steps": 1, "output_dir": str(tmp_path / "run"), "models": {"actor": shelf.policy(0.1, path)}}
        return config | {"sampling": {"max_new_tokens": 2}, **changes, "data": data | changes.get("data", {})}, hf

    return configure


def sample(models, batch):
    return {"reward": models.actor.generate(batch).length}


def test_prompts_have_their_rows_tools_and_variables(configure):
    rows = [{"prompt": [QUESTION]}, {"prompt": [QUESTION], "tools": TOOLS, "chat_template_kwargs": {"tone": "dry"}}]
    config, hf = configure(rows, data={"chat_template_kwargs": {"tone": "kind"}})
    cf.run(config, sample, local=True)
    expected = [
        hf(hf.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False, **arguments)).input_ids
        for arguments in ({"tone": "kind"}, {"tone": "dry", "tools": TOOLS})
    ]
    assert [row["prompt_ids"] for row in samples(config["output_dir"])] == expected


def test_a_resume_on_another_day_keeps_the_date_of_its_prompts(configure, monkeypatch):
    config, hf = configure([{"prompt": [QUESTION]}], "{{ strftime_now('%d.%m.%Y') }}" + CHAT_TEMPLATE)
    for steps, day in ((1, date(2031, 2, 3)), (2, date(2031, 2, 4))):
        monkeypatch.setattr("chatflow.job.template_date.date", Mock(today=lambda day=day: day))
        cf.run(config | {"steps": steps}, sample, local=True)
    assert [hf.decode(row["prompt_ids"])[:13] for row in samples(config["output_dir"])] == ["<s>03.02.2031"] * 2


def as_first_released(run):
    """Makes `run.json` what the first release would have written."""
    stored = json.loads((run / "run.json").read_text())
    dataset = read_dataset(load_config(run / "config.yaml").data, "train")
    stored["identity"]["data"]["train"] = f"rows {dataset.released_fingerprint}"
    del stored["tokenization"], stored["identity"]["sampling"]["stop"]
    del stored["identity"]["data"]["chat_template_kwargs"], stored["identity"]["data"]["template_date"]
    (run / "run.json").write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("row", "differs"),
    [
        ({"messages": [QUESTION, ANSWER, QUESTION, ANSWER]}, False),
        ({"messages": [QUESTION, ANSWER], "tools": TOOLS}, True),
        ({"messages": [QUESTION, ANSWER], "system": "Be brief."}, True),
        ({"messages": [QUESTION, ANSWER | {"weight": 0}, QUESTION, ANSWER]}, True),
    ],
)
def test_a_run_of_the_first_release_resumes_and_says_if_its_tokens_differ(configure, tmp_path, capsys, row, differs):
    config, _ = configure([{"messages": [QUESTION, ANSWER]}, row], compute_flow="sft")
    cf.run(config, local=True)
    as_first_released(tmp_path / "run")
    assert [row["step"] for row in cf.run(config | {"steps": 2}, local=True)] == [1, 2]
    said = [line for line in capsys.readouterr().err.splitlines() if "tokens now differ" in line]
    assert ["a.jsonl:2" in line for line in said] == [True] * differs


def test_a_setting_that_the_first_release_lacked_is_a_change(configure, tmp_path):
    config, _ = configure([{"prompt": [QUESTION]}])
    cf.run(config, sample, local=True)
    as_first_released(tmp_path / "run")
    config["data"]["chat_template_kwargs"] = {"tone": "dry"}
    with pytest.raises(cf.Refused, match=r"data.chat_template_kwargs.tone was None and is now 'dry'"):
        cf.run(config | {"steps": 2}, sample, local=True)


def test_a_greeting_is_no_bad_row_for_a_template_that_demands_a_question(configure):
    demand = "{{ raise_exception('no question') if 'user' not in messages | map(attribute='role') }}"
    rows = [{"messages": [message("system", "s"), ANSWER, QUESTION, ANSWER]}]
    config, _ = configure(rows, demand + CHAT_TEMPLATE, compute_flow="sft", data={"long_prompts": "truncate"})
    assert [row["step"] for row in cf.run(config, local=True)] == [1]
