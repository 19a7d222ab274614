import json

import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset


@pytest.fixture
def dataset_of(tmp_path):
    """Reads rows from a JSON Lines file named a.jsonl."""

    def dataset_of(*rows, **settings):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_dataset(DataConfig(train=str(tmp_path / "a.jsonl"), **settings), "train")

    return dataset_of
