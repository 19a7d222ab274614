"""Refuses a layout that cannot work, before any worker starts."""

from chatflow.config.schema import ModelConfig, ParallelConfig
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.training.deepspeed.settings import check_settings, offloads


def check_layout(
    key: str, model: ModelConfig, parallel: ParallelConfig, model_info: ModelInfo, devices: int | None
) -> None:
    """`key` is the model's, or that of a call with a layout of its own. `devices` is None if unknown."""
    tp, pp, where = parallel.tp, parallel.pp, f"{key}.parallel"
    trains = model.optimizer is not None and ".calls." not in key  # a call has a frozen copy
    if trains:
        check_settings(f"{key}.deepspeed", model.deepspeed, parallel)
    elif model.deepspeed and ".calls." not in key:
        raise Refused(f"{key}.deepspeed: only a trained model runs under DeepSpeed; remove it")
    if tp * pp == 1:
        return
    if model_info.unshardable:
        raise Refused(
            f"{where}.{'tp' if tp > 1 else 'pp'}: {model.path} cannot be cut, because {model_info.unshardable}; "
            "set tp and pp to 1, and shard a trained model with zero: 3"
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
    if trains and pp > 1 and parallel.zero > 1:
        raise Refused(
            f"{where}.zero: stage {parallel.zero} reduces gradients after every micro-batch, which stalls a "
            "pipeline; use 0 or 1 with pp"
        )
    if trains and pp > 1 and offloads(model.deepspeed):
        raise Refused(
            f"{key}.deepspeed: ZeRO offload moves gradients away before a pipeline sums the tied ones; "
            "remove it, or use tp without pp"
        )
    if devices is not None and devices % (tp * pp):
        raise Refused(
            f"{where}: one copy of the model takes tp × pp = {tp * pp} devices, and it has {devices}; "
            f"give it a multiple of {tp * pp}"
        )
