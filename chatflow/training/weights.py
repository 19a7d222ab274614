"""A model's weights and optimizer state as whole tensors or their slices, whatever its layout."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from chatflow.flow.call import show_progress
from chatflow.parallel.pipeline import Stage
from chatflow.parallel.sharding import Sharding, Weight
from chatflow.records.errors import Refused, suggest
from chatflow.storage.model_state import SliceReader
from chatflow.storage.pieces import Box, Distribution, views_of_span
from chatflow.storage.stand_ins import current_stand_ins
from chatflow.training.offload import Offload

_STEP = "optimizer/step"
TOWER_TRAINED = "tower_trained"
"""Marks a state whose vision tower differs from that in the model's files."""


class Shards(Protocol):
    """One rank's share of each parameter and of its optimizer state. `moment` names a state, or is None."""

    @property
    def moments(self) -> tuple[str, ...]: ...

    step: int
    """How many updates the optimizer has made."""

    def tensors(self) -> Iterator[Tensor]:
        """All that is held on the device between steps."""

    def computing(self, parameter: nn.Parameter) -> Tensor:
        """The parameter in the compute dtype. A collective."""

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The parameter or a moment in float32. A collective."""

    def writing(self) -> AbstractContextManager[None]:
        """Surrounds calls to `write`."""

    def write(self, parameter: nn.Parameter, value: Tensor, moment: str | None = None) -> None: ...

    def span(self, parameter: nn.Parameter) -> slice:
        """This rank's elements of the flattened parameter. Those of the data-parallel ranks cover it once."""

    def read_span(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The values of a `span` that is not empty, as finely as they are held. It is no collective, and no copy."""

    def write_span(self, parameter: nn.Parameter, values: Tensor, moment: str | None = None) -> None:
        """Takes float32 values for the `span`, and gets from the other ranks what else this one holds. A collective."""


class Weights:
    """The part of a `Backend` that moves weights and optimizer state in and out.

    Every method is a collective: all ranks of the mesh call it, in the same order.

    Whole tensors come one at a time, in a fixed order, and a tied weight comes once. Each shows progress.
    """

    def __init__(self, sharding: Sharding, shards: Shards, dtype: torch.dtype) -> None:
        self.sharding = sharding
        self._shards, self._dtype = shards, dtype
        self._offload = Offload()

    @property
    def pipeline_stage(self) -> Stage:
        return self.sharding.stage

    @property
    def _exchanges_tokens(self) -> bool:
        """Whether a pass takes the ranks that hold the other experts, so that all must run equally many."""
        return self.sharding.experts is not None and not self.sharding.experts.independent

    def offload(self) -> None:
        """Moves weights and optimizer state to host memory. Whatever needs them next brings them back."""
        self.onload()
        self._offload.to_host(self._shards.tensors())

    def onload(self) -> None:
        self._offload.to_device()

    def trained_names(self) -> frozenset[str]:
        return frozenset(weight.name for weight in self.sharding.weights if weight.trained)

    def computing(self) -> Iterator[tuple[str, Tensor]]:
        """The weights as the model computes with them, on its device. One that is whole is not copied."""
        self.onload()
        for weight in self.sharding.weights:
            show_progress()
            yield weight.name, self.sharding.whole(weight, self._shards.computing, self._dtype)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Copies of the float32 weights, on the CPU."""
        for weight in self.sharding.weights:
            yield weight.name, self._read(weight, None)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """All that training continues from, in a form that depends on no layout. A save gathers none of it."""
        for key, weight, moment in self._state_keys():
            own, gather = partial(self._own_pieces, weight, moment), partial(self._read, weight, moment)
            if stand_ins := current_stand_ins():
                with stand_ins.lent(Distribution(weight.shape, torch.float32, own, gather, weight.cut_along)) as tensor:
                    yield key, tensor
            else:
                yield key, gather()
        if self._shards.moments:
            yield _STEP, torch.tensor(self._shards.step)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Continues from what `state()` gave. Keys outside `weights/` and `optimizer/` are left alone."""
        keys = list(self._state_keys())
        needed = {key for key, _, _ in keys} | ({_STEP} if self._shards.moments else set())
        saved = self._saved_keys(state, "weights/", "optimizer/")
        for fault, odd in (("lacks", needed - saved), ("has the unknown", saved - needed)):
            if odd:
                more = f" and {len(odd) - 1} more" if len(odd) > 1 else ""
                raise Refused(
                    f'the saved state {fault} "{min(odd)}"{more}; '
                    "load it with the model and the optimizer that saved it"
                )
        self.onload()
        reader = SliceReader(state)
        with self._shards.writing():
            for key, weight, moment in keys:
                show_progress()
                if weight.parameter is not None:
                    _check_shape(key, reader.shape(key), weight.shape)
                    span = self._shards.span(weight.parameter)
                    values = torch.empty(span.stop - span.start, dtype=torch.float32, device="cpu")
                    reader.read_into(key, self._located(weight, span, values))
                    self._shards.write_span(weight.parameter, values, moment)
            if self._shards.moments:
                step = state[_STEP]
                _check_shape(_STEP, step.shape, torch.Size())
                self._shards.step = int(step)

    def load_weights(self, pairs: Iterable[tuple[str, Tensor]], mix: float = 1.0) -> None:
        """Moves the named weights, in float32, `mix` of the way to these. The optimizer's state stays."""
        self.onload()
        with self._shards.writing():
            for name, whole in pairs:
                show_progress()
                if name not in self.sharding.by_name:
                    raise Refused(f'the model has no weight "{name}"; {suggest(name, self.sharding.by_name)}')
                weight = self.sharding.by_name[name]
                new = self._own_shard(name, weight, whole)
                if weight.parameter is None:
                    continue
                if mix != 1:
                    own = self._shards.read(weight.parameter)
                    new = own.lerp(new.to(own), mix)
                self._shards.write(weight.parameter, new)

    def _saved_keys(self, state: Mapping[str, Tensor], *kinds: str) -> set[str]:
        """The keys of these kinds, less those of a frozen tower, which earlier releases saved too."""
        aside = () if TOWER_TRAINED in state else self.sharding.set_aside
        return {key for key in state if key.startswith(kinds) and not key.partition("/")[2].startswith(aside)}

    def _read(self, weight: Weight, moment: str | None) -> Tensor:
        self.onload()
        show_progress()
        whole = self.sharding.whole(weight, partial(self._shards.read, moment=moment), torch.float32)
        return whole.to("cpu", copy=True)

    def _own_pieces(self, weight: Weight, moment: str | None) -> list[tuple[Box, Tensor]]:
        if weight.parameter is None or not self.sharding.is_first_holder(weight):
            return []
        self.onload()
        if (span := self._shards.span(weight.parameter)).start == span.stop:
            return []
        values = self._shards.read_span(weight.parameter, moment)
        return self._located(weight, span, values)

    def _located(self, weight: Weight, span: slice, values: Tensor) -> list[tuple[Box, Tensor]]:
        """The values of a span of this rank's shard, as views that each fill a box of the whole weight."""
        return self.sharding.locate(weight, views_of_span(self.sharding.shard_box(weight), span.start, values))

    def _own_shard(self, key: str, weight: Weight, whole: Tensor) -> Tensor:
        _check_shape(key, whole.shape, weight.shape)
        return self.sharding.shard(weight, whole)

    def _state_keys(self) -> Iterator[tuple[str, Weight, str | None]]:
        adapted = any(".lora_A." in weight.name for weight in self.sharding.weights)
        for weight in self.sharding.weights:
            if weight.trained or not adapted:  # LoRA's base weights are those in the model's files
                yield f"weights/{weight.name}", weight, None
            for moment in self._shards.moments if weight.trained else ():
                yield f"optimizer/{weight.name}/{moment}", weight, moment


def _check_shape(key: str, found: torch.Size, shape: torch.Size) -> None:
    if found != shape:
        raise Refused(
            f'"{key}" has shape {list(found)}, but this model needs {list(shape)}; '
            "load it into the model that it came from"
        )
