"""Writes the adapter that a run with `lora` trained, so that peft loads it as the trained model."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from chatflow.models.adapted import PEFT_PREFIX, adapter_weights
from chatflow.models.lora import adapted_layers, own_heads
from chatflow.models.merging import write_merged
from chatflow.storage.adapter_folder import EXPORTED_ADAPTER, AdapterFolder
from chatflow.storage.hub import name_and_revision
from chatflow.storage.model_layout import ADAPTER_WEIGHTS

Factors = tuple[Tensor, Tensor, float]
"""A layer's matrices A and B, and the scale of their product."""

# The settings in which a LoRA may differ from peft's default, and still add only a scaled B·A to each layer.
_PLAIN_SETTINGS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("task_type", "inference_mode", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
}


def save_adapter(model: Any, weights: Mapping[str, Tensor], folder: Path, start: AdapterFolder | None) -> None:
    """Writes `folder/adapter` for peft, if `model` has adapters. `weights` are whole, and named as in it.

    Were `adapter_config.json` in `folder` itself, transformers would load that and not the merged model.

    `start` is the adapter that was merged into the model as it loaded. Two plain LoRAs add up to one, whose rank is
    the sum of theirs, on the same base. After any other `start`, the weights that the run began with lie beside
    the adapter.
    """
    factors: dict[str, Factors] = {}
    for name, layer in adapted_layers(model).items():
        down, up = (weights[f"{name}.lora_{part}.default.weight"] for part in "AB")
        factors[name] = down, up, layer.scaling["default"]
    if not factors:
        return
    folder, heads = folder / EXPORTED_ADAPTER, own_heads(model)
    settings = copy.deepcopy(model.peft_config["default"])
    settings.inference_mode, settings.modules_to_save = True, heads or None
    if start and (earlier := _plain_factors(start, model, heads)):
        factors = earlier | {name: _summed(own, earlier.get(name)) for name, own in factors.items()}
        base, commit = name_and_revision(start.base)
        settings.base_model_name_or_path, settings.revision = _absolute(base), commit or start.revision
    elif start:
        write_merged(start, folder)
        settings.base_model_name_or_path = settings.revision = None
    settings.target_modules = set(factors)
    tensors = {name: weight for name, weight in weights.items() if _is_in(name, heads)}
    for name, (down, up, scale) in factors.items():
        if len(down) != settings.r or scale != settings.lora_alpha / settings.r:
            settings.rank_pattern[name], settings.alpha_pattern[name] = len(down), scale * len(down)
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    settings.save_pretrained(folder)
    named = {PEFT_PREFIX + name: weight.contiguous() for name, weight in tensors.items()}
    save_file(named, folder / ADAPTER_WEIGHTS[0], metadata={"format": "pt"})


def _plain_factors(start: AdapterFolder, model: Any, heads: list[str]) -> dict[str, Factors] | None:
    """The factors of `start`, if it is a plain LoRA of `model`'s linear layers. The run has trained `heads` whole."""
    import peft
    from peft.utils.other import get_pattern_key

    settings, defaults = start.settings, asdict(peft.LoraConfig())
    unusual = {key for key, value in settings.items() if value and value != defaults.get(key)} - _PLAIN_SETTINGS
    if unusual - ({"init_lora_weights"} if settings.get("init_lora_weights") == "gaussian" else set()):
        return None
    weights = {name: weight.float() for name, weight in adapter_weights(start).items() if not _is_in(name, heads)}
    modules = {name: getattr(module, "base_layer", module) for name, module in model.named_modules()}
    alphas, factors = settings.get("alpha_pattern") or {}, {}
    for name in [key.removesuffix(".lora_A.weight") for key in weights if key.endswith(".lora_A.weight")]:
        if isinstance(modules.get(name), nn.Linear | Conv1D) and modules[name] is not model.get_output_embeddings():
            down, up = weights.pop(f"{name}.lora_A.weight"), weights.pop(f"{name}.lora_B.weight")
            alpha = alphas.get(get_pattern_key(alphas, name), settings.get("lora_alpha", defaults["lora_alpha"]))
            factors[name] = down, up, alpha / (len(down) ** 0.5 if settings.get("use_rslora") else len(down))
    return None if weights else factors


def _summed(own: Factors, earlier: Factors | None) -> Factors:
    if earlier is None:
        return own
    scale = own[2]
    return torch.cat([earlier[0], own[0]]), torch.cat([earlier[1] * (earlier[2] / scale), own[1]], dim=1), scale


def _is_in(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _absolute(path: str) -> str:
    return str(Path(path).absolute()) if Path(path).is_dir() else path
