"""Builds the report: one HTML page that holds its data, style and script, and may load nothing else."""

import base64
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from statistics import fmean
from string import Template
from typing import Any

from chatflow.records.events import TaskEvent, TaskKind
from chatflow.report.bottlenecks import bottlenecks
from chatflow.report.drawing import svg
from chatflow.report.excerpts import excerpts, spread
from chatflow.report.stored import StoredRun
from chatflow.report.timing import ACTIVITIES, RunTiming, activity, covered, measure
from chatflow.report.warnings import warnings

_CURVES, _POINTS, _SPANS, _LANES = 120, 300, 4000, 32
_SCRIPTS = ("parts.js", "curves.js", "timing.js", "samples.js", "page.js")


def page(runs: Sequence[StoredRun]) -> str:
    def asset(name: str) -> str:
        return files("chatflow.report").joinpath(name).read_text("utf-8")

    data = {
        "activities": ACTIVITIES,
        "differences": _differences(runs),
        "runs": [{"name": name, **_describe(run)} for name, run in zip(_names(runs), runs, strict=True)],
    }
    script = "".join(map(asset, _SCRIPTS))
    return Template(asset("page.html")).substitute(
        style=asset("drawing.css") + asset("page.css"),
        # Without a "<", no text in the data can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def _names(runs: Sequence[StoredRun]) -> list[str]:
    """The shortest end of each run's path that no other run's has."""
    paths = [str(run.folder).partition("?")[0].split("/") for run in runs]

    def name(path: list[str]) -> str:
        unique = (size for size in range(1, len(path)) if [each[-size:] for each in paths].count(path[-size:]) == 1)
        return "/".join(path[-next(unique, 0) :])

    return [name(path) for path in paths]


def _differences(runs: Sequence[StoredRun]) -> dict[str, list[Any]]:
    """Numbers and switches only: a page is passed around, and a text in a config may be a secret."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    table = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        key: [json.dumps(value) if key in run.settings else "" for run, value in zip(runs, values, strict=True)]
        for key, values in table.items()
        if all(value is None or isinstance(value, int | float) for value in values)
        and len({run.settings[key] for run in runs if key in run.settings}) > 1
    }


def _describe(run: StoredRun) -> dict[str, Any]:
    timing = measure(run.tasks)
    # The cap drops the most specific first, such as each node's time.
    keys = sorted(run.metric_names(), key=lambda key: (key.startswith("time/"), key.count("/")))[:_CURVES]
    return {
        "flow": os.path.basename(str(run.settings.get("compute_flow") or "")),
        "step": max((row["step"] or 0 for row in run.metrics), default=0),
        "steps": str(run.settings.get("steps", "?")),
        "finished": run.finished,
        "warnings": [asdict(finding) for finding in warnings(run)],
        "bottlenecks": [asdict(finding) for finding in bottlenecks(run, timing)] if timing else [],
        "curves": {key: points for key in keys if (points := _curve(*run.column(key)))},
        "timing": timing and _timing(timing),
        "graph": svg(run.boxes, _notes(timing.tasks) if timing else None) if run.boxes else None,
        "samples": excerpts(run),
    }


def _curve(steps: Sequence[int], values: Sequence[float]) -> list[list[float]]:
    """Points of `[step, value]`. In a long run they are `[last step, mean, least, most]`, so that spikes show."""
    size = max(math.ceil(len(values) / _POINTS), 1)
    points = []
    for start in range(0, len(values), size):
        part = values[start : start + size]
        figures = part if size == 1 else (sum(part) / len(part), min(part), max(part))
        rounded = [float(f"{figure:.5g}") for figure in figures]
        if all(map(math.isfinite, rounded)):
            points.append([steps[start + len(part) - 1], *rounded])
    return points


def _by_node(tasks: Sequence[TaskEvent]) -> dict[str, list[TaskEvent]]:
    nodes = defaultdict(list)
    for task in tasks:
        nodes[task.part_of if task.part_of and task.kind is TaskKind.CALL else task.name].append(task)
    return nodes


def _time_a_step(tasks: Sequence[TaskEvent]) -> str:
    """The mean over the steps in which it ran. Chunks that ran at once count once."""
    return _duration(covered(tasks) / len({task.step for task in tasks}))


def _tone(tasks: Sequence[TaskEvent]) -> int:
    return ACTIVITIES.index(activity(max(tasks, key=lambda task: task.end - task.start)))


def _notes(tasks: Sequence[TaskEvent]) -> dict[str, tuple[str, int]]:
    return {name: (_time_a_step(own), _tone(own)) for name, own in _by_node(tasks).items()}


def _timing(timing: RunTiming) -> dict[str, Any]:
    critical, idle = _by_node(timing.path), timing.device_idle()
    nodes = [
        {"name": name, "time": time, "tone": tone, "share": covered(critical[name]) / timing.seconds}
        for name, (time, tone) in _notes(timing.tasks).items()
    ]
    return {
        "steps": [timing.steps[0], timing.steps[-1]],
        "shares": timing.shares(),
        "idle": fmean(idle) if idle else None,
        "nodes": sorted(nodes, key=lambda node: -node["share"]),
        **_timeline(timing),
    }


def _timeline(timing: RunTiming) -> dict[str, Any]:
    """The newest tasks. Devices that always work together share a lane."""
    worked = defaultdict(list)
    for index, task in enumerate(timing.tasks):
        for device in task.devices:
            worked[device].append(index)
    idle, together = timing.idle(), defaultdict(list)
    for device in idle:
        together[tuple(worked[device])].append(device)
    groups = spread(list(together.values()), _LANES)
    lane_of = {devices[0]: lane for lane, devices in enumerate(groups)}
    critical, shown = set(map(id, timing.path)), timing.tasks[-_SPANS:]
    origin = min(task.start for task in timing.tasks)
    return {
        "lanes": [{"devices": [group[0], group[-1]], "count": len(group), "idle": idle[group[0]]} for group in groups],
        "hidden": len(together) - len(groups),
        "spans": [
            {
                "name": task.name,
                "step": task.step,
                "tone": _tone([task]),
                "start": round(task.start - origin, 5),
                "end": round(task.end - origin, 5),
                "lanes": [lane_of[device] for device in task.devices if device in lane_of],
                "critical": id(task) in critical,
            }
            for task in shown
        ],
    }
