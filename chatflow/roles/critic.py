"""The critic role: a language model's trunk with a value head, and the running figures that PPO keeps."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from chatflow.config.schema import ModelConfig
from chatflow.data.batch import Batch
from chatflow.flow.call import log
from chatflow.flow.role import method
from chatflow.flow.trace import MethodSpec
from chatflow.roles.base import NetworkRole


@dataclass(frozen=True)
class _Moments:
    """Of every number so far. Before the first, they leave a value as it is."""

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
    _carried = (*NetworkRole._carried, "_returns")

    def setup(self) -> None:
        super().setup()
        self._returns = _Moments()
        self._kl_factor = 1.0

    def _load(self, path: str, **options: Any) -> Any:
        from chatflow.models.scoring import ValueModel  # seconds, which the driver need not spend

        return ValueModel.load(path, **options)

    @method
    def values(self, seqs: Batch) -> list[Tensor]:
        """For each trained token, the value of the state before it, in the units of the reward."""
        values = [self._returns.mean + self._returns.deviation * row for row in self._per_token(seqs)]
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

    @method(writes=True, scope="batch")
    def adapt_kl(
        self, logprobs: list[Tensor], ref: list[Tensor], *, initial: float, target: float, rate: float = 0.1
    ) -> float:
        """This step's KL coefficient. The next one is steered towards `target` nats a sequence.

        The controller is that of Ziegler et al. 2019: a factor of `1 + rate * clip(kl / target - 1, ±0.2)`.
        """
        coef = initial * self._kl_factor
        log("kl_coef", coef)
        kl = torch.tensor([float((a - b).double().sum()) for a, b in zip(logprobs, ref, strict=True)]).mean()
        if kl.isfinite():
            self._kl_factor *= 1 + rate * min(max(float(kl) / target - 1, -0.2), 0.2)
        return coef

    def state_dict(self) -> Iterator[tuple[str, Any]]:
        yield "returns", asdict(self._returns)
        yield "kl_factor", self._kl_factor
        yield from super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._returns, self._kl_factor = _Moments(**state["returns"]), state["kl_factor"]

    @classmethod
    def _plan(cls, spec: MethodSpec, name: str, arguments: Mapping[str, Any], config: ModelConfig) -> MethodSpec:
        if spec.writes and config.optimizer is None:
            raise ValueError("this model is frozen; give it an optimizer in the config, as in {lr: 1e-5}")
        for key in ("initial", "target") if name == "adapt_kl" else ():
            if isinstance(value := arguments[key], int | float) and value <= 0:
                raise ValueError(f"{key} is {value}, and the coefficient could never adapt; make it above 0")
        return super()._plan(spec, name, arguments, config)
