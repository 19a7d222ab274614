"""Takes the tower out of a model that has just been read, or loads it beside a text-only class."""

import copy
from collections.abc import Hashable
from typing import Any

import torch

from chatflow.models.lazy import map_weights
from chatflow.models.stored_names import stored_names
from chatflow.models.vision.families import VISION_FAMILIES, NoVision, VisionSettings, masked_ids
from chatflow.models.vision.tower import FrozenTower, Tower, encoder_of
from chatflow.models.vision.vision import Vision
from chatflow.storage.processor_files import image_processor_folder

_SET_ASIDE = "chatflow_set_aside"


def set_tower_aside(model: Any) -> None:
    """From now on the tower is not among the model's modules and weights, so that nothing shards, saves or syncs it."""
    base = model.base_model
    if family := VISION_FAMILIES.get(base.config.model_type):
        for name in family.tower:
            vars(base)[name] = base._modules.pop(name)
        vars(model)[_SET_ASIDE] = family.tower


def names_set_aside(model: Any) -> tuple[str, ...]:
    """How the names of the weights of a tower that was set aside would begin."""
    return tuple(f"{model.base_model_prefix}.{name}." for name in vars(model).get(_SET_ASIDE, ()))


def put_tower_back(model: Any, tower: Tower) -> None:
    """Makes the tower a part of the model. Beside a text-only class, its weights have the names of the files."""
    for name, module in tower.encoder.named_children():
        vars(model.base_model).pop(name, None)
        model.base_model.add_module(name, module)
    vars(model).pop(_SET_ASIDE, None)


def read_vision(
    model: Any, path: str, folder: str, config: Any, dtype: torch.dtype, settings: VisionSettings
) -> Vision:
    """`folder` has the plain weights of the model at `path`, and `config`. The tower computes in `dtype`."""
    has_tower = model.config.model_type == config.model_type
    encoder = encoder_of(model.base_model if has_tower else _without_layers(path, folder, config, dtype))
    processor, options = image_processor_folder(path), dict(settings.processor_kwargs)
    if settings.trained:
        tower = Tower(encoder, processor, options)
    else:
        tower = FrozenTower(encoder, processor, options, dtype).shared((_files(folder, config), repr(options)))
    return Vision(model, tower, masked_ids(config))


def _without_layers(path: str, folder: str, config: Any, dtype: torch.dtype) -> Any:
    """The multimodal base model in `folder`, with a decoder of no layers. Its weights stay in their files."""
    from transformers import AutoModel

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    config.text_config.num_hidden_layers, config.text_config.layer_types = 0, []
    base, report = map_weights(AutoModel, folder, dtype, config=config)
    unusable = [name for name, weight in base.visual.named_parameters("visual") if weight.itemsize < 2]
    if unusable := [*unusable, *(name for name in report["missing_keys"] if name.startswith("visual."))]:
        raise NoVision(f"{path}: the checkpoint has no plain weight {min(unusable)}; choose one with its whole tower")
    return base.eval()


def _files(folder: str, config: Any) -> Hashable:
    """What tells these weights from others that lay in the same place."""
    files = sorted(set(stored_names(folder, getattr(config, "_commit_hash", None)).values()))
    return folder, *((status.st_ino, status.st_size, status.st_mtime_ns) for status in (each.stat() for each in files))
