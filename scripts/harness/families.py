"""A tiny random model of each family that people train today, with the traits of its released checkpoints.

    path = save_family(tmp_path, "qwen3_moe")                  # keywords change the text model's config
    model = load_plain(path)                                   # by transformers alone, to compare with

Each has 4 layers, 4 query heads, 2 key-value heads (latent attention has 4) and, if it is a mixture, 4 experts of
which a token takes 2.
"""

import copy
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from scripts.harness.tiny import BOS, EOS, SIZES, VOCABULARY, tiny_tokenizer

TEXT = {
    **SIZES,
    "num_hidden_layers": 4,
    "vocab_size": VOCABULARY,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# A quarter of a head rotates, and its 2 frequencies are shared out among time, height and width.
MULTIMODAL_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
        "mrope_interleaved": True,
    }
}
YARN = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
    }
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24}
QWEN_TOWER = {
    **TOWER,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
IMAGE_TOWER = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}


@dataclass(frozen=True)
class Family:
    """A model type of transformers, and how its tiny model's config differs from `TEXT`."""

    title: str
    model_type: str
    text: dict = field(default_factory=dict)
    vision: dict | None = None
    """The config of its vision tower, if the released checkpoints have one."""


FAMILIES = {
    "llama": Family("Llama", "llama"),
    "qwen2": Family("Qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": Family("Qwen3", "qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": Family("Qwen3-MoE", "qwen3_moe", {**QWEN_EXPERTS, "head_dim": 16, "norm_topk_prob": True}),
    "qwen3_5": Family("Qwen3.5", "qwen3_5", DELTA_NET | MULTIMODAL_ROPE, QWEN_TOWER),
    "qwen3_5_moe": Family(
        "Qwen3.5-MoE", "qwen3_5_moe", DELTA_NET | MULTIMODAL_ROPE | QWEN_EXPERTS | SHARED_EXPERT, QWEN_TOWER
    ),
    "qwen3_next": Family("Qwen3-Next", "qwen3_next", DELTA_NET | QWEN_EXPERTS | SHARED_EXPERT),
    "gemma3": Family("Gemma 3", "gemma3", {**WINDOWS, "head_dim": 16, "query_pre_attn_scalar": 8}, IMAGE_TOWER),
    "mistral": Family("Mistral", "mistral", {"sliding_window": 5}),
    "mixtral": Family("Mixtral", "mixtral", LOCAL_EXPERTS),
    "gpt_oss": Family("gpt-oss", "gpt_oss", {**WINDOWS, **LOCAL_EXPERTS, **YARN, "head_dim": 16}),
    "glm4_moe": Family(
        "GLM-4-MoE", "glm4_moe", {**ROUTED_EXPERTS, "head_dim": 16, "attention_bias": True, "use_qk_norm": True}
    ),
    "deepseek_v3": Family("DeepSeek-V3", "deepseek_v3", ROUTED_EXPERTS | LATENT_ATTENTION),
    "granite": Family(
        "Granite",
        "granite",
        {"logits_scaling": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7, "embedding_multiplier": 2.0},
    ),
    "olmo2": Family("OLMo 2", "olmo2"),
    "phi3": Family("Phi-3 and 4", "phi3"),
}
VARIANTS = {
    "qwen3_5_text": Family("Qwen3.5, text only", "qwen3_5_text", DELTA_NET | MULTIMODAL_ROPE),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE, text only", "qwen3_5_moe_text", FAMILIES["qwen3_5_moe"].text),
    "gemma3_text": Family("Gemma 3, text only", "gemma3_text", FAMILIES["gemma3"].text),
    "mistral3": Family(
        "Mistral 3", "mistral3", {"model_type": "mistral", "head_dim": 8}, IMAGE_TOWER | {"head_dim": 8}
    ),
    "olmo": Family("OLMo", "olmo", {"clip_qkv": 2.0}),
    "olmo3": Family("OLMo 3", "olmo3", WINDOWS),
    "phi": Family("Phi-2", "phi"),
}
"""Other classes of the same families."""


def family_config(name, **changes):
    """The config of a tiny model. `changes` go to its text model."""
    family = (FAMILIES | VARIANTS)[name]
    text = copy.deepcopy(TEXT | family.text | changes)
    if family.vision is None:
        return AutoConfig.for_model(family.model_type, **text)
    tied = {key: text[key] for key in ("tie_word_embeddings",) if key in text}
    return AutoConfig.for_model(family.model_type, text_config=text, vision_config=dict(family.vision), **tied)


def save_family(folder, name, seed=0, dtype=torch.float32, max_shard_size="50GB", **changes):
    """Saves a tiny model in the class and the layout of the family's released checkpoints, with `tiny_tokenizer`."""
    config = family_config(name, **changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = _auto_class(config).from_config(config)
        for key, weight in model.state_dict().items():
            randomize(key, weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def load_plain(path, **options):
    """The whole model in a folder as transformers runs it, in float32 and with eager attention."""
    auto_class = _auto_class(AutoConfig.from_pretrained(path))
    return auto_class.from_pretrained(path, **{"dtype": torch.float32, "attn_implementation": "eager"} | options)


def _auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def randomize(name, weight):
    """transformers' own scale of 0.02 gives outputs so near uniform that they would hide a wrong path."""
    if not weight.is_floating_point():
        return
    if name.endswith("A_log"):  # by default the recurrent state is forgotten within a token or two
        weight.uniform_(0.02, 0.3).log_()
    elif name.endswith("sinks"):
        weight.normal_(1.0, 1.0)
    elif name.endswith("conv1d.weight"):
        weight.normal_(0.0, 0.5)
    elif weight.ndim > 1:
        weight.normal_(0.0, 0.2)
    else:  # a norm's scale starts at 1, or at 0 where the layer adds the 1
        weight.add_(0.1 * torch.randn_like(weight))
