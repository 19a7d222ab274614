"""Turns what a step's tasks reported into its row of metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from chatflow.flow.graph import EVAL, Node
from chatflow.records.events import TaskEvent, TaskKind
from chatflow.records.header import MetricSum

Metrics = dict[str, float | None]
LARGE_GAP = 0.05  # of `logprob_gap`, in nats a token. Rounding gives about 1e-6 in float32


def metrics_row(
    step: int, seconds: float, logged: Sequence[tuple[Node, Mapping[str, MetricSum]]], events: Sequence[TaskEvent]
) -> Metrics:
    """`logged` has each node's metrics, in the order of the flow.

    A key is `OWNER/NAME`, with `#2` for a flow's second call of a method. The first sampler's reward and KL are the
    headline, and have no owner.
    """
    row: Metrics = {"step": step}
    if step:
        row |= dict.fromkeys(["reward", "kl", "logprob_gap", "completion_tokens"]) | {"step_seconds": seconds}
    have_headline: set[str] = set()
    for node, metrics in logged:
        phase, repeat = EVAL if node.evaluating else "", f"#{node.repeat}" if node.repeat > 1 else ""
        is_headline = node.task_kind is TaskKind.SAMPLES and phase not in have_headline
        if is_headline:
            have_headline.add(phase)
        for name, metric_sum in metrics.items():
            value = metric_sum.value if math.isfinite(metric_sum.value) else None
            if metric_sum.reduce == "sum" and value is not None and value.is_integer():
                value = int(value)
            row[f"{phase}{name}" if is_headline else f"{phase}{node.owner}/{name}{repeat}"] = value
            if name == "logprob_gap" and not phase and row["logprob_gap"] is None:
                row["logprob_gap"] = value
    times: dict[str, float] = defaultdict(float)
    for event in events:
        times["time/eval" if event.evaluating else f"time/{event.name}"] += event.end - event.start
    return row | times
