"""Runs the tasks that the driver has been given, and decides what a failed task or a lost worker means for the run."""

import logging
from collections.abc import Sequence
from typing import Any

from chatflow.flow.graph import Node
from chatflow.job.recovery import POLL_SECONDS, Recovery
from chatflow.job.saves import BackgroundSaves
from chatflow.records.errors import TaskFailed, WorkerLost
from chatflow.runtime.driver import Driver
from chatflow.runtime.step_state import StepRecord

_log = logging.getLogger("chatflow")


class TaskRunner:
    """The main loop's way of waiting for a step, while tasks of later steps run too.

    A failure in the awaited step is raised at once. One in a later step is kept in two cases, for the loop to raise.
    """

    def __init__(self, driver: Driver, recovery: Recovery, saves: BackgroundSaves) -> None:
        self._driver, self._recovery, self._saves = driver, recovery, saves
        self.failed_op: TaskFailed | None = None
        """The earliest failed op of a later step. It counts only if the run gets that far, which it may not."""
        self.failure: TaskFailed | None = None
        """Any other failure of a later step. It waits until the awaited step has saved its checkpoint."""

    def advance(self, step: int, *, will_save: bool) -> None:
        """Starts the tasks that can start, and waits briefly for one to end. `step` is the awaited one."""
        try:
            if self.failure:
                self._driver.dispatch()
                if not self._driver.is_running(step):  # the failed task holds the devices that this step needs
                    raise self.failure
            self._poll(step)
        except TaskFailed as failure:
            if failure is self.failure or failure.step <= step or not will_save:
                raise (self.failure or failure)  # noqa: B904 (it keeps its own cause)
            if not self.failure:
                _log.info("Step %d has failed. The run ends once step %d is saved.", failure.step, step)
                self.failure = failure
                self._driver.cancel_after(step)

    def finish(self, step: int, *, will_save: bool) -> None:
        """Advances until all tasks of `step` have ended."""
        while self._driver.has_work(step):
            self.advance(step, will_save=will_save)

    def run_alone(self, step: int, system_tasks: Sequence[Node], **arguments: Any) -> StepRecord:
        """Runs system tasks that belong to no step in flight, such as a restore or an export, and waits for them."""
        self._driver.admit(step, system_tasks, {}, {node.name: arguments for node in system_tasks})
        while self._driver.has_work(step):
            self._poll(step)
        return self._driver.take(step)

    def warn_of_failed_op(self, last_step: int) -> None:
        """For a run that has ended before the step in which the op failed."""
        if self.failed_op:
            _log.warning("the run has ended after step %d, so this error is ignored: %s", last_step, self.failed_op)

    def _poll(self, step: int) -> None:
        """Advances the driver once. It replaces lost workers and has their tasks run again, or raises `RollBack`."""
        self._recovery.note_work()
        self._saves.check()
        try:
            self._driver.advance(POLL_SECONDS)
        except TaskFailed as failure:
            if failure.step <= step or not self._driver.drop_failed_op(failure):
                raise
            if not self.failed_op or failure.step < self.failed_op.step:
                _log.info("Step %d has failed in %s. The steps before it go on.", failure.step, failure.node)
                self.failed_op = failure
        except WorkerLost as lost:
            if self.failure:
                raise self.failure from None
            if self._saves.is_written_by(lost.group_id):
                self._saves.settle()  # before its other ranks are ended too
            self._recovery.recover(lost, self._driver.can_resync(lost.group_id))
            self._driver.retry(lost.group_id)
