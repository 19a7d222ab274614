"""peft's low-rank adapters, inside a transformers model: adding, bypassing and merging them."""

import importlib.util
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from chatflow.config.schema import LoraConfig, ModelConfig
from chatflow.models.info import read_config
from chatflow.models.quiet import quietly
from chatflow.models.vision.loading import set_tower_aside
from chatflow.parallel.forwards import Replacer, replaced_forwards
from chatflow.records.errors import Refused, suggest
from chatflow.storage.hub import model_folder, name_and_revision

_BASE, _A, _B = ".base_layer.weight", ".lora_A.default.weight", ".lora_B.default.weight"


def check_lora(model: ModelConfig, key: str) -> None:
    """Refuses LoRA settings that cannot work, without reading any weights. `key` is the model's."""
    assert model.lora
    if not model.path or not model.optimizer:
        raise Refused(f"{key}.lora: only a model with a path and an optimizer has adapters; remove it")
    if importlib.util.find_spec("peft") is None:
        raise Refused(f"{key}.lora: this needs: pip install peft") from ModuleNotFoundError(name="peft")
    if model.lora.targets is not None:
        with quietly(), torch.device("meta"):
            body = AutoModel.from_config(read_config(model_folder(model), f"{key}.path"))
        if not model.train_vision:
            set_tower_aside(body)
        _targets(body, body.base_model_prefix, model.lora, key)


def add_adapters(model: Any, config: LoraConfig, seed: int, key: str) -> None:
    """Freezes `model` and adds float32 adapters. A critic's or a classifier's own head is trained whole."""
    import peft

    targets = _targets(model.base_model, model.base_model_prefix, config, key)
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=targets,
        task_type="SEQ_CLS" if own_heads(model) else "CAUSAL_LM",
        base_model_name_or_path=model.name_or_path,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # it sets that itself, for GPT-2's layers
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # of an attached adapter
            peft.inject_adapter_in_model(settings, model)
    except ValueError as error:
        raise Refused(f"{key}.lora.targets: {error}; list the layers to adapt") from None
    settings.base_model_name_or_path, settings.revision = name_and_revision(model.name_or_path)
    for head in own_heads(model):
        model.get_submodule(head).float().requires_grad_()
    for name, layer in adapted_layers(model).items():
        down = layer.lora_A.float()["default"].weight
        layer.lora_B.float()
        # peft's own distribution, from numbers that depend on no rank, device or order of loading.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        bound = down.shape[1] ** -0.5
        down.detach().copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
    model.eval()


def adapters_off(model: Any) -> AbstractContextManager[None]:
    """Inside, `model` is the base model. peft's own switch would also change which weights are trained."""
    return replaced_forwards(
        {layer: layer.base_layer for layer in adapted_layers(model).values()}, Replacer.ADAPTERS_OFF
    )


def merged_weight(layer: Any) -> Tensor:
    """The weight of a linear layer that has adapters or none. Its base weight stays as it is."""
    weight: Tensor = layer.weight
    if not hasattr(layer, "lora_A"):
        return weight
    return _add(weight.clone(), layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight)


def merged(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Whole `weights`, named as in `model`, as the base model's with the adapters added in."""
    layers = adapted_layers(model)
    held: dict[str, dict[str, Tensor]] = {}
    for name, weight in weights:
        part = next((part for part in (_BASE, _A, _B) if name.endswith(part)), None)
        if part is None:
            if ".original_module." not in name:  # an attached adapter has a copy that takes this module's place
                yield name.replace(".base_layer.", ".").replace(".modules_to_save.default.", "."), weight
            continue
        parts = held.setdefault(layer := name.removesuffix(part), {})
        parts[part] = weight.detach().to(torch.float32, copy=True)
        if len(parts) == 3:
            del held[layer]
            yield f"{layer}.weight", _add(parts[_BASE], layers[layer], parts[_A], parts[_B])


def _add(weight: Tensor, layer: Any, down: Tensor, up: Tensor) -> Tensor:
    matrix = weight.T if isinstance(layer.base_layer, Conv1D) else weight
    matrix.addmm_(up.to(matrix), down.to(matrix), alpha=layer.scaling["default"])
    return weight


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def own_heads(model: Any) -> list[str]:
    """The modules that a critic or a classifier adds to the pretrained body."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return []
    modules = {name: child for name, child in model.named_children() if child is not model.base_model}
    if pooler := getattr(model.base_model, "pooler", None):
        modules[f"{model.base_model_prefix}.pooler"] = pooler
    return [name for name, module in modules.items() if list(module.parameters())]


def _targets(body: Any, prefix: str, config: LoraConfig, key: str) -> list[str]:
    """The whole names of the layers to adapt. A target matches the end of a name, as in peft."""
    linears = [
        name
        for name, module in body.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear | Conv1D)
        and ".pooler" not in name
        and not type(module).__name__.endswith("Router")  # a subclass that returns more than its product
    ]
    chosen = [] if config.targets is not None else linears
    for target in config.targets or ():
        if not (matches := [name for name in linears if f".{name}".endswith(f".{target}")]):
            known = {name.rpartition(".")[2] for name in linears}
            raise Refused(
                f'{key}.lora.targets: the model has no linear layer "{target}" below its head; {suggest(target, known)}'
            )
        chosen += matches
    if not chosen:
        raise Refused(f"{key}.lora.targets: no layer would be adapted; list some, or remove the key")
    return list(dict.fromkeys(chosen))
