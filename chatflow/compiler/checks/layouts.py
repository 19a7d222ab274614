"""Refuses a layout that cannot work, before any worker starts."""

from chatflow.config.schema import ModelConfig
from chatflow.models.info import ModelInfo
from chatflow.models.splitting import shares_heads
from chatflow.records.errors import Refused
from chatflow.training.backends import check_backend_settings


def check_layout(key: str, model: ModelConfig, model_info: ModelInfo, devices: int | None) -> None:
    """`model` has one worker group's settings, which stand under `key`. `devices` is None if unknown."""
    tp, pp, where = model.parallel.tp, model.parallel.pp, f"{key}.parallel"
    check_backend_settings(key, model)
    if tp * pp == 1:
        return
    for name, degree, reason in (("tp", tp, model_info.obstacles.tp), ("pp", pp, model_info.obstacles.pp)):
        if degree > 1 and reason:
            raise Refused(
                f"{where}.{name}: {model.path} cannot be split in this way, because {reason}; "
                f"set {name} to 1, and shard a trained model with zero: 3"
            )
    if not shares_heads(tp, model_info.heads, model_info.key_heads):
        fitting = [n for n in range(1, model_info.heads + 1) if shares_heads(n, model_info.heads, model_info.key_heads)]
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
