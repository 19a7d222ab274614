"""Starts DeepSpeed on a module: quietly, compiling nothing, and on the mesh's own process group."""

import contextlib
import functools
import gc
import io
import logging
import os
import warnings
from collections.abc import Mapping
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import pydantic
import torch
import torch.distributed as dist
from torch import Tensor, nn

from chatflow.config.schema import OptimizerConfig
from chatflow.kernels import cpu_matmul
from chatflow.models.lazy import materialize
from chatflow.parallel.experts import is_divided
from chatflow.parallel.forwards import Replacer, replace_forward, replaced_by
from chatflow.parallel.mesh import Mesh
from chatflow.records.errors import Refused
from chatflow.training.deepspeed.experts import declared_experts
from chatflow.training.deepspeed.settings import merge
from chatflow.training.imports import as_if_absent

BUCKET_ELEMENTS = 50_000_000
"""The most gradient elements in one collective. DeepSpeed's default takes a buffer of 2 GB."""


def build_optimizer(module: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """One of torch's fused optimizers: DeepSpeed's own are compiled at first use."""
    by_kind: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for parameter in module.parameters():
        if parameter.requires_grad:
            decay = config.weight_decay if parameter.ndim > 1 else 0.0
            by_kind.setdefault((decay, is_divided(parameter)), []).append(parameter)
    groups = [{"params": members, "weight_decay": decay} for (decay, _), members in by_kind.items()]
    if config.name == "sgd":
        return torch.optim.SGD(groups, lr=config.lr, fused=True)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def start_deepspeed(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    stage: int,
    max_grad_norm: float | None,
    mesh: Mesh,
    dtype: torch.dtype,
    timeout_seconds: float,
    extra: Mapping[str, Any],
) -> Any:
    """A DeepSpeed engine that accumulates gradients until its `step`, and averages them over ranks."""
    if not dist.is_initialized() or dist.get_world_size() != mesh.size:
        raise RuntimeError("a backend's mesh must come from `join` or `local_mesh` and span the whole world")
    deepspeed = _prepare_process(mesh, timeout_seconds)
    bucket = min(BUCKET_ELEMENTS, sum(parameter.numel() for parameter in module.parameters()))
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        # At stage 0 the engine clips by itself, inside the optimizer's pass.
        "gradient_clipping": max_grad_norm if stage and max_grad_norm else 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket},
        "zero_allow_untested_optimizer": True,  # SGD
        "zero_force_ds_cpu_optimizer": False,  # it is compiled, and torch's fused one runs on the CPU too
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at every pass
    }
    settings = merge(settings, extra)
    unit = deepspeed.utils.groups.mpu = _parallelism_unit(mesh) if mesh.model.size > 1 else None
    if stage == 3:
        for layer in module.modules():
            if type(layer) is nn.Linear and replaced_by(layer) is None:
                replace_forward(layer, functools.partial(_sharded_linear, layer), Replacer.SHARDED_LINEAR)
    # A sharding optimizer prints a dozen memory reports as it starts, each after collecting garbage, which
    # takes a third of a second in a process that has imported transformers. The collector skips frozen objects.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as cleanup:
        cleanup.enter_context(declared_experts(module, optimizer, mesh))
        if stage:
            gc.freeze()
            cleanup.callback(gc.unfreeze)  # or the models that exist now could never be freed
        try:
            if stage == 3:
                _partition(module, settings, unit, mesh, dtype)
            return deepspeed.initialize(model=module, optimizer=optimizer, config=settings, mpu=unit)[0]
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise Refused(
                f"deepspeed: DeepSpeed refuses {'.'.join(map(str, fault['loc'])) or 'these settings'} "
                f"({fault['msg']}); correct the model's deepspeed settings"
            ) from None


def _prepare_process(mesh: Mesh, timeout_seconds: float) -> Any:
    """Sets the process-wide state that DeepSpeed reads, and gives the imported package.

    Every start sets all of it again, because a run in the caller's process restores the environment and the warnings
    filters when it ends, and the next run may have another process group.
    """
    os.environ["LOCAL_RANK"] = str(mesh.device.index or 0)
    if mesh.device.type == "cpu":
        os.environ.setdefault("LOCAL_SIZE", "1")  # or ZeRO-3 runs numactl at every reduction
    deepspeed = import_deepspeed(mesh.device.type)  # only now: it takes seconds, and reads the variables above
    if (kind := deepspeed.get_accelerator().device_name()) != mesh.device.type:
        raise RuntimeError(f"DeepSpeed already runs on {kind} here; train on {mesh.device} in a new process")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # torch repeats these at each of DeepSpeed's collectives.
    deprecated = r"`torch\.distributed\.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated"
    warnings.filterwarnings("ignore", deprecated, FutureWarning)
    # Without this entry, DeepSpeed runs compilers to fill the table, and then builds a shared-memory op for 40 s.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    # Otherwise DeepSpeed clones the world, with sockets and buffers of its own and a 30-minute timeout.
    world = deepspeed.utils.groups._WORLD_GROUP = dist.distributed_c10d._get_default_group()
    world.set_timeout(timedelta(seconds=timeout_seconds))
    return deepspeed


def import_deepspeed(accelerator: str) -> Any:
    """Imports DeepSpeed without MLflow, which its unused autotuner would spend four fifths of the import on."""
    os.environ["DS_ACCELERATOR"] = accelerator
    with as_if_absent("mlflow"):
        import deepspeed
    return deepspeed


def _partition(module: nn.Module, settings: dict[str, Any], unit: Any, mesh: Mesh, dtype: torch.dtype) -> None:
    """Shards weight by weight. By itself DeepSpeed would first bring the whole model to the device."""
    from deepspeed import zero

    for buffer in module.buffers():
        buffer.data = buffer.data.to(mesh.device)
    first: Any
    first, *others = module.parameters()
    materialize(first, mesh.device, dtype, copy=True)
    zero.Init(nn.ParameterList([first]), mesh.copies.group, config_dict_or_path=settings, dtype=dtype, mpu=unit)
    for parameter in others:
        materialize(parameter, mesh.device, dtype, copy=True)
        first.convert_to_zero_parameters(param_list=[parameter])


def _parallelism_unit(mesh: Mesh) -> SimpleNamespace:
    """The mesh as DeepSpeed reads one: it shards over the copies of a weight, and sums norms over one model."""
    axes = {"data": mesh.copies, "model": mesh.model, "tensor_model": mesh.tensor}
    answers: dict[str, Any] = {}
    for name, axis in axes.items():
        answers[f"get_{name}_parallel_rank"] = lambda axis=axis: axis.index
        answers[f"get_{name}_parallel_world_size"] = lambda axis=axis: axis.size
        answers[f"get_{name}_parallel_group"] = lambda axis=axis: axis.group or dist.group.WORLD
    return SimpleNamespace(**answers)


def _sharded_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """torch's own saves a view of the whole weight for the backward pass, so ZeRO-3 could not free it."""
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    saves_view = torch.is_grad_enabled() and not cpu_matmul.takes(inputs, layer.weight)
    linear: Any = zero3_linear_wrap if saves_view else cpu_matmul.linear
    outputs: Tensor = linear(inputs, layer.weight, layer.bias)
    return outputs
