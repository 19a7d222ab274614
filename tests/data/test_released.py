"""The fingerprints here were printed by the first release's own code, commit fc8b241."""

import pyarrow
import pyarrow.parquet
import pytest

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from tests.data.samples import assistant, calling, sharegpt, user

Q, A, B = user("q"), assistant("a"), assistant("b")
PLAIN = {"messages": [Q, A]}
TURNS = sharegpt(
    ("human", "q"), ("function_call", '{"name": "f", "arguments": {}}'), ("observation", "1"), ("gpt", "a")
)
ROWS = {
    "plain": [PLAIN, {"prompt": "q", "output": "a"}, {"text": "t"}, {"chosen": "x y", "rejected": "x z"}],
    "pairs": [{"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, {"prompt": [Q], "chosen": [A], "rejected": [B]}],
    "tools-as-text": [PLAIN | {"tools": '[{"name": "f"}]'}],
    "system": [PLAIN, PLAIN | {"system": "s"}],
    "tool-turns": [PLAIN, PLAIN, {"conversations": TURNS}],
    "weights": [{"chosen": [Q, {"from": "gpt", "value": "a", "weight": 1}], "rejected": [Q, B]}],
    "images": [{"prompt": "q", "images": ["a.png"]}],
    "structs": [PLAIN, {"messages": [Q, calling("f", x=1)]}, {"messages": [Q, calling("g", y=1)]}],
}
RELEASED = {
    "plain": "8e65af7fc80bdcbc3b5e3847d71c6f19",
    "pairs": "4feef302071c7c9539293930427b6f98",
    "tools-as-text": "03b2f6a39ab09f89e0cd8e2265743d12",
    "system": "f6f52727583a1951aa27bb2a626068df",
    "tool-turns": "101af9b8fd039c2ecdba44532315314e",
    "weights": "0fbe68b8b38be68af439e7201cbb0b41",
    "images": "6e7b9201bb79cf85030d7bd8f8e4b398",
    "structs": "8a1a96c1f2464e575d567f0f41cfdd55",
}


@pytest.mark.parametrize(
    ("name", "first"),
    [("plain", None), ("pairs", None), ("tools-as-text", None), ("system", 1), ("tool-turns", 2), ("weights", 0)],
)
def test_a_stored_fingerprint_is_recognised_and_the_first_changed_row_found(dataset_of, name, first):
    dataset = dataset_of(*ROWS[name])
    assert (dataset.released_fingerprint, dataset.first_reread) == (RELEASED[name], first)
    assert (dataset.fingerprint == RELEASED[name]) == (name in ("plain", "pairs"))
    assert dataset.had_fingerprint(RELEASED[name]) and dataset.had_fingerprint(dataset.fingerprint)
    assert not dataset.had_fingerprint(RELEASED["images"])


def test_arrow_rows_count_with_the_nulls_that_the_release_kept(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS["structs"]), tmp_path / "a.parquet")
    dataset = read_dataset(DataConfig(train=str(tmp_path / "a.parquet")), "train")
    assert (dataset.released_fingerprint, dataset.first_reread) == (RELEASED["structs"], 1)


def test_a_run_on_rows_with_images_resumes_once_they_are_removed(dataset_of):
    assert dataset_of(*ROWS["images"], columns={"images": None}).had_fingerprint(RELEASED["images"])


def test_rows_that_the_release_refused_have_no_such_fingerprint(dataset_of):
    dataset = dataset_of({"instruction": "q"})
    assert (dataset.released_fingerprint, dataset.first_reread) == (None, None)


def test_the_fingerprint_covers_a_field_that_the_release_dropped(dataset_of):
    other = {"chosen": [Q, {"from": "gpt", "value": "a", "weight": 0}], "rejected": [Q, B]}
    assert dataset_of(other).fingerprint != dataset_of(*ROWS["weights"]).fingerprint
