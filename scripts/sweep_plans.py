"""Splits a tiny random model of every family for which the installed transformers declares a tensor-parallel plan.

    python -m scripts.sweep_plans --tp 2            # all of them
    python -m scripts.sweep_plans --pp 2 gemma2 phi

Each samples and is updated once, and both are compared with plain transformers. A family that has no working tiny
model on one rank is reported as untried.
"""

import argparse
import logging
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging as transformers_logging

from chatflow.models.info import shape_of
from chatflow.models.splitting import obstacles_of
from chatflow.records.errors import Refused
from scripts.harness.families import LATENT_ATTENTION, TEXT, randomize
from scripts.harness.ranks import RankFailed, run_ranks
from scripts.harness.split_models import compare_with_plain
from scripts.harness.tiny import tiny_tokenizer

TOLERANCE = 1e-4
MOST_WEIGHTS = 3_000_000
WHERE_PRESENT = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "linear_num_key_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups"), 1),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"), 8),
    **dict.fromkeys(("linear_num_value_heads", "rotary_dim", "mamba_n_heads"), 4),
    "mamba_chunk_size": 16,
    "sliding_window": 5,
}
"""Sizes for the families whose default config has a value for them."""
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 8,
}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere": {"use_qk_norm": True},
    "cohere_compass_text": {"layer_types": ["full_attention"] * 2, "rope_parameters": {"full_attention": ROPE}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "layer_types": ["full_attention"] * 3},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 32},
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KEYS,
    "hunyuan_v1_moe": {"head_dim": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 8},
}


def planned_families():
    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if CONFIG_MAPPING[name].base_model_tp_plan]


def group_of(config):
    if shape_of(config.get_text_config()).experts > 1:
        return "Mixtures of experts"
    plain = set(config.base_model_tp_plan.values()) <= {"colwise", "rowwise", "embedding_rowwise"}
    return "Dense, only column- and row-wise" if plain else "Dense, with other styles"


def save_tiny(folder, name):
    default = CONFIG_MAPPING[name]().to_dict()
    settings = TEXT | {"num_hidden_layers": 2} | {key: n for key, n in WHERE_PRESENT.items() if default.get(key)}
    if "kv_lora_rank" in default:
        settings = {key: value for key, value in settings.items() if key != "head_dim"} | LATENT_ATTENTION
    if len(kinds := list(dict.fromkeys(default.get("layer_types") or ()))) == 2:
        settings["layer_types"] = kinds
    if name in ("codegen", "gptj", "gpt_neox"):  # each head has its own keys
        del settings["num_key_value_heads"]
    config = CONFIG_MAPPING[name](**settings | SPECIAL.get(name, {}))
    with torch.device("meta"):
        if (weights := AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {weights} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            randomize(key, weight)
        model(input_ids=torch.arange(8)[None], use_cache=False)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return config


def be_quiet():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers_logging.disable_progress_bar()


def try_each(mesh, folder, names):
    """Each verdict goes to a file, since a family that fails on one rank only ends all ranks."""
    be_quiet()
    for name in names:
        try:
            found = compare_with_plain(mesh, folder / name)
            right = found and max(found.logprob_gap, found.update_error) <= TOLERANCE
            figures = found and f"log-probs {found[0]:.0e}, update {found[1]:.0e}, holds {found.held:.0%}"
            verdict = f"{'right' if right else 'WRONG'}: {figures}"
        except Refused as error:
            if mesh.pp_size > 1 and error.__cause__:  # the other stages may be waiting for this one
                raise
            verdict = f"refused: {error}".replace(f"{folder}/", "")
        if mesh.rank == 0:
            record(folder, name, verdict)


def record(folder, name, verdict):
    (folder / f"{name}.txt").write_text(verdict)
    print(f"{name:22}{verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    options = parser.parse_args()
    be_quiet()
    names = options.families or planned_families()
    configs = {name: CONFIG_MAPPING[name]() for name in names}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in names:
            try:
                configs[name] = save_tiny(folder / name, name)
            except Exception as error:
                record(folder, name, f"untried: {type(error).__name__}: {' '.join(str(error).split())[:150]}")
                continue
            obstacles = obstacles_of(configs[name])
            if reason := (options.tp > 1 and obstacles.tp) or (options.pp > 1 and obstacles.pp):
                record(folder, name, f"refused: {reason}")

        def waiting():
            return [name for name in names if not (folder / f"{name}.txt").exists()]

        while rest := waiting():
            try:
                run_ranks(try_each, options.tp * options.pp, folder, rest, tp=options.tp, pp=options.pp, timeout=1200)
            except RankFailed as error:
                last = str(error).strip().splitlines()[-1].replace(f"{folder}/", "")
                record(folder, waiting()[0], f"{'refused' if 'Refused' in last else 'FAILED'}: {last}")
        counts = defaultdict(list)
        for name in names:
            counts[group_of(configs[name]), (folder / f"{name}.txt").read_text().partition(":")[0]].append(name)
    for (group, verdict), members in sorted(counts.items()):
        print(f"{group}: {len(members)} {verdict}", *([] if verdict == "right" else members))


if __name__ == "__main__":
    main()
