"""Connects to the Ray cluster that a run uses: one that is already running, or else an embedded one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from chatflow.config.addresses import without_credentials
from chatflow.records.errors import Refused
from chatflow.runtime.allocator import INHERITS_TUNABLES, TUNABLES
from chatflow.runtime.cores import usable_cores
from chatflow.runtime.fork_server import ForkServer

NODE_GROUP = "ray.io/node-group"  # Ray sets this label from the name of a KubeRay group, on the head too


@contextmanager
def connect(cpu_devices: int, fork_server: ForkServer | None = None) -> Iterator[bool]:
    """Connects for the block, and yields whether the cluster is embedded, and so cannot grow.

    It uses the caller's connection if there is one, and leaves that open. Otherwise it joins the cluster at
    RAY_ADDRESS, or without that starts an embedded Ray with at least `cpu_devices` CPUs, whose workers
    `fork_server` forks.
    """
    if ray.is_initialized():
        yield False
    elif (address := os.environ.get("RAY_ADDRESS", "")) not in ("", "local"):
        if address.startswith(("http://", "https://")):
            raise Refused(
                f"RAY_ADDRESS: {without_credentials(address)} is a job server, which a run cannot join. Submit the run "
                "with `ray job submit -- chatflow run ...`, or set RAY_ADDRESS to the head's HOST:6379."
            )
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise Refused(f"RAY_ADDRESS: cannot use the cluster at {address}: {error}") from None
        try:
            yield False
        finally:
            ray.shutdown()
    else:
        from chatflow.runtime.ray.embedded import embedded  # only here, since it depends on Ray's private modules

        with embedded(fork_server, num_cpus=max(cpu_devices, usable_cores())):
            yield True


def allocator_settings() -> dict[str, str]:
    """The variables that a CPU worker's runtime_env needs in order to set glibc's allocator.

    A runtime_env slows a worker's start, so there are none where every node passes the settings on by itself.
    """
    inherited = all(INHERITS_TUNABLES.items() <= node["Labels"].items() for node in ray.nodes())
    return {} if inherited else {"GLIBC_TUNABLES": TUNABLES}
