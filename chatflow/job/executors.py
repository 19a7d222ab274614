"""Starts the workers of a checked job, in this process or on Ray."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace

from chatflow.compiler.checks.placement import check_placement
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.config.schema import Config
from chatflow.job.budgets import has_auto_budgets, with_budgets, with_local_budgets
from chatflow.job.output_dir import STORAGE_TOKEN
from chatflow.job.shipping import with_objects
from chatflow.records.errors import RunFailed
from chatflow.runtime.fork_server import ForkServer
from chatflow.runtime.local import LocalExecutor
from chatflow.runtime.lowered_budgets import LoweredBudgets
from chatflow.runtime.messages import Executor, Program
from chatflow.runtime.ray.version import require_ray
from chatflow.schedule.placement import Placement, place
from chatflow.schedule.shrinking import shrunk
from chatflow.storage.folder import Folder


@contextmanager
def storage_token(folder: Folder) -> Iterator[str]:
    """Writes a file for the block, by whose name each worker checks that it sees the driver's folder."""
    for name in folder.names():
        if name.startswith(STORAGE_TOKEN):
            folder.remove(name)
    folder.write(token := STORAGE_TOKEN + uuid.uuid4().hex, b"")
    try:
        yield token
    finally:
        with suppress(RunFailed):
            folder.remove(token)


def start_executor(
    program: Program, job: JobSpec, execution: ExecutionGraph, local: bool, fork_server: ForkServer | None = None
) -> AbstractContextManager[Executor]:
    """The executor, for a `with` block. On GPUs, it first chooses the memory budgets that are at `auto`."""
    lowered = LoweredBudgets(job.config, Folder(job.config.output_dir))
    if local:
        program = replace(program, config=with_local_budgets(job, program.config))
        placement = place(program.config, execution.worker_groups, 1, one_rank=True)
        return closing(LocalExecutor(program, placement, lowered))
    program = with_objects(program, job)
    if fork_server:
        fork_server.follow_environment()
    require_ray("Starting workers", "add --local to run in this process, on one device")
    from chatflow.runtime.ray.executor import ray_executor  # an in-process run imports no Ray

    def place_groups(default_devices: int, sizes: Mapping[str, int]) -> Placement:
        check_placement(job.config, execution.worker_groups, job.model_info, default_devices)
        config = shrunk(program.config, sizes)
        return place(config, execution.worker_groups, default_devices, replicas_apart=execution.replicas_apart)

    def fit(gpu_bytes: int, default_devices: int, sizes: Mapping[str, int]) -> Config:
        return with_budgets(replace(job, config=shrunk(job.config, sizes)), gpu_bytes, default_devices, program.config)

    return ray_executor(program, place_groups, fit if has_auto_budgets(job) else None, fork_server, lowered)
