"""Carries out DeepSpeed's 1F1B schedule on one stage of a pipeline, for micro-batches of any length."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from chatflow.parallel.pipeline import Stage


def run_passes(
    stage: Stage, count: int, forward: Callable[[int], Tensor], backward: Callable[[int, Tensor], None]
) -> None:
    """Both passes of `count` micro-batches. `forward` gives the loss on the last stage, and else states.

    The schedule pairs each send with its receive, so blocking ones cannot deadlock. A stage keeps the
    activations of at most one micro-batch more than there are stages after it.
    """
    from deepspeed.runtime.pipe import schedule

    upcoming = itertools.count()
    in_flight: deque[tuple[int, Any, Tensor]] = deque()  # index, input, output
    for instruction in itertools.chain(*schedule.TrainSchedule(count, stage.count, stage.index).steps()):
        match instruction:
            case schedule.ForwardPass():  # it receives its own input
                output = forward(index := next(upcoming))
                in_flight.append((index, stage.received, output))
            case schedule.SendActivation():
                stage.send_forward(in_flight[-1][2])
            case schedule.RecvGrad():
                gradient = stage.receive_gradient(in_flight[0][2])
            case schedule.BackwardPass():
                index, received, output = in_flight.popleft()
                # DeepSpeed takes only a scalar, and this one's gradient at `output` is `gradient`.
                backward(index, output if stage.last else (output * gradient).sum())
            case schedule.SendGrad():
                stage.send_backward(received)
    stage.received = None
