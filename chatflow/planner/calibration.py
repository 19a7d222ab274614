"""Reads what a finished run measured, and compares it with the planner's estimates for that run."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from chatflow.planner.allocations import Allocations, Budgets
from chatflow.planner.estimator import Estimator
from chatflow.records.errors import Refused
from chatflow.records.events import TaskKind
from chatflow.records.run_files import SAMPLES, TASKS
from chatflow.report.logs import recent_tasks, tasks_log
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import files_by_step, stream_samples, suffix_of

_SAMPLED_STEPS = 4
_BESIDE_STEPS = TaskKind.RESTORE, TaskKind.SAVE, TaskKind.EXPORT


@dataclass(frozen=True)
class Measured:
    """What a run measured in its steps after the first, which warms up."""

    step_seconds: float
    busy: Mapping[str, float]  # seconds a step, by node
    devices: frozenset[str]
    completions: Mapping[str, list[int]]  # lengths, by sampler. The flow's first has the name ""


def measure_run(folder: Folder) -> Measured:
    if not folder.exists(TASKS):
        raise Refused(f"--calibrate: {folder} has no {TASKS}; name the output_dir of a run")
    events = recent_tasks(tasks_log(folder))
    # Saving, exporting and evaluation are no part of a step.
    work = [event for event in events if not event.evaluating and event.kind not in _BESIDE_STEPS]
    ends: dict[int, float] = {}
    busy: dict[str, float] = defaultdict(float)
    for event in work:
        ends[event.step] = max(ends.get(event.step, event.end), event.end)
    steps = [step for step in sorted(ends) if step - 1 in ends]
    if not steps:
        raise Refused(f"--calibrate: the run in {folder} has fewer than two steps; name one that has more")
    for event in work:
        busy[event.name] += event.busy / len(steps) if event.step in steps else 0
    completions: dict[str, list[int]] = defaultdict(list)
    files = files_by_step(folder / SAMPLES)
    for step in [step for step in files if steps[0] <= step <= steps[-1]][-_SAMPLED_STEPS:]:
        for name in files[step]:
            samples = stream_samples(folder / SAMPLES, name)
            completions[suffix_of(name).removeprefix("-")] += [max(_length(rows), 1) for rows, _ in samples]
    seconds = statistics.median(ends[step] - ends[step - 1] for step in steps)
    devices = frozenset(device for event in work if event.on_device for device in event.devices)
    return Measured(seconds, busy, devices, {name: lengths for name, lengths in completions.items() if lengths})


def _length(rows: list[dict[str, Any]]) -> int:
    """The tokens after a sample's prompt. Further branches add those that were sampled in them."""
    return len(rows[0].get("completion_ids") or ()) + sum(sum(row.get("completion_mask") or ()) for row in rows[1:])


def scales(
    estimator: Estimator, allocations: Allocations, budgets: Mapping[str, Budgets], measured: Measured
) -> dict[str, float]:
    """Each node's measured over its estimated seconds, at the run's own placement."""
    routed, found = estimator.routed(allocations), {}
    speedups = estimator.speedups(allocations, estimator.durations(allocations, budgets))
    for name, sizes in routed.tasks.items():
        node = routed.graph.nodes[name]
        estimated = sum(count * estimator.busy(node, allocations, budgets, size) for size, count in sizes.items())
        if estimated and measured.busy.get(name):
            found[name] = measured.busy[name] * speedups.get(name, 1.0) / estimated
    return found
