"""Writes a run's metrics and tasks, and takes them back to a checkpoint at a cost that does not grow with the run."""

import logging
from collections.abc import Sequence
from itertools import islice

from chatflow.records.errors import RunFailed
from chatflow.records.events import TaskEvent, TaskKind
from chatflow.records.run_files import TRACE
from chatflow.report.logs import Row, StepLog, metrics_log, recent_tasks, tasks_log
from chatflow.report.timeline import chrome_trace
from chatflow.storage.folder import Folder
from chatflow.storage.jsonl import encode_rows
from chatflow.tracking.metrics import Metrics

_TAIL_BYTES = 256 << 10  # the end of a log that is searched first
_log = logging.getLogger("chatflow")


class StepLogs:
    """A run's `metrics.jsonl` and `tasks.jsonl`, and the `trace.json` that is made from the tasks."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.metrics, self.tasks = metrics_log(folder), tasks_log(folder)

    def append(self, row: Metrics | None, events: Sequence[TaskEvent]) -> None:
        if row:
            self.metrics.file.append(encode_rows([row]))
        self.tasks.file.append(encode_rows(map(vars, events)))

    def latest_metrics(self, count: int) -> list[Metrics]:
        for start in _growing_tails(self.metrics.file.size()):
            if len(rows := list(self.metrics.rows(start))) >= count:
                break
        return rows[-count:]

    def first_and_latest_metrics(self, first: int, latest: int) -> list[Metrics]:
        """The `first` rows and the `latest` rows, without reading those between."""
        end = self.latest_metrics(first + latest)
        return end if len(end) < first + latest else [*islice(self.metrics.rows(), first), *end[first:]]

    def rewind(self, step: int, may_lack_row: bool = False) -> None:
        """Removes the rows after `step`, and warns if the metrics end sooner. `may_lack_row` excuses its own row."""
        cut_after(self.tasks, step)
        self._expect_row(step - 1 if may_lack_row else step, cut_after(self.metrics, step))
        for log in (self.metrics, self.tasks):
            log.file.create()

    def check_ended(self, step: int) -> None:
        """Warns of damage at the end of the logs of a run that finished with `step`."""
        recent_tasks(self.tasks, ended=True)
        self._expect_row(step, max(map(self.metrics.step_of, self.latest_metrics(1)), default=None))

    def saved_steps(self) -> set[int]:
        """The steps whose checkpoint was written or restored, going by the logs alone. It reads all metrics."""
        tasks = {task.step for task in recent_tasks(self.tasks) if task.kind in (TaskKind.SAVE, TaskKind.RESTORE)}
        rows = (row for row in self.metrics.rows() if any(key.startswith(f"time/{TaskKind.SAVE}:") for key in row))
        return tasks | set(map(self.metrics.step_of, rows))

    def join(self) -> None:
        """Makes each log one file again. That it fails loses nothing, so it is only a warning."""
        for log in (self.metrics, self.tasks):
            try:
                log.file.join()
            except RunFailed as error:
                _log.warning("%s lacks its newest rows until the command is run again: %s", log.file, error)

    def write_trace(self) -> None:
        self._folder.write_blocks(TRACE, chrome_trace(recent_tasks(self.tasks)))

    def _expect_row(self, step: int, reached: int | None) -> None:
        if (reached or 0) < step:
            message = "%s has no row after step %d, although the run has reached step %d; those rows stay missing"
            _log.warning(message, self.metrics.file, reached or 0, step)


def cut_after(log: StepLog[Row], step: int) -> int | None:
    """Removes the rows after `step` from a log's end. Returns the step of the last row that stays, if any does.

    A damaged line stays, unless it lies among the removed rows. A last line that a kill cut short is removed.
    """
    start = 0
    for start in _growing_tails(log.file.size()):
        # Several rows, since damage may have changed the step of one.
        first = list(islice(log.rows(start), 3))
        if len(first) == 3 and all(log.step_of(row) <= step for row in first):
            break
    cut, reached, written_again = None, None, []
    for offset, line, row in log.lines(start):
        if row is not None and log.step_of(row) <= step:
            reached = log.step_of(row)
            if cut is not None:
                written_again.append(line.removesuffix(b"\n") + b"\n")
        elif cut is None and (row is not None or not line.endswith(b"\n")):
            cut = offset
    if cut is not None:
        log.file.cut(cut)
        log.file.append(b"".join(written_again))
    return reached


def _growing_tails(size: int) -> list[int]:
    """The offsets of ever longer ends of a file, and last of the whole."""
    starts, length = [], _TAIL_BYTES
    while length < size:
        starts.append(size - length)
        length *= 4
    return [*starts, 0]
