"""A rank's place among the ranks of one model, and the small numbers that they agree on."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    """The ranks that one rank meets in one kind of collective. An axis of one rank sends nothing."""

    ranks: tuple[int, ...] = (0,)
    index: int = 0
    """This rank's place in `ranks`."""
    group: dist.ProcessGroup | None = field(default=None, repr=False, compare=False)
    """None is the whole world."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrites a contiguous tensor with that of the rank at index `source`."""
        if self.size > 1:
            dist.broadcast(tensor, self.ranks[source], self.group)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """[ranks, ...]: every rank's tensor, of one shape."""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(gathered), tensor.contiguous(), self.group)
        return gathered

    def concatenate(self, part: Tensor, length: int, dimension: int) -> Tensor:
        """The tensor of which each rank has its `share` of `length` along a dimension."""
        if not length % self.size:
            return self.gather(part).movedim(0, dimension).flatten(dimension, dimension + 1)
        padded = part.new_zeros(*part.shape[:dimension], length // self.size + 1, *part.shape[dimension + 1 :])
        padded.narrow(dimension, 0, part.shape[dimension]).copy_(part)
        shares = [self.share(length, index) for index in range(self.size)]
        pieces = zip(self.gather(padded), shares, strict=True)
        return torch.cat([each.narrow(dimension, 0, s.stop - s.start) for each, s in pieces], dimension)

    def share(self, length: int, index: int | None = None) -> slice:
        """The part of `length` things that falls to this rank, or to the one at `index`."""
        index = self.index if index is None else index
        return slice(length * index // self.size, length * (index + 1) // self.size)


class _Unconnected(Axis):
    """The data-parallel ranks of a worker group whose replicas each have a world of their own."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("the replicas of this worker group are not connected, so they can run no collective")

    all_reduce = broadcast = gather = _refuse


@dataclass(frozen=True)
class Mesh:
    """One rank's view of its worker group: its device, and the ranks that it meets along each axis.

    Every method is a collective: all ranks call it, in the same order. On one rank it costs nothing.

    Ranks are ordered `((dp_rank * pp + pp_rank) * cp + cp_rank) * tp + tp_rank`, and `ep` adjacent replicas divide the
    experts: `ep_rank` is `dp_rank % ep`.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    side: dist.ProcessGroup | None = field(default=None, repr=False, compare=False)
    """The data-parallel ranks on gloo, so that agreeing on a count never waits for a GPU's queue."""
    data: Axis = Axis()
    tensor: Axis = Axis()
    pipeline: Axis = Axis()
    """Rank 0 of a pipeline holds its last stage, so that a replica's results arise on its first rank."""
    ends: Axis = Axis()
    """The pipeline's last and first stage, which both hold a tied embedding. Others are alone."""
    replica: Axis = Axis()
    """The tp × pp × cp ranks that get the same rows."""
    replica_cpu: Axis = Axis()
    """The same ranks on gloo."""
    on_loopback: bool = True
    """Whether this rank meets others on the loopback, so that no other node can be part of the run."""
    context: Axis = Axis()
    """The ranks of a replica that hold the same weights, and each run a share of a micro-batch's tokens."""
    model: Axis = Axis()
    """The tp × pp ranks that hold one copy of the model between them."""
    model_cpu: Axis = Axis()
    """The same ranks on gloo."""
    copies: Axis = Axis()
    """The dp × cp ranks that hold the same weights, experts aside. They sum their gradients, and ZeRO shards over
    them."""
    expert: Axis = Axis()
    """The data-parallel ranks that hold each expert once between them, and exchange tokens."""
    expert_data: Axis = Axis()
    """The dp / ep × cp ranks that hold the same experts. Without `ep` they are the `copies`."""

    @property
    def dp_rank(self) -> int:
        return self.data.index

    @property
    def dp_size(self) -> int:
        return self.data.size

    @property
    def tp_rank(self) -> int:
        return self.tensor.index

    @property
    def tp_size(self) -> int:
        return self.tensor.size

    @property
    def pp_rank(self) -> int:
        return self.pipeline.index

    @property
    def pp_size(self) -> int:
        return self.pipeline.size

    @property
    def cp_rank(self) -> int:
        return self.context.index

    @property
    def cp_size(self) -> int:
        return self.context.size

    @property
    def ep_rank(self) -> int:
        return self.expert.index

    @property
    def ep_size(self) -> int:
        return self.expert.size

    def as_replica(self, index: int, count: int) -> "Mesh":
        """This mesh of one replica, numbered as one of `count`. Only the collectives within it work."""
        data = _Unconnected(tuple(range(self.rank, count * self.size, self.size)), index)
        ranks = tuple(first + rank for first in range(0, count * self.size, self.size) for rank in self.context.ranks)
        copies = _Unconnected(ranks, index * self.cp_size + self.cp_rank)
        rank, size = index * self.size + self.rank, count * self.size
        return replace(self, rank=rank, size=size, data=data, copies=copies, expert_data=copies)

    def sum(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the data-parallel ranks, in float64."""
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        """Each value's maximum over the data-parallel ranks."""
        return self._reduce(values, dist.ReduceOp.MAX)

    def is_unanimous(self, text: str) -> bool:
        """Whether all ranks of the worker group have passed the same text."""
        checksums = self.replica_cpu.gather(torch.tensor(zlib.crc32(text.encode()), device="cpu")).tolist()
        highest, negated_lowest = self.max([max(checksums), -min(checksums)])
        return highest == -negated_lowest

    def barrier(self) -> None:
        self.sum([0])
        self.replica_cpu.all_reduce(torch.zeros(1, device="cpu"))

    def _reduce(self, values: Sequence[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        if self.dp_size == 1:
            return [float(value) for value in values]
        numbers = torch.tensor(values, dtype=torch.float64, device="cpu")
        if isinstance(self.data, _Unconnected):
            self.data.all_reduce(numbers)
        dist.all_reduce(numbers, op, self.side)
        return numbers.tolist()
