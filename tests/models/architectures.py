"""One tiny architecture for each way in which a model can differ, by the path that it must take."""

from scripts.harness.families import LATENT_ATTENTION, ROUTED_EXPERTS, save_family
from scripts.harness.tiny import save_tiny_lm

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 12,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
PACKED = {
    "gpt2": {},
    "llama": {},
    "qwen3": {},
    "mistral": {},  # a window shorter than the rows
    "qwen2": {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1},  # on one layer only
    "gemma2": {},  # soft caps on scores and logits
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7},
    "phi": {},  # a head with a bias
    "mixtral": EXPERTS,
    "gpt_oss": {**EXPERTS, "head_dim": 8, "sliding_window": 5},  # attention sinks
    "deepseek_v3": ROUTED_EXPERTS | LATENT_ATTENTION,  # values narrower than keys
}
PADDED = {
    "bloom": {},  # ALiBi
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {**EXPERTS, "head_dim": 8, "intermediate_size_mlp": 48, "attention_chunk_size": 10},
    "longrope": {"arch": "phi3", "rope_parameters": LONGROPE, "original_max_position_embeddings": 12},
    "roberta": {"is_decoder": True},  # a head of several layers, and positions that skip the pad id
}


def save(folder, name):
    if name == "hybrid":
        return save_family(folder, "qwen3_5")
    return save_tiny_lm(folder, **{"arch": name} | (PACKED | PADDED)[name])
