import pytest
import torch
from safetensors.torch import load

import chatflow as cf
from chatflow.cli.main import main
from chatflow.storage.folder import Folder
from scripts.harness.runs import weights


@pytest.fixture(scope="module")
def straight(shelf, tmp_path_factory):
    cf.run(shelf.grpo(path := tmp_path_factory.mktemp("straight"), steps=3), local=True)
    return path


def test_a_run_in_an_object_store_resumes_to_the_straight_runs_result(shelf, straight, store_uri):
    cf.run(shelf.grpo(store_uri, steps=2), local=True)
    rows = cf.run(shelf.grpo(store_uri, steps=3), local=True)

    stored = Folder(store_uri)
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert stored.read("samples/step-000003.jsonl") == (straight / "samples/step-000003.jsonl").read_bytes()
    expected = weights(straight / "export/actor")
    torch.testing.assert_close(load(stored.read("export/actor/model.safetensors")), expected, rtol=0, atol=0)
    assert main(["report", store_uri]) == 0 and b"<html" in stored.read("report.html")
    with pytest.raises(cf.Refused, match="seed was 0"):
        cf.run(shelf.grpo(store_uri, steps=4, seed=1), local=True)
