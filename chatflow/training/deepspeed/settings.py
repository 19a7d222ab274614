"""A model's own DeepSpeed settings: which are allowed, and how they join chatflow's."""

from collections.abc import Mapping
from typing import Any

from chatflow.config.schema import ModelConfig, ParallelConfig
from chatflow.records.errors import Refused

_ZERO = "zero_optimization"
_CONTROLLED = {
    "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps "
    "managed_gradient_accumulation": "set data.prompts_per_step and the model's micro_batch_tokens",
    f"optimizer scheduler gradient_clipping {_ZERO}.compute_grad_norm zero_allow_untested_optimizer "
    "zero_force_ds_cpu_optimizer": "set the model's optimizer",
    "bf16 bfloat16 fp16 amp torch_autocast data_types": "set the model's dtype",
    f"{_ZERO}.stage tensor_parallel pipeline expert_parallel sequence_parallel_size data_parallel_size "
    "elasticity autotuning hybrid_engine": "set the model's parallel",
    "activation_checkpointing": "set the model's activation_checkpointing",
    f"{_ZERO}.cpu_offload {_ZERO}.cpu_offload_param offload_optimizer offload_param": (
        f"write {_ZERO}: {{offload_optimizer: {{device: cpu}}}}, or offload_param there"
    ),
    f"compile {_ZERO}.zenflow {_ZERO}.reflow {_ZERO}.zero_hpz_partition_size {_ZERO}.zero_quantized_weights "
    f"{_ZERO}.zero_quantized_nontrainable_weights {_ZERO}.zero_quantized_gradients "
    f"{_ZERO}.offload_optimizer.super_offload {_ZERO}.offload_optimizer.ratio": (
        "remove it: it needs compiled kernels, or keeps weights where checkpoints cannot read them"
    ),
}


def check_model(key: str, model: ModelConfig) -> None:
    """Refuses what DeepSpeed cannot train. `key` is where `model` stands in the config."""
    parallel = model.parallel
    if not model.optimizer:
        if model.deepspeed:
            raise Refused(f"{key}.deepspeed: only a trained model runs under DeepSpeed; remove it")
        return
    check_settings(f"{key}.deepspeed", model.deepspeed, parallel)
    if parallel.ep > 1 and parallel.zero == 3:
        raise Refused(
            f"{key}.parallel.zero: stage 3 gathers each weight from all data-parallel ranks, and with ep those hold "
            "different experts; use zero: 1"
        )
    if parallel.pp > 1 and parallel.zero > 1:
        raise Refused(
            f"{key}.parallel.zero: stage {parallel.zero} reduces gradients after every micro-batch, which stalls a "
            "pipeline; use 0 or 1 with pp"
        )
    if parallel.pp > 1 and offloads(model.deepspeed):
        raise Refused(
            f"{key}.deepspeed: ZeRO offload moves gradients away before a pipeline sums the tied ones; "
            "remove it, or use tp without pp"
        )


def check_settings(key: str, settings: Mapping[str, Any], parallel: ParallelConfig) -> None:
    """`key` is where `settings` stand in the config."""
    for path in (_ZERO, f"{_ZERO}.offload_optimizer", f"{_ZERO}.offload_param"):
        if not isinstance(_look_up(settings, path, {}), Mapping):
            raise Refused(f"{key}.{path}: must be a mapping, as in DeepSpeed's own config")
    for paths, advice in _CONTROLLED.items():
        for path in paths.split():
            if _look_up(settings, path, ...) is not ...:
                raise Refused(f"{key}.{path}: chatflow controls this setting; {advice}")
    for name, least in (("offload_optimizer", 1), ("offload_param", 3)):
        device = _look_up(settings, f"{_ZERO}.{name}.device", "none")
        if device not in ("none", "cpu"):
            raise Refused(f"{key}.{_ZERO}.{name}.device: only cpu works without compiled kernels; use that")
        if device == "cpu" and parallel.zero < least:
            raise Refused(f"{key}.{_ZERO}.{name}: needs ZeRO stage {least} or more; raise parallel.zero")
    for name in ("contiguous_gradients", "reduce_scatter"):
        if parallel.ep > 1 and not _look_up(settings, f"{_ZERO}.{name}", True):
            raise Refused(f"{key}.{_ZERO}.{name}: without it, ZeRO would mix different experts' gradients; remove it")
    if parallel.pp > 1 and _look_up(settings, f"{_ZERO}.overlap_comm", False):
        raise Refused(f"{key}.{_ZERO}.overlap_comm: a pipeline reduces gradients once, after its last pass; remove it")


def offloads(settings: Mapping[str, Any]) -> bool:
    """Whether ZeRO keeps something in host memory."""
    return any(_look_up(settings, f"{_ZERO}.offload_{part}.device") == "cpu" for part in ("optimizer", "param"))


def running_stage(zero: int, replicas: int, float32: bool, settings: Mapping[str, Any]) -> int:
    """The ZeRO stage that runs where the config asks for `zero`. Every stage gives the same result."""
    stage = zero if replicas > 1 or offloads(settings) else 0  # one rank has nothing to shard
    # At stage 0, DeepSpeed cannot accumulate the gradients of bfloat16 weights in float32.
    return stage if float32 else max(stage, 1)


def merge(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(ours)
    for name, value in theirs.items():
        merged[name] = merge(ours.get(name, {}), value) if isinstance(value, Mapping) else value
    return merged


def _look_up(settings: Any, path: str, default: Any = None) -> Any:
    for name in path.split("."):
        if not isinstance(settings, Mapping) or name not in settings:
            return default
        settings = settings[name]
    return settings
