"""Finds the parts of a transformers model that tensor and pipeline parallelism divide."""

from typing import Any, NamedTuple

from torch import nn


class Decoder(NamedTuple):
    """The language model inside a transformers model, below its head and apart from any vision tower."""

    module: Any
    """The names in transformers' parallel plans are relative to this."""
    config: Any
    embedding_name: str
    layers_name: str

    @property
    def embedding(self) -> Any:
        return getattr(self.module, self.embedding_name)

    @property
    def layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = getattr(self.module, self.layers_name)
        return layers


def find_decoder(model: Any) -> Decoder | None:
    """The module that has both the input embedding and a list of layers, if the model has one."""
    embedding = model.get_input_embeddings()
    for module in model.base_model.modules():
        children = dict(module.named_children())
        lists = {name: len(child) for name, child in children.items() if isinstance(child, nn.ModuleList)}
        for name, child in children.items():
            if child is embedding and lists:
                return Decoder(module, model.config.get_text_config(), name, max(lists, key=lists.__getitem__))
    return None


def beside_decoder(model: Any, decoder: Decoder) -> list[str]:
    """The names of the modules with weights that are not part of the decoder, such as the head and a vision tower."""
    names = []
    for name, child in model.named_children():
        if decoder.module not in child.modules():
            names += [name] * any(True for _ in child.parameters())
        elif child is not decoder.module:
            names += [f"{name}.{inner}" for inner in beside_decoder(child, decoder)]
    return names
