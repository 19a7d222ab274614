"""Shows a plan: as JSON's values, or as a table and a picture of the timeline."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

from chatflow.cli.check import describe_memory, memory_rows
from chatflow.config.degrees import DEGREES
from chatflow.flow.graph import MethodKind
from chatflow.planner.display import device_range, gigabytes
from chatflow.planner.planning import PlanResult, Prediction
from chatflow.planner.workload import completion_limit

_COLUMNS = 72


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
    calls, search, seconds = summary["calls"], summary["search"], summary["step_seconds"]
    marks = {call["name"]: mark for call, mark in zip(calls, string.ascii_letters * len(calls), strict=False)}
    table = [("", "call", "devices", "layout", "seconds", "memory")]
    for call in calls:
        layout = [f"{key} {call[key]}" for key in ("dp", *DEGREES, "zero") if call.get(key, 0) > (key in DEGREES)]
        layout += ["offload"] * call.get("offload", 0)
        size = gigabytes(call["bytes"]) if call.get("bytes") else ""
        cells = call["name"], call["devices"] or "none", ", ".join(layout), f"{call['seconds']:.2f}", size
        table.append((marks[call["name"]], *cells))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["Simulated on {nodes} node(s) of {devices_per_node} {device} device(s)".format(**summary["cluster"])]
    for row in table:
        aligned = (f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<<>>", widths, strict=True))
        lines.append(f"  {'  '.join(aligned)}".rstrip())
    lines += [*_budgets(best), "Memory of each device", *describe_memory(summary["memory"]), *_timeline(best, marks)]

    baseline = summary["baseline_step_seconds"]
    gain = f"{baseline:.3g} s, so this one is {baseline / seconds:.2f} times as fast" if baseline else "none that fits"
    if baseline and abs(baseline / seconds - 1) < 0.005:
        gain = "just as fast"
    ended = (
        "all there are"
        if search["exhaustive"]
        else "until --seconds ran out"
        if search["timed_out"]
        else "by annealing"
    )
    lines += [f"A step takes {seconds:.3g} s.", f"  The best all-colocated placement: {gain}."]
    lines.append(f"  Tried {search['tried']:,} placements, {ended}.")
    if run := summary["calibration"]:
        measured = run["measured_step_seconds"]
        before, after = (run[f"{name}_step_seconds"] / measured - 1 for name in ("uncalibrated", "calibrated"))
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
    return "\n".join(lines)


def _budgets(best: Prediction) -> list[str]:
    routed, lines = best.estimator.routed(best.at.allocations), ["Budgets"]
    for name in best.estimator.workload.model_info:
        methods = routed.method_kinds(name)
        tokens, cached, recomputes = best.at.budgets[name]
        parts = [f"micro_batch_tokens {tokens}", *[f"kv_cache_tokens {cached}"] * (MethodKind.GENERATE in methods)]
        parts += ["activation_checkpointing"] * (recomputes and MethodKind.TRAIN in methods)
        lines += [f"  {name}: {', '.join(parts)}"] * bool(methods)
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
