"""Shows a plan: as JSON's values, or as a table and a picture of the timeline."""

import string
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from chatflow.cli.check import describe_layout, describe_memory, memory_rows
from chatflow.cli.display import table_lines
from chatflow.config.degrees import DEGREES
from chatflow.flow.graph import MethodKind
from chatflow.planner.display import device_range, gigabytes
from chatflow.planner.planning import PlanResult, Prediction
from chatflow.planner.workload import completion_limit

_COLUMNS = 72  # the width of the timeline, in characters


def summarise(outcome: PlanResult, calibration: Mapping[str, float] | None, warnings: Sequence[str]) -> dict[str, Any]:
    best, cluster = outcome.best, outcome.best.estimator.cluster
    return {
        "step_seconds": best.step_seconds,
        "baseline_step_seconds": outcome.baseline_seconds,
        "peak_device_bytes": round(max((load.peak for load in best.loads), default=0)),
        "fits": best.lacks is None,
        "cluster": {"device": cluster.device, "nodes": cluster.nodes, "devices_per_node": cluster.per_node},
        "calls": _calls(best),
        "memory": memory_rows(best.loads, best.at.devices),
        "search": {"tried": outcome.tried, "exhaustive": outcome.exhaustive, "timed_out": outcome.timed_out},
        "calibration": calibration,
        "warnings": [*warnings, *([f"this placement would not fit: {best.lacks}"] if best.lacks else [])],
    }


def _calls(best: Prediction) -> list[dict[str, Any]]:
    """`bytes` is what the call's worker group has on a device while it runs."""
    estimator, (allocations, budgets, devices) = best.estimator, best.at
    routed, durations, calls = estimator.routed(allocations), estimator.durations(allocations, budgets), []
    speedups = estimator.speedups(allocations, durations)
    for name, sizes in routed.tasks.items():
        node = routed.graph.nodes[name]
        seconds = sum(count * durations[name, size] for size, count in sizes.items()) / speedups.get(name, 1.0)
        call = {"name": name, "seconds": seconds, "modelled": estimator.is_costed(node), "devices": None}
        if node.model and (allocation := allocations.get(group_id := node.group)):
            own, network = budgets[group_id.model], estimator.network(group_id, allocation)
            size = estimator.held(group_id, allocation) + estimator.call_bytes(routed, name, network, own)
            call |= {"devices": device_range(devices, *allocation[:2]), "bytes": round(size), "dp": allocation.replicas}
            call |= {key: getattr(allocation, key) for key in (*DEGREES, "zero", "offload")}
        calls.append(call)
    return calls


def describe(summary: dict[str, Any], best: Prediction) -> str:
    calls = summary["calls"]
    marks = {call["name"]: letter for call, letter in zip(calls, cycle(string.ascii_letters))}
    lines = [
        "Simulated on {nodes} node(s) of {devices_per_node} {device} device(s)".format(**summary["cluster"]),
        *_call_table(calls, marks),
        *_budgets(best),
        "Memory of each device",
        *describe_memory(summary["memory"]),
        *_timeline(best, marks),
        *_step_time(summary),
        *_caveats(summary["calibration"], best),
    ]
    return "\n".join(lines)


def _call_table(calls: Sequence[Mapping[str, Any]], marks: Mapping[str, str]) -> list[str]:
    table = [("", "call", "devices", "layout", "seconds", "memory")]
    for call in calls:
        layout = [f"dp {call['dp']}", *describe_layout(call)] if call["devices"] else []
        if call.get("offload"):
            layout.append("offload")
        size = gigabytes(call["bytes"]) if call.get("bytes") else ""
        cells = call["name"], call["devices"] or "none", ", ".join(layout), f"{call['seconds']:.2f}", size
        table.append((marks[call["name"]], *cells))
    return [f"  {line}" for line in table_lines(table, align="<<<<>>")]


def _budgets(best: Prediction) -> list[str]:
    routed, lines = best.estimator.routed(best.at.allocations), ["Budgets"]
    for name in best.estimator.workload.model_info:
        if not (methods := routed.method_kinds(name)):
            continue
        tokens, cached, recomputes = best.at.budgets[name]
        parts = [f"micro_batch_tokens {tokens}"]
        if MethodKind.GENERATE in methods:
            parts.append(f"kv_cache_tokens {cached}")
        if recomputes and MethodKind.TRAIN in methods:
            parts.append("activation_checkpointing")
        lines.append(f"  {name}: {', '.join(parts)}")
    return lines


def _step_time(summary: Mapping[str, Any]) -> list[str]:
    seconds, baseline, search = summary["step_seconds"], summary["baseline_step_seconds"], summary["search"]
    if not baseline:
        gain = "none that fits"
    elif abs(baseline / seconds - 1) < 0.005:
        gain = "just as fast"
    else:
        gain = f"{baseline:.3g} s, so this one is {baseline / seconds:.2f} times as fast"
    if search["exhaustive"]:
        extent = "all there are"
    else:
        extent = "until --seconds ran out" if search["timed_out"] else "by annealing"
    return [
        f"A step takes {seconds:.3g} s.",
        f"  The best all-colocated placement: {gain}.",
        f"  Tried {search['tried']:,} placements, {extent}.",
    ]


def _caveats(calibration: Mapping[str, float] | None, best: Prediction) -> list[str]:
    """Says how far to trust the prediction: by its error on the calibrating run, or else by what it assumes."""
    lines = []
    if calibration:
        measured = calibration["measured_step_seconds"]
        before, after = (calibration[f"{name}_step_seconds"] / measured - 1 for name in ("uncalibrated", "calibrated"))
        lines.append(
            f"  The calibrating run took {measured:.3g} s a step. The planner's error on it was {before:+.0%}, "
            f"and is {after:+.0%} once fitted to it."
        )
    else:
        for name, node in best.estimator.routed(best.at.allocations).graph.nodes.items():
            if node.method_kind is MethodKind.GENERATE:
                lines.append(f"  Assumed: every completion of {name} has {completion_limit(best.config, node)} tokens.")
        lines.append("  Assumed: ops, reward functions and your own roles cost next to nothing. --calibrate measures.")
    if best.estimator.cluster.on_gpu:
        lines.append("  The model of GPUs has not been checked against a run on any.")
    return lines


def _timeline(best: Prediction, marks: Mapping[str, str]) -> list[str]:
    """The last two simulated steps. A column shows the task that runs at its middle."""
    devices, end = best.at.devices, max(event.end for event in best.events)
    span = min(2 * best.step_seconds, end)
    lanes = {device_range(devices, load.start, load.stop): str(devices[load.start]) for load in best.loads}
    lanes |= {
        name: name for name in sorted({d for event in best.events for d in event.devices} - set(map(str, devices)))
    }
    lines = [f"Two steps ({span:.3g} s; . is idle, ~ is an offload or onload)"]
    for label, device in lanes.items():
        events = [event for event in best.events if device in event.devices]
        moments = (end - span + span * (column + 0.5) / _COLUMNS for column in range(_COLUMNS))
        cells = (next((marks.get(e.name, "~") for e in events if e.start <= at < e.end), ".") for at in moments)
        lines.append(f"  {label:<{max(map(len, lanes))}}  {''.join(cells)}")
    return lines
