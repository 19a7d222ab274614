"""Reads a run folder as it stands: finished, in progress, damaged in part, or written by an earlier release."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from chatflow.config.redaction import hidden
from chatflow.records.errors import Refused
from chatflow.records.events import TaskEvent
from chatflow.records.run_files import CONFIG, GRAPH, RUN
from chatflow.report.logs import metrics_log, recent_tasks, tasks_log
from chatflow.report.outline import Box
from chatflow.storage.budget_file import read_budgets
from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import first_problem
from chatflow.storage.run_status import DamagedStatus, EarlyStop, ForkedFrom, has_run_files, read_status
from chatflow.tracking.metrics import Metrics

T = TypeVar("T")
_RUNS_NAMED = 5
_log = logging.getLogger("chatflow")


class DamagedFile(Refused):
    """A small file of a run folder is not as it was written. The message names it."""


@dataclass(frozen=True)
class StoredRun:
    """What a report shows of a run folder, less its samples."""

    folder: Folder
    finished: bool
    settings: dict[str, Any]  # the config by dotted key, less the keys that its release did not have
    boxes: list[Box]  # none in a folder without graph.json
    metrics: list[Metrics]
    tasks: list[TaskEvent]  # the newest
    lowered: frozenset[str] = frozenset()  # the dotted keys of the budgets that it lowered for a lack of memory
    config: dict[str, Any] = field(default_factory=dict)  # as it is stored, with its secrets masked
    identity: dict[str, Any] = field(default_factory=dict)  # what a resume compares, with its secrets masked
    forked_from: ForkedFrom | None = None
    stopped: EarlyStop | None = None  # of a finished run

    @cached_property
    def last_step(self) -> int:
        return max((int(row["step"] or 0) for row in self.metrics), default=0)

    def series(self, key: str) -> list[tuple[int, float]]:
        """A metric in each step that has it."""
        return list(zip(*self.column(key), strict=True))

    def column(self, key: str) -> tuple[Sequence[Any], Sequence[Any]]:
        """As `series`, but the steps and the values apart, which is faster in a long run."""
        steps, values = self._columns.get("step", ()), self._columns.get(key)
        if values is None:
            return (), ()
        if None not in values:
            return steps, values
        present = [value is not None for value in values]
        return list(compress(steps, present)), list(compress(values, present))

    def logged(self, key: str) -> tuple[Sequence[Any], Sequence[Any]]:
        """As `column`, with the steps in which the metric is null."""
        steps, values = self._columns.get("step", ()), self._columns.get(key, ())
        if None not in values:
            return steps[: len(values)], values
        present = [key in row for row in self.metrics]
        return list(compress(steps, present)), list(compress(values, present))

    def metric_names(self) -> list[str]:
        return [key for key in self._columns if key != "step"]

    @cached_property
    def _columns(self) -> dict[str, tuple[float | None, ...]]:
        keys = dict.fromkeys(chain.from_iterable(self.metrics))
        return dict(zip(keys, zip(*(list(map(row.get, keys)) for row in self.metrics), strict=True), strict=True))


def read_run(
    folder: Folder, warn: Callable[[str], object] = _log.warning, metrics: list[Metrics] | None = None
) -> StoredRun:
    """`warn` is told of what is damaged, which is left out. `metrics` are the run's, if the caller has read them."""

    def unless_damaged(read: Callable[[Folder], T], default: T) -> T:
        try:
            return read(folder)
        except DamagedFile as damage:
            warn(f"{damage}, and was left out; the run's own command writes it again")
            return default

    try:
        if (status := read_status(folder)) is None:
            raise Refused(f"{folder} holds no run (it has no {RUN}); {_where_to_look(folder)}")
        finished, steps = status.finished_step is not None, status.steps
    except DamagedStatus as damage:
        if not has_run_files(folder):
            raise Refused(f"{damage}, or this is no run's folder; name the output_dir of a run") from None
        warn(f"{damage}, so the run is shown as not finished")
        status, finished, steps = None, False, None
    config: dict[str, Any] = unless_damaged(_read_config, {})
    settings = _by_dotted_key(config)
    if settings.get("data.epochs"):
        settings["steps"] = steps or "?"
    boxes: list[Box] = unless_damaged(read_boxes, [])
    if metrics is None:
        metrics = list(metrics_log(folder, warn).rows(ended=finished))
    tasks, budgets = recent_tasks(tasks_log(folder, warn), ended=finished), read_budgets(folder) or {}
    lowered = frozenset(f"models.{name}.{key}" for name in budgets for key in budgets[name])
    identity, fork = (hidden(status.identity), status.forked_from) if status else ({}, None)
    stop = status.stopped if status and status.stopped and status.stopped.step == status.finished_step else None
    return StoredRun(folder, finished, settings, boxes, metrics, tasks, lowered, config, identity, fork, stop)


def _where_to_look(folder: Folder) -> str:
    """Points to the runs in a folder such as `runs/`. An object store would need a request for each entry."""
    names = folder.names() if folder.is_local else []
    if runs := [name for name in names if os.path.isfile(str(folder / name / RUN))]:
        return f"name one of the runs in it, such as {', '.join(runs[:_RUNS_NAMED])}"
    return "name the output_dir of a run that has begun"


def read_boxes(folder: Folder) -> list[Box]:
    try:
        boxes = TypeAdapter(list[Box]).validate_json(folder.read(GRAPH))
    except Missing:
        return []
    except ValidationError as error:
        raise DamagedFile(f"{folder / GRAPH} is damaged ({first_problem(error)})") from None
    earlier: set[str] = set()
    for box in boxes:
        if box.name in earlier or not {*box.reads, *box.follows} <= earlier:
            raise DamagedFile(f"{folder / GRAPH} is damaged ({box.name} is there twice, or follows an unknown node)")
        earlier.add(box.name)
    return boxes


def read_settings(folder: Folder) -> dict[str, Any]:
    """The stored config by dotted key. It is not validated: its files may be gone, or a later release wrote it."""
    return _by_dotted_key(_read_config(folder))


def _read_config(folder: Folder) -> dict[str, Any]:
    try:
        if not isinstance(stored := yaml.safe_load(folder.read(CONFIG)), dict):
            raise ValueError("not a mapping")
        return dict(hidden(stored))
    except Missing:
        return {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = str(error).partition("\n")[0]
        raise DamagedFile(f"{folder / CONFIG} is damaged ({problem})") from None


def _by_dotted_key(config: dict[str, Any]) -> dict[str, Any]:
    def leaves(value: Any, key: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield ".".join(key), value
            return
        for name, item in value.items():
            yield from leaves(item, (*key, str(name)))

    return dict(leaves(config, ()))


def run_names(runs: Sequence[StoredRun]) -> list[str]:
    """The shortest end of each run's path that no other run's has."""
    paths = [str(run.folder).partition("?")[0].split("/") for run in runs]

    def name(path: list[str]) -> str:
        unique = (size for size in range(1, len(path)) if [each[-size:] for each in paths].count(path[-size:]) == 1)
        return "/".join(path[-next(unique, 0) :])

    return [name(path) for path in paths]
