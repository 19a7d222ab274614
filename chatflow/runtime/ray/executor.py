"""The Ray executor: an actor group for each worker group, in the placement groups of its pool."""

import gc
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from chatflow.config.pickling import caches_by_value
from chatflow.config.schema import Config
from chatflow.config.timeouts import collective_seconds
from chatflow.records.errors import Refused
from chatflow.records.groups import GroupId
from chatflow.records.writes import WriteWatch
from chatflow.runtime.allocator import collecting_seldom
from chatflow.runtime.fork_server import ForkServer
from chatflow.runtime.lowered_budgets import LoweredBudgets
from chatflow.runtime.messages import Program, RankOutput, RankRequest
from chatflow.runtime.ray.cluster import connect
from chatflow.runtime.ray.elastic import ElasticPools
from chatflow.runtime.ray.group import ActorGroup, PeerLost
from chatflow.runtime.ray.pools import Pools, cluster_gpus, node_groups
from chatflow.runtime.ray.wire import is_small, pack, unpack
from chatflow.runtime.weight_sync import Wiring
from chatflow.schedule.loading import LoadQueue
from chatflow.schedule.offload_tracker import Direction
from chatflow.schedule.placement import Placement
from chatflow.schedule.routes import plan_routes
from chatflow.schedule.tasks import TaskId

_FEW_RANKS = 16  # up to so many, every answer wakes the driver


class _Held(NamedTuple):
    """A task that waits for models to load, or for a check on its workers."""

    worker_groups: tuple[GroupId, ...]  # the first is the one that reports its end
    send: Callable[[], None]
    needs_idle: bool = False  # it also waits until the first group has answered all that it was asked


class RayExecutor:
    """The `Executor` that runs each worker group as Ray actors. It holds tasks back while models load."""

    def __init__(
        self,
        program: Program,
        pickled: bytes,
        placement: Placement,
        pools: Pools,
        budgets: LoweredBudgets,
        elastic: ElasticPools | None = None,
        program_for: Callable[[Placement], tuple[Program, bytes]] | None = None,
    ) -> None:
        """`program_for` gives the program and its pickle for another placement, whose budgets may differ."""
        self._elastic, self._program_for = elastic, program_for
        self.placement, self._budgets = placement, budgets
        self._program, self._pools, self._pickled = program, pools, ray.put(pickled)
        self._groups: dict[GroupId, ActorGroup] = {}
        self._loads = LoadQueue(placement.worker_groups)
        self._held: list[_Held] = []
        self._relocated: set[GroupId] = set()  # replaced, and so perhaps on other nodes
        # Many ranks' headers bring on a full collection in every step, which would go through all of torch's objects.
        has_many = any(len(spec.slots) > _FEW_RANKS for spec in placement.worker_groups.values())
        self._has_frozen = has_many and not gc.get_freeze_count()
        if self._has_frozen:
            gc.freeze()

    @property
    def busy(self) -> bool:
        return not all(group.is_idle for group in self._groups.values())

    def put(self, batch: Any) -> Any:
        return payload if is_small(payload := pack(batch)) else ray.put(payload)

    def get(self, payload: Any) -> Any:
        return unpack(payload if isinstance(payload, bytes) else ray.get(payload))

    def submit(self, group_id: GroupId, requests: Sequence[RankRequest]) -> None:
        self._send(_Held((group_id,), lambda: self._groups[group_id].submit(requests)))

    def sync(self, task: TaskId, source: GroupId, target: GroupId, mix: float) -> None:
        # A receiver that is lost in the middle of a sync takes the sender with it, and so the trained weights.
        self._groups[target].ping_ranks()
        self._send(_Held((target, source), partial(self._sync, task, source, target, mix), needs_idle=True))

    def _sync(self, task: TaskId, source: GroupId, target: GroupId, mix: float) -> None:
        sender, receiver = self._groups[source], self._groups[target]
        specs = self.placement.worker_groups
        parts = specs[target].ranks_per_copy
        routes = plan_routes(self._pools.spots(specs[source]), self._pools.spots(specs[target]), parts)
        wiring = Wiring(f"{sender.id}-{receiver.id}", routes, collective_seconds(self._program.config), parts > 1)
        sender.send_weights(task, target, wiring)
        receiver.receive_weights(task, source, wiring, sender.address, mix)

    def move(self, task: TaskId, group_id: GroupId, direction: Direction, outdated: bool = False) -> None:
        self._send(_Held((group_id,), lambda: self._groups[group_id].move(task, direction, outdated)))

    def _send(self, task: _Held) -> None:
        is_checking = task.needs_idle and not self._groups[task.worker_groups[0]].is_idle
        if is_checking or any(map(self._loads.blocks, task.worker_groups)):
            self._held.append(task)
            return
        for group_id in task.worker_groups:
            self._loads.used(group_id)
        task.send()

    def _go_on_loading(self) -> None:
        """Starts the loads and offloads that can start, and sends the tasks that they no longer hold back.

        Some group is at work for as long as any has yet to load, so the executor stays busy.
        """
        for action, group_id in self._loads.advance([name for name, group in self._groups.items() if group.is_idle]):
            if action == "load":
                if group_id in self._relocated:
                    self._relocated.remove(group_id)
                    self._pools.refresh_nodes()
                self._groups[group_id].load(self._loads.leaves_device(group_id))
            else:
                self._groups[group_id].make_room()
        held, self._held = self._held, []
        for task in held:
            self._send(task)

    def wait(self, seconds: float) -> list[tuple[TaskId, list[RankOutput]]]:
        for group in self._groups.values():
            group.check_health()
        with collecting_seldom():
            ended = self._take_answers(seconds)
        self._go_on_loading()
        return ended

    def _take_answers(self, seconds: float) -> list[tuple[TaskId, list[RankOutput]]]:
        """Waits for an answer, and takes all that have come, up to the end of one task.

        Going on past that end could raise another group's error, and so lose the task.
        """
        waiting = [(group, refs) for group in self._groups.values() if (refs := group.waiting)]
        awaited = [ref for _, refs in waiting for ref in _worth_waking_for(refs)]
        ready = ray.wait(awaited, timeout=seconds)[0] if awaited else []
        everything = [ref for _, refs in waiting for ref in refs]
        if len(everything) > (1 if ready else len(awaited)):
            ready = ray.wait(everything, num_returns=len(everything), timeout=0)[0] or ready
        arrived = set(ready)
        for group, refs in waiting:
            try:
                if (answers := [ref for ref in refs if ref in arrived]) and (ended := group.receive(answers)):
                    return [ended]
            except PeerLost as lost:  # the other side of a weight sync may have the better report
                for other in self._groups.values():
                    other.raise_error_in_sync(lost.group_id)
                raise
        return []

    def watch_writes(self, group_id: GroupId, attempt: str) -> WriteWatch:
        return self._groups[group_id].watch_writes(attempt)

    def replace(self, group_id: GroupId, ranks: Collection[int] = ()) -> None:
        if group_id in self._groups:
            self._relocated.add(group_id)
            for name, group in self._groups.items():
                if name != group_id:
                    group.notice_loss(group_id)
        if ranks:
            self._groups[group_id].restart(ranks)
        else:
            if group_id in self._groups:
                self._groups.pop(group_id).close()
            spec, loading_with = self.placement.worker_groups[group_id], self._loads.loading_with(group_id)
            self._groups[group_id] = ActorGroup(
                spec, self._pools, self._program, self._pickled, self._budgets, loading_with
            )
        self._held = [task for task in self._held if task.worker_groups[0] != group_id]
        self._loads.add(group_id)

    def can_grow(self) -> bool:
        return self._elastic is not None and self._elastic.can_grow()

    def resize(self) -> list[GroupId]:
        if not (self._elastic and self._program_for and (changed := self._elastic.resize())):
            return []
        self.placement = self._elastic.placement
        self._program, pickled = self._program_for(self.placement)
        self._pickled = ray.put(pickled)
        self._loads.set_placement(self.placement.worker_groups)
        renewed = [spec.id for spec in self.placement.worker_groups.values() if spec.pool in changed]
        self._held = [task for task in self._held if set(task.worker_groups).isdisjoint(renewed)]
        for group_id in renewed:
            self.replace(group_id)
        return renewed

    def close(self) -> None:
        if self._has_frozen:
            gc.unfreeze()
        for group in self._groups.values():
            group.close()


def _worth_waking_for(refs: list[Any]) -> list[Any]:
    """The answers of one worker group that end a wait.

    Each wait costs as much as there are answers to come, so waking for every one would be quadratic in the ranks.
    By the time that one rank of many has answered, about half of them have. Another's error is seen at the timeout.
    """
    return refs if len(refs) <= _FEW_RANKS else [refs[len(refs) // 2]]


@contextmanager
def ray_executor(
    program: Program,
    place_groups: Callable[[int, Mapping[str, int]], Placement],
    fit: Callable[[int, int, Mapping[str, int]], Config] | None = None,
    fork_server: ForkServer | None = None,
    budgets: LoweredBudgets | None = None,
) -> Iterator[RayExecutor]:
    """Starts the run's workers. Afterwards it releases them and their pools, and touches nothing else.

    `place_groups` gives the placement, from the devices of the default pool and the sizes of pools that have shrunk.
    On GPUs, `fit` gives the workers' config, from the bytes of a GPU, those devices and those sizes.
    """
    config, pickled = program.config, _pickle(program)
    with ExitStack() as stack:
        is_embedded = stack.enter_context(connect(sum(pool.devices for pool in config.pools.values()), fork_server))
        gpus = cluster_gpus()
        on_gpus = config.device == "cuda" or (config.device == "auto" and gpus > 0)
        place = partial(place_groups, devices := gpus if on_gpus and gpus else 1)
        pools = Pools(place({}).pools, on_gpus, node_groups(config))
        stack.callback(pools.release)
        elastic = ElasticPools(config, pools, place)
        elastic.start(nodes_may_join=not is_embedded)

        def program_for(placement: Placement) -> tuple[Program, bytes]:
            for spec in placement.worker_groups.values():
                pools.check_tensor_groups(spec)
            if fit and on_gpus and placement.pools:
                if gpu_bytes := pools.smallest_gpu(config.faults.startup_seconds):
                    fitted = replace(program, config=fit(gpu_bytes, devices, placement.pools))
                    return fitted, _pickle(fitted)
                # The workers will refuse such a GPU, unless their model's env makes it usable.
                logging.getLogger("chatflow").warning("torch cannot read a GPU's size, so auto budgets are as on CPUs")
            return program, pickled

        placement, budgets = elastic.placement, budgets or LoweredBudgets(config)
        executor = RayExecutor(*program_for(placement), placement, pools, budgets, elastic, program_for)
        stack.callback(executor.close)
        for name in placement.worker_groups:
            executor.replace(name)
        yield executor


def _pickle(program: Program) -> bytes:
    modules = [sys.modules[name] for name in program.by_value]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        try:
            with caches_by_value(program.by_value):
                pickled: bytes = cloudpickle.dumps(program)
        except Exception:  # a cached function reads what cannot be sent, and the workers may yet import its module
            with caches_by_value(()):
                pickled = cloudpickle.dumps(program)
    except Exception as error:  # pickling raises whatever an object's own code does
        raise Refused(
            f"compute_flow: the flow cannot be sent to the workers: {error}. Create such an object inside "
            "the op that uses it, or in a role's setup, instead of passing it or closing over it."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return pickled
