"""The workers' side of a recording: what each rank's network computed, and its weights after each change."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chatflow.config.schema import ModelConfig
from chatflow.data.image_tokens import sharing_keys
from chatflow.flow.graph import Node
from chatflow.flow.role import Role
from chatflow.models.rows import TokenRow
from chatflow.records.groups import GroupId
from chatflow.roles.base import NetworkRole
from chatflow.roles.loaded_model import WRAPPER, LoadedModel
from chatflow.roles.policy import Policy
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder
from chatflow.storage.nested_state import flatten
from chatflow.storage.tensors import write_state
from chatflow.training.backend import TrainBackend, Update
from chatflow.verify.networks import PROBE, NetworkKind, network_kind
from chatflow.verify.sketches import Sketches, checksum, sketch, sketch_all


def row_key(row: TokenRow) -> bytes:
    """What a network's output for a row depends on."""
    further = b"".join(each.tobytes() for each in (row.ids, row.routing) if each is not None)
    return tokens_key(row) + further + row.top.to_bytes(8, "little")


def tokens_key(row: TokenRow) -> bytes:
    return sharing_keys(row.tokens, row.images).tobytes() + row.mask.tobytes()


class RowOutput(NamedTuple):
    """A row, and what a network gave for it."""

    row: TokenRow
    output: Tensor


@dataclass(frozen=True)
class Snapshot:
    """A model's weights, or a role's state. Rank 0 wrote them to `folder`, and `checksums` are this rank's."""

    folder: Folder
    checksums: Mapping[str, int]


@dataclass(frozen=True)
class ObservedUpdate:
    """One optimizer step, as one rank saw it."""

    outputs: list[RowOutput]
    result: Update
    gradients: Sketches  # after clipping
    after: Snapshot


@dataclass
class Observation:
    """What one rank saw during one task."""

    outputs: list[RowOutput] = field(default_factory=list)  # of the passes without gradients
    updates: list[ObservedUpdate] = field(default_factory=list)
    synced: Sketches = field(default_factory=dict)  # the weights after a sync
    after: Snapshot | None = None  # after a change other than an update


def first_snapshot(scratch: Folder, model: str) -> Folder:
    return scratch / "snapshots" / f"{model}-0"


def adds_weights(kind: NetworkKind | None, settings: ModelConfig) -> bool:
    """Whether a model may start with weights that its files lack, a head or adapters, and so needs a first snapshot."""
    return kind is not NetworkKind.POLICY or settings.lora is not None


class RoleObserver:
    """The `Observer` of one rank. `written` names the models that the flow changes."""

    def __init__(
        self, scratch: Folder, nodes: Mapping[str, Node], written: Collection[str], group_id: GroupId, role: Role
    ) -> None:
        self._scratch, self._nodes, self._role = scratch, nodes, role
        self._in_engine = isinstance(role, Policy) and role.weights_in_engine
        self._kind = network_kind(type(role))
        self._model: LoadedModel | None = None
        self._seen = Observation()
        self._trained_outputs: list[RowOutput] = []
        self._snapshots = 0
        if not isinstance(role, NetworkRole) or self._in_engine:
            return
        self._model = model = role.model
        if model.backend.pipeline_stage.last:
            model.network.register_forward_hook(self._on_output)
        if model.train_backend:
            model.train_backend.keep_gradients()
            role.trainer.on_update.append(partial(self._on_update, model.train_backend))
        if not group_id.method and group_id.model in written and adds_weights(self._kind, role.config):
            self._snapshot()

    def incoming(self, weights: Iterable[tuple[str, Tensor]], mix: float) -> Iterable[tuple[str, Tensor]]:
        if self._in_engine:  # it may fuse and repack weights, so they are read on their way in
            return self._sketching(weights)
        if mix == 1 and self._model and not self._model.train_backend:
            # One update leaves many bfloat16 weights as they were, so all are spoiled first to show any that is missed.
            self._model.backend.onload()
            for parameter in self._model.network.parameters():
                parameter.data.mul_(1.25).add_(0.01)
        return weights

    def after(self, task: TaskId) -> Observation:
        node = self._nodes.get(task.node)  # a move to or from the host is no node
        if node and node.kind == "sync" and self._model:
            self._seen.synced = sketch_all(self._model.named_weights())
        if node and node.writes and not node.updates_replica and (node.kind == "sync" or not self._kind):
            self._seen.after = self._snapshot()
        seen, self._seen = self._seen, Observation()
        return seen

    def _sketching(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            self._seen.synced[name] = sketch(weight)
            yield name, weight

    def _on_output(self, _module: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        assert self._kind and self._model
        if (routers := self._model.network.routers) and routers.is_surveying:  # the update runs these rows again
            return
        rows, mesh = arguments[0], self._role.mesh
        if output.requires_grad:  # the engine multiplies a loss by the ranks that it then averages over
            output.register_hook(partial(self._kind.with_probe, size=PROBE * mesh.copies.size))
        if mesh.replica.index == 0:
            outputs = map(torch.clone, self._kind.split(output.detach().float().cpu(), rows))
            (self._trained_outputs if torch.is_grad_enabled() else self._seen.outputs).extend(
                map(RowOutput, rows, outputs)
            )

    def _on_update(self, backend: TrainBackend, result: Update) -> None:
        gradients = sketch_all(_unwrapped(backend.gradients()))
        self._seen.updates.append(ObservedUpdate(self._trained_outputs, result, gradients, self._snapshot()))
        self._trained_outputs = []

    def _snapshot(self) -> Snapshot:
        role, checksums = self._role, {}
        folder = self._scratch / "snapshots" / f"{role.name}-{self._snapshots}"
        self._snapshots += 1

        def summed() -> Iterator[tuple[str, Any]]:
            for name, value in self._state():
                checksums[name] = checksum(value)
                role.progress()
                yield name, value

        if role.mesh.rank == 0:
            write_state(folder, summed())
        else:
            for _ in summed():  # gathering a sharded tensor takes every rank
                pass
        return Snapshot(folder, checksums)

    def _state(self) -> Iterator[tuple[str, Any]]:
        """A network's weights as it computes with them, less those that LoRA leaves alone, or a role's own state."""
        role = self._role
        if not self._model:
            state = role.state_dict()
            return flatten(state.items() if isinstance(state, Mapping) else state)
        weights, trained = self._model.backend.computing(), self._model.backend.trained_names()
        return _unwrapped(pair for pair in weights if not role.config.lora or pair[0] in trained)


def _unwrapped(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return ((name.removeprefix(WRAPPER), tensor) for name, tensor in pairs)
