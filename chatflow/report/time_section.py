"""What the page shows of a run's time: the critical path, each node's time, and the timeline."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from chatflow.records.events import TaskEvent, TaskKind
from chatflow.report.picking import spread
from chatflow.report.timing import ACTIVITIES, RunTiming, activity, covered

_SPANS, _LANES = 4000, 32


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def _by_node(tasks: Sequence[TaskEvent]) -> dict[str, list[TaskEvent]]:
    nodes = defaultdict(list)
    for task in tasks:
        nodes[task.part_of if task.part_of and task.kind is TaskKind.CALL else task.name].append(task)
    return nodes


def _time_a_step(tasks: Sequence[TaskEvent]) -> str:
    """The mean over the steps in which it ran. Chunks that ran at once count once."""
    return _duration(covered(tasks) / len({task.step for task in tasks}))


def _tone(tasks: Sequence[TaskEvent]) -> int:
    """The number of the style sheets' colour for the activity of the longest task."""
    return ACTIVITIES.index(activity(max(tasks, key=lambda task: task.end - task.start)))


def node_notes(tasks: Sequence[TaskEvent]) -> dict[str, tuple[str, int]]:
    """Each node's time and colour, for the drawing of the flow."""
    return {name: (_time_a_step(own), _tone(own)) for name, own in _by_node(tasks).items()}


def time_section(timing: RunTiming) -> dict[str, Any]:
    critical, idle = _by_node(timing.path), timing.device_idle()
    nodes = [
        {"name": name, "time": time, "tone": tone, "share": covered(critical[name]) / timing.seconds}
        for name, (time, tone) in node_notes(timing.tasks).items()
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
    in_part = {task.step for task in timing.tasks[:-_SPANS]}  # these would seem to have idled
    shown = [task for task in shown if task.step not in in_part] or shown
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
