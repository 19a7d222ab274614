import itertools
import random

import pytest
import yaml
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
        (
            {"tp": 3},
            {},
            r"parallel.tp: 3 ranks .* 12 attention heads and 4 key-value heads; choose from 1, 2, 4, 12\. A layout",
        ),
        ({"pp": 4}, {}, "parallel.pp: 4 stages .* the model has 3"),
        ({"pp": 2}, {"kind": "stablelm"}, "parallel.pp: .* no parallel plan for its type, stablelm; set pp to 1"),
        ({"tp": 2}, {"kind": "stablelm"}, "parallel.tp: .* no tensor-parallel plan .* set tp to 1"),
        ({"pp": 2, "zero": 2}, {}, "parallel.zero: stage 2 .* use 0 or 1"),
        ({"tp": 2, "pp": 2}, {"devices": 6}, "parallel: .* 4 devices, and it has 6"),
        ({"cp": 2}, {"kind": "qwen3_next"}, "parallel.cp: .* layers of type linear_attention; set cp to 1"),
        ({"cp": 2}, {"kind": "mamba"}, "parallel.cp: .* packed rows, and it has"),
        ({"cp": 2}, {"kind": "bert"}, "parallel.cp: .* attend to later ones"),
        (
            {"cp": 4, "tp": 2},
            {"devices": 6},
            "parallel: .* tp × cp = 8 devices, .* {tp: 2, pp: 1, cp: 3, ep: 1, zero: 0}$",
        ),
        ({"ep": 2}, {}, "parallel.ep: .* no mixture of experts"),
        ({"ep": 3}, {"kind": "mixtral"}, "parallel.ep: .* 8 experts of a layer; choose from 1, 2, 4, 8"),
        ({"ep": 4}, {"kind": "mixtral", "devices": 6}, "parallel: .* ep = 4 devices, and it has 6.* ep: 2, zero: 0}$"),
        ({}, {"deepspeed": {"gradient_clipping": None}}, "deepspeed.gradient_clipping: .* set the model's optimizer$"),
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
        ({"cp": 5, "zero": 3}, {"kind": "gpt_neox", "devices": 10}),
        ({"tp": 2, "pp": 3, "cp": 2, "ep": 4, "zero": 1}, {"kind": "mixtral", "devices": 96}),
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


def test_vllm_inherits_neither_cp_nor_ep_and_refuses_both(tmp_path):
    AutoConfig.for_model("mixtral", **SIZES).save_pretrained(tmp_path)
    model_info = {"actor": read_model_info(str(tmp_path), "models.actor")}

    def check_call(**call):
        actor = {"role": "policy", "path": str(tmp_path), "parallel": {"tp": 2, "cp": 2, "ep": 2}}
        actor |= {"calls": {"generate": {"engine": "vllm", "devices": [0, 4], **call}}}
        settings = {"steps": 1, "output_dir": "run", "data": {"train": "rows.jsonl"}, "models": {"actor": actor}}
        check_placement(load_config(settings, must_exist=False), [GroupId("actor", "generate")], model_info, 8)

    check_call()
    for name in ("pp", "cp", "ep"):
        with pytest.raises(
            Refused, match=rf"generate.parallel.{name}: vLLM .* {{tp: 2, pp: 1, cp: 1, ep: 1, zero: 0}}"
        ):
            check_call(parallel={"tp": 2, name: 2})


def test_the_layout_that_a_refusal_names_passes(tmp_path):
    infos, draw, refused = [], random.Random(0), 0
    for kind in ("qwen3", "mixtral", "qwen3_next", "stablelm"):
        AutoConfig.for_model(kind, **SIZES).save_pretrained(tmp_path / kind)
        infos.append(read_model_info(str(tmp_path / kind), "models.actor"))
    extras = [{}, {"lora": {}}, zero(offload_optimizer=HOST), zero(offload_param=HOST), {"optimizer": None}]
    for info, extra, _ in itertools.product(infos, extras, range(10)):
        parallel = {name: draw.choice([1, 1, 2, 3, 4, 8]) for name in ("tp", "pp", "cp", "ep")}
        settings, devices = {"role": "policy", "optimizer": {"lr": 0.1}, **extra}, draw.choice([None, 1, 6, 8, 48])
        try:
            check_layout(
                "actor", ModelConfig(**settings, parallel=parallel | {"zero": draw.randrange(4)}), info, devices
            )
        except Refused as refusal:
            named = yaml.safe_load(str(refusal).partition("A layout that works is ")[2])
            check_layout("actor", ModelConfig(**settings, **named), info, devices)
            assert all(named["parallel"][name] <= degree for name, degree in parallel.items())
            refused += 1
    assert refused > 150
