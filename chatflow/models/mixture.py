"""Finds the experts and the routers of a mixture of experts, and says what its architecture rules out."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from chatflow.models.classes import causal_class
from chatflow.models.forced_choice import ForcedChoice
from chatflow.models.info import EXPERTS_PER_TOKEN, shape_of
from chatflow.models.quiet import quietly
from chatflow.parallel.decoder import find_decoder
from chatflow.parallel.experts import is_experts

_BALANCING_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


class MixtureLayer(NamedTuple):
    """The parts of one decoder layer that has experts. A family may lack any of the three."""

    number: int
    """The layer's index among all the decoder's layers."""
    experts: Any
    """The module of all its experts, if that has transformers' common interface."""
    router: Any
    """The module beside those that chooses among them."""
    scorer: Any
    """The module whose output transformers takes for the router's logits."""
    logits_at: int
    """Their place in that output, if it is a tuple."""


def mixture_layers(model: Any) -> list[MixtureLayer]:
    """The layers with experts of a transformers model that has not been split yet."""
    if shape_of(model.config.get_text_config()).experts == 1 or (decoder := find_decoder(model)) is None:
        return []
    recorder = (getattr(decoder.module, "_can_record_outputs", None) or {}).get("router_logits")
    found = []
    for index, layer in enumerate(decoder.layers):
        block = next((part for part in layer.modules() if any(map(is_experts, part.children()))), None)
        experts = next(filter(is_experts, block.children())) if block is not None else None
        router = getattr(block, "router", getattr(block, "gate", None))
        scorers = list(_scorers(layer, recorder))
        scorer = scorers[0] if len(scorers) == 1 else None
        if experts is not None or scorers:
            found.append(MixtureLayer(index, experts, router, scorer, getattr(recorder, "index", 0)))
    return found


def _scorers(layer: nn.Module, recorder: Any) -> Iterator[nn.Module]:
    kind, name = getattr(recorder, "target_class", None), getattr(recorder, "layer_name", None) or ""
    for path, part in layer.named_modules():
        if kind and isinstance(part, kind) and (not name or f".{name.strip('.')}." in f".{path}."):
            yield part


def balancing_weight(model: Any) -> float:
    """The coefficient of the routers' balancing loss, if the config asks for that and transformers defines it, or 0."""
    config = model.config.get_text_config()
    if not any(getattr(each, "output_router_logits", False) for each in (config, model.config)):
        return 0.0
    function = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    if function is None or list(inspect.signature(function).parameters) != _BALANCING_ARGUMENTS:
        return 0.0
    layers = mixture_layers(model)
    if not layers or any(layer.scorer is None for layer in layers) or experts_per_token(config) is None:
        return 0.0
    return float(getattr(config, "router_aux_loss_coef", 0.0))


def skeleton(config: Any) -> Any:
    """The language model of this config, without weights. It takes the seconds that importing its code does."""
    with quietly(), torch.device("meta"):
        return causal_class(config).from_config(config)


def why_no_replay(model: Any) -> str | None:
    """Why a model's routers cannot be given their choice of experts, or None."""
    layers = mixture_layers(model)
    if not layers or any(layer.experts is None for layer in layers):
        return "transformers runs no experts through its common interface in it"
    config = model.config.get_text_config()
    if (top_k := experts_per_token(config)) is None:
        return "its config does not say how many experts a token takes"
    for layer in {type(layer.router): layer for layer in layers}.values():
        weight = layer.experts.down_proj
        choice = torch.zeros(3, top_k, dtype=torch.int64, device=weight.device)
        forced = ForcedChoice(choice, choice[:, :1].bool(), shape_of(config).experts)
        try:
            with forced, torch.no_grad():
                layer.router(weight.new_zeros(3, config.hidden_size))
        except Exception:  # the model's own code, if the layer has a router at all
            return "its routers do not choose from a token's state alone"
        if forced.uses != 1:
            return "its routers do not choose the experts with the highest scores"
    return None


def experts_per_token(config: Any) -> int | None:
    """How many experts a token takes, if `config`, which is the text model's, says so."""
    values = (getattr(config, name, None) for name in EXPERTS_PER_TOKEN)
    return next((value for value in values if isinstance(value, int)), None)
