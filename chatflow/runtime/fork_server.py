"""The driver's side of the fork server, from which the CPU workers of an embedded Ray are forked.

The server imports the workers' libraries while the driver checks the job. So they are imported once, and all workers
share the memory that they take. `forking` has the server's own code.
"""

import json
import os
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from chatflow.config.schema import Config
from chatflow.runtime.allocator import BOUNDED_CACHES, TUNABLES
from chatflow.runtime.cores import usable_cores

PROGRAM = str(Path(__file__).with_name("forking.py"))
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # of NVIDIA's driver, of AMD's, and of WSL's


class ForkServer:
    """A process that has imported `preloads`, under this process's environment plus `settings`, and forks workers."""

    def __init__(self, preloads: Sequence[str], settings: Mapping[str, str]) -> None:
        self._preloads, self._settings = preloads, settings
        self._start()

    def _start(self) -> None:
        self._environment = dict(os.environ)
        self.name = f"chatflow-{uuid.uuid4().hex}"
        defaults = BOUNDED_CACHES | {"GLIBC_TUNABLES": TUNABLES}
        import_path = json.dumps([str(entry) for entry in sys.path])
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{self.name}")
            listener.listen(socket.SOMAXCONN)  # stubs wait here until the imports are done
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", PROGRAM, "serve", str(listener.fileno()), import_path, *self._preloads],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # if an import fails, the workers start by themselves and report that
                pass_fds=[listener.fileno()],
                env=defaults | self._environment | dict(self._settings),
                process_group=0,  # Ctrl-C is for the driver, which may still save
            )

    def follow_environment(self) -> None:
        """Starts again if a variable has changed, as a user's file may do for a library that reads it on import."""
        if self._environment != dict(os.environ):
            self.close()
            self._start()

    def close(self) -> None:
        """Ends the server. Its workers end with their stubs."""
        with self.process:
            self.process.kill()


def joins_cluster() -> bool:
    """Whether a run on Ray would use a cluster that is already there, and not an embedded one."""
    ray = sys.modules.get("ray")
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local") or (ray is not None and ray.is_initialized())


@contextmanager
def fork_server_for(config: Config, local: bool) -> Iterator[ForkServer | None]:
    """A server for the block, if the run will start an embedded Ray on a Linux machine without GPUs.

    Some libraries look for GPUs as they are imported, and CUDA does not survive a fork after that.
    """
    if local or joins_cluster() or sys.platform != "linux" or any(map(os.path.exists, _GPU_FILES)):
        yield None
        return
    devices = sum(pool.devices for pool in config.pools.values()) or 1
    # OpenMP's threads do not survive a fork, so each worker raises its own count. NumPy's count is fixed on import.
    numpy_threads = os.environ.get("OPENBLAS_NUM_THREADS", str(max(1, usable_cores() // devices)))
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": numpy_threads}
    with closing(ForkServer(worker_preloads(config), settings)) as server:
        yield server


def worker_preloads(config: Config) -> list[str]:
    """What the run's workers would spend their start on importing, except Ray, which reads a worker's variables."""
    networks = [model for model in config.models.values() if model.path]
    preloads = ["chatflow.runtime.worker"]
    if networks:
        preloads += [
            "chatflow.models.language",
            "chatflow.models.scoring",
            "transformers.models.auto.tokenization_auto",
        ]
    if any(model.optimizer for model in networks):
        preloads.append("chatflow.training.backends:preload_for_cpus")
    if any(model.lora for model in networks):
        preloads.append("chatflow.models.lora")
    return preloads
