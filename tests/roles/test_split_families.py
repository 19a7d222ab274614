"""Tensor and pipeline parallelism on one family for each kind of layer, and the check that refuses a wrong split."""

import functools
import logging
import os
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaModel

from chatflow.models.info import read_model_info
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused
from chatflow.storage.folder import Folder
from scripts.harness.driven_roles import SGD, DrivenRole, combined
from scripts.harness.families import save_family
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import assert_same_update, weights
from scripts.harness.split_models import compare_with_plain
from scripts.harness.tiny import save_tiny_lm
from tests.roles.test_layouts import ADAMW, AS_IF_LARGE
from tests.training.test_checkpoint_shares import assert_holds, restore, save

TWO = {"num_hidden_layers": 2}
HYBRID = {**TWO, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 4}
WINDOWS = {**TWO, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_moe": {**HYBRID, "linear_num_value_heads": 8, "moe_intermediate_size": 32},
    "qwen3_next": {**HYBRID, "moe_intermediate_size": 32},
    "gpt_oss": WINDOWS,  # sinks, and experts that are interleaved, transposed and have biases
    "deepseek_v3": TWO,  # latent attention
    "gemma3": WINDOWS,  # a scaled embedding, beside a vision tower
    "granite": TWO,  # scales around the layers
    "olmo2": TWO,  # norms over all heads
    "phi3": TWO,  # fused projections
    "llama": {"attention_bias": True},
}
LAYOUTS = {  # by tp and pp. At tp 4 the key-value heads are repeated.
    (2, 1): ["qwen3_next", "gpt_oss", "deepseek_v3", "gemma3", "phi3", "lfm2"],
    (4, 1): ["qwen3_5_moe", "olmo2", "phi3"],
    (1, 2): ["qwen3_next", "gemma3", "granite"],
}
ROLES = {  # each with its ZeRO stage, on two replicas at tp 2
    "critic": ("critic", "phi3", {}, 2),
    "reward": ("reward", "olmo2", {}, 1),
    "lora": ("policy", "qwen3_5_moe", {"lora": {"rank": 4}}, 0),
    "biased-experts": ("policy", "gpt_oss", {"activation_checkpointing": True}, 3),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name, changes in FAMILIES.items():
        save_family(folder / name, name, **changes)
    save_tiny_lm(folder / "lfm2", "lfm2", layer_types=["conv", "full_attention"])  # which takes the padded path
    return folder


def alone():
    return local_mesh(torch.device("cpu"))


def compare_each(mesh, folder):
    return {name: compare_with_plain(mesh, folder / name) for name in LAYOUTS[mesh.tp_size, mesh.pp_size]}


@functools.cache
def compared(folder, tp, pp):
    return run_ranks(compare_each, tp * pp, folder, tp=tp, pp=pp, timeout=300)[0]


@pytest.mark.parametrize(("tp", "pp", "name"), [(*layout, name) for layout in LAYOUTS for name in LAYOUTS[layout]])
def test_a_split_model_samples_and_learns_as_plain_transformers_does(folder, tp, pp, name):
    found = compared(folder, tp, pp)[name]
    assert found.logprob_gap < 1e-4 and found.update_error < 1e-4
    assert found.held < (0.9 if name == "lfm2" else 1 / (tp * pp) + 0.25)  # some weights stay whole


def one_step(mesh, folder, case):
    role, name, settings, zero = ROLES[case]
    layout = {"parallel": {"zero": zero}, "deepspeed": {"zero_optimization": AS_IF_LARGE}}
    driven = DrivenRole(mesh, role, str(folder / name), optimizer=SGD, micro_batch_tokens=256, **layout, **settings)
    before = driven.weights()
    for step in (1, 2) if case == "lora" else (1,):  # an adapter's first matrix has no gradient at first
        driven.step(step)
    driven.call(2, "export", None if mesh.rank else folder / f"{case}-{mesh.size}")
    return driven.report() | {"before": before}


def step_each(mesh, folder):
    return {case: one_step(mesh, folder, case) for case in ROLES}


@pytest.fixture(scope="module")
def stepped(folder):
    return run_ranks(step_each, 4, folder, tp=2, timeout=300)


@pytest.mark.parametrize("case", ROLES)
def test_each_role_gives_the_samples_update_and_export_of_one_rank(folder, stepped, case):
    ours, expected = combined([rank[case] for rank in stepped], 2), combined([one_step(alone(), folder, case)], 1)
    torch.testing.assert_close(ours["outputs"], expected["outputs"], rtol=0, atol=1e-4)
    assert ours["metrics"][1, "grad_norm"] == pytest.approx(expected["metrics"][1, "grad_norm"], rel=1e-4)
    assert_same_update(expected["before"], ours["weights"], expected["weights"])
    torch.testing.assert_close(weights(folder / f"{case}-4"), weights(folder / f"{case}-1"), rtol=0, atol=1e-5)


def resume_and_step(mesh, folder, step, zero):
    """Continues from the checkpoint of the step before. Also syncs to itself only the parts that it says it needs."""
    settings = {"optimizer": ADAMW, "parallel": {"zero": zero}, "micro_batch_tokens": 256}
    driven = DrivenRole(mesh, "policy", str(folder / "qwen3_5_moe"), **settings)
    with mock.patch.object(os, "fsync"):
        if step > 1:
            restore(driven.role, Folder(folder / f"step-{step - 1}"))
        driven.step(step)
        save(driven.role, Folder(folder / f"step-{step}"))
    assert_holds(driven.role, Folder(folder / f"step-{step}"))

    trained = driven.weights()
    sent = {name: 2 * weight for name, weight in trained.items()}
    for (name, shape), regions in driven.role.model.parts_held({n: w.shape for n, w in sent.items()}).items():
        whole, sent[name] = sent[name], torch.full(shape, torch.nan)
        for region in regions:
            region.within(sent[name]).copy_(region.within(whole))
    assert sum(weight.isnan().sum() for weight in sent.values()) > 0.4 * sum(map(torch.numel, sent.values()))
    driven.role.load_weights(sent.items())
    torch.testing.assert_close(driven.weights(), {name: 2 * weight for name, weight in trained.items()})
    return trained


def test_fused_and_repeated_weights_resume_in_any_layout_and_are_synced_in_parts(folder):
    straight = DrivenRole(alone(), "policy", str(folder / "qwen3_5_moe"), optimizer=ADAMW, micro_batch_tokens=256)
    before = straight.weights()
    for step, (tp, pp, zero) in enumerate([(4, 1, 0), (2, 1, 3), (2, 2, 0)], 1):
        straight.step(step)
        for trained in run_ranks(resume_and_step, 4, folder, step, zero, tp=tp, pp=pp, timeout=300):
            assert_same_update(before, trained, straight.weights())


def refusal(mesh, folder):
    with pytest.raises(Refused) as raised:
        DrivenRole(mesh, "policy", str(folder / "llama"))
    return str(raised.value)


def with_wrong_plans(mesh, folder):
    reasons = []
    for changes in (
        {"layers.*.mlp.gate_proj": "packed_colwise"},  # every shape fits, and the wrong columns are multiplied
        {"layers.*.self_attn.o_proj": "replicate"},
    ):
        with mock.patch.dict(LlamaConfig.base_model_tp_plan, changes):
            reasons.append(refusal(mesh, folder))
    plan = LlamaConfig.base_model_tp_plan
    with (
        mock.patch.dict(plan, dict.fromkeys(plan, "replicate")),
        mock.patch.object(logging.getLogger("chatflow"), "warning") as warning,
    ):
        DrivenRole(mesh, "policy", str(folder / "llama"))
    return *reasons, sum("cuts none of its layers" in call.args[0] for call in warning.call_args_list)


def test_as_the_model_loads_a_wrong_plan_is_refused_and_one_that_cuts_nothing_is_warned_of(folder):
    ranks = run_ranks(with_wrong_plans, 2, folder, tp=2)
    assert [warnings for _, _, warnings in ranks] == [1, 0]
    for silent, failing, _ in ranks:
        assert "tp: 2, because its first layers then give other outputs" in silent and "parallel.tp to 1" in silent
        assert "because its own code then fails (RuntimeError" in failing


def with_a_scale_after_the_layers(mesh, folder):
    forward = LlamaModel.forward

    @functools.wraps(forward)
    def scaled(*arguments, **keywords):
        output = forward(*arguments, **keywords)
        output.last_hidden_state = 3 * output.last_hidden_state
        return output

    with mock.patch.object(LlamaModel, "forward", scaled):
        return refusal(mesh, folder)


def test_code_that_every_stage_would_repeat_is_refused_as_the_model_loads(folder):
    for reason in run_ranks(with_a_scale_after_the_layers, 2, folder, pp=2):
        assert "pp: 2, because its first layers then give other outputs" in reason


def test_a_style_that_cannot_be_followed_is_known_from_the_config(folder):
    with mock.patch.dict(LlamaConfig.base_model_tp_plan, {"layers.*.input_layernorm": "sequence_parallel"}):
        obstacles = read_model_info(str(folder / "llama"), "models.actor").obstacles
    assert "the style sequence_parallel" in obstacles.tp and obstacles.pp is None
