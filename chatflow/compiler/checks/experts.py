"""Checks what a config asks of the routers of a mixture of experts. Only such a config pays for importing its code."""

from chatflow.config.schema import ModelConfig
from chatflow.models.info import ModelInfo, read_config
from chatflow.records.errors import Refused
from chatflow.storage.hub import model_folder


def check_replay(key: str, model: ModelConfig, model_info: ModelInfo) -> None:
    """Refuses `routing_replay` where it cannot work. `key` is the model's."""
    if model_info.shape.experts == 1 or not model_info.is_causal:
        raise Refused(f"{key}.routing_replay: {model.path} is no mixture of experts; remove it")
    from chatflow.models.mixture import skeleton, why_no_replay

    if reason := why_no_replay(skeleton(read_config(model_folder(model)))):
        raise Refused(f"{key}.routing_replay: {model.path} cannot be given its experts, because {reason}; remove it")


def is_balanced(model: ModelConfig, model_info: ModelInfo) -> bool:
    """Whether training adds the routers' balancing loss."""
    from chatflow.models.mixture import balancing_weight, skeleton

    return model_info.is_causal and balancing_weight(skeleton(read_config(model_folder(model)))) > 0
