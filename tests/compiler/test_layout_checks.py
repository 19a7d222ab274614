import pytest
from transformers import AutoConfig

from chatflow.compiler.checks.layouts import check_layout
from chatflow.compiler.checks.placement import check_placement
from chatflow.config.load import load_config
from chatflow.config.schema import ModelConfig
from chatflow.models.info import read_model_info
from chatflow.records.errors import Refused
from chatflow.records.groups import GroupId

SIZES = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 12, "num_key_value_heads": 4}
HOST = {"device": "cpu"}


def check(folder, parallel, deepspeed=None, devices=None, kind="qwen3", lr=0.1):
    AutoConfig.for_model(kind, **SIZES).save_pretrained(folder)
    optimizer = {"lr": lr} if lr else None
    model = ModelConfig(
        role="policy", path=str(folder), optimizer=optimizer, parallel=parallel, deepspeed=deepspeed or {}
    )
    check_layout("models.actor", model, read_model_info(str(folder), "models.actor"), devices)


def zero(**settings):
    return {"deepspeed": {"zero_optimization": settings}}


@pytest.mark.parametrize(
    ("parallel", "others", "message"),
    [
        ({"tp": 3}, {}, r"parallel.tp: 3 ranks .* 12 attention heads and 4 key-value heads; choose from 1, 2, 4, 12$"),
        ({"pp": 4}, {}, "parallel.pp: 4 stages .* the model has 3"),
        ({"pp": 2}, {"kind": "stablelm"}, "parallel.pp: .* no parallel plan for its type, stablelm; set pp to 1"),
        ({"tp": 2}, {"kind": "stablelm"}, "parallel.tp: .* no tensor-parallel plan .* set tp to 1"),
        ({"pp": 2, "zero": 2}, {}, "parallel.zero: stage 2 .* use 0 or 1"),
        ({"tp": 2, "pp": 2}, {"devices": 6}, "parallel: .* 4 devices, and it has 6"),
        ({}, {"deepspeed": {"gradient_clipping": None}}, "deepspeed.gradient_clipping: .* set the model's optimizer"),
        ({}, zero(stage=2), "deepspeed.zero_optimization.stage: .* set the model's parallel"),
        ({}, {"deepspeed": {"zero_optimization": True}}, "deepspeed.zero_optimization: must be a mapping"),
        ({}, {"deepspeed": {"offload_optimizer": HOST}}, "deepspeed.offload_optimizer: .* write zero_optimization"),
        ({}, zero(offload_optimizer=HOST), "deepspeed.*offload_optimizer: needs ZeRO stage 1"),
        ({"zero": 2}, zero(offload_param=HOST), "deepspeed.*offload_param: needs ZeRO stage 3"),
        ({"zero": 3}, zero(offload_param={"device": "nvme"}), "deepspeed.*device: only cpu"),
        ({"pp": 2, "zero": 1}, zero(offload_optimizer=HOST), "deepspeed: ZeRO offload"),
        ({"pp": 2, "zero": 1}, zero(overlap_comm=True), "deepspeed.*overlap_comm: a pipeline"),
        ({}, {"lr": None, **zero(overlap_comm=True)}, "deepspeed: only a trained model"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_reason(tmp_path, parallel, others, message):
    with pytest.raises(Refused, match=f"^models.actor.{message}"):
        check(tmp_path, parallel, **others)


@pytest.mark.parametrize(
    ("parallel", "others"),
    [
        ({"tp": 4, "pp": 3, "zero": 1}, {"devices": 24}),
        ({"tp": 2, "zero": 3}, zero(offload_optimizer=HOST, offload_param=HOST, overlap_comm=True)),
        ({"tp": 12, "pp": 3}, {"kind": "gemma2"}),
        ({"zero": 3}, {"kind": "gemma2", "devices": 5}),
    ],
)
def test_a_layout_that_can_work_is_not_refused(tmp_path, parallel, others):
    assert check(tmp_path, parallel, **others) is None


def test_the_rules_of_training_do_not_bind_the_layout_of_a_rollout_replica(tmp_path):
    AutoConfig.for_model("qwen3", **SIZES).save_pretrained(tmp_path)
    model_info, pipeline = {"actor": read_model_info(str(tmp_path), "models.actor")}, {"pp": 2, "zero": 3}

    def check_groups(parallel):
        actor = {"role": "policy", "path": str(tmp_path), "optimizer": {"lr": 0.1}, "parallel": parallel}
        actor |= {"calls": {"generate": {"parallel": pipeline}}, **zero(offload_param=HOST)}
        settings = {"steps": 1, "output_dir": "run", "data": {"train": "rows.jsonl"}, "models": {"actor": actor}}
        config = load_config(settings, must_exist=False)
        check_placement(config, [GroupId("actor", "generate"), GroupId("actor")], model_info, 2)

    check_groups({"zero": 3})
    with pytest.raises(Refused, match=r"^models\.actor\.parallel\.zero: stage 3"):
        check_groups(pipeline)
