"""Hands out the stand-ins (`ShardedTensor`) of a save, and checks that a role's code treats them alike on all ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from torch import Tensor

from chatflow.storage.pieces import Distribution, ShardedTensor

_current: ContextVar["StandIns | None"] = ContextVar("chatflow_stand_ins", default=None)


class RanksDiffer(BaseException):
    """The ranks read or return different stand-ins. It is no `Exception`, so that a role's code does not catch it."""


class StandIns:
    """One rank's account of the stand-ins of one save.

    Only rank 0's state counts, so a role may treat it otherwise there. The pieces would then not add up to whole
    tensors, or a gather would wait for ever. In both cases every rank raises `RanksDiffer` instead.
    """

    def __init__(self, is_unanimous: Callable[[str], bool]) -> None:
        """`is_unanimous` is a collective, which says whether all ranks have passed the same text."""
        self._is_unanimous = is_unanimous
        self._count = 0
        self._stored: list[tuple[str, int]] = []  # each key that holds a stand-in, and that one's number

    @contextmanager
    def lent(self, distribution: Distribution) -> Iterator[ShardedTensor]:
        """A stand-in to yield. If the role keeps it beyond that, its pieces are copied, since the model may change."""
        self._count = number = self._count + 1
        stored_before = len(self._stored)

        def gather() -> Tensor:
            if current_stand_ins() is self:
                self._require_agreement(f"gather {number}")
            return distribution.gather()

        yield (tensor := ShardedTensor(replace(distribution, gather=gather, number=number)))
        if tensor.gathered is None and all(each != number for _, each in self._stored[stored_before:]):
            copies = [(box, values.to("cpu", copy=True)) for box, values in distribution.own()]
            tensor.distribution = replace(tensor.distribution, own=lambda: copies, is_copy=True)

    def checked(self, items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Passes a role's flat state on. At its end, all ranks must have had the same stand-ins under the same keys."""
        for key, value in items:
            if isinstance(value, ShardedTensor) and value.gathered is None:
                self._stored.append((key, value.distribution.number))
            yield key, value
        self._require_agreement(repr(sorted(self._stored, key=repr)))

    def _require_agreement(self, text: str) -> None:
        if not self._is_unanimous(text):
            raise RanksDiffer


@contextmanager
def saving(is_unanimous: Callable[[str], bool]) -> Iterator[StandIns]:
    """Inside, a model's state has a `ShardedTensor` for each whole tensor."""
    token = _current.set(stand_ins := StandIns(is_unanimous))
    try:
        yield stand_ins
    finally:
        _current.reset(token)


def current_stand_ins() -> StandIns | None:
    """None outside a save."""
    return _current.get()
