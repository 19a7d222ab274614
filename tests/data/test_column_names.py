import json

import pytest

import chatflow as cf
from chatflow import losses
from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.data.names import FIELDS
from scripts.harness.runs import read_rows, samples, write_rows

PLAIN = "take _ids _ref __class__ a.b a/b $tensor shape tolist parts reward step 0 function data_text source".split()  # noqa: SIM905
MOVED = {"": "unnamed", "_epoch": "data_epoch"}
SUPPLIED = "prompts completions trainer_state self prompt_ids completion_ids finish_reason".split()  # noqa: SIM905
SUPPLIED += ["env_reward", "env_transcript", "env_error"]
NAMES = [*PLAIN, "data_source", *MOVED, *sorted({*FIELDS, *SUPPLIED})]
REWARD = """
import json

class Seen:
    def __call__(self, completions, **columns):
        seen = {name: value[0] for name, value in columns.items() if isinstance(value, list) and type(value[0]) is str}
        open(__file__ + ".jsonl", "a").write(json.dumps(seen) + "\\n")
        return [float(len(text)) for text in completions]

seen = Seen()
"""


def test_every_column_reaches_ops_environments_and_rewards(shelf, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    rows = [{"prompt": f"row {index}", **{name: f"<{name}>" for name in NAMES}} for index in range(2)]
    in_op, in_env = {}, {}

    class Looking(cf.Env):
        def start(self, row):
            in_env.update(row)

        def step(self, text):
            return None, 0.0

    @cf.op(scope="row")
    def look(row, one):
        in_op.update({name: row[MOVED.get(name, name)] for name in NAMES}, one=one)

    def flow(models, batch):
        look(batch, batch.sampled_by)
        seqs = models.actor.generate(batch, n=2, env=Looking)
        models.actor.train(losses.clip, seqs, advantages=models.reward.score(seqs), old=seqs.logprobs)
        return {"mine": seqs.data_sampled_by, "both": seqs.data_data_text}

    config = shelf.grpo(
        tmp_path / "run",
        steps=1,
        params=None,
        data={"train": write_rows(tmp_path / "rows.jsonl", rows), "prompts_per_step": 2},
        models={"ref": None, "reward": {"functions": [f"{tmp_path}/reward.py:seen"]}},
        debug={"record": ["look", "actor.train"]},
    )
    cf.run(config, flow, local=True)
    assert in_op == {name: f"<{name}>" for name in NAMES} | {"one": "<sampled_by>"}
    for_env = MOVED | {"sample_index": "data_sample_index"}
    assert [name for name in NAMES if in_env[for_env.get(name, name)] != f"<{name}>"] == []
    (in_reward,) = read_rows(tmp_path / "reward.py.jsonl")
    for_reward = MOVED | {name: f"data_{name}" for name in SUPPLIED}
    assert [name for name in NAMES if in_reward.get(for_reward.get(name, name)) != f"<{name}>"] == []
    assert {(row["model"], row["mine"], row["both"]) for row in samples(tmp_path / "run")} == {
        ("actor", "<sampled_by>", "<text>")
    }


def test_a_new_name_avoids_the_columns_of_every_row(dataset_of):
    dataset = dataset_of({"prompt": "a", "": 1}, {"prompt": "b", "unnamed": 2})
    assert dataset.rows([0]) == [{"prompt": "a", "data_unnamed": 1, "unnamed": None}]
    assert dataset.notes == ['data.train: the column "" is renamed "data_unnamed"']


def closing_notes(tmp_path, text, name="a.csv", **settings):
    (tmp_path / name).write_text(text)
    dataset = read_dataset(DataConfig(train=str(tmp_path / name), **settings), "train")
    return [note.removeprefix(f"{tmp_path}/").partition(", which")[0] for note in dataset.notes if "ends in" in note]


@pytest.mark.parametrize("word", ["Total", "SUM:", "Grand total", "**Average**", "Total (USD)", "Итого", "合计"])
def test_a_closing_total_gets_a_warning_with_its_line(tmp_path, word):
    expected = [f'a.csv:4: the table ends in a row for "{word}"']
    assert closing_notes(tmp_path, f"prompt,n\nOne,1\n\n{word},6\n,\n") == expected
    assert closing_notes(tmp_path, f"n,Q\n1,One\n\n6,{word}\n", template="Answer {q}") == expected


def test_only_the_closing_rows_of_a_table_count(tmp_path):
    assert len(closing_notes(tmp_path, "prompt\nOne\nSumme\nMittelwert\n")) == 2
    assert closing_notes(tmp_path, "prompt,n\nTotal,1\nTotal of 2 and 3?,Sum\n") == []
    assert closing_notes(tmp_path, json.dumps({"prompt": "Total"}), "a.jsonl") == []
