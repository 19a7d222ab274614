"""Gives each node its recorded inputs again, on one rank, and compares in the flow's order."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch

from chatflow.config.schema import Config
from chatflow.config.scrubbing import scrub
from chatflow.config.source import user_traceback
from chatflow.data.batch import Batch
from chatflow.flow.call import Call, running
from chatflow.flow.graph import MethodKind, Node
from chatflow.models.probe import is_device_failure
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import ChatflowError
from chatflow.records.groups import GroupId
from chatflow.records.header import RowId
from chatflow.roles.loaded_model import vision_settings
from chatflow.roles.registry import role_class
from chatflow.roles.reward import FunctionScorer
from chatflow.runtime.messages import Program, Request
from chatflow.runtime.worker import Worker
from chatflow.schedule.placement import pool_of
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder
from chatflow.storage.nested_state import Nested, flatten
from chatflow.storage.tensors import read_state
from chatflow.verify import numerics
from chatflow.verify.distances import TOLERANCES, batch_distance, value_distance
from chatflow.verify.findings import Comparison, Finding
from chatflow.verify.networks import NetworkKind, network_kind
from chatflow.verify.observer import RowOutput, Snapshot, adds_weights, first_snapshot
from chatflow.verify.plain import PlainNetwork
from chatflow.verify.playback import LossGradient, Playback, loss_gradient
from chatflow.verify.recording import STEPS, RecordedNode, RecordedRun
from chatflow.verify.repeats import in_a_fork

Chunks = Sequence[Sequence[Sequence[RowId]]]  # for each call, its rows in each mini-batch
_CHUNKS = (
    'Its result depends on which rows come with it or before it, and its scope is "{scope}". It keeps state between '
    'calls, or needs more rows at once. Declare scope="batch", or keep the state in a role\'s writing method.'
)
_STATE = (
    "On one rank the method leaves another state. It may use only its own rank's rows, without summing over the "
    'others (self.mesh), or need scope="batch".'
)
_NOT_REPEATABLE = "it gives two results for one input, as a remote judge may, so it could not be compared."

_APART, _TOGETHER = 1, sys.maxsize
"""The two sizes of micro-batch, in tokens: a loss sees no more than it has declared, or all rows at once."""


class _ReferenceRank(NamedTuple):
    """A role on the reference. A built-in one runs a playback in place of its network."""

    worker: Worker
    playback: Playback | None


class Reference:
    """The plain side of the comparison: one rank with every model of the run.

    `nodes` are those that ran, in order, each with the node of the flow that it serves.
    """

    def __init__(
        self, config: Config, nodes: Sequence[tuple[Node, Node]], recording: RecordedRun, device: torch.device
    ) -> None:
        models = {name: model.model_copy(update={"micro_batch_tokens": 1}) for name, model in config.models.items()}
        self._config, self._device = config.model_copy(update={"models": models}), device
        self._nodes, self._recorded = nodes, recording.nodes
        self._written = {own.model for _, own in nodes if own.writes}
        self._networks: dict[str, PlainNetwork] = {}
        self._ranks: dict[tuple[str, int], _ReferenceRank] = {}

    def compare(self) -> Iterator[Finding]:
        for step in STEPS:
            for node, own in self._nodes:
                if recorded := self._recorded.get((step, node.name)):
                    check = self._check_sync if node.kind == "sync" else self._check_call
                    yield from (Finding(step, own.name, each) for each in check(step, node, own, recorded))

    def _check_sync(self, step: int, node: Node, own: Node, recorded: RecordedNode) -> Iterator[Comparison]:
        source, target = str(node.source), self._network(str(own.model))
        merges = self._config.models[source].lora is not None
        yield numerics.compare_sync(self._network(source), target, node.mix, recorded.observations, merges)
        if snapshot := recorded.observations[0].after:
            target.load(read_state(snapshot.folder))

    def _check_call(self, step: int, node: Node, own: Node, recorded: RecordedNode) -> Iterator[Comparison]:
        if not recorded.mini_batches:
            return
        model = str(own.model) if node.kind == "call" else None
        kind = self._kind(model) if model else None
        if model and kind is NetworkKind.POLICY and own.method_kind is MethodKind.GENERATE:
            trainers = self._later_outputs(step, node, model)
            yield from numerics.compare_samples(self._network(model), recorded.result(), trainers)
            return
        if model and (outputs := [each for seen in recorded.observations for each in seen.outputs]):
            yield numerics.compare_outputs(self._network(model), outputs)
        yield self._compare_results(step, node, model, recorded)
        if model and kind and node.writes:
            yield from self._check_updates(model, recorded)
        elif model and node.writes:
            yield from self._check_state(step, model, [seen.after for seen in recorded.observations if seen.after])

    def _later_outputs(self, step: int, after: Node, model: str) -> list[RowOutput]:
        """What the run's model gave in the step's later calls, up to the first change of its weights."""
        outputs: list[RowOutput] = []
        position = [node.name for node, _ in self._nodes].index(after.name)
        for node, own in self._nodes[position + 1 :]:
            if own.model == model and (recorded := self._recorded.get((step, node.name))):
                for seen in recorded.observations:
                    outputs += seen.outputs + (seen.updates[0].outputs if seen.updates else [])
                if own.writes:
                    break
        return outputs

    def _check_updates(self, model: str, recorded: RecordedNode) -> Iterator[Comparison]:
        optimizer, losses = self._config.models[model].optimizer, self._loss_gradients(model)
        for index, ranks in enumerate(zip(*(seen.updates for seen in recorded.observations), strict=True)):
            assert optimizer
            if index < len(losses):  # or else the call has failed here, which is reported
                yield from numerics.compare_update(self._network(model), losses[index], ranks, optimizer.max_grad_norm)
            self._network(model).load(read_state(ranks[0].after.folder))

    def _loss_gradients(self, model: str) -> list[LossGradient]:
        apart, together = (self._rank(model, size).playback for size in (_APART, _TOGETHER))
        assert apart and together
        return list(map(loss_gradient, apart.updates, together.updates))

    def _check_state(self, step: int, model: str, ranks: Sequence[Snapshot]) -> Iterator[Comparison]:
        """Compares the state of a user's own role after a writing method, and then gives it the run's state."""
        role, stored = self._rank(model, _APART).worker.role, read_state(ranks[0].folder)
        assert role
        with running(Call(model, step)):
            state = role.state_dict()
            ours = dict(flatten(state.items() if isinstance(state, Mapping) else state))
            difference = value_distance(dict(stored), ours)
            role.load_state_dict(Nested(stored))
        yield Comparison("state", difference, TOLERANCES[self._dtype(model)].gradient, _STATE)
        yield numerics.compare_ranks(ranks)

    def _compare_results(self, step: int, node: Node, model: str | None, recorded: RecordedNode) -> Comparison:
        """Calls a node on all its rows at once, and in the smallest chunks that its scope allows."""
        dtype = self._dtype(model) if model and not self._kind(model) else torch.float32
        compared = Comparison("result", 0.0, TOLERANCES[dtype].outputs, _CHUNKS.format(scope=node.scope))
        inputs = [self._recorded[step, name].result() for name in node.inputs]

        def call(chunks: Chunks, micro_batch_tokens: int = _APART) -> list[Batch]:
            worker, playback = self._rank(model, micro_batch_tokens) if model else (self._op_worker(), None)
            if playback:
                playback.rewind(recorded.observations)
            return [
                worker.run(Request(TaskId(step, node.name), mini_batches, node.inputs, {}), inputs)[1]
                for mini_batches in chunks
            ]

        started, whole = time.monotonic(), [recorded.mini_batches]
        played = self._rank(model, _APART).playback if model else None  # a failure to start is no finding of the node
        try:
            ways = [whole, _smallest_chunks(node, recorded.mini_batches[0])] if node.divisible else [whole]
            difference = max(batch_distance(recorded.results, call(chunks)) for chunks in ways)
            if played and node.writes:  # a second instance of the role, whose state keeps in step with the first's
                call(whole, _TOGETHER)
        except Exception as error:  # the user's code, on rows that it has not met in this way
            if is_device_failure(error):
                raise
            reason = scrub(str(error)) if isinstance(error, ChatflowError) else user_traceback(error)
            return replace(compared, difference=math.inf, causes=f"It fails on the reference: {reason}")
        compared = replace(compared, difference=difference)
        if compared.status == "agrees" or node.writes:
            return compared
        on_gpu = model is not None and self._device_of(model).type != "cpu"
        if _repeats(lambda: call(whole), compared.tolerance, None if on_gpu else time.monotonic() - started):
            return compared
        return replace(compared, repeatable=False, note=_NOT_REPEATABLE)

    def _kind(self, model: str) -> NetworkKind | None:
        return network_kind(role_class(model, self._config.models[model]))

    def _device_of(self, model: str) -> torch.device:
        return self._device if pool_of(self._config.models[model]) else torch.device("cpu")

    def _dtype(self, model: str) -> torch.dtype:
        on_gpu = self._device_of(model).type == "cuda"
        dtype: torch.dtype = getattr(torch, self._config.models[model].compute_dtype(on_gpu))
        return dtype

    def _network(self, model: str) -> PlainNetwork:
        if model not in self._networks:
            kind, config = self._kind(model), self._config
            assert kind
            settings, temperature = config.models[model], config.sampling.temperature
            network = self._networks[model] = PlainNetwork(
                kind, settings, self._dtype(model), temperature, self._device, vision_settings(config, model)
            )
            if model in self._written and adds_weights(kind, settings):
                network.start_from(read_state(first_snapshot(Folder(config.output_dir), model)))
        return self._networks[model]

    def _rank(self, model: str, micro_batch_tokens: int) -> _ReferenceRank:
        if (model, micro_batch_tokens) not in self._ranks:
            mesh, kind = local_mesh(self._device_of(model)), self._kind(model)
            playback = Playback(kind, mesh.device) if kind else None
            loaded = playback.as_model(mesh, self._dtype(model), micro_batch_tokens) if playback else None
            # Each method runs with its own model, wherever the run had put it.
            nodes = {node.name: replace(node, model=own.model, method=own.method) for node, own in self._nodes}
            worker = Worker(Program(self._config, nodes, lambda: None), GroupId(model), mesh, lambda: None, loaded)
            self._ranks[model, micro_batch_tokens] = _ReferenceRank(worker, playback)
        return self._ranks[model, micro_batch_tokens]

    def _op_worker(self) -> Worker:
        """A new one for each use, because the threads that run reward functions do not survive a fork."""
        nodes = {node.name: node for node, _ in self._nodes}
        for node, own in self._nodes:
            if isinstance(node.function, FunctionScorer):
                scorer = FunctionScorer(str(own.model), self._config)
                nodes[node.name] = replace(node, function=scorer)
        return Worker(Program(self._config, nodes, lambda: None), None, None, lambda: None)


def _smallest_chunks(node: Node, rows: Sequence[RowId]) -> Chunks:
    """An op is always called row by row or group by group, so only another order shows what it keeps."""
    chunks = [[list(unit)] for _, unit in groupby(rows, key=lambda row: row[:1] if node.scope == "group" else row)]
    return chunks if node.kind == "call" else chunks[::-1]


def _repeats(call: Callable[[], list[Batch]], tolerance: float, took_seconds: float | None) -> bool:
    """Whether two calls give the same result. With `took_seconds`, each runs in a forked process."""
    first, second = (call() if took_seconds is None else in_a_fork(call, 30 + 10 * took_seconds) for _ in range(2))
    return first is None or second is None or batch_distance(first, second) <= tolerance
