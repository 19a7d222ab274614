from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from chatflow.models.info import shape_of
from chatflow.models.language import LanguageModel
from chatflow.models.rows import TokenRow, micro_batches
from chatflow.planner import memory, workload
from chatflow.planner.allocations import Allocation
from chatflow.planner.memory import ModelState, model_state
from chatflow.records.groups import GroupId
from scripts.harness.families import save_family
from scripts.harness.runs import merge
from scripts.harness.tiny import save_tiny_lm
from tests.plans import llama_config, planning

ACTOR, REF = GroupId("actor"), GroupId("ref")
HYBRIDS = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"


def test_model_state_has_the_figures_of_the_zero_paper():
    sizes = [sum(model_state(7.5e9, 64, stage, ModelState(2, 2, 12))) / 1e9 for stage in range(4)]
    assert [round(size, 1) for size in sizes] == [120, 31.4, 16.6, 1.9]


@pytest.mark.parametrize(
    "kind", ["gpt2", "llama", "qwen3", "gemma2", "mixtral", "qwen3_moe", "qwen2_moe", "phi", "opt", *HYBRIDS]
)
def test_a_shape_counts_the_parameters_that_transformers_builds(kind):
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config).num_parameters()
    assert shape_of(config).parameters() == pytest.approx(built, rel=0.002)


@pytest.mark.parametrize(
    ("dtype", "zero", "stage", "each"),
    [("float32", 0, 0, 12), ("float32", 3, 3, 20 / 64), ("auto", 0, 1, 6 + 12 / 64), ("auto", 2, 2, 2 + 16 / 64)],
)
def test_what_a_model_holds_follows_its_precision_and_the_stage_that_runs(tmp_path, dtype, zero, stage, each):
    actor = {"dtype": dtype, "parallel": {"zero": zero}}
    own = planning(llama_config(tmp_path, "8b", "grpo", models={"actor": actor}), 8, nodes=8).as_is()
    network = own.estimator.network(ACTOR, own.at.allocations[ACTOR])
    assert network.zero_stage == stage
    assert memory.held_bytes(network) == pytest.approx(each * 8_030_261_248)


def save_hybrid(folder, num_hidden_layers):
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (num_hidden_layers // 4)
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
    return save_family(folder, "qwen3_5_text", num_hidden_layers=num_hidden_layers, layer_types=kinds, **sizes)


@pytest.mark.parametrize(("save", "fewer", "more"), [(save_tiny_lm, 2, 3), (save_hybrid, 4, 8)])
def test_a_layers_activations_are_those_that_autograd_saves(shelf, tmp_path, save, fewer, more):
    def saved_bytes(layers):
        path = save(tmp_path / str(layers), num_hidden_layers=layers)
        model, storages = LanguageModel.load(path, device=torch.device("cpu"), dtype=torch.float32), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model([TokenRow(torch.arange(101).numpy(), torch.arange(101).numpy() > 0)], 1.0)
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    saved = (saved_bytes(more) - saved_bytes(fewer)) / (more - fewer)
    actor = {"dtype": "float32", "path": str(tmp_path / str(more))}
    estimator = planning(shelf.grpo(tmp_path / "run", models={"actor": actor}), 1).as_is().estimator
    estimate = 100 * memory._kept_bytes(replace(estimator.network(ACTOR, Allocation(0, 1)), on_gpu=False))
    assert estimate == pytest.approx(saved, rel=0.1)


@pytest.mark.parametrize("common", [0, 20])
@pytest.mark.parametrize(
    ("prompts", "siblings", "budget"), [(6, 1, 100), (2, 8, 1000), (4, 4, 200), (2, 8, 90), (3, 2, 9)]
)
def test_micro_batches_are_counted_as_a_worker_cuts_them(prompts, siblings, budget, common):
    rows = [
        TokenRow(np.repeat([0, 1 + prompt, sample], [common, 30 - common, 11]), np.arange(41) >= 30)
        for prompt in range(prompts)
        for sample in range(siblings)
    ]
    cut = micro_batches(rows, budget)
    tokens = sum(common + (30 - common) * len({row // siblings for row in batch}) + 10 * len(batch) for batch in cut)
    assert workload.micro_batches(len(rows), siblings, 30, 10, budget, common=common) == (len(cut), tokens)


def test_gpus_add_what_is_held_and_take_turns_with_the_rest_and_offloading_models_need_not_fit_together(tmp_path):
    def load(**models):
        models = merge(
            {name: {"micro_batch_tokens": 1024, "kv_cache_tokens": 32768} for name in ("actor", "ref")}, models
        )
        own = planning(llama_config(tmp_path, "1b", "grpo", models=models), 1).as_is()
        held = {group: own.estimator.held(group, allocation) for group, allocation in own.at.allocations.items()}
        return own.loads[0], held

    context, (plain, held) = memory.process_bytes(True), load()
    assert plain.peak == pytest.approx(plain.worker_groups[ACTOR] + held[REF] + context)
    assert load(ref={"offload": True})[0].peak == pytest.approx(plain.peak - held[REF])
    larger = {"offload": True, "path": llama_config(tmp_path / "8b", "8b")["models"]["ref"]["path"]}
    apart, held = load(actor={"offload": True}, ref=larger)
    assert apart.peak == pytest.approx(max(apart.worker_groups.values()) + context)
    assert apart.peak < sum(held.values())


@pytest.mark.parametrize(("dtype", "zero", "each"), [("auto", 2, 2 + 4), ("float32", 2, 4), ("auto", 3, 2)])
def test_an_offloaded_optimizer_leaves_float32_gradients_on_the_gpu_in_bfloat16_at_stage_2(tmp_path, dtype, zero, each):
    deepspeed = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    actor = {"dtype": dtype, "parallel": {"zero": zero}, "deepspeed": deepspeed}
    own = planning(llama_config(tmp_path, "8b", "grpo", models={"actor": actor}), 1).as_is()
    assert own.estimator.held(ACTOR, own.at.allocations[ACTOR]) == pytest.approx(each * 8_030_261_248)
