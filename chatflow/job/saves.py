"""The driver's side of a background save: it waits for the ranks' writes, and then commits the checkpoint."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from chatflow.flow.graph import Node
from chatflow.job.recovery import POLL_SECONDS, Recovery
from chatflow.job.run_folder import RunFolder
from chatflow.records.errors import RunFailed, WorkerLost
from chatflow.records.groups import GroupId
from chatflow.records.writes import WriteWatch, WrittenFiles
from chatflow.storage.checkpoints import list_files
from chatflow.storage.folder import Folder

_SHORTEST_PAUSE = 0.005  # seconds between two looks at the reports, which grow with the write
_ABANDON_SECONDS = 2.0
_log = logging.getLogger("chatflow")


class BackgroundSaves:
    """The saves of one main loop. A thread commits each checkpoint as soon as its ranks have written it.

    One is pending at most. What goes wrong in the thread is raised in the caller's: a `RunFailed` for a write that
    failed, and whatever `Recovery.recover` raises for a writer that died or is stuck.
    """

    def __init__(self, run: RunFolder, recovery: Recovery, nodes: Sequence[Node], hang_seconds: float) -> None:
        """`nodes` are the save tasks."""
        self._run, self._recovery, self._nodes, self._hang_seconds = run, recovery, nodes, hang_seconds
        self._pending: tuple[int, Future[None]] | None = None
        self._abandoned = threading.Event()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Leaves no save pending after the block. After an error it is still committed, and after Ctrl-C given up."""
        try:
            yield
        except (Exception, SystemExit):
            self.settle()
            raise
        finally:
            self.abandon()

    def is_written_by(self, group_id: GroupId) -> bool:
        """Whether the worker group holds a model that checkpoints store."""
        return any(node.group == group_id for node in self._nodes)

    def commit_when_written(self, step: int, attempt: Folder, state: Mapping[str, Any], prune: bool) -> None:
        """Call it once the step's save tasks have ended, which means that the ranks have their host copies."""
        self.wait()  # briefly: those tasks have waited for the previous writes
        watches = {node.group: self._recovery.executor.watch_writes(node.group, attempt.name) for node in self._nodes}
        outcome: Future[None] = Future()

        def commit() -> None:
            try:
                written = self._await_writes(step, watches)
                files = {group.model: list_files(attempt / group.model, ranks) for group, ranks in written.items()}
                self._run.commit(step, attempt, files, state, prune)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self._pending = step, outcome
        threading.Thread(target=commit, name="chatflow-commit", daemon=True).start()

    def check(self) -> None:
        """Takes note of a save that has ended, and raises if it failed. It does not wait."""
        if self._pending and self._pending[1].done():
            self.wait()

    def wait(self) -> None:
        """Returns once the pending save, if there is one, is committed."""
        try:
            self._take_outcome()
        except WorkerLost as lost:
            self._recovery.recover(lost)

    def settle(self) -> None:
        """After a failure, commits the pending save if its ranks can still write it, and otherwise only warns."""
        if self._pending and not wait([self._pending[1]], 1.0).done:
            _log.info("Waiting for the checkpoint of step %d to be written.", self._pending[0])
        step = self._pending[0] if self._pending else None
        try:
            self._take_outcome()
        except WorkerLost:
            _log.warning("the checkpoint of step %d is dropped, since a rank was lost before it had written it", step)
        except RunFailed as error:
            _log.warning("%s", error)

    def abandon(self) -> None:
        """Gives up the pending save at once, unless its commit has begun."""
        self._abandoned.set()
        if self._pending:
            wait([self._pending[1]], _ABANDON_SECONDS)

    def _take_outcome(self) -> None:
        if self._pending is None:
            return
        while not wait([self._pending[1]], POLL_SECONDS).done:
            pass  # in short waits, between which a signal's handler runs
        (_, outcome), self._pending = self._pending, None
        outcome.result()
        self._recovery.checkpoint_committed()

    def _await_writes(self, step: int, watches: Mapping[GroupId, WriteWatch]) -> dict[GroupId, list[WrittenFiles]]:
        progress: dict[tuple[GroupId, int], tuple[int, float]] = {}  # by rank: its count, and when that last grew
        waited, looked = 0.0, time.monotonic()
        with ExitStack() as stack:
            for watch in watches.values():
                stack.enter_context(closing(watch))
            while True:
                reports = {group: watch.reports() for group, watch in watches.items()}
                writing = [
                    (group, *each) for group in reports for each in enumerate(reports[group]) if not each[1].files
                ]
                if not writing:
                    return {group: [each.files for each in reports[group] if each.files] for group in reports}
                # A longer gap between two looks means that the driver paused, which is not held against the ranks.
                waited, looked = waited + min(time.monotonic() - looked, 4 * POLL_SECONDS), time.monotonic()
                for group, rank, report in writing:
                    who, what = f"{group} rank {rank}", f"writing the checkpoint of step {step}"
                    if report.error:
                        raise RunFailed(
                            f"{what} failed on {who}:\n{report.error}\n"
                            "Earlier checkpoints are intact, and the same command resumes the run."
                        )
                    if report.died:
                        raise WorkerLost(f"{who} died in {what}", group)
                    if (group, rank) not in progress or progress[group, rank][0] != report.progress:
                        progress[group, rank] = report.progress, waited
                    elif waited - progress[group, rank][1] > self._hang_seconds:
                        limit = f"{self._hang_seconds:g} s (faults.hang_seconds)"
                        advice = "Check the storage of output_dir. "
                        raise WorkerLost(f"{who} hung in {what}, without progress for {limit}", group, advice=advice)
                if self._abandoned.wait(min(max(waited / 8, _SHORTEST_PAUSE), POLL_SECONDS)):
                    raise CancelledError
