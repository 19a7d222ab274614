"""Context parallelism: each rank runs the layers on its share of a micro-batch's tokens.

Every rank computes the whole loss from the joined outputs, and its backward pass covers its own tokens. A weight's
gradient is then the sum of the ranks' gradients.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from chatflow.parallel.all_to_all import all_to_all
from chatflow.parallel.mesh import Axis


class TokenShare:
    """This rank's tokens of one packed micro-batch. Of `cp` ranks, each has every `cp`-th token.

    Taking turns gives every rank an equal part of the scored tokens too, wherever in the rows those are.
    """

    def __init__(self, tokens: int, axis: Axis, device: torch.device) -> None:
        self.axis, self._tokens, self._device = axis, tokens, device
        self._counts = [len(range(index, tokens, axis.size)) for index in range(axis.size)]
        self.count = self._counts[axis.index]
        """How many tokens are this rank's. It is 0 only if there are fewer tokens than ranks."""

    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        """This rank's part of what each token has. A rank without tokens runs the first, and nothing reads it."""
        return np.ascontiguousarray(values[self.axis.index :: self.axis.size]) if self.count else values[:1]

    def own_places(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where among this rank's tokens those of `places` are that it has."""
        return np.asarray(places[places % self.axis.size == self.axis.index] // self.axis.size)

    def collect(self, parts: Sequence[Tensor], columns: int) -> Tensor:
        """Sends each rank its one of `parts`, each [own tokens, any columns], and returns [all tokens, `columns`]."""
        sent = [self.count * part.shape[1] for part in parts]
        flat = torch.cat([part[: self.count].flatten() for part in parts])
        received = all_to_all(flat, sent, [count * columns for count in self._counts], self.axis)
        return received.view(self._tokens, columns).index_select(0, self._by_rank.argsort())

    def spread(self, whole: Tensor, columns: Sequence[int]) -> Tensor:
        """From each rank's [all tokens, its one of `columns`], this rank's tokens with all their columns."""
        flat, sizes = whole.index_select(0, self._by_rank).flatten(), [self.count * each for each in columns]
        received = all_to_all(flat, [count * whole.shape[1] for count in self._counts], sizes, self.axis)
        parts = [part.view(self.count, each) for part, each in zip(received.split(sizes), columns, strict=True)]
        own = torch.cat(parts, 1)
        return own if self.count else functional.pad(own, (0, 0, 0, 1))

    @cached_property
    def _by_rank(self) -> Tensor:
        """The tokens' places, those of one rank after those of another."""
        ranks = range(self.axis.size)
        places = np.concatenate([np.arange(i, self._tokens, len(ranks)) for i in ranks])
        return torch.from_numpy(places).to(self._device)


def own_place(places: NDArray[np.int64], axis: Axis) -> NDArray[np.int64]:
    """Where among this rank's tokens each of the packing's `places` is, or -1 if another rank has it."""
    return np.where(places % axis.size == axis.index, places // axis.size, -1)


class ReadShare:
    """Which of the states that a head reads are on this rank. Without context parallelism all are."""

    def __init__(self, axis: Axis | None = None, places: NDArray[np.int64] | None = None) -> None:
        """`places` has each state's place in the packing."""
        self._axis = axis or Axis()
        self._is_own = None if places is None else places % self._axis.size == self._axis.index

    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        """This rank's part of what each state has."""
        return values if self._is_own is None else values[self._is_own]

    def joined(self, outputs: Tensor, dimension: int = 0) -> Tensor:
        """The head's outputs for all states, from this rank's. The gradient goes to this rank's alone. A collective."""
        if self._is_own is None:
            return outputs
        shape = list(outputs.shape)
        shape[dimension] = len(self._is_own)
        own = torch.from_numpy(np.flatnonzero(self._is_own)).to(outputs.device)
        whole = outputs.new_zeros(shape).index_copy(dimension, own, outputs)
        self._axis.all_reduce(whole.detach())
        return whole
