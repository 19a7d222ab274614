"""The call that a worker is running, as the code inside it sees it."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from chatflow.flow.placeholder import FlowError
from chatflow.flow.trace import active_trace
from chatflow.records.header import MetricSum, RowId, add_metric_sums
from chatflow.records.shortage import Shortage

MAX_REASON_CHARACTERS = 1000


@dataclass(frozen=True)
class Call:
    """The task that a rank is running, as the role, op or loss inside it sees it. It collects what they log."""

    name: str
    step: int
    evaluating: bool = False
    mini_batches: tuple[tuple[RowId, ...], ...] = ()  # this rank's rows in each mini-batch
    columns: frozenset[str] = frozenset()  # the keyword arguments that have a value for each row
    progress: Callable[[], None] = lambda: None
    metrics: dict[str, MetricSum] = field(default_factory=dict)
    unscored_causes: list[str] = field(default_factory=list)  # why rows have no reward
    is_evaluated: bool = False  # whether `eval.temperature` applies
    lower_budget: Callable[[Shortage], bool] = lambda _: False  # lowers this rank's budget, and says whether it could
    stop_reasons: list[str] | None = None  # those given to `stop`. None where that has no effect


_running: ContextVar[Call] = ContextVar("chatflow_call")


@contextmanager
def running(call: Call) -> Iterator[None]:
    token = _running.set(call)
    try:
        yield
    finally:
        _running.reset(token)


def current_call() -> Call:
    return _running.get()


def running_call() -> Call | None:
    """The current call, or None outside a run."""
    return _running.get(None)


def show_progress() -> None:
    """Says that the running call is not hung. Outside a run it does nothing."""
    if call := running_call():
        call.progress()


def add_metrics(metrics: Mapping[str, MetricSum]) -> None:
    """Adds what was logged in another process to the running call's metrics. Outside a run it does nothing."""
    if call := running_call():
        add_metric_sums(call.metrics, metrics.items())


def stop(reason: str) -> None:
    """Ends the run after the current step, as done: that step is evaluated, saved and exported.

    Call it in an op, a loss, a role's method or a reward function. It returns, and the step goes on to its end.
    Outside a run it does nothing.

        @cf.op(scope="batch")
        def stop_when_solved(reward):
            if reward.mean() > 0.95:
                cf.stop("the task is solved")
    """
    if active_trace():
        raise FlowError("cf.stop belongs in an op, a loss or a role's method: a flow runs once, before any data")
    if (call := running_call()) is None:
        return
    if call.stop_reasons is None:
        logging.getLogger("chatflow").warning(
            "cf.stop has no effect in an environment, in a reward function on held-out rows, in on_step, or in a role "
            "outside the methods that the flow calls; call it in an op. Its reason was: %s",
            reason,
        )
    elif not call.stop_reasons:
        call.stop_reasons.append(f"{reason}"[:MAX_REASON_CHARACTERS] or "cf.stop was called")


def log(name: str, value: Any, *, reduce: Literal["mean", "sum"] = "mean") -> None:
    """Adds a number, or a list or tensor of them, to this step's metrics. NaN and None are left out.

    Call it in an op, a loss or a role's method. The metric is `MODEL/name` or `OP/name`, reduced over
    all values from all ranks. Outside a run it does nothing.
    """
    call = running_call()
    if active_trace():
        raise FlowError("cf.log belongs in an op, a loss or a role's method: a flow runs once, before any data")
    if call is None:
        return
    if reduce not in ("mean", "sum"):
        _warn_of_reduce(f"{name}", repr(reduce))
        reduce = "mean"
    if isinstance(value, list | tuple) and any(getattr(each, "ndim", 0) for each in value):
        for each in value:
            log(name, each, reduce=reduce)
        return
    if hasattr(value, "nansum"):
        value = value.detach().double()
        metric_sum = MetricSum(float(value.nansum()), int((~value.isnan()).sum()), reduce)
    else:
        value = value.tolist() if hasattr(value, "tolist") else value
        given = value if isinstance(value, list | tuple) else [value]
        numbers = [float(each) for each in given if each is not None and not math.isnan(each)]
        metric_sum = MetricSum(sum(numbers), len(numbers), reduce)
    # The name becomes plain text, since the driver may not know a subclass of the user's.
    add_metric_sums(call.metrics, [(f"{name}", metric_sum)])


@cache  # once in a process
def _warn_of_reduce(name: str, reduce: str) -> None:
    logging.getLogger("chatflow").warning(
        'cf.log: the metric "%s" has reduce=%s, and is logged as a mean; write "mean" or "sum"', name, reduce
    )
