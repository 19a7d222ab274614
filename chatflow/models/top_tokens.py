"""The likeliest tokens at each position, found a block of the vocabulary at a time."""

import math

import torch
from torch import Tensor

from chatflow.parallel.mesh import Axis


class TopTokens:
    """The `k` largest logits that each position has had so far, in descending order, with their ids."""

    def __init__(self, k: int, positions: int, first_id: int, device: torch.device) -> None:
        """This rank's share of the vocabulary begins at `first_id`."""
        self._k, self._first_id = k, first_id
        self._logits = torch.full((positions, k), -math.inf, device=device)
        self._ids = torch.zeros(positions, k, dtype=torch.int64, device=device)

    def add(self, logits: Tensor, start: int) -> None:
        """`logits` are [positions, width], for the block that begins at `start` within this rank's share."""
        best, columns = logits.topk(min(self._k, logits.shape[1]), sorted=False)
        self._keep(torch.cat([self._logits, best], 1), torch.cat([self._ids, columns + self._first_id + start], 1))

    def result(self, lse: Tensor, axis: Axis) -> Tensor:
        """[2k, positions]: the log-probs, and then the ids, over the shares of the vocabulary of all ranks of `axis`.

        `lse` is the log-sum-exp of each position's logits. Float32 holds ids of up to 2**24 exactly.
        """
        if axis.size > 1:
            self._keep(*(torch.cat(list(axis.gather(each)), 1) for each in (self._logits, self._ids)))
        return torch.cat([self._logits - lse, self._ids.float()], 1).T

    def _keep(self, logits: Tensor, ids: Tensor) -> None:
        self._logits, columns = logits.topk(self._k)
        self._ids = ids.gather(1, columns)
