"""A worker's handle on the child process that holds vLLM: its start, its commands, and the report of its failure."""

import mmap
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil
import torch

from chatflow.models.memory import OUT_OF_MEMORY, blame
from chatflow.parallel.mesh import Axis, Mesh
from chatflow.parallel.rendezvous import Rendezvous
from chatflow.records.errors import ProcessDied, Refused, RunFailed
from chatflow.records.shortage import Shortage
from chatflow.rollout.vllm.checks import routing_replay_refusal

PYTHON = "CHATFLOW_VLLM_PYTHON"


@dataclass(frozen=True)
class Peer:
    """A rank's place in its tensor group, whose store listens on `port` of the loopback."""

    rank: int = 0
    size: int = 1
    port: int = 0
    store: Rendezvous | None = None  # rank 0 keeps it open
    replica: Axis = Axis()  # noqa: RUF009
    """The same ranks on gloo."""
    on_loopback: bool = True
    """Whether the whole run is, and so the sender of its weights too."""

    @classmethod
    def meet(cls, mesh: Mesh, timeout_seconds: float) -> Self:
        """Opens the store through which the engines of a tensor group find each other."""
        opens = mesh.tp_size > 1 and mesh.tp_rank == 0
        store = Rendezvous.open("127.0.0.1", mesh.tp_size, timeout_seconds) if opens else None
        port = mesh.tensor.broadcast(torch.tensor([store.address[1] if store else 0], device=mesh.device))
        return cls(mesh.tp_rank, mesh.tp_size, int(port), store, mesh.replica_cpu, mesh.on_loopback)


class ChildProcess:
    """A running `process.py`, with the socket and the host memory that it shares. Any error closes it."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        *,
        key: str,
        peer: Peer,
        env: Mapping[str, str],
        on_progress: Callable[[], None],
        bucket_bytes: int,
        at_fault: Shortage,
    ) -> None:
        """Takes the arguments of `VllmEngine`. vLLM itself starts with the first command."""
        if not hasattr(os, "memfd_create"):
            raise Refused(f"{key}.engine: vLLM runs on Linux only; set engine: builtin")
        self._key, self._model, self._is_lone = key, arguments["model"], peer.size == 1
        self._on_progress, self._at_fault = on_progress, at_fault
        env = _environment(arguments, peer, env)
        self._python = env.get(PYTHON) or sys.executable
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        output = 2 if "VLLM_LOGGING_LEVEL" in env else self._log.fileno()  # 2 is standard error
        ours, theirs = socket.socketpair()
        with ours, theirs, open(os.memfd_create("chatflow-weights"), "r+b") as memory:
            memory.truncate(bucket_bytes)
            self.shared_memory = torch.frombuffer(mmap.mmap(memory.fileno(), 0), dtype=torch.uint8)
            descriptors = theirs.fileno(), memory.fileno()
            try:
                self._process = psutil.Popen(
                    [self._python, Path(__file__).with_name("process.py"), *map(str, descriptors)],
                    env={"VLLM_LOGGING_LEVEL": "WARNING"} | env,
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is for the run to handle
                )
            except OSError as error:
                raise Refused(
                    f'{PYTHON}: cannot run "{self._python}" ({error.strerror}); '
                    "name the Python of an environment that has vLLM"
                ) from None
            self._connection = Connection(ours.detach())
        self.close = weakref.finalize(self, _end, self._process, self._connection, self._log)

    def check_alive(self) -> None:
        """Raises if the process has ended by itself."""
        if self.close.alive and self._process.poll() is not None:
            self._fail("failed", None)

    def send(self, message: Any) -> None:
        if not self.close.alive:
            raise RunFailed(f"{self._key}: vLLM has stopped after an earlier error; run the command again")
        with suppress(ConnectionError):  # waiting for the answer finds out why
            self._connection.send(message)

    def ask(self, message: Any, computing_counts: bool = False) -> Any:
        """Sends a command and waits for its result. With `computing_counts`, the child's use of a CPU is progress."""
        self.send(message)
        # A rank that waits for a hung peer spins, so once started, only a lone one's computing is progress.
        computing_counts |= self._is_lone
        used = None
        while True:
            try:
                while not self._connection.poll(1):
                    used, before = self._cpu_seconds(), used
                    if computing_counts and before is not None and used - before > 0.1:
                        self._on_progress()
                kind, answer = self._connection.recv()
            except (EOFError, ConnectionError):
                kind, answer = "failed", None
            if kind in ("refused", "failed", "peer"):
                self._fail(kind, answer)
            self._on_progress()
            if kind == "done":
                return answer

    def _cpu_seconds(self) -> float:
        """Of the child and of its own children, such as compilers."""
        total = 0.0
        with suppress(psutil.Error):
            for process in (self._process, *self._process.children(recursive=True)):
                total += sum(process.cpu_times()[:4])
        return total

    def _fail(self, kind: str, reason: str | None) -> NoReturn:
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - 2000, 0))
        tail = self._log.read().decode(errors="replace").strip()
        self.close()
        if reason == "No module named 'vllm'":
            raise Refused(
                f"{self._key}.engine: {self._python} has no vLLM; install it in an environment of its own "
                f"(pip install vllm==0.32.0) and set {PYTHON} to that one's Python, or in this environment "
                "(pip install vllm==0.30.0)"
            )
        if kind == "refused" and "AuxOutput Connector requires Model Runner V2" in str(reason):
            raise routing_replay_refusal(self._key)
        if kind == "refused":
            raise Refused(
                f"{self._key}: vLLM cannot start on {self._model}: {reason}\n"
                f"Check {self._key}.engine_args, or set {self._key}.engine: builtin."
            )
        was_killed = reason is None and self._process.returncode < 0
        reason = reason or f"its process ended with status {self._process.returncode}\n{tail}"
        error = (ProcessDied if was_killed else RunFailed)(f"{self._key}: vLLM failed: {reason}".strip())
        if OUT_OF_MEMORY.search(reason) or "MemoryError" in reason:
            blame(error, self._at_fault)
        elif kind == "peer":  # as if this process had been receiving, so that the run recovers
            raise torch.distributed.DistError(f"vLLM lost the sender of its weights: {reason}")
        raise error


def _end(process: psutil.Popen, connection: Connection, log: Any) -> None:
    connection.close()
    try:
        process.wait(10)
    except psutil.TimeoutExpired:
        process.kill()
        process.wait()
    log.close()


def _environment(arguments: Mapping[str, Any], peer: Peer, given: Mapping[str, str]) -> dict[str, str]:
    env = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # One visible device is a rank's own, so kernels that reach into a peer's memory cannot run.
    env |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    # vLLM's warm-up would compile this sampler, with a CUDA toolkit. Seeded requests never use it.
    env |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", **os.environ, **given}
    # vLLM runs tools of its environment, such as ninja, and that environment was never activated.
    python = shutil.which(env.get(PYTHON) or sys.executable, path=env.get("PATH"))
    if python:
        env["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), env.get("PATH", os.defpath)])
    if env.get(PYTHON):
        env = {name: value for name, value in env.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments" in env.get(name, ""):
            del env[name]  # the allocator that lets vLLM sleep refuses them
    if arguments["device"] == "cpu" and arguments.get("enforce_eager"):
        env["TORCHDYNAMO_DISABLE"] = "1"  # or it still compiles a few small functions, at the first token
    if peer.on_loopback:  # NCCL chooses once in a process, and otherwise its weights may come from another node
        env["NCCL_SOCKET_IFNAME"] = "lo"
    return env | {
        "PYTHONSAFEPATH": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # A tensor group is inside one node, so vLLM itself listens on the loopback.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # What torchrun would set. As there, the launcher holds the store.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(peer.port),
        "TORCHELASTIC_USE_AGENT_STORE": str(peer.size > 1),
        "WORLD_SIZE": str(peer.size),
        "RANK": str(peer.rank),
        "LOCAL_RANK": "0",
    }
