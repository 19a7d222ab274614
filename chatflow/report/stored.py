"""Reads a run folder as it stands: finished, in progress, or written by an earlier release."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from chatflow.records.errors import Refused
from chatflow.records.events import TaskEvent
from chatflow.records.run_files import CONFIG, FORMAT, GRAPH, METRICS, RUN, TASKS
from chatflow.report.old_tasks import with_kind
from chatflow.report.outline import Box
from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import complete_lines
from chatflow.tracking.metrics import Metrics

_TASK_BYTES = 8 << 20  # from the file's end: tens of thousands of tasks
T = TypeVar("T")


@dataclass(frozen=True)
class _Status:
    format: int
    finished_step: int | None = None


@dataclass(frozen=True)
class StoredRun:
    """What a report shows of a run folder, less its samples."""

    folder: Folder
    finished: bool
    settings: dict[str, Any]  # the config by dotted key, less the keys that its release did not have
    boxes: list[Box]  # none in a folder without graph.json
    metrics: list[Metrics]
    tasks: list[TaskEvent]  # the newest

    def series(self, key: str) -> list[tuple[int, float]]:
        """A metric in each step that has it."""
        return [(int(row["step"] or 0), value) for row in self.metrics if (value := row.get(key)) is not None]

    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.metrics for key in row if key != "step"))


def read_run(folder: Folder) -> StoredRun:
    if not folder.exists(RUN):
        raise Refused(f"{folder} holds no run (it has no {RUN}); name the output_dir of a run that has begun")
    status = _parse(TypeAdapter(_Status), folder.read(RUN), folder / RUN)
    if status.format > FORMAT:
        raise Refused(f"a newer chatflow wrote {folder} (format {status.format}); upgrade chatflow")
    boxes = _parse(TypeAdapter(list[Box]), folder.read(GRAPH), folder / GRAPH) if folder.exists(GRAPH) else []
    for index, box in enumerate(boxes):
        if not {*box.reads, *box.follows} <= {earlier.name for earlier in boxes[:index]}:
            raise _damaged(folder / GRAPH, f"{box.name} follows an unknown node")
    metrics = read_lines(folder, METRICS, TypeAdapter(Metrics))
    if any(row.get("step") is None for row in metrics):
        raise _damaged(folder / METRICS, "a row has no step")
    tasks = read_tasks(folder, last=_TASK_BYTES)
    if tasks and folder.size(TASKS) > _TASK_BYTES:  # the first step is not whole
        tasks = [task for task in tasks if task.step != tasks[0].step] or tasks
    return StoredRun(folder, status.finished_step is not None, _settings(folder), boxes, metrics, tasks)


def read_tasks(folder: Folder, *, last: int = 0) -> list[TaskEvent]:
    """The run's tasks, or those in the `last` so many bytes of their file."""
    return [with_kind(event) for event in read_lines(folder, TASKS, TypeAdapter(TaskEvent), last=last)]


def read_lines(folder: Folder, name: str, kind: TypeAdapter[T], *, first: int = -1, last: int = 0) -> list[T]:
    """The rows that lie whole in the `first` or the `last` so many bytes. A file that is missing has none."""
    try:
        with folder.open(name) as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - last, 0) if last else 0)
            data = file.read(first) if first > 0 else file.read()
    except Missing:
        return []
    return [
        _parse(kind, line, folder / name if start else f"{folder / name}, line {number}")
        for number, line in complete_lines(data)
        if not (start and number == 1)  # a read that starts inside the file may start inside a line
    ]


def _parse(kind: TypeAdapter[T], data: bytes, place: object) -> T:
    try:
        return kind.validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _damaged(place, ": ".join(map(str, [*problem["loc"], problem["msg"]]))) from None


def _damaged(place: object, problem: str) -> Refused:
    return Refused(f"{place}: not as chatflow wrote it ({problem}); restore the file from a copy")


def _settings(folder: Folder) -> dict[str, Any]:
    """Not validated as a config, whose inputs may be gone, and which a later release may have added keys to."""

    def leaves(value: Any, key: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield ".".join(key), value
            return
        for name, item in value.items():
            yield from leaves(item, (*key, str(name)))

    try:
        with suppress(Missing):
            return dict(leaves(yaml.safe_load(folder.read(CONFIG)), ()))
    except yaml.YAMLError as error:
        raise _damaged(folder / CONFIG, str(error).partition("\n")[0]) from None
    return {}
