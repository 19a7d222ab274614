"""A network that plays recorded outputs back, so that a role and its loss are checked apart from the model.

Given the same outputs, a loss makes the same choices, such as which tokens to clip. Rounding in the model then
cannot turn into a large difference in the gradient.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from chatflow.models.rows import TokenRow
from chatflow.parallel.mesh import Axis
from chatflow.parallel.pipeline import Stage
from chatflow.records.errors import RunFailed
from chatflow.training.deepspeed.backend import Forward, Update
from chatflow.verify.networks import NetworkKind
from chatflow.verify.observer import Observation, ObservedUpdate, RowOutput, row_key

Batches = Sequence[Sequence[int]]
Run = Callable[[Forward, Sequence[int]], Tensor]


@dataclass(frozen=True)
class LossGradient:
    """The gradient of one update's loss at each row's recorded output."""

    outputs: list[RowOutput]
    apart: list[Tensor]  # with micro-batches as small as the loss's scope allows
    together: list[Tensor]  # with all rows in one micro-batch


class Playback:
    """What a built-in role takes for its network and its training engine."""

    packed = False
    stage = Stage(Axis())

    def __init__(self, kind: NetworkKind, device: torch.device) -> None:
        self._kind, self._device = kind, device
        self.rewind([])

    def rewind(self, observations: Sequence[Observation]) -> None:
        """Begins a call of which the ranks observed this."""
        self._inferred = _Outputs((each for seen in observations for each in seen.outputs), self._device)
        self._updates: Iterator[tuple[ObservedUpdate, ...]] = zip(*(seen.updates for seen in observations), strict=True)
        self.gradients: list[LossGradient] = []

    def infer(self, batches: Batches, run: Run, _filler: Any) -> list[Tensor]:
        with torch.no_grad():
            return [run(self._forward(self._inferred), batch) for batch in batches]

    def update(self, batches: Batches, loss: Run, _filler: Any, _lr: float) -> Update:
        if (ranks := next(self._updates, None)) is None:
            raise RunFailed("the run made fewer updates than one rank does")
        outputs = _Outputs((each for update in ranks for each in update.outputs), self._device)

        def gradient(micro_batches: Batches) -> list[Tensor]:
            total = torch.stack([loss(self._forward(outputs), batch) for batch in micro_batches]).sum()
            found = torch.autograd.grad(total, list(outputs.taken.values()), materialize_grads=True)
            return [each.cpu() for each in found]

        apart, together = gradient(batches), gradient([[row for batch in batches for row in batch]])
        used = [RowOutput(row, output.detach().cpu()) for row, output in outputs.taken.items()]
        self.gradients.append(LossGradient(used, apart, together))
        return ranks[0].result

    def _forward(self, outputs: "_Outputs") -> Forward:
        return lambda rows, *_: self._kind.join([outputs.of(row) for row in rows])


class _Outputs:
    """Recorded outputs, found by their rows' tokens. Equal rows take theirs in the order of the recording."""

    def __init__(self, recorded: Iterable[RowOutput], device: torch.device) -> None:
        self._waiting: dict[bytes, deque[Tensor]] = defaultdict(deque)
        self.taken: dict[TokenRow, Tensor] = {}
        for row, output in recorded:
            self._waiting[row_key(row)].append(output.to(device, copy=True).requires_grad_())

    def of(self, row: TokenRow) -> Tensor:
        if row not in self.taken:
            if not (waiting := self._waiting[row_key(row)]):
                raise RunFailed("the run never gave its model one of the rows")
            self.taken[row] = waiting.popleft()
        return self.taken[row]
