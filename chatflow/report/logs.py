"""Reads a run's logs of metrics and of tasks, in progress or not, and passes over lines that are damaged."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, Field, TypeAdapter

from chatflow.records.events import TaskEvent
from chatflow.records.run_files import METRICS, TASKS
from chatflow.report.old_tasks import with_kind
from chatflow.storage.append_log import AppendLog
from chatflow.storage.folder import Folder
from chatflow.storage.jsonl import RowReader
from chatflow.tracking.metrics import Metrics

# How far back the tasks of a report, a summary or a trace go.
RECENT_STEPS, RECENT_TASK_BYTES = 1000, 8 << 20
_MOST_SECONDS = 1e11
Row = TypeVar("Row")
_log = logging.getLogger("chatflow")


def _checked_metrics(row: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(row.get("step"), int):
        raise ValueError("the row has no step")
    return row


def _checked_task(task: TaskEvent) -> TaskEvent:
    if not (abs(task.start) + abs(task.end) + abs(task.busy) < _MOST_SECONDS and abs(task.step) < 2**63):
        raise ValueError("a time or the step is out of range")
    return with_kind(task)


_Whole = Annotated[int, Field(strict=True, gt=-(2**63), lt=2**63)]
_Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_METRICS: TypeAdapter[Metrics] = TypeAdapter(
    Annotated[dict[str, _Whole | _Finite | None], AfterValidator(_checked_metrics)]
)
_TASK: TypeAdapter[TaskEvent] = TypeAdapter(Annotated[TaskEvent, AfterValidator(_checked_task)])


class StepLog(Generic[Row]):
    """A log whose rows come in the order of their steps. `warn` is told once of each damaged line that is read."""

    def __init__(
        self, log: AppendLog, kind: TypeAdapter[Row], step_of: Callable[[Row], int], warn: Callable[[str], object]
    ) -> None:
        self.file, self.step_of = log, step_of
        self._kind, self._reader = kind, RowReader(log, warn)

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes, Row | None]]:
        """Streams the offset, the text and the row, if it has one, of each line from byte `start` on."""
        return self._reader.parse(self.file.lines(start), self._kind)

    def rows(self, start: int = 0, *, ended: bool = False) -> Iterator[Row]:
        """`ended` says that no job writes the log or was killed at it, so a last line that is cut short is damage."""
        return self._reader.rows(self.file.lines(start), self._kind, ended=ended)

    def recent(self, steps: int, size: int, *, ended: bool = False) -> list[Row]:
        """The rows of the last `steps` steps, as far as they lie in the last `size` bytes."""
        start = max(self.file.size() - size, 0)
        lines, is_cut = deque(self.file.lines(start)), start > 0
        # Counted from the end, and first without parsing, since parsing takes most of the time.
        seen: set[bytes] = set()
        for count, (_, line) in enumerate(reversed(lines)):
            seen.add(line.partition(b",")[0])  # the step is a row's first value
            if len(seen) > steps:
                lines, is_cut = deque(lines, maxlen=count), False
                break
        rows = list(self._reader.rows(lines, self._kind, ended=ended))
        if is_cut and rows:  # the first step is not whole
            first = self.step_of(rows[0])
            return [row for row in rows if self.step_of(row) != first] or rows
        return rows


def metrics_log(folder: Folder, warn: Callable[[str], object] = _log.warning) -> StepLog[Metrics]:
    return StepLog(AppendLog(folder, METRICS), _METRICS, lambda row: int(row["step"] or 0), warn)


def tasks_log(folder: Folder, warn: Callable[[str], object] = _log.warning) -> StepLog[TaskEvent]:
    return StepLog(AppendLog(folder, TASKS), _TASK, lambda task: task.step, warn)


def recent_tasks(log: StepLog[TaskEvent], *, ended: bool = False) -> list[TaskEvent]:
    return log.recent(RECENT_STEPS, RECENT_TASK_BYTES, ended=ended)


def silently(warning: str) -> None:
    """A `warn` for a reader whose log another reader reports on."""
