"""What a model's config says about it, without reading any weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatflow.records.errors import Refused

SHARDABLE = ("llama", "mistral", "qwen2", "qwen3")
"""Model types whose layers are known by name, and which the packed path reproduces without a probe."""


@dataclass(frozen=True)
class Shape:
    """A model as a stack of equal transformer layers, which is what its time and memory are estimated from."""

    layers: int
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # of one expert
    vocabulary: int
    gated: bool = True
    tied: bool = False
    positions: int = 0  # learned ones
    experts: int = 1
    active_experts: int = 1

    def layer_weights(self, experts: int) -> int:
        attention = 2 * (self.query_width + self.key_width)
        return self.width * (attention + (3 if self.gated else 2) * self.mlp_width * experts + 2)

    def parameters(self, head: bool = True) -> int:
        """`head` is the one over the vocabulary. Biases are left out."""
        tables = self.vocabulary * (2 if head and not self.tied else 1) + self.positions + 1
        return self.layers * self.layer_weights(self.experts) + tables * self.width


@dataclass(frozen=True)
class ModelInfo:
    """What the checks and the planner know of a model, from its config alone."""

    model_type: str
    context: int | None
    vocabulary: int | None
    labels: tuple[str, ...]
    is_causal: bool
    is_classifier: bool
    shape: Shape
    layers: int = 0
    heads: int = 0
    key_heads: int = 0
    """These three are 0 for a model that tensor and pipeline parallelism do not cover."""
    unshardable: str | None = None


def context_length(config: Any) -> int | None:
    """The most tokens that a row may have, where the model has such a limit."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def why_unshardable(config: Any) -> str | None:
    """Why tensor and pipeline parallelism do not apply to a model, or None if they do."""
    if config.model_type not in SHARDABLE:
        return f"its type is {config.model_type}, and not one of {', '.join(SHARDABLE)}"
    if getattr(config, "quantization_config", None):
        return "it is quantized"
    if config.rope_parameters.get("rope_type") == "longrope" or not getattr(config, "is_causal", True):
        return "its rows cannot be packed"
    return None


def shape_of(config: Any) -> Shape:
    """A size that an architecture does not name is taken to be a plain transformer's."""

    def size(*names: str, default: int) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), default)

    width, heads = size("hidden_size", "d_model", default=1), size("num_attention_heads", default=1)
    head_width = size("head_dim", default=width // heads)
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=1)
    mlp_names = ("moe_intermediate_size",) * (experts > 1) + ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim")
    return Shape(
        layers=size("num_hidden_layers", default=1),
        width=width,
        query_width=heads * head_width,
        key_width=size("num_key_value_heads", default=heads) * head_width,
        mlp_width=size(*mlp_names, default=4 * width),
        vocabulary=size("vocab_size", default=1),
        gated=getattr(config, "hidden_act", None) in ("silu", "swish") or "gemma" in config.model_type,
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        positions=0 if getattr(config, "rope_parameters", None) else size("max_position_embeddings", default=0),
        experts=experts,
        active_experts=min(size("num_experts_per_tok", default=1), experts),
    )


def read_config(path: str, key: str = "model") -> Any:
    """transformers' config of the model at `path`. `key` is where the path stands in the run's config, for errors."""
    from transformers import AutoConfig

    if Path(path).is_dir() and not Path(path, "config.json").is_file():
        raise Refused(f"{key}: {path} has no config.json; name the folder that save_pretrained wrote")
    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds, for names, networks and files alike
        raise Refused(
            f'{key}: cannot load "{path}": {str(error).splitlines()[0]}\n'
            "Give a folder or a name on the Hugging Face hub, and set HF_TOKEN for a private model."
        ) from None


def read_model_info(path: str, key: str) -> ModelInfo:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    config = read_config(path, key)
    text = config.get_text_config()
    architectures = config.architectures or []
    encoder = any(name.endswith("ForMaskedLM") for name in architectures) or config.is_encoder_decoder
    unshardable = why_unshardable(config)
    return ModelInfo(
        config.model_type,
        context_length(config),
        getattr(text, "vocab_size", None),
        tuple(label for _, label in sorted((config.id2label or {}).items())),
        is_causal=config.model_type in CAUSAL and not encoder,
        is_classifier=any(name.endswith("ForSequenceClassification") for name in architectures),
        shape=shape_of(text),
        layers=0 if unshardable else config.num_hidden_layers,
        heads=0 if unshardable else config.num_attention_heads,
        key_heads=0 if unshardable else config.num_key_value_heads,
        unshardable=unshardable,
    )
