"""The optimizer step, top to bottom: each micro-batch's forward pass, loss and backward pass, and then the update."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.models.memory import blame, blaming, is_from_library, is_out_of_memory
from chatflow.records.shortage import OWN_STATE, Shortage
from chatflow.training.backend import Action, Passes, TrainingPasses, Update

AtFault = Callable[[Sequence[int]], Shortage]
"""Describes the micro-batches with these indices, which were under way when memory ran out."""


class MicroBatch(Protocol):
    """The rows of one forward pass, with their loss. The roles' is `roles.trainer.RowMicroBatch`."""

    @property
    def arguments(self) -> Sequence[Any]:
        """What the network is called with."""

    def loss(self, output: Any) -> Tensor:
        """Its share of the whole update's loss, as a scalar."""


class _InFlight(NamedTuple):
    """A micro-batch between its forward and its backward pass."""

    dummy: bool
    received: Any  # the states from the stage before, which collect the gradient to send back
    result: Tensor  # the loss on the last stage, and else the states for the next


def optimizer_step(
    backend: TrainingPasses,
    batches: Sequence[MicroBatch],
    dummy: MicroBatch,
    lr: float,
    at_fault: AtFault = lambda _: OWN_STATE,
) -> Update:
    """One update, on the sum of the losses of every replica's `batches`. All ranks call it together.

    A rank with fewer than another makes up for them with `dummy`, whose gradient is discarded. If no rank has any,
    nothing changes.
    """
    padded: list[MicroBatch] = [*batches, *[dummy] * backend.dummies_for_update(len(batches))]
    if not padded:
        return Update(0.0, skipped=False)
    stage, upcoming, in_flight = backend.pipeline_stage, enumerate(padded), deque[_InFlight]()
    begun = ended = 0
    with blaming(lambda: at_fault(range(ended, min(begun, len(batches))))), backend.accumulating(len(padded)):
        for action in backend.schedule(len(padded)):
            match action:
                case Action.FORWARD:
                    index, batch = next(upcoming)
                    begun += 1
                    show_progress()
                    result = backend.forward(*batch.arguments)
                    if stage.last:
                        result = batch.loss(result)
                    in_flight.append(_InFlight(index >= len(batches), stage.received, result))
                case Action.SEND_FORWARD:
                    stage.send_forward(in_flight[-1].result)
                case Action.RECEIVE_BACKWARD:
                    gradient = stage.receive_gradient(in_flight[0].result)
                case Action.BACKWARD:
                    is_dummy, received, result = in_flight.popleft()
                    # Before the last stage, this is the scalar whose gradient at the states is `gradient`.
                    backend.backward(result if stage.last else (result * gradient).sum(), dummy=is_dummy)
                    ended += 1
                case Action.SEND_BACKWARD:
                    stage.send_backward(received)
    stage.received = None
    try:
        return backend.step(lr)
    except Exception as error:
        if is_out_of_memory(error) and not is_from_library(error):
            blame(error, OWN_STATE)  # the activations are gone by now
        raise


@torch.no_grad()
def forward_only(
    backend: Passes, arguments: Sequence[Sequence[Any]], dummy: Sequence[Any], at_fault: AtFault = lambda _: OWN_STATE
) -> list[Any]:
    """The network's output for each micro-batch's `arguments`. A pipeline's stage before the last has none."""
    stage, outputs, under_way = backend.pipeline_stage, [], list[int]()
    with blaming(lambda: at_fault(under_way)):
        backend.onload()
        for index, each in enumerate([*arguments, *[dummy] * backend.dummies_for_inference(len(arguments))]):
            under_way = [index] if index < len(arguments) else []
            show_progress()
            output = backend.forward(*each)
            if stage.last:
                outputs.append(output)
            else:
                stage.send_forward(output)
    return outputs[: len(arguments)]
