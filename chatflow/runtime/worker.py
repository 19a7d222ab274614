"""One rank's side of a run: it holds a role, and carries out requests. It knows nothing of Ray."""

import gc
import random
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from chatflow.config.schema import ModelConfig
from chatflow.config.scrubbing import scrub
from chatflow.data.batch import VALUE, Batch, concatenate, ids_of
from chatflow.flow.call import Call, running
from chatflow.flow.graph import Ref
from chatflow.flow.role import RankContext, Role
from chatflow.models.file_maps import own_mapped
from chatflow.models.memory import blaming
from chatflow.parallel.mesh import Mesh
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.records.header import SHARED, Header
from chatflow.records.shortage import OWN_STATE, LoweredBudget, Shortage
from chatflow.roles.base import NetworkRole
from chatflow.roles.call_sampling import model_token_limit
from chatflow.roles.loaded_model import LoadedModel
from chatflow.roles.policy import Policy
from chatflow.roles.protocols import Interruptible, Offloadable, WeightSync
from chatflow.roles.receivers import direct_receiver
from chatflow.roles.registry import role_class
from chatflow.roles.sequences import token_counts
from chatflow.runtime.allocator import trim_heap
from chatflow.runtime.apply import apply_node
from chatflow.runtime.messages import Observer, Program, Request, Slice
from chatflow.runtime.profiles import profiled
from chatflow.runtime.recordings import Recording, record
from chatflow.runtime.weight_sync import Incoming, Outgoing
from chatflow.schedule.offload_tracker import Direction
from chatflow.schedule.placement import own_engine, settings_of
from chatflow.schedule.slices import Report
from chatflow.schedule.tasks import TaskId
from chatflow.storage.background_write import BackgroundWriter
from chatflow.storage.folder import Folder
from chatflow.storage.model_files import file_check


class Worker:
    """One rank of a worker group, or an op worker. It holds the role, if there is one, and carries out requests."""

    def __init__(
        self,
        program: Program,
        group_id: GroupId | None,
        mesh: Mesh | None,
        progress: Callable[[], None],
        model: LoadedModel | None = None,
        loading_with: int = 1,
        budgets: Mapping[str, int] | None = None,
    ) -> None:
        """`group_id` is None for an op worker. A built-in role runs `model`, if given, in place of loading one.

        `loading_with` counts the processes that hold a model on the same devices all the time, this one included.
        `budgets` are those of the model that the run has lowered.
        """
        self.on_lowered: Callable[[TaskId, LoweredBudget], None] = lambda _, lowered: self._lowered.append(lowered)
        """Told of each budget that this rank lowers. By default the task's header reports it."""
        self._lowered: list[LoweredBudget] = []
        self._program, self._progress = program, progress
        self._on_gpu = mesh is not None and mesh.device.type == "cuda"
        self._mesh = mesh or Mesh(torch.device("cpu"))
        self._folder = Folder(program.config.output_dir)
        self._is_rollout_replica = bool(group_id and group_id.method)
        self.writer = BackgroundWriter(program.config.faults.hang_seconds)
        self._offloaded = False
        self._attempt = ""
        # A frozen model's passes need little memory, so taking it anew costs little, and its neighbours can use it.
        frozen = group_id is not None and settings_of(program.config, group_id).optimizer is None
        self._trims_heap = frozen and loading_with > 1 and not self._on_gpu
        self.role: Role | None = None
        self._observer: Observer | None = None
        if group_id:
            self._settings = _with_lower(settings_of(program.config, group_id), budgets or {})
            self._start_role(group_id, model, loading_with)

    def _start_role(self, group_id: GroupId, model: LoadedModel | None, loading_with: int) -> None:
        program, name, config = self._program, group_id.model, self._program.config
        nodes = program.nodes.values()
        check_files = file_check(program.model_files.get(name), str(config.models[name].path), name, self._progress)
        check_files()
        context = RankContext(
            name,
            config.model_copy(update={"models": config.models | {name: self._settings}}),
            self._mesh,
            serves_generate=own_engine(config, group_id) is not None,
            model=model,
            max_new_tokens=model_token_limit(config, nodes, name),
            loading_with=loading_with,
            check_files=check_files,
            samples=any(node.model == name and node.task_kind is TaskKind.GENERATE for node in nodes),
        )
        self.role = role_class(name, config.models[name])(context)
        self._reseed(0, name, ())
        with self._calling(Call("setup", 0, progress=self._progress)):
            self.role.setup()
            for held in vars(self.role).values():  # a custom role's own networks
                if isinstance(held, torch.nn.Module):
                    own_mapped([*held.parameters(), *held.buffers()])
            check_files()  # a file may have been written while it was read
            self._observer = program.observe(group_id, self.role) if program.observe else None
            if self._on_gpu:
                gc.collect()  # or what loading left in reference cycles would keep its memory

    def run(self, request: Request, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        self.ensure(TaskKind.ONLOAD)
        if request.budgets:
            self._take_budgets(request.budgets)
        chosen = request.task.step in self._program.config.debug.profile_steps
        with profiled(self._folder, request.task, self._mesh.rank, self._on_gpu) if chosen else nullcontext():
            header, batch = self._run(request, payloads)
        if self._trims_heap and not request.slice:
            trim_heap()
        lowered, self._lowered = self._lowered, []
        return replace(header, lowered=tuple(lowered)), batch

    def _lower_budget(self, task: TaskId, shortage: Shortage) -> bool:
        if shortage.key is None or not (new := shortage.halve(old := getattr(self._settings, shortage.key))):
            return False
        self._take_budgets({shortage.key: new})
        self.on_lowered(task, LoweredBudget(shortage.key, old, new, shortage.what))
        return True

    def _take_budgets(self, budgets: Mapping[str, int]) -> None:
        """Puts those that are below the rank's own into the role's config."""
        role, before = self.role, self._settings
        self._settings = _with_lower(before, budgets)
        if role and self._settings is not before and role.config is before:  # a custom role may have replaced it
            models = role.run_config.models | {role.name: self._settings}
            role.config, role.run_config = self._settings, role.run_config.model_copy(update={"models": models})
            if isinstance(role, NetworkRole):
                role.apply_budgets()

    def _run(self, request: Request, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        """Finds the node's function. That of `models.actor.generate` in a flow is the role's, `Policy.generate`."""
        if request.slice:
            return self._run_slice(request, request.slice, payloads)
        node = self._program.nodes[request.task.node]
        function: Any = node.function
        if node.model:
            function = getattr(self.role, node.method) if node.method else partial(function, self.role)
        if node.task_kind is TaskKind.SAVE:
            function = partial(function, self.writer)
        elif node.task_kind is TaskKind.RESTORE:  # the run goes back, and will remove what was being written
            self.writer.cancel()
        if node.kind == "system" and not node.inputs:
            return self.perform(request.task, partial(function, *node.args, **request.extra))
        if not request.mini_batches:
            return self.perform(request.task, lambda: None)
        if node.writes and isinstance(self.role, Policy):
            self.role.generator.reset_cache()  # a subclass's method may change the weights in any way
        return self._apply(function, request, payloads)

    def _apply(self, function: Any, request: Request, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        node, step = self._program.nodes[request.task.node], request.task.step
        started, pieces = time.perf_counter(), defaultdict(list)
        for name, payload in zip(request.inputs, payloads, strict=True):
            pieces[name].append(payload)
        inputs = {name: concatenate(pieces[name]) for name in node.inputs}
        self._record(request, inputs)
        columns = frozenset(
            name for name, ref in node.kwargs.items() if isinstance(ref, Ref) and ids_of(inputs[ref.node]) != SHARED
        )
        name, mini_batches = node.seeded_as or node.name, tuple(map(tuple, request.mini_batches))
        call = Call(name, step, node.evaluating, mini_batches, columns, self._progress, is_evaluated=node.is_evaluated)
        may_stop = not (node.sliced or (node.slow and node.evaluating))  # as `nodes_that_may_stop` assumes
        reasons: list[str] | None = [] if may_stop else None
        call = replace(call, lower_budget=partial(self._lower_budget, request.task), stop_reasons=reasons)
        ids = [row for part in request.mini_batches for row in part]
        reseed = partial(self._reseed, step, name) if node.seeded else lambda _: None
        with self._calling(call):
            batch = apply_node(node, function, inputs, ids, reseed)
            observed = self._observer and self._observer.after(request.task)
        result = batch[VALUE][0] if node.summarises else None
        return replace(_header(batch, call, started, result), observed=observed), batch

    def _record(self, request: Request, inputs: dict[str, Batch]) -> None:
        """Before the call, which may be the one that fails."""
        debug, task, mesh = self._program.config.debug, request.task, self._mesh
        in_step = debug.record_steps is None or task.step in debug.record_steps
        chosen = (self._program.nodes[task.node].part_of or task.node) in debug.record
        if chosen and in_step and mesh.replica.index == 0:
            record(self._folder, Recording(task, request.mini_batches, inputs), mesh.dp_rank, mesh.dp_size)

    def _run_slice(self, request: Request, time_slice: Slice, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        """Queues any new prompts, samples for a moment, and returns the rows of one task that has finished."""
        started, role, batch = time.perf_counter(), self.role, Batch((), {})
        assert isinstance(role, Interruptible)
        if time_slice.attempt != self._attempt:
            self._attempt = time_slice.attempt
            role.abandon_rollouts()
        if time_slice.begins:
            self._apply(
                partial(role.begin_rollouts, time_slice.begins), replace(request, task=time_slice.begins), payloads
            )
        lower = partial(self._lower_budget, request.task)
        with self._calling(Call(request.task.node, request.task.step, progress=self._progress, lower_budget=lower)):
            role.advance_rollouts(time_slice.seconds)
        unfinished: dict[TaskId, int] = role.unfinished_rollouts()
        ready = sorted(task for task, rows in unfinished.items() if not rows)
        task = ready[0] if ready else request.task
        with running(call := Call(task.node, task.step, progress=self._progress)):
            if ready:
                batch = role.collect_rollouts(task)
        report = Report(task if ready else None, len(ready) > 1, sum(unfinished.values()))
        return _header(batch, call, started, report), batch

    def perform(self, task: TaskId, action: Callable[[], Any]) -> tuple[Header, Batch]:
        """Runs a task that has no rows."""
        started = time.perf_counter()
        with self._calling(Call(task.node, task.step, progress=self._progress)):
            result = action()
            observed = self._observer and self._observer.after(task)
        return Header((), seconds=time.perf_counter() - started, result=result, observed=observed), Batch((), {})

    def send_weights(self, transport: Outgoing) -> None:
        """Sends the role's `named_weights`. A built-in role's are those of `LoadedModel.named_weights`."""
        assert isinstance(self.role, WeightSync)
        self.move(TaskKind.ONLOAD)  # it may have made room for a model that was loading
        transport.send(self.role)

    def receive_weights(self, transport: Incoming, mix: float) -> None:
        """A rollout replica also takes over the state that goes with the weights, such as their version."""
        assert isinstance(self.role, WeightSync)
        self.move(TaskKind.ONLOAD)
        state, weights = transport.receive(partial(direct_receiver, self.role, self._observer is not None))
        self.role.load_weights(self._observer.incoming(weights, mix) if self._observer else weights, mix)
        if self._is_rollout_replica:
            self.role.load_sync_state(state)

    def move(self, direction: Direction, outdated: bool = False) -> None:
        """Offloads or onloads the role's model, unless it is there already. `outdated` weights need not be kept."""
        if self._offloaded != (direction is TaskKind.OFFLOAD):
            assert isinstance(self.role, Offloadable)
            if self._offloaded:
                self.role.onload()
            else:
                if outdated and isinstance(self.role, Policy) and _only_loads(self.role):
                    self.role.generator.engine.release_weights()
                self.role.offload()
            self._offloaded = not self._offloaded

    def check_alive(self) -> None:
        """Raises if the role's sampling engine has lost its process."""
        if isinstance(self.role, Policy):
            self.role.generator.engine.check_alive()

    def end_episodes(self) -> None:
        if isinstance(self.role, Policy):
            self.role.generator.close()

    def ensure(self, direction: Direction) -> None:
        """Makes a move that the driver did not order: off the device while another model loads, and back for a task."""
        if self._offloaded != (direction is TaskKind.OFFLOAD):
            with blaming(lambda: OWN_STATE), self._calling(Call(direction, 0, progress=self._progress)):
                self.move(direction)

    @contextmanager
    def _calling(self, call: Call) -> Iterator[None]:
        with running(call):
            yield
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a colocated model, in its own process, runs next

    def _reseed(self, step: int, name: str, row: tuple[int, ...]) -> None:
        """Makes user code that draws random numbers repeat after a resume, and on any worker."""
        seed = zlib.crc32(repr((self._program.config.seed, step, name, row)).encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self._on_gpu:
            torch.cuda.manual_seed(seed)


def _only_loads(role: Policy) -> bool:
    """Whether a sync is sure to replace the weights. A subclass's `load_weights` may choose to keep them."""
    return type(role).load_weights is Policy.load_weights


def _with_lower(settings: ModelConfig, budgets: Mapping[str, int]) -> ModelConfig:
    lower = {key: value for key, value in budgets.items() if value < getattr(settings, key)}
    return settings.model_copy(update=lower) if lower else settings


def _header(batch: Batch, call: Call, started: float, result: Any = None) -> Header:
    seconds, cause = time.perf_counter() - started, next(iter(call.unscored_causes), "")
    header = Header(ids_of(batch), token_counts(batch), call.metrics, seconds, result, unscored_cause=scrub(cause))
    return replace(header, stop_reason=scrub(call.stop_reasons[0])) if call.stop_reasons else header
