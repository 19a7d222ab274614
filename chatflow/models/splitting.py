"""What a model's config says about splitting the model over ranks."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatflow.models.packed.support import layer_types, why_padded
from chatflow.models.quantization import quantization_settings

_STYLES = frozenset(
    {
        *("colwise", "unit_colwise", "packed_colwise", "colwise_gather_output"),
        *("rowwise", "packed_rowwise", "rowwise_split_input"),
        # What has one of the others is either whole on every rank, or is cut by its structure.
        *("replicate", "replicated_with_grad_allreduce", "local_params", "mla_kv_a_proj"),
        *("embedding_rowwise", "embedding_colwise", "moe_tp_experts", "moe_identity_expert"),
    }
)
"""The styles in transformers' tensor-parallel plans that `parallel/tensor_plan.py` follows."""


@dataclass(frozen=True)
class Obstacles:
    """For each kind of parallelism, why a model cannot have it, or None. Each reason can follow "because"."""

    tp: str | None = None
    pp: str | None = None
    cp: str | None = None
    ep: str | None = None


def obstacles_of(config: Any) -> Obstacles:
    """What the config rules out. Whether the rest is right is checked as the model loads."""
    text = config.get_text_config()
    if quantization_settings(config):
        return Obstacles(tp="it is quantized", pp="it is quantized", cp=_context_obstacle(text), ep="it is quantized")
    return Obstacles(_tensor_obstacle(text), _pipeline_obstacle(text), _context_obstacle(text), _expert_obstacle(text))


def shares_heads(tp: int, heads: int, key_heads: int) -> bool:
    """Whether `tp` ranks can have equally many query heads, each with all the key-value heads that those read."""
    return not heads % tp and not (key_heads % tp and tp % key_heads)


def _tensor_obstacle(config: Any) -> str | None:
    if not (plan := getattr(config, "base_model_tp_plan", None)):
        return f"transformers declares no tensor-parallel plan for its type, {config.model_type}"
    if unknown := sorted(set(map(str, plan.values())) - _STYLES):
        return f"its tensor-parallel plan has the style {unknown[0]}, which chatflow cannot follow"
    return None


def _expert_obstacle(config: Any) -> str | None:
    """transformers, too, reads a family's source to tell. Importing it would take seconds."""
    spec = importlib.util.find_spec(type(config).__module__.replace(".configuration_", ".modeling_"))
    if spec and spec.origin and "@use_experts_implementation" in Path(spec.origin).read_text(encoding="utf-8"):
        return None
    return f"transformers runs no experts through its common interface in its type, {config.model_type}"


def _pipeline_obstacle(config: Any) -> str | None:
    if not (getattr(config, "base_model_pp_plan", None) or getattr(config, "base_model_tp_plan", None)):
        return f"transformers declares no parallel plan for its type, {config.model_type}"
    if getattr(config, "num_kv_shared_layers", 0) or getattr(config, "hidden_size_per_layer_input", 0):
        return "its layers read more than the states of the layer before"
    reason = why_padded(config)
    return reason and f"a pipeline needs packed rows, and {reason}"


def _context_obstacle(config: Any) -> str | None:
    reason = why_padded(config)
    if not reason and "linear_attention" in layer_types(config):
        reason = "it has layers of type linear_attention"
    return reason and f"context parallelism exchanges tokens only in the causal attention of packed rows, and {reason}"
