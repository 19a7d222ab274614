"""How the ranks of an axis divide one dimension of a tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from chatflow.parallel.mesh import Axis

Box = tuple[range, ...]
"""A rectangular slice of a tensor: its indices along each dimension."""


class Section(NamedTuple):
    """A run of indices that the ranks share out in whole units, such as heads or experts.

    Where there are fewer units than ranks, neighbouring ranks hold copies of the same unit."""

    length: int
    units: int


@dataclass(frozen=True)
class Cut:
    """The division of one dimension. A fused weight has a section for each of its parts, such as gate and up.

    A rank's shard is its share of each section, end to end.
    """

    dimension: int
    sections: tuple[Section, ...]
    axis: Axis

    @classmethod
    def even(cls, dimension: int, length: int, axis: Axis) -> Self:
        """One section, which may be divided anywhere."""
        return cls(dimension, (Section(length, length),), axis)

    @property
    def length(self) -> int:
        return sum(section.length for section in self.sections)

    @property
    def copies(self) -> int:
        """How many ranks hold the same shard."""
        return max(self.axis.size // max(section.units for section in self.sections), 1)

    @property
    def is_first_copy(self) -> bool:
        return self.axis.index % self.copies == 0

    def ranges(self, index: int | None = None) -> list[range]:
        """The indices that this rank holds, or the one at `index`."""
        found, start = [], 0
        for length, units in self.sections:
            share, unit = self.axis.share(units, index), length // units
            found.append(range(start + share.start * unit, start + max(share.stop, share.start + 1) * unit))
            start += length
        return found

    def take(self, whole: Tensor) -> Tensor:
        """This rank's shard. With one section it is a view."""
        parts = [whole.narrow(self.dimension, each.start, len(each)) for each in self.ranges()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dimension)

    def place(self, shard: Tensor, whole: Tensor, index: int | None = None) -> Tensor:
        """Writes a rank's shard to where it belongs in `whole`."""
        start = 0
        for each in self.ranges(index):
            whole.narrow(self.dimension, each.start, len(each)).copy_(shard.narrow(self.dimension, start, len(each)))
            start += len(each)
        return whole

    def join(self, shard: Tensor) -> Tensor:
        """The whole tensor, on every rank. A collective."""
        (length, units), *others = self.sections
        if not others and self.copies == 1 and (units == length or not units % self.axis.size):
            return self.axis.concatenate(shard, length, self.dimension)
        longest = max(sum(map(len, self.ranges(index))) for index in range(self.axis.size))
        padded, whole = self.zeros(shard, longest), self.zeros(shard, self.length)
        padded.narrow(self.dimension, 0, shard.shape[self.dimension]).copy_(shard)
        for index, each in enumerate(self.axis.gather(padded)):
            self.place(each, whole, index)
        return whole

    def zeros(self, like: Tensor, length: int) -> Tensor:
        """Of the shape of `like`, but with `length` along this dimension."""
        return like.new_zeros(*like.shape[: self.dimension], length, *like.shape[self.dimension + 1 :])

    def locate(self, box: Box, values: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """A box of the shard with its values, as boxes of the whole tensor, each with a view of those values."""
        wanted, start = box[self.dimension], 0
        for each in self.ranges():
            first, stop = max(wanted.start, start), min(wanted.stop, start + len(each))
            if first < stop:
                moved = (*box[: self.dimension], each[first - start : stop - start], *box[self.dimension + 1 :])
                yield moved, values.narrow(self.dimension, first - wanted.start, stop - first)
            start += len(each)
