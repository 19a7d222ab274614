"""The backend of a model that is only exported, whose weights stay in a checkpoint until each is written."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.models.file_maps import replace_data
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.sharding import Sharding, Weight
from chatflow.records.errors import Refused
from chatflow.training.frozen import FrozenShards
from chatflow.training.weights import Weights


class StoredBackend(Weights):
    """A `Backend` on one rank that cannot run its network, and holds one weight at a time."""

    can_repeat_inference = False

    def __init__(self, module: nn.Module, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__(Sharding(module, mesh), FrozenShards(module, mesh), dtype)
        self._saved: Mapping[str, Tensor] = {}
        for parameter in module.parameters():
            if parameter.requires_grad:  # the checkpoint has it, so the pages that loading touched can go
                replace_data(parameter, parameter.data)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Keeps `state`, and reads none of it yet. What it may lack are the base weights of a model with adapters."""
        known = {_key(weight) for weight in self.sharding.weights}
        needed = {_key(weight) for weight in self.sharding.weights if weight.trained}
        saved = self._saved_keys(state, "weights/")
        for fault, odd in (("lacks", needed - saved), ("has the unknown", saved - known)):
            if odd:
                raise Refused(f'the checkpoint {fault} "{min(odd)}"; export it with the model that was trained')
        self._saved = state

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for weight in self.sharding.weights:
            yield weight.name, self._from_checkpoint(weight) if _key(weight) in self._saved else self._base(weight)

    def computing(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.to(self._dtype)) for name, weight in self.weights())

    def forward(self, *arguments: Any) -> Any:
        raise Refused("chatflow export cannot run the model; a role's setup and export may only read its weights")

    def dummies_for_inference(self, micro_batches: int) -> int:
        return 0

    def gathered(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _from_checkpoint(self, weight: Weight) -> Tensor:
        if (value := self._saved[_key(weight)]).shape != weight.shape:
            raise Refused(
                f'"{weight.name}" has shape {list(value.shape)} in the checkpoint, and {list(weight.shape)} in the '
                "model; export it with the model that was trained"
            )
        return value

    def _base(self, weight: Weight) -> Tensor:
        """A weight of the model's files, rounded to the compute dtype as it was in the run."""
        assert weight.parameter is not None
        value = weight.parameter.detach().to(self._dtype, copy=True).float()
        replace_data(weight.parameter, weight.parameter.data)  # which drops the pages that were read
        return value


def _key(weight: Weight) -> str:
    return f"weights/{weight.name}"
