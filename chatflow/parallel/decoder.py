"""Finds the parts of a transformers model that tensor and pipeline parallelism divide."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn


class Decoder(NamedTuple):
    """The language model inside a transformers model, below its head and apart from any vision tower."""

    module: Any
    """The names in transformers' parallel plans are relative to this."""
    config: Any
    embedding_name: str
    stacks: tuple[str, ...]
    """The names of its lists of layers. Nearly every family has one."""

    @property
    def embedding(self) -> Any:
        return getattr(self.module, self.embedding_name)

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for name in self.stacks for layer in self.module.get_submodule(name)]


def find_decoder(model: Any) -> Decoder | None:
    """The module that has both the input embedding and the layers, if the model has one."""
    embedding = model.get_input_embeddings()
    for module in model.base_model.modules():
        for name, child in module.named_children():
            if child is embedding and (stacks := _stacks(module.named_children()) or _stacks(module.named_modules())):
                return Decoder(module, model.config.get_text_config(), name, stacks)
    return None


def _stacks(modules: Iterable[tuple[str, nn.Module]]) -> tuple[str, ...]:
    """The names of the lists of layers. transformers' layers have a switch for activation checkpointing."""
    lists = {name: module for name, module in modules if isinstance(module, nn.ModuleList) and len(module)}
    return tuple(name for name, members in lists.items() if hasattr(members[0], "gradient_checkpointing"))


def beside_decoder(model: Any, decoder: Decoder) -> list[str]:
    """The names of the modules with weights that are not part of the decoder, such as the head and a vision tower."""
    names = []
    for name, child in model.named_children():
        if decoder.module not in child.modules():
            names += [name] * any(True for _ in child.parameters())
        elif child is not decoder.module:
            names += [f"{name}.{inner}" for inner in beside_decoder(child, decoder)]
    return names
