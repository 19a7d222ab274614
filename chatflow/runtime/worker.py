"""One rank's side of a run: it holds a role, and carries out orders. It knows nothing of Ray."""

import gc
import random
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from chatflow.data.batch import Batch, concatenate, ids_of
from chatflow.flow.call import Call, running
from chatflow.flow.graph import Ref
from chatflow.flow.role import RankContext, Role
from chatflow.parallel.mesh import Mesh
from chatflow.records.header import SHARED, Header
from chatflow.roles.loaded_model import LoadedModel
from chatflow.roles.protocols import Interruptible, Offloadable, WeightSync
from chatflow.roles.registry import role_class
from chatflow.runtime.apply import apply_node, passing_groups
from chatflow.runtime.messages import Observer, Program, Request, Slice
from chatflow.runtime.profiles import profiled
from chatflow.runtime.recordings import Recording, record
from chatflow.runtime.weight_sync import WeightTransport
from chatflow.schedule.placement import settings_of
from chatflow.schedule.slices import Report
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder


class Worker:
    def __init__(
        self,
        program: Program,
        worker_group: str | None,
        mesh: Mesh | None,
        progress: Callable[[], None],
        model: LoadedModel | None = None,
    ) -> None:
        """`worker_group` is None for an op worker. A built-in role runs `model` in place of loading one."""
        self._program, self._progress = program, progress
        self._on_gpu = mesh is not None and mesh.device.type == "cuda"
        self._mesh = mesh or Mesh(torch.device("cpu"))
        self._folder = Folder(program.config.output_dir)
        self._offloaded = False
        self._driver = ""
        self.role: Role | None = None
        self._observer: Observer | None = None
        if worker_group:
            (name, _, served), config = worker_group.partition("@"), program.config
            seen = config.model_copy(update={"models": config.models | {name: settings_of(config, worker_group)}})
            self.role = role_class(name, config.models[name])(
                RankContext(name, seen, mesh, served == "generate", model)
            )
            self._reseed(0, name, ())
            with self._calling(Call("setup", 0, progress=progress)):
                self.role.setup()
                self._observer = program.observe(worker_group, self.role) if program.observe else None
                if self._on_gpu:
                    gc.collect()  # or what loading left in reference cycles would keep its memory

    def run(self, request: Request, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        self.ensure("onload")
        chosen = request.task.step in self._program.config.debug.profile_steps
        with profiled(self._folder, request.task, self._mesh.rank, self._on_gpu) if chosen else nullcontext():
            return self._run(request, payloads)

    def _run(self, request: Request, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        if request.slice:
            return self._sample(request, request.slice, payloads)
        node = self._program.nodes[request.task.node]
        function: Any = node.function
        if node.model:
            function = getattr(self.role, node.method) if node.method else partial(function, self.role)
        if node.kind == "system" and not node.inputs:
            return self.perform(request.task, partial(function, *node.args, **request.extra))
        if not request.mini_batches:
            return self.perform(request.task, lambda: None)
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
        call = Call(node.name, step, node.evaluating, tuple(map(tuple, request.mini_batches)), columns, self._progress)
        ids = [row for part in request.mini_batches for row in part]
        if node.kind == "keep":
            function = partial(passing_groups, ids)
        # The built-in ops draw no random numbers, and seeding would take as long as they do.
        draws = node.kind != "op" or function.__module__ != "chatflow.ops"
        reseed = partial(self._reseed, step, node.name) if draws else lambda _: None
        with self._calling(call):
            batch = apply_node(node, function, inputs, ids, reseed)
            observed = self._observer and self._observer.after(request.task)
        return replace(_header(batch, call, started), observed=observed), batch

    def _record(self, request: Request, inputs: dict[str, Batch]) -> None:
        """Before the call, which may be the one that fails."""
        debug, task, mesh = self._program.config.debug, request.task, self._mesh
        in_step = debug.record_steps is None or task.step in debug.record_steps
        if task.node.removesuffix(":classifier") in debug.record and in_step and mesh.replica.index == 0:
            record(self._folder, Recording(task, request.mini_batches, inputs), mesh.dp_rank, mesh.dp_size)

    def _sample(self, request: Request, turn: Slice, payloads: Sequence[Batch]) -> tuple[Header, Batch]:
        started, role, batch = time.perf_counter(), self.role, Batch((), {})
        assert isinstance(role, Interruptible)
        if turn.driver != self._driver:
            self._driver = turn.driver
            role.abandon_rollouts()
        if turn.begins:
            self._apply(partial(role.begin_rollouts, turn.begins), replace(request, task=turn.begins), payloads)
        with self._calling(Call(request.task.node, request.task.step, progress=self._progress)):
            role.advance_rollouts(turn.seconds)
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

    def send_weights(self, transport: WeightTransport) -> None:
        assert isinstance(self.role, WeightSync)
        transport.send(self.role.sync_state(), self.role.named_weights())

    def receive_weights(self, transport: WeightTransport, mix: float | None) -> None:
        """Without a `mix`, the role is a copy of the sender, and takes over what goes with the weights too."""
        assert isinstance(self.role, WeightSync)
        state, weights = transport.receive()
        weights = self._observer.incoming(weights, mix) if self._observer else weights
        self.role.load_weights(weights, 1.0 if mix is None else mix)
        if mix is None:
            self.role.load_sync_state(state)

    def move(self, direction: str) -> None:
        if self._offloaded != (direction == "offload"):
            assert isinstance(self.role, Offloadable)
            if self._offloaded:
                self.role.onload()
            else:
                self.role.offload()
            self._offloaded = not self._offloaded

    def ensure(self, direction: str) -> None:
        """Makes a move that the driver did not order: off the device while another model loads, and back for a task."""
        if self._offloaded != (direction == "offload"):
            with self._calling(Call(direction, 0, progress=self._progress)):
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


def _header(batch: Batch, call: Call, started: float, result: Any = None) -> Header:
    tokens = tuple(map(len, batch["tokens"])) if "sampled_by" in batch else ()
    return Header(ids_of(batch), tokens, call.metrics, time.perf_counter() - started, result)
