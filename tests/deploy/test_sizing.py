"""The pods of the recipes for GPUs, on folders that hold the real models' shapes and no weights."""

import pytest
import yaml
from transformers import AutoConfig

from chatflow.cli.recipes import write_recipe
from chatflow.deploy import sizing
from chatflow.deploy.kuberay import rayjob
from chatflow.records.errors import Refused
from scripts.harness.runs import write_rows
from scripts.harness.tiny import tiny_tokenizer
from tests.plans import llama_config
from tests.rayjob import pod_specs

pytestmark = pytest.mark.needs("ray", "math_verify")

GIB = 2**30
WEIGHTS = {"8b": 8_030_261_248, "70b": 70_553_706_496}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Prints a recipe. With `readable`, its model is read from a folder, and counts as downloaded all the same."""

    def printed(size, *overrides, readable=True):
        path = write_recipe(f"gsm8k-{size}", tmp_path)
        rows = write_rows(tmp_path / "rows.jsonl", [{"question": "What is 1 + 1?", "answer": "#### 2"}] * 200)
        inputs = [f"data.train={rows}", f"data.eval={rows}"]
        if readable:
            llama_config(tmp_path, size)
            monkeypatch.setattr(sizing, "is_hub_name", lambda path: True)
            inputs += [f"models.{name}.path={tmp_path}/lm" for name in ("actor", "ref")]
        return rayjob(path, [*inputs, *overrides], image="chatflow")

    return printed


def worker_bytes(text, resource):
    requests = [pod["containers"][0]["resources"]["requests"] for pod in pod_specs(text)[1:-1]]
    return [int(each[resource].removesuffix("Gi")) * GIB for each in requests]


def test_memory_holds_what_leaves_the_gpus(recipe):
    def growth(*overrides):
        return worker_bytes(recipe("8b", *overrides)[0], "memory")[0] - plain

    (plain,) = worker_bytes(recipe("8b", "models.actor.calls={}")[0], "memory")
    # Asleep, vLLM has 32 layers of 64 + 32 + 256 + 128 MiB, and two tables of 1 GiB, for each GPU.
    assert 8 * 17 * GIB < growth() < 3 * 8 * 17 * GIB
    assert growth("models.actor.calls={}", "models.actor.offload=true") == pytest.approx(
        1.25 * 18 * WEIGHTS["8b"], 0.01
    )
    zero = "models.actor.deepspeed={zero_optimization: {offload_optimizer: {device: cpu}}}"
    assert growth("models.actor.calls={}", zero) == pytest.approx(1.25 * 16 * WEIGHTS["8b"], 0.01)


def test_memory_holds_each_rank_s_share_of_a_checkpoint(recipe):
    saving, plain = (sum(worker_bytes(recipe("8b", f"checkpoint.every={n}")[0], "memory")) for n in (5, "null"))
    assert saving - plain == pytest.approx(1.25 * 1.1 * 12 * WEIGHTS["8b"], 0.01)


def test_disk_holds_the_download_and_an_export_that_is_staged(recipe):
    on_volume = worker_bytes(recipe("70b")[0], "ephemeral-storage")
    in_store = worker_bytes(recipe("70b", "output_dir=s3://bucket/run")[0], "ephemeral-storage")
    assert on_volume[0] == on_volume[1] == in_store[1] > 4 * WEIGHTS["70b"]  # this config names no dtype
    assert in_store[0] - on_volume[0] > 4 * WEIGHTS["70b"]


@pytest.mark.parametrize("size", WEIGHTS)
def test_a_model_that_cannot_be_read_gets_no_less_than_it_needs(recipe, size):
    (exact, _), (assumed, warnings) = recipe(size), recipe(size, readable=False)
    assert any("sized as if actor and ref had" in each for each in warnings)
    assert any("--target vllm" in each for each in warnings)
    for have, need in zip(worker_bytes(assumed, "memory"), worker_bytes(exact, "memory"), strict=True):
        assert need <= have < 2 * need
    assert min(worker_bytes(assumed, "ephemeral-storage")) > 2 * WEIGHTS[size]


def test_a_pod_holds_whole_tensor_groups_of_a_rollout_replica(recipe):
    job = list(yaml.safe_load_all(recipe("70b", "pools.gen.devices=12")[0]))[1]
    groups = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert [(group["replicas"], group["rayStartParams"]["num-gpus"]) for group in groups] == [(4, "8"), (3, "4")]


@pytest.mark.parametrize("readable", [True, False])
def test_context_and_expert_groups_may_span_pods(recipe, tmp_path, readable):
    AutoConfig.for_model("mixtral").save_pretrained(tmp_path / "mixture")
    tiny_tokenizer().save_pretrained(tmp_path / "mixture")
    layout = ["pools.main.devices=16", "models.actor.parallel={cp: 2, ep: 8, zero: 1}"]
    layout += [f"models.{name}.path={tmp_path}/mixture" for name in ("actor", "ref") if readable]
    job = list(yaml.safe_load_all(recipe("8b", *layout, readable=readable)[0]))[1]
    assert [group["replicas"] for group in job["spec"]["rayClusterSpec"]["workerGroupSpecs"]] == [2]
    with pytest.raises(Refused, match="cp × ep = 16 devices, and it has 8"):
        recipe("8b", *layout[1:], readable=readable)
