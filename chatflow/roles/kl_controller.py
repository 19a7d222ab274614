"""The adaptive KL controller of Ziegler et al. 2019."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from chatflow.flow.call import log


@dataclass
class KLController:
    """The state of an adaptive KL coefficient, which each step scales by `1 + rate * clip(kl / target - 1, ±0.2)`."""

    factor: float = 1.0
    """What the initial coefficient has been multiplied by so far."""

    def step(
        self, logprobs: Sequence[Tensor], ref: Sequence[Tensor], initial: float, target: float, rate: float
    ) -> float:
        """This step's coefficient. The step's KL changes only the next one."""
        coef = initial * self.factor
        log("kl_coef", coef)
        kl = torch.tensor([float((a - b).double().sum()) for a, b in zip(logprobs, ref, strict=True)]).mean()
        if kl.isfinite():
            self.factor *= 1 + rate * min(max(float(kl) / target - 1, -0.2), 0.2)
        return coef
