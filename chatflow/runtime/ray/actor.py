"""The Ray actor around a worker. It sets the process up before it imports torch."""

import gc
import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from chatflow.config.degrees import degrees_of
from chatflow.config.objects import remember_objects
from chatflow.config.scrubbing import remember, remember_environment
from chatflow.config.source import import_file
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.runtime.allocator import BOUNDED_CACHES
from chatflow.runtime.cores import usable_cores
from chatflow.runtime.messages import Failure, Program
from chatflow.runtime.ray import writes
from chatflow.runtime.ray.heartbeat import Heartbeat
from chatflow.runtime.ray.wire import is_small, pack, pack_output, unpack, unpack_request
from chatflow.runtime.ray.worker_warnings import Collector, sends_warnings
from chatflow.schedule.offload_tracker import Direction
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.tasks import TaskId

if TYPE_CHECKING:
    from chatflow.parallel.mesh import Mesh
    from chatflow.runtime.weight_sync import Wiring


@dataclass(frozen=True)
class Identity:
    """What a `RankActor` is told as it starts: which rank of which worker group it is, and its time limits."""

    worker_group: WorkerGroupSpec
    rank: int
    devices_on_node: int  # this run's, which share the node's cores; 0 for a worker without a device
    on_gpu: bool
    heartbeat_key: str
    heartbeat_seconds: float
    collective_seconds: float
    loading_with: int = 1  # the worker groups that may load on its devices at the same time, itself included
    secret_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    group_key: str = ""  # under which the group's ranks report their background writes


class RankActor:
    """The Ray actor that holds one `Worker`. `ActorGroup` calls its public methods."""

    def __init__(self, identity: Identity) -> None:
        self._me = identity
        os.environ.update(identity.secret_variables)
        self._heartbeat = Heartbeat(identity.heartbeat_key, identity.heartbeat_seconds)
        self._rendezvous: Any = None
        self._task_failure: Failure | None = None
        gc.disable()  # until started, for the reason that `allocator.collecting_seldom` gives
        if not identity.on_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Colocated models take turns, so each may use all the threads of its device.
        threads = max(1, _node_cores() // identity.devices_on_node) if identity.devices_on_node else 1
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):  # a forked worker's has read that variable already
            torch.set_num_threads(threads)
        os.environ.update(BOUNDED_CACHES | dict(os.environ))
        logger = logging.getLogger("chatflow")
        notices = logging.StreamHandler(sys.stderr)
        notices.addFilter(lambda record: record.levelno < logging.WARNING)
        logger.handlers = [notices, Collector()]
        logger.setLevel(logging.INFO if identity.rank == 0 else logging.WARNING)
        logger.propagate = False

    def listen(self) -> tuple[str, int]:
        """Opens the rendezvous of the group and of its weight syncs, on the first rank of a world."""
        from chatflow.parallel.rendezvous import Rendezvous

        me = self._me
        self._rendezvous = Rendezvous.open(
            ray.util.get_node_ip_address(), len(me.worker_group.world_of(me.rank)), me.collective_seconds
        )
        address: tuple[str, int] = self._rendezvous.address
        return address

    @sends_warnings
    def start(self, address: tuple[str, int] | None, files: Mapping[str, str], pickled: bytes) -> Failure | None:
        """The part of start-up that takes little memory, and that colocated models do at the same time."""
        try:
            import_module("chatflow.runtime.worker")  # it takes seconds
            for name, path in files.items():
                import_file(Path(path), name)
            self._program: Program = pickle.loads(pickled)
            remember_environment()
            remember(self._program.secrets)
            remember_objects(self._program.objects)
            self._program.preamble()
            self._mesh = self._join(address) if self._me.worker_group.model else None
        except (Exception, SystemExit) as error:
            return self._failure(error, None)
        return None

    @sends_warnings
    def load(self, then_offload: bool, budgets: Mapping[str, int]) -> Failure | None:
        from chatflow.runtime.weight_sync import Connections
        from chatflow.runtime.worker import Worker

        spec, mesh = self._me.worker_group, self._mesh
        try:
            group_id, progress = spec.id if spec.model else None, self._heartbeat.progress
            self._worker = Worker(self._program, group_id, mesh, progress, None, self._me.loading_with, budgets)
        except (Exception, SystemExit) as error:
            return self._failure(error, None)
        self._worker.writer.publish = partial(writes.publish, self._me.group_key, self._me.rank)
        if mesh:
            self._connections = Connections(mesh)
        self._heartbeat.computing_counts = mesh is not None and (mesh.device.type == "cpu" or mesh.size == 1)
        gc.freeze()
        gc.enable()
        return self._offload() if then_offload else None

    @sends_warnings
    def offload(self) -> Failure | None:
        """Makes room for a model that is to load."""
        return self._offload()

    @sends_warnings
    def rejoin(self, then_offload: bool) -> Failure | None:
        """Follows a task whose answer the driver has dropped, because another replica was lost in it.

        If it failed here too, the worker may be unusable, as one is whose engine has died. So it counts as lost.
        """
        if self._task_failure:
            return replace(self._task_failure, kind="lost")
        return self._offload() if then_offload else None

    def _offload(self) -> Failure | None:
        try:
            self._worker.ensure(TaskKind.OFFLOAD)
        except (Exception, SystemExit) as error:
            return self._failure(error, None)
        return None

    def _join(self, address: tuple[str, int] | None) -> "Mesh":
        import torch

        from chatflow.parallel.rendezvous import join
        from chatflow.runtime.gpus import require_gpu

        me, spec = self._me, self._me.worker_group
        world = spec.world_of(me.rank)
        mesh = join(
            address or (ray.util.get_node_ip_address(), 0),  # a lone rank meets no one, but chooses an interface
            me.rank - world.start,
            len(world),
            device=require_gpu() if me.on_gpu else torch.device("cpu"),
            timeout_seconds=me.collective_seconds,
            rendezvous=self._rendezvous,
            **degrees_of(spec),
        )
        return mesh.as_replica(me.rank // len(world), spec.replicas) if len(world) < len(spec.slots) else mesh

    @ray.method(num_returns=2)
    def run(self, pickled: bytes, *fetched: Any) -> tuple[Any, Any]:
        request, payloads = unpack_request(pickled, fetched)
        return self._attempt(request.task, lambda: self._worker.run(request, [unpack(each) for each in payloads]))

    @ray.method(num_returns=2)
    def move(self, task: TaskId, direction: Direction, outdated: bool) -> tuple[Any, Any]:
        return self._perform(task, lambda: self._worker.move(direction, outdated))

    @ray.method(num_returns=2)
    def send_weights(
        self, task: TaskId, target: GroupId, wiring: "Wiring", address: tuple[str, int]
    ) -> tuple[Any, Any]:
        def send() -> None:
            self._worker.send_weights(self._connections.to(target, wiring, address))

        return self._perform(task, send)

    @ray.method(num_returns=2)
    def receive_weights(
        self, task: TaskId, source: GroupId, wiring: "Wiring", address: tuple[str, int], mix: float
    ) -> tuple[Any, Any]:
        def receive() -> None:
            self._worker.receive_weights(self._connections.coming_from(source, wiring, address), mix)

        return self._perform(task, receive)

    def _perform(self, task: TaskId, work: Callable[[], None]) -> tuple[Any, Any]:
        return self._attempt(task, lambda: self._worker.perform(task, work))

    def end_episodes(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.end_episodes()

    def ping(self) -> Failure | None:
        try:
            if hasattr(self, "_worker"):
                self._worker.check_alive()
        except Exception as error:
            self._task_failure = self._failure(error, None)
            return self._task_failure
        return None

    @sends_warnings
    def _attempt(self, task: TaskId, work: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        """An answer and a payload. The answer is a failure, or a packed `RankOutput`, which holds a small payload."""
        self._heartbeat.progress()
        try:
            header, batch = work()
            inside, apart = (payload, None) if is_small(payload := pack(batch)) else (None, payload)
            return pack_output(header, inside), apart
        except (Exception, SystemExit) as error:
            self._task_failure = self._failure(error, self._program.kind_of(task))
            return self._task_failure, None

    def _failure(self, error: BaseException, task: TaskKind | None) -> Failure:
        from chatflow.runtime.failures import describe_failure

        failure = describe_failure(error, self._me.worker_group.model, task)
        where = f"rank {self._me.rank} (pid {os.getpid()} on {socket.gethostname()})"
        return replace(failure, where=where)


def _node_cores() -> int:
    here = ray.get_runtime_context().get_node_id()
    declared = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    return min(usable_cores(), int(declared))
