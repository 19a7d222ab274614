"""The `local` device: this machine's memory, and its speeds as benchmarks find them."""

import hashlib
import json
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile

import psutil
import torch
from pydantic import TypeAdapter

from chatflow.parallel.rendezvous import Rendezvous
from chatflow.planner.devices import GB, Cluster, Speeds
from chatflow.records.errors import RunFailed
from chatflow.records.version import own_version

_OTHER_PROCESSES = 1.5 * GB  # the driver, an op worker and Ray's own
_SPEEDS = TypeAdapter(Speeds)


def this_machine(allow_gpus: bool) -> Cluster:
    """This machine as a cluster: its GPUs, or else one CPU device."""
    if allow_gpus and torch.cuda.is_available():
        return Cluster("local", True, torch.cuda.get_device_properties(0).total_memory, 1, torch.cuda.device_count())
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no container, or one without a limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Cluster("local", False, max(memory - _OTHER_PROCESSES, memory / 2))


def local_speeds(cluster: Cluster, cores: int, env: Mapping[str, str], again: bool) -> Speeds:
    """The speeds of one of a node's devices while all of them work. `env` is that of a run's CPU workers."""
    count = min(cluster.per_node, torch.cuda.device_count()) if cluster.on_gpu else cluster.per_node
    kind = torch.cuda.get_device_name(0) if cluster.on_gpu else platform.machine()
    code = [*map(version, ("torch", "transformers")), own_version(), *(field.name for field in fields(Speeds))]
    identity = platform.node(), kind, cores, count, code
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chatflow")
    file = folder / f"profile-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.json"
    if not again:
        with suppress(OSError, ValueError):
            return _SPEEDS.validate_json(file.read_bytes())
    logging.getLogger("chatflow").info("Profiling this machine as %d device(s); keep it idle meanwhile.", count)
    speeds = _benchmark(count, cluster.on_gpu, {**env, **os.environ, "OMP_NUM_THREADS": str(max(cores // count, 1))})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_SPEEDS.dump_json(speeds, indent=1))
    except OSError as error:
        logging.getLogger("chatflow").warning("cannot keep the profile in %s: %s", folder, error.strerror)
    return speeds


def _benchmark(count: int, on_gpu: bool, env: Mapping[str, str]) -> Speeds:
    rendezvous = Rendezvous.open("127.0.0.1", count, 600)
    visible = env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    with ExitStack() as stack:
        errors = stack.enter_context(TemporaryFile())
        ranks = []
        for rank in range(count):
            command = [
                sys.executable,
                "-m",
                "chatflow.planner.benchmarks",
                *map(str, (rendezvous.address[1], rank, count)),
            ]
            own = {**env, "CUDA_VISIBLE_DEVICES": visible[rank] if on_gpu else ""}
            ranks.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=own)))
            stack.callback(ranks[-1].kill)
        while ranks[0].poll() is None and not any(rank.poll() for rank in ranks):
            with suppress(subprocess.TimeoutExpired):
                ranks[0].wait(0.2)
        if ranks[0].returncode != 0:
            errors.seek(0)
            raise RunFailed(f"profiling this machine failed:\n{errors.read()[-2000:].decode(errors='replace')}")
        return _SPEEDS.validate_json(ranks[0].communicate()[0].splitlines()[-1])
