"""The model that a PEFT adapter makes of its base: its class and config, and whether the two fit."""

import copy
import importlib.util
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from chatflow.models.classes import causal_class, causal_class_name, classifier_class
from chatflow.models.configs import stored_config
from chatflow.models.quantization import quantization_of, quantization_settings
from chatflow.models.quiet import quietly
from chatflow.records.errors import Refused
from chatflow.storage.adapter_folder import AdapterFolder, model_file

PEFT_PREFIX = "base_model.model."
"""What peft puts before the names of the transformers model's weights."""
_CLASSIFIER_HEADS = ("score.weight", "classifier.out_proj.weight", "classifier.weight")
_WHOLE_WEIGHT = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")  # peft's names for one
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save|token_adapter)\.")  # saved with a resized embedding
_UNMERGEABLE = {
    "alora_invocation_tokens": "an activated LoRA adapts only some of a row's tokens",
    "arrow_config": "it routes each token among several LoRAs",
    "layer_replication": "it repeats layers of its base",
}


@dataclass(frozen=True)
class AdaptedModel:
    """What an adapter's base is loaded as, found without reading any weights."""

    model_class: Any
    base_config: Any
    """The config with which `model_class` reads the base's files."""
    config: Any
    """The adapted model's, which may have another vocabulary."""


def adapted_model(adapter: AdapterFolder) -> AdaptedModel:
    config, weights = base_config(adapter), adapter_weights(adapter, shapes_only=True)
    task = adapter.settings.get("task_type")
    if task not in (None, "CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"):
        raise Refused(f"{adapter.path} is an adapter for the task {task}; choose one for CAUSAL_LM or SEQ_CLS")
    head = next((weights[name] for name in _CLASSIFIER_HEADS if name in weights), None)
    if head is not None and len(head) != config.num_labels:
        config.num_labels, config.problem_type = len(head), None
    classes = [classifier_class(config)] if head is not None else _saved_classes(config)
    # One checkpoint loads as several classes, which name its modules differently. The adapter's names tell which.
    model = max((_skeleton(kind, config) for kind in classes), key=lambda model: _named_layers(model, weights))
    adapted = copy.deepcopy(model.config)
    adapted.architectures = [type(model).__name__]
    for name, module in model.named_modules():
        if module is model.get_input_embeddings() or module is model.get_output_embeddings():
            for saved in (weights[key] for part in _WHOLE_WEIGHT if (key := f"{name}.{part}") in weights):
                rows = model.config.get_text_config().vocab_size + len(saved) - len(module.weight)
                adapted.get_text_config().vocab_size = rows
    return AdaptedModel(type(model), model.config, adapted)


def base_config(adapter: AdapterFolder) -> Any:
    try:
        config = stored_config(adapter.base, adapter.revision)
    except Refused as error:
        if adapter.base == adapter.path:
            raise
        raise Refused(f"{adapter.path} is a PEFT adapter, and its base model cannot be read: {error}") from None
    if adapter.base != adapter.path and model_file(adapter.path, "config.json"):
        own = stored_config(adapter.path)  # some trainers save it with the adapter
        if own.num_labels != config.num_labels or own.id2label != config.id2label:
            config.id2label, config.label2id = own.id2label, own.label2id
        if (pad_id := getattr(own.get_text_config(), "pad_token_id", None)) is not None:
            config.get_text_config().pad_token_id = pad_id
    return config


def adapter_weights(adapter: AdapterFolder, shapes_only: bool = False) -> dict[str, Tensor]:
    """The adapter's tensors, without peft's prefix. With `shapes_only` they are on the meta device."""
    file = adapter.weights_file()
    try:
        if file.endswith(".bin"):
            weights = torch.load(file, map_location="meta" if shapes_only else "cpu", weights_only=True)
        else:
            with safe_open(file, "pt") as opened:
                names = opened.keys()
                if shapes_only:
                    weights = {name: torch.empty(opened.get_slice(name).get_shape(), device="meta") for name in names}
                else:
                    weights = {name: opened.get_tensor(name) for name in names}
    except Exception as error:  # each format has errors of its own
        raise Refused(f"{file} cannot be read: {_first_line(error)}; save the adapter again") from None
    return {name.removeprefix(PEFT_PREFIX): weight for name, weight in weights.items()}


def stays_attached(adapter: AdapterFolder) -> bool:
    """Whether the adapter lies beside weights that stay quantized. transformers then runs it without a merge."""
    quantization = quantization_of(stored_config(adapter.path)) if adapter.base == adapter.path else None
    return bool(quantization and not quantization.dequantizes)


def check_adapter(adapter: AdapterFolder) -> None:
    """Refuses an adapter that cannot be merged into its base, or does not fit it."""
    if importlib.util.find_spec("peft") is None:
        raise Refused(f"{adapter.path} holds a PEFT adapter, which needs: pip install peft") from ModuleNotFoundError(
            name="peft"
        )
    _peft_config(adapter)
    if stays_attached(adapter):
        return
    adapted = adapted_model(adapter)
    quantization = quantization_of(adapted.base_config)
    if quantization and not quantization.dequantizes:
        raise Refused(
            f"{adapter.path} is a PEFT adapter, which cannot be merged into {adapter.base}, because that is "
            f"quantized with {quantization.method}; set base_model_name_or_path in its adapter_config.json to the "
            "model without quantization"
        )
    attach(_skeleton(adapted.model_class, adapted.config), adapter)


def attach(model: Any, adapter: AdapterFolder) -> Any:
    """peft's model of `model` and the adapter. On the meta device, that only tries whether they fit."""
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer

    trial = model.device.type == "meta"
    settings, weights = _peft_config(adapter), adapter_weights(adapter, shapes_only=trial)
    settings.task_type, settings.inference_mode = None, True  # a task only wraps `forward`, and adds the head below
    if heads := {name.split(".")[0] for name in weights} & {"score", "classifier"}:
        settings.modules_to_save = sorted({*(getattr(settings, "modules_to_save", None) or ()), *heads})
    misfit = f"the adapter in {adapter.path} does not fit its base model, {adapter.base}"
    advice = "name the model that it was trained on as base_model_name_or_path in its adapter_config.json"
    if trial and isinstance(settings, peft.LoraConfig) and settings.init_lora_weights in ("loftq", "olora", "pissa"):
        settings.init_lora_weights = True  # these factorize the base's weights
    try:
        with _silenced(), torch.device(model.device):
            wrapped = peft.PeftModel(model, settings)
            # Some methods keep tensors that all layers share, outside the transformers model.
            named = {name if name.startswith("base_model.") else PEFT_PREFIX + name: w for name, w in weights.items()}
            report = peft.set_peft_model_state_dict(wrapped, named)
    except Exception as error:  # each of peft's methods has errors of its own
        if trial and "meta" in str(error).lower():
            return None  # this method computes with the weights as it starts, so only the merge can tell
        cause = f"it has no weights for {error}" if isinstance(error, KeyError) else _first_line(error)
        raise Refused(f"{misfit}: {cause}; {advice}") from None
    if unknown := [name for name in report.unexpected_keys if not _SPARE_COPY.search(name)]:
        raise Refused(f"{misfit}, which has no place for {unknown[0].removeprefix(PEFT_PREFIX)}; {advice}")
    if missing := [name for name in report.missing_keys if ".lora_" in name]:
        raise Refused(f"{misfit}: it has no weights for {missing[0].removeprefix(PEFT_PREFIX)}; {advice}")
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if any(type(layer).merge is BaseTunerLayer.merge for layer in layers):
        raise unmergeable(adapter, f"peft has no merge for {adapter.settings['peft_type']}")
    return wrapped


def unmergeable(adapter: AdapterFolder, cause: str) -> Refused:
    return Refused(
        f"the PEFT adapter in {adapter.path} cannot be merged into the model's weights, because {cause}; "
        "start from its base model, or from an adapter that can, such as LoRA"
    )


@contextmanager
def _silenced() -> Iterator[None]:
    with quietly(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # peft's advice is for those who train the adapter
        yield


def _peft_config(adapter: AdapterFolder) -> Any:
    import peft

    kind = adapter.settings["peft_type"]
    if kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise Refused(f"peft {peft.__version__} does not know the {kind} adapter in {adapter.path}; upgrade peft")
    try:
        with _silenced():
            settings = peft.PeftConfig.from_peft_type(**copy.deepcopy(adapter.settings))
    except (TypeError, ValueError) as error:
        raise Refused(f"{adapter.path}: peft rejects its adapter_config.json: {_first_line(error)}") from None
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise unmergeable(adapter, f"{kind} learns a prompt, and no change of the weights")
    if kind in ("XLORA", "POLY", "SHADOW", "LILY"):
        raise unmergeable(adapter, f"the change that {kind} makes depends on its input")
    for key, cause in _UNMERGEABLE.items():
        if adapter.settings.get(key):
            raise unmergeable(adapter, cause)
    return settings


def _saved_classes(config: Any) -> list[Any]:
    """The class that saved the checkpoint, and the one that runs it as a language model."""
    import transformers

    saved = [getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)]
    causal = [causal_class(config)] if causal_class_name(config.model_type) else []
    return [*saved, *causal] or [classifier_class(config)]


def _skeleton(model_class: Any, config: Any) -> Any:
    """The model without memory for its weights."""
    config = copy.deepcopy(config)
    build = getattr(model_class, "from_config", None) or model_class._from_config
    quantization = quantization_settings(config)
    with _silenced(), torch.device("meta"):
        model = build(config)
    if quantization:  # a model that keeps only the text part of the config loses it
        model.config.quantization_config = quantization
    return model


def _named_layers(model: Any, weights: Mapping[str, Tensor]) -> int:
    """How many of the model's innermost modules the adapter's weights name."""
    named = {".".join(parts[:end]) for parts in (key.split(".") for key in weights) for end in range(len(parts))}
    return sum(name in named for name, module in model.named_modules() if not list(module.children()))


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
    return lines[len(lines) > 1 and lines[0].endswith(":")].rstrip(".")
