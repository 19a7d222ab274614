"""vLLM as a sampling engine: one rank of it, in a child process that ends with this one."""

import mmap
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil
import torch
from torch import Tensor

from chatflow.config.schema import Config, ModelConfig
from chatflow.config.timeouts import collective_seconds
from chatflow.data.image_processor import ImageProcessor
from chatflow.flow.call import show_progress
from chatflow.models.info import read_config
from chatflow.models.memory import OUT_OF_MEMORY, blame
from chatflow.models.merging import plain_folder
from chatflow.models.vision.families import VISION_FAMILIES, VisionSettings, masked_ids, why_no_images
from chatflow.parallel.buckets import BUCKET_BYTES, checksum, fill_buckets
from chatflow.parallel.direct import Answer, Offer, Receiver, allows_direct, attempt, libraries, warn_of_fallback
from chatflow.parallel.mesh import Axis, Mesh
from chatflow.parallel.rendezvous import Rendezvous
from chatflow.parallel.shared_buffer import Handle, finish_copies, share
from chatflow.records.errors import ProcessDied, Refused, RunFailed
from chatflow.records.shortage import OWN_STATE, Shortage
from chatflow.rollout.engine import EngineSetup, EngineUse, GoOn, Rollout, SamplingEngine
from chatflow.rollout.vllm.arguments import (
    cache_shortage,
    cache_tokens,
    check_engine_args,
    sizes_own_cache,
    vllm_arguments,
    with_tower,
)
from chatflow.rollout.vllm.checks import causal_attention_refusal, check_image_count, check_use, routing_replay_refusal
from chatflow.rollout.vllm.images import SentImages
from chatflow.rollout.vllm.requests import LiveRequests
from chatflow.rollout.vllm.stored_layout import read_sync_names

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


class VllmEngine(SamplingEngine):
    """One rank of vLLM. All ranks of a tensor group make the same calls. After an error the engine is closed."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        *,
        key: str,
        peer: Peer,
        env: Mapping[str, str],
        on_progress: Callable[[], None],
        bucket_bytes: int = BUCKET_BYTES,
        at_fault: Shortage = OWN_STATE,
        vision: VisionSettings | None = None,
    ) -> None:
        """`arguments` are those of vLLM's `LLM`, and `device`. `key` is the config's, for errors.

        `at_fault` is blamed if vLLM runs out of memory. With `vision` the model must be one that can read images.
        """
        self._at_fault = at_fault
        if not hasattr(os, "memfd_create"):
            raise Refused(f"{key}.engine: vLLM runs on Linux only; set engine: builtin")
        self._key, self._peer, self._on_progress = key, peer, on_progress
        self.name, self.context = arguments["model"], arguments["max_model_len"]
        has_tower = vision is not None and not arguments.get("language_model_only")
        syncs_tower = has_tower and vision is not None and vision.trained
        names = read_sync_names(self.name, syncs_tower)
        self._requests = LiveRequests()
        self._expects_direct = False  # whether the next weights begin on the direct path
        self._device = torch.device(arguments["device"])
        self._device_buffer: Tensor | None = None
        self._may_share_device = allows_direct({**os.environ, **env})  # until tried, or until it has a link
        self._is_checking = True  # until one whole sync has gone through the device's buffer
        self._dtype = getattr(torch, arguments["dtype"])
        self._images: SentImages | None = None
        masked = masked_ids(config := read_config(self.name)) if vision else ()
        if vision and has_tower:
            processor = ImageProcessor.load(self.name, vision.processor_kwargs)
            self._images = SentImages(processor, VISION_FAMILIES[config.model_type], self._dtype)
        env = _environment(arguments, peer, env)
        self._python = env.get(PYTHON) or sys.executable
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        output = 2 if "VLLM_LOGGING_LEVEL" in env else self._log.fileno()  # 2 is standard error
        ours, theirs = socket.socketpair()
        with ours, theirs, open(os.memfd_create("chatflow-weights"), "r+b") as memory:
            memory.truncate(bucket_bytes)
            self._shared_memory = torch.frombuffer(mmap.mmap(memory.fileno(), 0), dtype=torch.uint8)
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
            self._child = Connection(ours.detach())
        self.close = weakref.finalize(self, _end, self._process, self._child, self._log)
        start = "start", [dict(arguments), names, masked, has_tower and not syncs_tower]
        self._most_images: int = self._ask(start, computing_counts=True)

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any], key: str) -> None:
        check_engine_args(arguments, key)

    @classmethod
    def check_use(cls, use: EngineUse) -> None:
        check_use(use)

    @classmethod
    def cache_tokens(cls, run: Config, model: ModelConfig, budget: int, max_new_tokens: int) -> int | None:
        return None if sizes_own_cache(model) else cache_tokens(run, budget, max_new_tokens)

    @classmethod
    def start(cls, setup: EngineSetup) -> Self:
        mesh = setup.mesh
        arguments = vllm_arguments(setup.run, setup.config, mesh.device.type, mesh.tp_size, setup.max_new_tokens)
        with plain_folder(arguments["model"]) as folder:  # vLLM would ignore an adapter
            vision = setup.vision if setup.vision and not why_no_images(read_config(folder)) else None
            if vision:
                arguments = with_tower(arguments, setup.config, vision)
            return cls(
                arguments | {"model": folder},
                key=f"models.{setup.name}.calls.generate",
                peer=Peer.meet(mesh, collective_seconds(setup.run)),
                env=setup.config.env,
                on_progress=show_progress,
                at_fault=cache_shortage(setup.config),
                vision=vision,
            )

    def decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        """Steps vLLM, which does nothing between calls. A row's request stays alive there for the next call."""
        self._send_images([row for row in rows if row.remaining_tokens])
        new = self._requests.set_rows(rows, sliced=go_on is not None)
        try:
            while self._requests:
                self._requests.add_tokens(self._ask(("step", [self._requests.take_aborted(), new])))
                new = []
                if go_on and not self._agree(go_on):
                    break
        except BaseException:
            self.reset_cache()  # some rows may have missed tokens that their requests would go on from
            raise
        self._forget_images([row for row in rows if not row.finished])

    def _send_images(self, rows: Sequence[Rollout]) -> None:
        """vLLM gets the pixels that the trainer's tower gets, and expands no placeholder itself."""
        if not (most := max((len(row.images) for row in rows), default=0)):
            return
        check_image_count(self._key, most, self._most_images)  # the checks saw only the data's own images
        assert self._images
        if self._images.family.attends_both_ways and self._device.type == "cpu":
            raise causal_attention_refusal(self._key)
        for image in self._images.take_new(rows):
            self._ask(("add_image", image))

    def _forget_images(self, unfinished: Sequence[Rollout]) -> None:
        if self._images and (digests := self._images.take_unused(unfinished)):
            self._ask(("forget_images", [digests]))

    def _agree(self, go_on: Callable[[], bool]) -> bool:
        """The first rank's answer on every rank, so that all of them pause after the same step."""
        replica = self._peer.replica
        return bool(replica.broadcast(torch.tensor([replica.index == 0 and go_on()], device="cpu")))

    def reset_cache(self) -> None:
        """Aborts all requests. The prefix cache stays until vLLM's own weights change, or until it sleeps."""
        self._requests.abort_all()

    def _abort_requests(self) -> None:
        """Leaves vLLM without requests, and without a step under way."""
        self._requests.abort_all()
        self._ask(("drain", [self._requests.take_aborted()]))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replaces vLLM's weights in place: by any that a link brings straight to its process, and then by these.

        These go in buckets through a buffer on the device, or on the plain path through one in host memory.
        """
        self._abort_requests()
        if self._may_share_device:
            self._share_device()
        direct, self._expects_direct = self._expects_direct, False
        self._ask(("load_weights", [direct]))
        shared = self._shared_memory if self._device_buffer is None else self._device_buffer
        cast = ((name, weight.to(self._dtype)) for name, weight in weights)
        try:
            for entries, data in fill_buckets(cast, len(shared), shared):
                # As built-in types, because the other process may have another version of torch.
                self._send(([(entry.name, tuple(entry.shape), entry.offset) for entry in entries], len(data)))
                for chunk in data.split(len(shared)):
                    self._hand_over(chunk)
        except BaseException:
            self.close()  # it must never sample from half of an update
            raise
        self._ask(None)
        self._is_checking = False

    def _share_device(self) -> None:
        self._may_share_device, made = False, list[tuple[Tensor, Handle]]()
        answer = attempt(lambda: made.append(share(len(self._shared_memory), self._device)))
        if made:
            answer = self._ask(("open_buffer", [made[0][1], libraries(self._device)]))
        if answer.problem:
            warn_of_fallback(f"The weight sync to {self._key}", answer.problem)
        else:
            self._device_buffer = made[0][0]

    def _hand_over(self, chunk: Tensor) -> None:
        """Has vLLM's process copy these bytes. Only those of a tensor larger than a bucket are not in a buffer yet."""
        if (buffer := self._device_buffer) is not None:
            buffer[: len(chunk)] = chunk
            finish_copies(buffer)
            if self._ask(("device", checksum(chunk) if self._is_checking else None)):
                return
            self._device_buffer = None
            warn_of_fallback(f"The weight sync to {self._key}", "the checksum of what arrived differs")
        self._shared_memory[: len(chunk)] = chunk
        self._ask(("host", None))

    def direct_receiver(self) -> Receiver:
        self._may_share_device = False
        return _ChildReceiver(self)

    def release_weights(self) -> None:
        self._abort_requests()
        self._ask(("release_weights", []))

    def sleep(self) -> None:
        """Frees the cache, and moves the weights to host memory unless released. Any other call wakes the engine."""
        self._abort_requests()
        self._ask(("sleep", []))

    def wake(self) -> None:
        self._ask(("wake", []))

    def check_alive(self) -> None:
        if self.close.alive and self._process.poll() is not None:
            self._fail("failed", None)

    def _send(self, message: Any) -> None:
        if not self.close.alive:
            raise RunFailed(f"{self._key}: vLLM has stopped after an earlier error; run the command again")
        with suppress(ConnectionError):  # waiting for the answer finds out why
            self._child.send(message)

    def _ask(self, message: Any, computing_counts: bool = False) -> Any:
        """Sends a command and waits for its result."""
        self._send(message)
        # A rank that waits for a hung peer spins, so once started, only a lone one's computing is progress.
        computing_counts |= self._peer.size == 1
        used = None
        while True:
            try:
                while not self._child.poll(1):
                    used, before = self._cpu_seconds(), used
                    if computing_counts and before is not None and used - before > 0.1:
                        self._on_progress()
                kind, answer = self._child.recv()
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
                f"and set {PYTHON} to that one's Python, or pip install vllm"
            )
        if kind == "refused" and "AuxOutput Connector requires Model Runner V2" in str(reason):
            raise routing_replay_refusal(self._key)
        if kind == "refused":
            raise Refused(
                f"{self._key}: vLLM cannot start on {self.name}: {reason}\n"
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


class _ChildReceiver:
    """The `Receiver` for the one that is in vLLM's process."""

    def __init__(self, engine: VllmEngine) -> None:
        self._engine = engine

    def prepare(self, offer: Offer) -> Answer:
        self._engine._abort_requests()  # finding its parts overwrites the weights
        answer: Answer = self._engine._ask(("prepare", [offer]))
        return answer

    def connect(self, member: int) -> Answer:
        answer: Answer = self._engine._ask(("connect", [member, os.environ.get("GLOO_SOCKET_IFNAME")]))
        return answer

    def incoming(self) -> Iterable[tuple[str, Tensor]]:
        self._engine._expects_direct = True
        return ()


def _end(process: psutil.Popen, child: Connection, log: Any) -> None:
    child.close()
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
