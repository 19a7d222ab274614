"""Turns what a step's tasks reported into its row of metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from chatflow.flow.graph import EVAL
from chatflow.records.events import TaskEvent
from chatflow.records.header import MetricSum

Metrics = dict[str, float | None]
SAMPLES = "samples:"  # starts the name of a node that logs a sampler's reward and KL


def metrics_row(
    step: int, seconds: float, metric_sums: Mapping[str, Mapping[str, MetricSum]], events: Sequence[TaskEvent]
) -> Metrics:
    """`metric_sums` are by node, in the order of the flow."""
    row: Metrics = {"step": step}
    if step:
        row |= dict.fromkeys(["reward", "kl", "logprob_gap", "completion_tokens"]) | {"step_seconds": seconds}
    headed: set[str] = set()
    for node, metrics in metric_sums.items():
        phase = EVAL if node.startswith(EVAL) else ""
        call, _, repeat = node.removeprefix(phase).partition("#")
        owner = call.removeprefix(SAMPLES).partition(".")[0]
        is_headline = call.startswith(SAMPLES) and phase not in headed
        if is_headline:
            headed.add(phase)
        for name, metric_sum in metrics.items():
            value = metric_sum.value if math.isfinite(metric_sum.value) else None
            if metric_sum.reduce == "sum" and value is not None and value.is_integer():
                value = int(value)
            key = f"{phase}{name}" if is_headline else f"{phase}{owner}/{name}" + (f"#{repeat}" if repeat else "")
            row[key] = value
            if name == "logprob_gap" and not phase and row["logprob_gap"] is None:
                row["logprob_gap"] = value
    times: dict[str, float] = defaultdict(float)
    for event in events:
        times["time/eval" if event.name.startswith(EVAL) else f"time/{event.name}"] += event.end - event.start
    return row | times
