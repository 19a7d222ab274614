"""The critic role: a language model's trunk with a value head."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from chatflow.data.batch import Batch
from chatflow.flow.call import log
from chatflow.flow.graph import MethodKind
from chatflow.flow.role import method
from chatflow.roles.base import NetworkRole
from chatflow.roles.loaded_model import NetworkLoader
from chatflow.roles.sequences import token_rows


@dataclass(frozen=True)
class _Moments:
    """The running mean and variance of all returns so far. Before the first, they leave a value as it is."""

    count: int = 0
    mean: float = 0.0
    variance: float = 1.0

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.variance, 1e-8))

    def including(self, numbers: Tensor) -> "_Moments":
        if not len(numbers):
            return self
        count = self.count + len(numbers)
        mean = self.mean + float((numbers - self.mean).sum()) / count
        earlier = self.count * (self.variance + (self.mean - mean) ** 2)
        return _Moments(count, mean, (earlier + float((numbers - mean).square().sum())) / count)


class Critic(NetworkRole):
    """A language model's trunk with a value head: `role: critic` in a config."""

    def setup(self) -> None:
        super().setup()
        self._returns = _Moments()

    def _network_loader(self) -> NetworkLoader:
        from chatflow.models.scoring import ValueModel  # seconds, which the driver need not spend

        return ValueModel.load

    @method(kind=MethodKind.VALUES)
    def values(self, seqs: Batch) -> list[Tensor]:
        """For each trained token, the value of the state before it, in the units of the reward."""
        heads = self.model.infer(token_rows(seqs), seqs["length"], lambda output: output)
        values = [self._returns.mean + self._returns.deviation * row for row in heads]
        for row in values:
            log("value", row)
        return values

    @method(writes=True, scope="batch")
    def normalize(self, returns: list[Tensor], values: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Adds `returns` to the running mean and variance, and gives both arguments in the head's units.

        The head then learns standardised returns, and later calls of `values` undo that.
        """
        numbers = torch.cat([torch.zeros(0), *returns]).double()
        before, now = self._returns, self._returns.including(numbers[numbers.isfinite()])
        self._returns = now
        log("return_mean", now.mean)
        log("return_std", now.deviation)
        # By the earlier moments, `values` are again what the head gave, which a clipped loss stays near.
        return (
            [(row - now.mean) / now.deviation for row in returns],
            [(row - before.mean) / before.deviation for row in values],
        )

    def sync_state(self) -> dict[str, Any]:
        return super().sync_state() | {"returns": asdict(self._returns)}

    def load_sync_state(self, state: Mapping[str, Any]) -> None:
        super().load_sync_state(state)
        self._returns = _Moments(**state["returns"])

    def state_dict(self) -> Iterator[tuple[str, Any]]:
        yield "returns", asdict(self._returns)
        yield from super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._returns = _Moments(**state["returns"])
