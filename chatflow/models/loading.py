"""Reads a model folder: maps its weights, and then probes the model and gives the weights memory."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from chatflow.models.body import layers
from chatflow.models.file_maps import is_borrowed, note_mapped
from chatflow.models.info import is_known_by_name, read_config
from chatflow.models.lazy import keep_dtypes, map_weights, materialize_as_planned
from chatflow.models.merging import plain_folder
from chatflow.models.pretrained import Pretrained
from chatflow.models.probe import find_obstacle, probing
from chatflow.models.quantization import dequantizing, quantization_settings
from chatflow.models.source import Source
from chatflow.models.vision.families import VisionSettings, why_no_images
from chatflow.models.vision.loading import read_vision, set_tower_aside
from chatflow.records.errors import Refused

P = TypeVar("P", bound="Pretrained")
_VISION = "chatflow_vision"  # where `read_model` leaves it for `finish_loading`


def read_model(
    model_class: Any,
    path: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    *,
    checkpointing: bool,
    merge_adapter: bool = True,
    vision: VisionSettings | None = None,
    compute_dtype: torch.dtype | None = None,
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint lacks or has in another shape.

    Its buffers are on the device, and its weights still in the files: it cannot run until they are materialized.
    Without `merge_adapter`, transformers attaches an adapter that lies beside the weights. A vision tower is set
    aside. With `vision`, a model that can read images is made ready to, in `compute_dtype`.
    """
    with plain_folder(path) if merge_adapter else nullcontext(path) as folder:
        stored = config
        if folder != path:
            config = _as_merged(config, stored := read_config(folder))
        options = {"config": dequantizing(config), "ignore_mismatched_sizes": True}
        try:
            if quantization_settings(config):  # the quantizer chooses each weight's dtype
                model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
                if quantization_settings(model.config):
                    keep_dtypes(model)
            else:
                model, report = map_weights(model_class, folder, dtype, **options)
        except (OSError, ValueError, ImportError) as error:
            raise Refused(f"{path}: cannot load the model: {str(error).strip().splitlines()[0]}") from error
        has_own_tower = not why_no_images(stored) and not getattr(model, "_hf_peft_config_loaded", False)
        trains_tower = has_own_tower and vision is not None and vision.trained
        (source := Source(model, folder, stored, as_loaded=not trains_tower)).note_on(model)
        source.keep_processor(path)
        if has_own_tower:
            set_tower_aside(model)
        if has_own_tower and vision:
            vars(model)[_VISION] = read_vision(model, path, folder, stored, compute_dtype or dtype, vision)
    for part in model.modules() if folder != path else ():
        if getattr(part, "name_or_path", None) == folder:  # messages name the user's folder
            part.name_or_path = part.config.name_or_path = path
    if checkpointing and not layers(model):
        raise Refused(f"{path}: this architecture has no activation checkpointing; turn that setting off")
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device, copy=is_borrowed(buffer))
    note_mapped(model.parameters())
    return model.eval(), sorted(absent)


def _as_merged(config: Any, merged_config: Any) -> Any:
    """The merged model's config, with the labels that the caller chose. A merge may untie the embeddings."""
    if merged_config.model_type != config.model_type:  # the adapter is of a multimodal model's text-only class
        merged_config = merged_config.get_text_config()
    for name in ("id2label", "label2id", "problem_type"):
        setattr(merged_config, name, getattr(config, name))
    return merged_config


def finish_loading(
    model: Any,
    wrap: Callable[[], P],
    device: torch.device,
    dtype: torch.dtype,
    compute_dtype: torch.dtype | None,
    lazily: bool,
) -> P:
    """Makes a network of a model from `read_model`, by calling `wrap`, which may run the model to choose its path.

    A model that trains in bfloat16 is built in float32, and names bfloat16 as its `compute_dtype`. The probe in
    float32 finds the smallest difference in structure, and the one in bfloat16 runs the kernels that training will.
    With `lazily` the weights stay in the files, for the rank to take its part.
    """
    compute_dtype = compute_dtype or dtype
    with probing(model, device, compute_dtype if is_known_by_name(model.config) else dtype):
        wrapped, probed_in = wrap(), model.dtype
    if wrapped.packed and probed_in != compute_dtype:
        with probing(model, device, compute_dtype):
            wrapped = wrap() if find_obstacle(wrapped.body) else wrapped
    if vision := vars(model).pop(_VISION, None):
        wrapped.add_vision(vision)
    if not lazily:
        materialize_as_planned(model.parameters(), device, compute_dtype)
    return wrapped


def refuse_absent(path: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        raise Refused(
            f"{path}: the checkpoint has no weights of the right shape for {listed}; "
            "choose a whole checkpoint of this kind of model"
        )
