"""Connects to a Ray cluster, or starts an embedded one that stays on the loopback and contacts no one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import psutil
import ray
import ray._private.node
import ray._private.ray_constants
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from chatflow.records.errors import Refused
from chatflow.runtime.allocator import TUNABLES
from chatflow.runtime.cores import usable_cores

_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes the node's address the loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0",
}
_LABEL = {"chatflow-allocator": "inherited"}


@contextmanager
def connect(cpu_devices: int) -> Iterator[bool]:
    """Yields whether the cluster is embedded, and so cannot grow. A connection that exists is left open."""
    if ray.is_initialized():
        yield False
    elif (address := os.environ.get("RAY_ADDRESS", "")) not in ("", "local"):
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise Refused(f"RAY_ADDRESS: cannot use the cluster at {address}: {error}") from None
        try:
            yield False
        finally:
            ray.shutdown()
    else:
        with embedded(num_cpus=max(cpu_devices, usable_cores())):
            yield True


def allocator_settings() -> dict[str, str]:
    """For a CPU worker's runtime_env, which slows its start and which an embedded Ray without GPUs spares it."""
    inherited = all(_LABEL.items() <= node["Labels"].items() for node in ray.nodes())
    return {} if inherited else {"GLIBC_TUNABLES": TUNABLES}


@contextmanager
def private_start() -> Iterator[None]:
    """Ray nodes that start inside listen on the loopback only, and have no dashboard process.

    That process asks the cloud metadata addresses where it runs, even with the dashboard and usage
    statistics off, and Ray has no switch for it. Only `ray job submit` and the state API need it.
    """
    with (
        mock.patch.dict(os.environ, _LOOPBACK_ONLY),
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(ray._private.node.Node, "start_api_server"),
    ):
        yield


@contextmanager
def embedded(**resources: Any) -> Iterator[None]:
    before = set(psutil.Process().children())
    # Where all workers are on CPUs they inherit the allocator's settings. Those would make a GPU's worker,
    # and its vLLM, keep the host memory that loading took.
    for_cpus = not resources.get("num_gpus", NvidiaGPUAcceleratorManager.get_current_node_num_accelerators())
    env = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", TUNABLES)} if for_cpus else {}
    labels = _LABEL if for_cpus else {}
    try:
        with (
            private_start(),
            mock.patch.dict(os.environ, env),
            mock.patch.object(ray._private.node.Node, "start_monitor"),  # a fixed cluster needs no autoscaler
        ):
            ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR, labels=labels, **resources)
        daemons = set(psutil.Process().children()) - before
    except BaseException:
        ray.shutdown()
        raise
    try:
        yield
    finally:
        ours = set(daemons)
        for daemon in daemons:
            with suppress(psutil.Error):
                ours.update(daemon.children(recursive=True))
        ray.shutdown()
        # Workers and agents outlive the raylet by some seconds, and a hung one for ever.
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ours, timeout=0.5)
