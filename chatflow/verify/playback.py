"""A network that plays recorded outputs back, so that a role and its loss are checked apart from the model.

Given the same outputs, a loss makes the same choices, such as which tokens to clip. Rounding in the model then
cannot turn into a large difference in the gradient.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chatflow.models.rows import TokenRow
from chatflow.parallel.mesh import Axis, Mesh
from chatflow.parallel.pipeline import Stage
from chatflow.records.errors import RunFailed
from chatflow.roles.loaded_model import LoadedModel
from chatflow.training.backend import Action, Update
from chatflow.verify.networks import NetworkKind
from chatflow.verify.observer import Observation, ObservedUpdate, RowOutput, row_key


class OutputGradients(NamedTuple):
    """The recorded outputs that one update's loss was given, and its gradient at each."""

    outputs: list[RowOutput]
    gradients: list[Tensor]


@dataclass(frozen=True)
class LossGradient:
    """The gradient of one update's loss at each row's recorded output."""

    outputs: list[RowOutput]
    apart: list[Tensor]  # with micro-batches as small as the loss's scope allows
    together: list[Tensor]  # with all rows in one micro-batch


class Playback:
    """The `TrainingPasses` of a built-in role on the reference. It holds no weights, and notes the loss's gradient."""

    pipeline_stage = Stage(Axis())
    can_repeat_inference = can_repeat_update = False

    def __init__(self, kind: NetworkKind, device: torch.device) -> None:
        self._kind, self._device = kind, device
        self.rewind([])

    def as_model(self, mesh: Mesh, dtype: torch.dtype, micro_batch_tokens: int) -> LoadedModel:
        """A model that can only make passes. The reference never has it load, save or sample."""
        network: Any = SimpleNamespace(packed=False, routers=None)
        backend: Any = self
        model = LoadedModel(network, backend, backend, mesh, dtype, micro_batch_tokens)
        model.splits_episodes = False  # so that a run which splits them is compared with one that does not
        return model

    def rewind(self, observations: Sequence[Observation]) -> None:
        """Prepares to play one call back, from what each rank observed in it."""
        self._inferred = _Outputs((each for seen in observations for each in seen.outputs), self._device)
        self._playing = self._inferred
        self._recorded: Iterator[tuple[ObservedUpdate, ...]] = zip(
            *(seen.updates for seen in observations), strict=True
        )
        self.updates: list[OutputGradients] = []

    def onload(self) -> None:
        pass

    def forward(self, rows: Sequence[TokenRow], *_options: Any) -> Tensor:
        return self._kind.join([self._playing.of(row) for row in rows])

    def dummies_for_inference(self, micro_batches: int) -> int:
        return 0

    def dummies_for_update(self, micro_batches: int) -> int:
        return 0

    def schedule(self, micro_batches: int) -> list[Action]:
        return [Action.FORWARD, Action.BACKWARD] * micro_batches

    @contextmanager
    def accumulating(self, micro_batches: int) -> Iterator[None]:
        if (ranks := next(self._recorded, None)) is None:
            raise RunFailed("the run made fewer updates than one rank does")
        self._result = ranks[0].result
        self._playing = _Outputs((each for update in ranks for each in update.outputs), self._device)
        yield

    def backward(self, loss: Tensor, *, dummy: bool) -> None:
        loss.backward()

    def step(self, lr: float) -> Update:
        taken, self._playing = self._playing.taken, self._inferred
        outputs = [RowOutput(row, output.detach().cpu()) for row, output in taken.items()]
        gradients = [(torch.zeros_like(each) if each.grad is None else each.grad).cpu() for each in taken.values()]
        self.updates.append(OutputGradients(outputs, gradients))
        return self._result


def loss_gradient(apart: OutputGradients, together: OutputGradients) -> LossGradient:
    """Pairs two playbacks of one update, which may have met its rows in different orders."""
    by_row: dict[bytes, deque[Tensor]] = defaultdict(deque)
    for each, gradient in zip(*together, strict=True):
        by_row[row_key(each.row)].append(gradient)
    paired = [by_row[row_key(each.row)].popleft() for each in apart.outputs]
    return LossGradient(apart.outputs, apart.gradients, paired)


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
