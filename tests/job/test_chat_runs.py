"""Runs on chat data: what their models read, and what a resume does with it."""

import json
import math
from datetime import date
from unittest.mock import Mock

import pytest
from transformers import AutoTokenizer

import chatflow as cf
from chatflow.cli.check import describe, summarise
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.config.schema import ReleasedDataConfig
from chatflow.data.dataset import read_dataset
from chatflow.job.shipping import portable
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
        monkeypatch.setattr("chatflow.job.template_date.date", Mock(wraps=date, today=lambda day=day: day))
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


def begun_on_refused_data(config, run, flow=None):
    """Leaves in `run` a first step that counts as the first release's, on data that only that release takes."""
    harmless = {"prompt": [QUESTION], "completion": "a", "chosen": "a", "rejected": "b"}
    begun = config | {"data": config["data"] | {"train": write_rows(run.parent / "b.jsonl", [harmless] * 2)}}
    cf.run(begun, flow, overrides=["data.template=null", "data.eval=null"], local=True)
    as_first_released(run)
    stored, data = json.loads((run / "run.json").read_text()), ReleasedDataConfig.of(load_config(config).data)
    stored["identity"]["data"]["train"] = f"rows {read_dataset(data, 'train').fingerprint}"
    (run / "run.json").write_text(json.dumps(stored))


BROKEN_CALL = ANSWER | {"tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("changes", "data", "refusal"),
    [
        ({"prompt": [QUESTION, BROKEN_CALL, QUESTION]}, {}, "or its JSON text"),
        ({"images": ["a.png"]}, {}, "this row has an image, but models.actor"),
        ({"chat_template_kwargs": {"tone": "rude"}}, {}, "rejects it: mind your tone"),
        ({"tools": [{"function": {"name": "x" * 50}}]}, {"max_prompt_tokens": 40}, "over 40 tokens"),
        ({}, {"template": [message("user", "{}")]}, "names no column"),
    ],
)
def test_a_run_of_the_first_release_on_refused_prompts_keeps_its_tokens(
    configure, tmp_path, capsys, changes, data, refusal
):
    rows = [{"prompt": [QUESTION], "tools": TOOLS}, {"prompt": [QUESTION]} | changes]
    config, hf = configure(rows, "{{ raise_exception('mind your tone') if tone }}" + TEMPLATE, data=data)
    with pytest.raises(cf.Refused, match=refusal):
        cf.run(config, sample, local=True)
    begun_on_refused_data(config, tmp_path / "run", sample)
    prompts = [data.get("template", row["prompt"]) for row in rows]
    texts = hf.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    for steps in (2, 3):
        capsys.readouterr()
        cf.run(config | {"steps": steps}, sample, local=True)
        assert refusal in " ".join(capsys.readouterr().err.split())
        assert [row["prompt_ids"] for row in samples(config["output_dir"], steps)] == hf(texts).input_ids


def test_such_a_run_trains_every_turn_and_can_be_checked_and_shipped(configure, tmp_path, monkeypatch):
    rows = [{"messages": [QUESTION, ANSWER | {"weight": 0}], "system": "s"}, {"messages": [QUESTION, BROKEN_CALL]}]
    config, _ = configure(rows, compute_flow="sft")
    begun_on_refused_data(config, tmp_path / "run")
    assert [row["step"] for row in cf.run(config | {"steps": 2}, local=True)] == [1, 2]
    job = preflight(load_config(stored := str(tmp_path / "run" / "config.yaml")))
    shown = describe(summarise(job))
    assert "<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n\u00aba<|im_end|>\u00bb" in shown
    with monkeypatch.context() as patch:
        patch.setattr("chatflow.job.shipping.job_directory", lambda: tmp_path)
        assert isinstance(portable(job.config).data, ReleasedDataConfig)

    with pytest.raises(cf.Refused, match="or its JSON text"):
        cf.run(stored, overrides=[f"output_dir={tmp_path / 'new'}"], local=True)
    write_rows(tmp_path / "a.jsonl", rows[::-1])
    with pytest.raises(cf.Refused, match="or its JSON text"):
        cf.run(config | {"steps": 3}, local=True, allow_changes=True)


def test_such_a_run_takes_up_todays_tokens_once_nothing_is_refused(configure, tmp_path, capsys):
    held_out = write_rows(tmp_path / "held.jsonl", [{"messages": [QUESTION, BROKEN_CALL]}])
    rows = [{"messages": [QUESTION, ANSWER], "tools": TOOLS}] * 2
    config, _ = configure(rows, compute_flow="sft", data={"eval": held_out})
    begun_on_refused_data(config, tmp_path / "run")
    cf.run(config | {"steps": 2}, local=True)
    assert "tokens now differ" not in capsys.readouterr().err
    cf.run(config | {"steps": 3}, overrides=["data.eval=null"], local=True)
    assert "tokens now differ" in capsys.readouterr().err
    with pytest.raises(cf.Refused, match=r"held\.jsonl:1"):
        cf.run(config | {"steps": 4}, local=True)


def test_such_a_run_of_a_reward_model_has_no_margins(configure, tmp_path):
    rows = [{"prompt": [QUESTION], "chosen": "a", "rejected": "a", "margin": margin} for margin in (3, "wide")]
    config, _ = configure(rows, compute_flow="reward_model")
    config["models"] = {"reward": config["models"]["actor"] | {"role": "reward"}}
    begun_on_refused_data(config, tmp_path / "run")
    assert cf.run(config | {"steps": 2}, local=True)[-1]["reward/loss"] == pytest.approx(math.log(2))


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
