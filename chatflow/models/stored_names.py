"""Matches the tensors in a model's files with the weights that transformers makes of them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from chatflow.storage.adapter_folder import model_file
from chatflow.storage.model_layout import chosen_weights, listing


class Destination(NamedTuple):
    """The weight that a stored tensor is loaded into."""

    name: str
    converter: Any = None
    """transformers' `WeightConverter`, if the tensor is joined with others or rearranged on the way."""
    part: int = 0
    """Which of the converter's source patterns the tensor's name matches."""


def stored_names(path: str, revision: str | None = None) -> dict[str, Path]:
    """The file of each tensor of a model whose weights are on this machine. It reads none of them."""
    folder = Path(config).parent if (config := model_file(path, "config.json", revision)) else Path(path)
    names: dict[str, Path] = {}
    for file in (folder / name for name in chosen_weights(listing(folder), folder.joinpath)):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                names |= dict.fromkeys(opened.keys(), file)
        elif file.suffix == ".bin":
            names |= dict.fromkeys(torch.load(file, map_location="meta", weights_only=True), file)
    return names


def destinations(model: Any, names: Iterable[str], conversions: Sequence[Any]) -> dict[str, Destination]:
    """Where `from_pretrained` puts each of the stored `names`. Those that `model` has no place for are left out."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: (each, i) for each in converters for i, pattern in enumerate(each.source_patterns)}
    state, found = model.state_dict(), {}
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target in state:
            found[name] = Destination(target, *by_pattern.get(pattern, ()))
        elif name in state:
            found[name] = Destination(name)
    return found


def tower_weights(model: Any) -> set[str]:
    """The names of the weights that a multimodal model has for images and sound, which text never reaches."""
    from transformers import PreTrainedModel

    if model.config.get_text_config() is model.config:
        return set()
    embedding = model.get_input_embeddings()
    towers = [
        child
        for name, child in model.base_model.named_children()
        if (isinstance(child, PreTrainedModel) or "projector" in name or name == "connector")
        and embedding not in child.modules()
    ]
    inside = {id(tensor) for tower in towers for tensor in tower.state_dict(keep_vars=True).values()}
    return {name for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in inside}
