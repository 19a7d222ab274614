"""Refuses a layout that cannot work, before any worker starts."""

from chatflow.config.schema import ModelConfig
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.training.backends import check_backend_settings


def check_layout(key: str, model: ModelConfig, model_info: ModelInfo, devices: int | None) -> None:
    """`model` has one worker group's settings, which stand under `key`. `devices` is None if unknown."""
    tp, pp, where = model.parallel.tp, model.parallel.pp, f"{key}.parallel"
    check_backend_settings(key, model)
    if tp * pp == 1:
        return
    if model_info.unshardable:
        raise Refused(
            f"{where}.{'tp' if tp > 1 else 'pp'}: {model.path} cannot be split over ranks, "
            f"because {model_info.unshardable}; set tp and pp to 1, and shard a trained model with zero: 3"
        )
    if model_info.heads % tp or model_info.key_heads % tp:
        fitting = [
            n for n in range(1, model_info.key_heads + 1) if not (model_info.heads % n or model_info.key_heads % n)
        ]
        raise Refused(
            f"{where}.tp: {tp} ranks cannot evenly share the model's {model_info.heads} attention heads and "
            f"{model_info.key_heads} key-value heads; choose from {', '.join(map(str, fitting))}"
        )
    if pp > model_info.layers:
        raise Refused(f"{where}.pp: {pp} stages need a layer each, and the model has {model_info.layers}; lower it")
    if devices is not None and devices % (tp * pp):
        raise Refused(
            f"{where}: one copy of the model takes tp × pp = {tp * pp} devices, and it has {devices}; "
            f"give it a multiple of {tp * pp}"
        )
