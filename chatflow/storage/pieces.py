"""Slices of named whole tensors, which is all that a checkpoint knows of a layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Box = tuple[range, ...]
"""A rectangular slice of a tensor: its indices along each dimension."""


class Piece(NamedTuple):
    """The values in one box of the whole tensor named `key`."""

    key: str
    box: Box
    values: Tensor

    def narrow(self, dimension: int, indices: range) -> "Piece":
        """A view of the part that has these of the whole tensor's indices."""
        box = (*self.box[:dimension], indices, *self.box[dimension + 1 :])
        return Piece(self.key, box, self.values[within(box, self.box)])


@dataclass(frozen=True)
class Distribution:
    """A tensor that is divided among the ranks, as one rank sees it: its own pieces, and a way to gather the whole."""

    shape: torch.Size
    dtype: torch.dtype
    own: Callable[[], Iterable[tuple[Box, Tensor]]]
    """Gives the pieces that this rank alone saves. It is not a collective, and may give views."""
    gather: Callable[[], Tensor]
    """A copy of the whole tensor. A collective."""
    cut_along: int | None = None
    """A dimension along which some layout would divide it."""
    number: int = 0
    """Its place among those of a save, which is the same on every rank."""
    is_copy: bool = False
    """Whether `own` gives copies, which nothing will change."""


class ShardedTensor(Tensor):
    """What `state_dict` gives during a save in place of a whole tensor, so that nothing has to be gathered.

    A role's own code that looks at it gets the whole tensor after all, and that is then saved.
    """

    distribution: Distribution
    gathered: Tensor | None

    def __new__(cls, distribution: Distribution) -> Self:
        self = Tensor._make_subclass(cls, torch.empty(0, device="cpu"))
        self.distribution, self.gathered = distribution, None
        return self

    def whole(self) -> Tensor:
        if self.gathered is None:
            self.gathered = self.distribution.gather()
        return self.gathered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(first: Box, second: Box) -> Box:
    """The intersection of two boxes, which has no elements if they are apart."""
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def within(part: Box, box: Box) -> tuple[slice, ...]:
    """The index that selects `part` from the values of `box`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, box, strict=True))


def boxes_of_span(box: Box, start: int, stop: int) -> Iterator[Box]:
    """The elements `start` to `stop` of a flattened box, as boxes in that order. ZeRO divides weights in this way.

    For a matrix they are the end of one row, some whole rows, and the beginning of another.
    """
    if start >= stop:
        return
    if not box:
        yield box
        return
    rows, width = box[0], size_of(box[1:])
    first, end = -(-start // width), stop // width  # of the whole rows

    def part_of(row: int) -> Iterator[Box]:
        inner = boxes_of_span(box[1:], max(start - row * width, 0), min(stop - row * width, width))
        return ((rows[row : row + 1], *each) for each in inner)

    if start % width:
        yield from part_of(first - 1)
    if first < end:
        yield (rows[first:end], *box[1:])
    if stop % width and first <= end:
        yield from part_of(end)


def views_of_span(box: Box, start: int, values: Tensor) -> list[tuple[Box, Tensor]]:
    """`values`, which are those of a flattened box from `start` on, as boxes with a view of each."""
    boxes = list(boxes_of_span(box, start, start + len(values)))
    views = values.split(list(map(size_of, boxes))) if boxes else ()
    return [(each, view.view(shape_of(each))) for each, view in zip(boxes, views, strict=True)]
