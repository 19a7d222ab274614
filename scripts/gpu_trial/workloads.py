"""The shapes of the trial's models and the sizes of their rows, in full and for `--small`."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Workload:
    """A model with random weights, and the rows that it samples and trains on."""

    name: str
    shape: dict[str, Any]  # the arguments of its transformers config
    prompts_per_step: int
    prompt_tokens: int  # the median. The longest prompt has four times as many
    completion_tokens: int  # the mean, were none cut off
    max_new_tokens: int
    padded_tokens: int = 256  # in one pass of the transformers baseline, on a device of 80 GB
    lr: float = 1e-6
    lora_rank: int | None = None
    samples_per_prompt: int = 8


_QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}
_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
}
# The heads of Qwen3.5, for which the kernels are built, in a small model. Every token takes every expert, since
# bfloat16 would choose others than float32 does at a near tie.
_HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 4096,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}

QWEN = Workload(
    "qwen2.5-0.5b",
    _QWEN,
    prompts_per_step=32,
    prompt_tokens=128,
    completion_tokens=160,
    max_new_tokens=384,
    padded_tokens=8192,
)
LLAMA = Workload(
    "llama-3.1-8b",
    _LLAMA,
    prompts_per_step=8,
    prompt_tokens=128,
    completion_tokens=100,
    max_new_tokens=256,
    padded_tokens=4096,
    lr=1e-5,
    lora_rank=16,
)
HYBRID = Workload("hybrid", _HYBRID, prompts_per_step=8, prompt_tokens=128, completion_tokens=100, max_new_tokens=256)
# This one must learn within a few steps, so it is tiny on a GPU too.
LEARNER = Workload(
    "learner", _LLAMA | _TINY, prompts_per_step=8, prompt_tokens=8, completion_tokens=12, max_new_tokens=16, lr=3e-3
)


def sized(workload: Workload, small: bool) -> Workload:
    """For `--small`, a tiny model of the same architecture, with a few short rows."""
    if not small:
        return workload
    rows = {"prompts_per_step": 4, "prompt_tokens": 8, "completion_tokens": 10, "max_new_tokens": 24}
    name = f"tiny-{workload.shape['model_type']}"
    return replace(workload, name=name, shape=workload.shape | _TINY, padded_tokens=2048, **rows)
