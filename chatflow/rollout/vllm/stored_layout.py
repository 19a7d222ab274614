"""Finds the `SyncNames` of a model, from its config and the headers of its files."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from chatflow.models.classes import causal_class, causal_class_name
from chatflow.models.info import other_towers, read_config
from chatflow.models.quantization import quantization_settings
from chatflow.models.quiet import quietly
from chatflow.models.stored_names import destinations, stored_names, tower_weights
from chatflow.rollout.vllm.names import StoredTensor, SyncNames


def read_sync_names(folder: str, with_towers: bool = False) -> SyncNames:
    """The weights of a multimodal model's other towers are left out, unless vLLM holds those and they change."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key

    config = read_config(folder)
    kinds = config.model_type, causal_class_name(config.model_type)
    is_converted = other_towers(config) or any(map(get_checkpoint_conversion_mapping, kinds))
    if not is_converted or quantization_settings(config):  # which spares the seconds that importing a model takes
        return SyncNames()
    with quietly(), torch.device("meta"):
        model = causal_class(config).from_config(config)
    files, buffers = stored_names(folder), dict(model.named_buffers())
    towers = set() if with_towers else tower_weights(model)
    stored: dict[str, list[StoredTensor]] = defaultdict(list)
    constants, experts = {}, Counter[tuple[str, int]]()
    places = destinations(model, sorted(files, key=dot_natural_key), get_model_conversion_mapping(model))
    for name, (weight, converter, part) in places.items():
        if weight in towers:
            continue
        if weight in buffers:
            constants[name] = _read(files[name], name).tolist()
        elif converter is None:
            stored[weight].append(StoredTensor(name))
        elif _stacks_experts(converter):
            stored[weight].append(StoredTensor(name, experts[weight, part], part, len(converter.source_patterns)))
            experts[weight, part] += 1
    return SyncNames(stored | {name: [] for name in towers}, constants)


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def _read(file: Path, name: str) -> Any:
    if file.suffix == ".bin":
        return torch.load(file, map_location="cpu", weights_only=True)[name]
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)
