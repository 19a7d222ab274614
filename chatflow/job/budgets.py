"""Fills in the memory budgets that a config leaves at `auto`, for a run on GPUs."""

import logging

from chatflow.compiler.preflight import JobSpec
from chatflow.config.schema import Config
from chatflow.flow.graph import MethodKind
from chatflow.planner.budgets import choose_budgets, used_budgets
from chatflow.planner.devices import Cluster
from chatflow.planner.display import gigabytes
from chatflow.planner.estimator import Estimator
from chatflow.planner.from_job import allocate, in_process_allocations, workload_of
from chatflow.runtime.gpus import gpu_memory

_log = logging.getLogger("chatflow")


def has_auto_budgets(job: JobSpec) -> bool:
    """Whether a memory budget that this run uses is at `auto`, and so depends on the size of the GPUs."""
    samplers = {node.model for node in job.graph.nodes.values() if node.method_kind is MethodKind.GENERATE}
    models = job.config.models
    return any(
        models[name].is_auto("micro_batch_tokens") or (name in samplers and models[name].is_auto("kv_cache_tokens"))
        for name in job.model_info
    )


def with_budgets(job: JobSpec, gpu_bytes: int, devices: int | None = None, config: Config | None = None) -> Config:
    """The job's config, or the workers' copy of it, with the budgets for GPUs that have `gpu_bytes` in all.

    `devices` is the size of the default pool. Without it, every model is on one GPU, as with `--local`.
    It logs what it chose, and does not touch CUDA.
    """
    config = config or job.config
    if not has_auto_budgets(job):
        return config
    estimator = Estimator(workload_of(job), Cluster("gpu", True, gpu_bytes))
    allocations = allocate(job, devices).allocations if devices else in_process_allocations(job)
    routed = estimator.route(job.config)
    budgets, models = choose_budgets(estimator, routed, allocations), dict(config.models)
    for name in job.model_info:
        chosen = {key: getattr(budgets[name], key) for key in used_budgets(routed, name) if models[name].is_auto(key)}
        if chosen:
            values = ", ".join(f"{key} {value}" for key, value in chosen.items())
            _log.info("On GPUs of %s, %s has %s.", gigabytes(gpu_bytes), name, values)
            models[name] = models[name].model_copy(update=chosen)
    return config.model_copy(update={"models": models})


def with_local_budgets(job: JobSpec, config: Config) -> Config:
    """As `with_budgets`, for a run in this process, on its GPU if it uses one."""
    gpu_bytes = gpu_memory() if config.device != "cpu" and has_auto_budgets(job) else None
    return with_budgets(job, gpu_bytes, config=config) if gpu_bytes else config
