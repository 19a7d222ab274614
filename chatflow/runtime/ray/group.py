"""An actor group: the ranks of one worker group, which run one call at a time, all together."""

import logging
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from chatflow.config.timeouts import collective_seconds, heartbeat_seconds
from chatflow.records.errors import Refused, RestoredDamage, RunFailed, TaskFailed, WorkerLost
from chatflow.records.groups import GroupId
from chatflow.roles.call_sampling import plays_episodes
from chatflow.runtime.failures import memory_advice
from chatflow.runtime.lowered_budgets import BUDGETED_TASKS, LoweredBudgets
from chatflow.runtime.messages import Failure, Program, RankOutput, RankRequest
from chatflow.runtime.ray import writes
from chatflow.runtime.ray.actor import Identity, RankActor
from chatflow.runtime.ray.cluster import allocator_settings
from chatflow.runtime.ray.environment import divide_variables
from chatflow.runtime.ray.heartbeat import Watch
from chatflow.runtime.ray.pools import GPU_SHARE, Pools, beside_driver
from chatflow.runtime.ray.wire import pack_request, unpack_output
from chatflow.runtime.ray.worker_warnings import log_warnings
from chatflow.runtime.stalls import warn_of_stall
from chatflow.runtime.weight_sync import Wiring
from chatflow.schedule.offload_tracker import Direction
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.tasks import TaskId

_RemoteRank = ray.remote(max_restarts=0, max_task_retries=0, enable_task_events=False)(RankActor)  # type: ignore[call-overload]
_PEER_SECONDS = 3.0  # for a dead rank's notice to follow the error that it caused in its peers
_END_EPISODES_SECONDS = 12.0  # a little longer than a worker waits for its environments to close


class PeerLost(WorkerLost):
    """A rank's connection to another rank closed, and no rank of its own group reported why."""


@dataclass
class _Call:
    """A call that the ranks are working on."""

    what: str
    waiting: dict[Any, int]  # the ranks that have not answered, by their answer's ref
    task: TaskId | None = None
    payloads: Sequence[Any] = ()
    reports: bool = False  # to the driver, as the sender of a weight sync does not
    outputs: dict[int, RankOutput] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)  # those of its ranks that have been logged
    warned: bool = False  # of its long wait


class ActorGroup:
    """A worker group on Ray, as the driver sees it: one `RankActor` a rank, which it calls together and watches."""

    def __init__(
        self,
        spec: WorkerGroupSpec,
        pools: Pools,
        program: Program,
        pickled: Any,
        budgets: LoweredBudgets,
        loading_with: int = 1,
    ) -> None:
        self._spec, self._pools, self._loading_with = spec, pools, loading_with
        self._program, self._config, self._pickled, self._budgets = program, program.config, pickled, budgets
        keys = [uuid.uuid4().hex for _ in spec.slots]
        self._writes_key = uuid.uuid4().hex
        self._watch = Watch(keys, heartbeat_seconds(program.config))
        self._actors = [self._spawn(rank, key) for rank, key in enumerate(keys)]
        self.id = keys[0]
        self._queued: deque[Callable[[], None]] = deque()
        self._partner: GroupId | None = None  # the other worker group of a weight sync under way
        self._lost_partner: GroupId | None = None  # that one, once it has been lost
        self._call: _Call | None = None
        self._addresses: dict[int, Any] = {}  # by the first rank of each world
        self._unloaded = set(range(len(keys)))
        self._plays_episodes = any(node.model == spec.model and plays_episodes(node) for node in program.nodes.values())
        self._begin("start-up", [self._start(rank) for rank in range(len(keys))])

    @property
    def address(self) -> Any:
        """A reference to where rank 0 listens, for the receivers of its weights."""
        return self._address_of(0)

    def _address_of(self, rank: int) -> Any:
        if rank not in self._addresses:
            self._addresses[rank] = self._actors[rank].listen.remote()
        return self._addresses[rank]

    def _start(self, rank: int) -> Any:
        world = self._spec.world_of(rank)
        address = self._address_of(world.start) if len(world) > 1 else None
        return self._actors[rank].start.remote(address, self._program.files, self._pickled)

    def restart(self, ranks: Collection[int]) -> None:
        """Gives some replicas new workers, and drops the task. The others finish their part, which is discarded."""
        call, self.id = self._call, uuid.uuid4().hex
        self._queued.clear()
        self._partner = self._lost_partner = None
        for rank in ranks:
            ray.kill(self._actors[rank])
            self._watch.renew(rank, key := uuid.uuid4().hex)
            self._actors[rank] = self._spawn(rank, key)
            self._addresses.pop(rank, None)
        self._unloaded.update(ranks)
        earlier = {rank: ref for ref, rank in call.waiting.items()} if call and call.task is None else {}

        def answer(rank: int, actor: Any) -> Any:
            if rank in ranks:
                return self._start(rank)
            if rank in earlier and (rank in self._unloaded or not self._spec.offloads):
                return earlier[rank]  # it may report that the rank cannot start
            # A colocated model may load before the new workers do, and needs the whole group to be offloaded.
            return actor.rejoin.remote(self._spec.offloads and rank not in self._unloaded)

        self._begin("start-up", [answer(rank, actor) for rank, actor in enumerate(self._actors)])

    def _spawn(self, rank: int, key: str) -> Any:
        spec, config, slot = self._spec, self._config, self._spec.slots[rank]
        on_gpu = bool(spec.pool) and self._pools.on_gpus
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": GPU_SHARE if on_gpu else 0}
        options["scheduling_strategy"] = self._pools.strategy(spec.pool, slot) if spec.pool else beside_driver()
        options["name"] = f"chatflow/{spec.id}/{rank}/{key}"
        env = allocator_settings() if spec.pool and not on_gpu else {}
        for name, model in config.models.items():
            env |= model.env if name == spec.model or (spec.model is None and model.functions) else {}
        env, secret = divide_variables(env)
        if env:
            options["runtime_env"] = {"env_vars": env}
        sharing = self._pools.devices_on_node(spec.pool, slot) if spec.pool else 0
        limits = heartbeat_seconds(config), collective_seconds(config)
        identity = Identity(spec, rank, sharing, on_gpu, key, *limits, self._loading_with, secret, self._writes_key)
        return _RemoteRank.options(**options).remote(identity)

    @property
    def waiting(self) -> list[Any]:
        return list(self._call.waiting) if self._call else []

    @property
    def is_idle(self) -> bool:
        return self._call is None

    def load(self, then_offload: bool) -> None:
        """Ends the start-up. The group must be idle."""
        budgets, unloaded, self._unloaded = self._budgets.of(self._spec.model), self._unloaded, set()
        answers = [
            actor.load.remote(then_offload, budgets) if rank in unloaded else actor.ping.remote()
            for rank, actor in enumerate(self._actors)
        ]
        self._begin("start-up", answers)

    def make_room(self) -> None:
        """Offloads, without telling the driver: the next task brings the model back. The group must be idle."""
        self._begin("an offload", [actor.offload.remote() for actor in self._actors])

    def submit(self, requests: Sequence[RankRequest]) -> None:
        budgets, packed = self._budgets.of(self._spec.model), list[list[Any]]()
        for rank, (request, inputs) in enumerate(requests):
            if rank and requests[rank] is requests[rank - 1]:  # as for the ranks of one replica
                packed.append(packed[-1])
            else:
                packed.append(pack_request(replace(request, budgets=budgets) if budgets else request, inputs))
        self._send(requests[0][0].task, RankActor.run, packed)

    def move(self, task: TaskId, direction: Direction, outdated: bool) -> None:
        self._send(task, RankActor.move, [(task, direction, outdated)] * len(self._actors))

    def send_weights(self, task: TaskId, target: GroupId, wiring: Wiring) -> None:
        self._partner = target
        arguments = [(task, target, wiring, self.address)] * len(self._actors)
        self._send(task, RankActor.send_weights, arguments, reports=False)

    def receive_weights(self, task: TaskId, source: GroupId, wiring: Wiring, address: Any, mix: float) -> None:
        """`address` is the sending group's."""
        self._partner = source
        self._send(task, RankActor.receive_weights, [(task, source, wiring, address, mix)] * len(self._actors))

    def watch_writes(self, attempt: str) -> writes.RayWriteWatch:
        return writes.RayWriteWatch(self._writes_key, attempt, self._actors)

    def _send(self, task: TaskId, method: Any, arguments: Sequence[Sequence[Any]], reports: bool = True) -> None:
        """Calls a method of `RankActor` on every rank, with that rank's `arguments`."""
        if self._call:  # answering a check on its health, or ending its side of a sync
            self._queued.append(partial(self._send, task, method, arguments, reports))
            return
        if method in (RankActor.run, RankActor.move):  # it may have waited for the end of a sync
            self._partner = None
        name = method.__name__
        refs = [getattr(actor, name).remote(*args) for actor, args in zip(self._actors, arguments, strict=True)]
        self._begin(str(task), [answer for answer, _ in refs], task, [payload for _, payload in refs], reports)

    def notice_loss(self, lost: GroupId) -> None:
        """Another worker group was lost. An idle group is checked now, since a dead node takes several with it."""
        if self._call and self._partner == lost:
            self._lost_partner = lost
        self.ping_ranks()

    def ping_ranks(self) -> None:
        """Has every rank of an idle group answer. So one that has died or hung since its last task is found."""
        if self._call is None:
            self._begin("a check on its health", [actor.ping.remote() for actor in self._actors])

    def _replaceable(self, ranks: Iterable[int]) -> tuple[int, ...]:
        """The ranks of these ranks' replicas, if the other replicas can do without them, and otherwise none."""
        if self._partner:  # the others may be stuck on a link to them
            return ()
        lost = {peer for world in {self._spec.world_of(rank) for rank in ranks} for peer in world}
        return tuple(sorted(lost)) if len(lost) < len(self._actors) else ()

    def _begin(
        self,
        what: str,
        refs: Sequence[Any],
        task: TaskId | None = None,
        payloads: Sequence[Any] = (),
        reports: bool = False,
    ) -> None:
        self._call = _Call(what, {ref: rank for rank, ref in enumerate(refs)}, task, payloads, reports)
        self._watch.reset()

    def receive(self, refs: list[Any]) -> tuple[TaskId, list[RankOutput]] | None:
        """Takes these answers, which have come. Returns the task once every rank has answered."""
        call = self._call
        assert call
        try:
            answers = ray.get(refs)
        except RayError:  # fetched again one by one, to learn whose it is
            answers = None
        for at, ref in enumerate(refs):
            rank = call.waiting.pop(ref)
            answer = log_warnings(answers[at], call.warnings) if answers else self._get(call, ref, rank)
            if isinstance(answer, Failure):
                self._fail(call, answer, rank)
            if call.task:
                output = call.outputs[rank] = unpack_output(answer, call.payloads[rank])
                for lowered in output.header.lowered:
                    self._budgets.note(self._spec.id, call.task, lowered)
        if call.waiting:
            return None
        self._end_call()
        outputs = [call.outputs[rank] for rank in sorted(call.outputs)]
        return (call.task, outputs) if call.task and call.reports else None

    def _end_call(self) -> None:
        self._call = None
        if self._queued:
            self._queued.popleft()()
        else:
            self._partner = None

    def _get(self, call: _Call, ref: Any, rank: int) -> Any:
        """A rank's answer. An error of Ray's is raised as the one that tells the job how to recover."""
        name = self._spec.id
        try:
            return log_warnings(ray.get(ref), call.warnings)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            who = f"{name} {self._watch.process(rank)}"
            advice = memory_advice(self._spec.model, self._program.kind_of(call.task))
            if isinstance(cause, OutOfMemoryError) or "running low on memory" in str(cause):
                message = f"Ray ended {who} in {call.what}, as its node ran out of memory"
                if self._spec.model and self._program.kind_of(call.task) in BUDGETED_TASKS:
                    raise self._budgets.after_failure(self._program, name, call.task, None, f"{message}.") from None
                advice = f"To use less memory, {advice}. "  # Ray need not have chosen the process at fault
                raise WorkerLost(message, name, starting=call.task is None, advice=advice) from None
            if isinstance(cause, ObjectLostError):
                raise WorkerLost(f"an input of {call.what} was lost with its node", name, inputs_lost=True) from None
            if isinstance(cause, RayActorError) and not getattr(cause, "actor_init_failed", False):
                advice = f"If the system killed it for its memory, {advice}. "
                message, ranks = f"{who} died in {call.what}", self._replaceable([rank])
                raise WorkerLost(message, name, ranks=ranks, starting=call.task is None, advice=advice) from None
            raise RunFailed(f"{call.what} failed on {who}:\n{error}") from None

    def _fail(self, call: _Call, failure: Failure, rank: int) -> NoReturn:
        """Raises the error for a failure that a rank has reported itself."""
        name = self._spec.id
        if failure.kind == "refused" and call.task is None:
            raise Refused(f"{name} {failure.where}: {failure.message}")
        message = f"{call.what} failed on {name} {failure.where}:\n{failure.message}"
        if failure.kind == "memory":
            raise self._budgets.after_failure(self._program, name, call.task, failure.shortage, message)
        if failure.kind == "lost":
            raise WorkerLost(message, name, ranks=self._replaceable([rank]), starting=call.task is None)
        if failure.kind == "damaged":
            raise RestoredDamage(failure.message, name)
        if failure.kind != "peer" or (len(self._spec.world_of(rank)) == 1 and not self._partner):
            if call.task and self._spec.model is None:  # an op worker has no peer and no model, so it can go on
                self._end_call()
            raise TaskFailed(message, *call.task) if call.task else RunFailed(message)
        # This rank only saw another go away. That one's death, or its error, is the better report.
        peers = [ref for ref, other in call.waiting.items() if self._partner or other in self._spec.world_of(rank)]
        for ref in ray.wait(peers, num_returns=len(peers) or 1, timeout=_PEER_SECONDS)[0]:
            answer = self._get(call, ref, call.waiting[ref])
            if isinstance(answer, Failure) and answer.kind != "peer":
                self._fail(call, answer, call.waiting[ref])
        raise PeerLost(message, name, ranks=self._replaceable([rank]))

    def raise_error_in_sync(self, partner: GroupId) -> None:
        """If this group is in a weight sync with `partner` and its own code has failed there, raises that error."""
        if self._partner != partner or not (call := self._call) or not call.waiting:
            return
        for ref in ray.wait(list(call.waiting), num_returns=len(call.waiting), timeout=_PEER_SECONDS)[0]:
            with suppress(WorkerLost):  # a death is found in its turn
                answer = self._get(call, ref, call.waiting[ref])
                if isinstance(answer, Failure) and answer.kind == "failed":
                    self._fail(call, answer, call.waiting[ref])

    def check_health(self) -> None:
        """Raises `WorkerLost` if a rank has not started or has hung in the present call, by its heartbeats."""
        call, watch, faults = self._call, self._watch, self._config.faults
        if call is None:
            return
        name = self._spec.id
        if self._lost_partner:
            raise WorkerLost(f"{name} lost {self._lost_partner} in the middle of {call.what}", name)
        if not watch.look():
            return
        if absent := watch.silent_ranks(faults.placement_seconds, started=False):
            raise WorkerLost(
                f"{name} rank {absent[0]} did not start in {faults.placement_seconds:g} s "
                f"(faults.placement_seconds): {self._pools.shortage()}",
                name,
                ranks=self._replaceable(absent),
                unplaced=True,
            )
        silent = set(watch.silent_ranks(faults.hang_seconds)) & set(call.waiting.values())
        if not silent and watch.stalled <= faults.hang_seconds:
            return
        report = watch.report(sorted(call.waiting.values()))
        key = "hang_seconds" if silent or call.task else "startup_seconds"
        if silent or (watch.stalled > getattr(faults, key) and (self._spec.model or not call.task)):
            limit = f"{getattr(faults, key):g} s (faults.{key})"
            message = f"{name} hung in {call.what}, without progress for {limit}:\n{report}"
            raise WorkerLost(message, name, ranks=self._replaceable(silent or call.waiting.values()))
        if not call.warned and watch.started:
            if call.task:  # an op or a reward function, which a restart would only run again
                warn_of_stall(name, call.what, faults.hang_seconds, report)
            else:  # a download only waits
                message = "%s has waited in %s for %g s:\n%s"
                logging.getLogger("chatflow").warning(message, name, call.what, faults.hang_seconds, report)
            call.warned = True

    def close(self) -> None:
        if self._plays_episodes and not self._unloaded:
            ended = [actor.end_episodes.remote() for actor in self._actors]
            ray.wait(ended, num_returns=len(ended), timeout=_END_EPISODES_SECONDS)
        for actor in self._actors:
            ray.kill(actor)
        self._watch.clear()
        writes.forget(self._writes_key)
