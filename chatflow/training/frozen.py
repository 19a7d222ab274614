"""The backend of a model without an optimizer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.models.file_maps import is_borrowed, move_to_own_file
from chatflow.models.lazy import materialize_as_planned
from chatflow.parallel.experts import holders
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.sharding import Sharding
from chatflow.training.weights import Weights

LARGE_TABLE_BYTES = 32 * 2**20


class FrozenBackend(Weights):
    """A `Backend` on which each replica holds a whole copy of the network, and calls it directly."""

    def __init__(self, module: nn.Module, mesh: Mesh, dtype: torch.dtype) -> None:
        self._module, self._mesh, sharding = module, mesh, Sharding(module, mesh)
        self.can_repeat_inference = mesh.replica.size == mesh.ep_size == 1
        whole_on_cpu = mesh.device.type == "cpu" and mesh.model.size == 1
        on_disk = {table for table in _lookup_tables(module, dtype) if whole_on_cpu and move_to_own_file(table)}
        others = [parameter for parameter in module.parameters() if parameter not in on_disk]
        materialize_as_planned(others, mesh.device, dtype, copy=mesh.model.size > 1)
        super().__init__(sharding, FrozenShards(module, mesh), dtype)

    def forward(self, *arguments: Any) -> Any:
        return self._module(*arguments)

    def dummies_for_inference(self, micro_batches: int) -> int:
        return int(self._mesh.max([micro_batches])[0]) - micro_batches if self._exchanges_tokens else 0

    def gathered(self) -> AbstractContextManager[None]:
        self.onload()
        return self.sharding.experts.independent_passes() if self.sharding.experts else nullcontext()


def _lookup_tables(module: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    """The large embeddings that need no conversion and that no head shares. A run reads only its tokens' rows."""
    uses: Counter[Tensor] = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    tables = [part.weight for part in module.modules() if isinstance(part, nn.Embedding) and uses[part.weight] == 1]
    return [
        table for table in tables if table.dtype == dtype and table.nbytes >= LARGE_TABLE_BYTES and is_borrowed(table)
    ]


class FrozenShards:
    """`Shards` for a model without an optimizer.

    A weight that is written more finely than it is held, such as a moving average in bfloat16, gets a
    float32 master in host memory. Without one, a small step would be rounded away every time. Each
    replica keeps its share of the master, so reading is a collective here too.
    """

    moments: tuple[str, ...] = ()
    step = 0

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        self._module, self._mesh = module, mesh
        self._masters: dict[Tensor, Tensor] = {}

    def tensors(self) -> Iterator[Tensor]:
        return self._module.parameters()

    def computing(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        if parameter not in self._masters:
            return parameter.detach().float()
        share = self._masters[parameter].to(self._mesh.device)
        return holders(self._mesh, parameter).concatenate(share, parameter.numel(), 0).view(parameter.shape)

    def writing(self) -> AbstractContextManager[None]:
        return torch.no_grad()

    def write(self, parameter: nn.Parameter, value: Tensor, moment: str | None = None) -> None:
        parameter.copy_(value)
        if value.itemsize > parameter.itemsize and not torch.equal(parameter.to(value), value):
            self._masters[parameter] = value.flatten()[self.span(parameter)].to("cpu", copy=True)
        else:
            self._masters.pop(parameter, None)

    def span(self, parameter: nn.Parameter) -> slice:
        return holders(self._mesh, parameter).share(parameter.numel())

    def read_span(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        master = self._masters.get(parameter)
        return parameter.detach().flatten()[self.span(parameter)] if master is None else master

    def write_span(self, parameter: nn.Parameter, values: Tensor, moment: str | None = None) -> None:
        joined = holders(self._mesh, parameter).concatenate(values.to(self._mesh.device), parameter.numel(), 0)
        self.write(parameter, joined.view(parameter.shape))
