"""Runs the steps from a checkpoint onwards: admits each, records it when it ends, and commits its save."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.data.batch import Batch, columns_of
from chatflow.flow.graph import BATCH, EVAL, Node
from chatflow.job.cursor import Cursor
from chatflow.job.recovery import Recovery
from chatflow.job.run_folder import RunFolder
from chatflow.job.signals import StopRequest
from chatflow.records.errors import RunFailed
from chatflow.report.warnings import LARGE_GAP
from chatflow.runtime.driver import Driver
from chatflow.runtime.step_state import StepRecord
from chatflow.schedule.tasks import steps_ahead
from chatflow.storage.checkpoints import Checkpoint
from chatflow.storage.folder import Folder
from chatflow.tracking.metrics import Metrics, metrics_row

_log = logging.getLogger("chatflow")


class MainLoop:
    """One pass, which ends when the run does or when a lost worker forces it back to a checkpoint."""

    def __init__(
        self,
        job: JobSpec,
        execution: ExecutionGraph,
        run: RunFolder,
        recovery: Recovery,
        stop: StopRequest,
        on_step: Callable[[Metrics], None],
    ) -> None:
        self._job, self._config, self._execution, self._run = job, job.config, execution, run
        self._recovery, self._stop, self._on_step = recovery, stop, on_step
        self._driver = Driver(execution.graph, recovery.executor, job.config.schedule, self._draw)
        self._cursor = Cursor(job.train, job.config.seed, job.config.data.prompts_per_step)
        self._attempts: dict[int, Folder] = {}  # where the steps in flight save
        self._gap_warned = False
        self._ahead = steps_ahead(execution.train, job.config.schedule)

    def run_from(self, checkpoint: Checkpoint | None) -> None:
        config, driver = self._config, self._driver
        first = 0 if self._job.eval else 1
        if checkpoint:
            self._restore(checkpoint)
            first = checkpoint.step + 1
        self._stop.can_save = config.checkpoint.every is not None

        upcoming, last, ended = first, config.steps, time.monotonic()
        saved = first - 1
        for step in range(first, config.steps + 1):
            while upcoming <= min(last, step + self._ahead):
                self._admit(upcoming)
                upcoming += 1
            record = None
            while step <= last and (record := driver.take(step)) is None:
                if self._stop.requested:
                    # A step that has begun to change a model must end; the others are dropped.
                    last = min(last, max(step - 1, driver.last_written_step))
                    driver.cancel_after(last)
                if step <= last:
                    self._recovery.advance(driver)
            if record is None:
                break
            driver.dispatch()  # the workers need not wait for the writing below
            began, ended = ended, time.monotonic()
            self._record(step, ended - began, record)
            self._cursor.forget(step)
            if attempt := self._attempts.pop(step, None):
                self._commit(step, attempt, record)
                saved = step
        if last < config.steps:
            self._save_and_stop(last, saved)
        self._alone(last, self._execution.export, None)  # after the commit, so that its failure loses nothing

    def _admit(self, step: int) -> None:
        config, execution, held_out = self._config, self._execution, self._job.eval
        nodes: list[Node] = []
        sources, attempt, is_last = {}, None, step == config.steps
        if step:
            sources[BATCH] = self._cursor.draw(step)
            nodes += [node for node in execution.train if node.when.includes(step)]
        if held_out and (is_last or step % config.eval.every == 0):
            indices = itertools.islice(held_out.kept(), config.eval.max_prompts)
            sources[EVAL + BATCH] = held_out.batch((0, index) for index in indices)
            nodes += execution.evaluate
        if step and config.checkpoint.every and (is_last or step % config.checkpoint.every == 0):
            attempt = self._attempts[step] = self._run.checkpoints.begin(step)
            nodes += execution.save
        self._driver.admit(step, nodes, sources, {node.name: {"folder": attempt} for node in execution.save})

    def _draw(self, step: int, first_group: int) -> Batch:
        """Further prompts for a step whose groups did not all pass."""
        batch = self._cursor.draw(step)
        return Batch([(first_group + slot,) for slot in range(len(batch))], columns_of(batch))

    def _record(self, step: int, seconds: float, record: StepRecord) -> None:
        metric_sums = {name: record.metrics[name] for name in self._execution.graph.nodes if name in record.metrics}
        row = metrics_row(step, seconds, metric_sums, record.events)
        self._run.record(row, record.events)
        self._recovery.step_ended()
        if (row.get("logprob_gap") or 0) > LARGE_GAP and not self._gap_warned:
            self._gap_warned = True
            _log.warning(
                "logprob_gap is %.3g in step %d: the sampler and the trainer disagree on the same tokens, "
                "which biases the update. Try dtype: float32 for the policy.",
                *(row["logprob_gap"], step),
            )
        self._on_step(row)

    def _commit(self, step: int, attempt: Folder, record: StepRecord) -> None:
        files = {str(node.model): record.results[node.name] for node in self._execution.save}
        self._run.commit(step, attempt, files, {"data": self._cursor.state(step)})

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._alone(checkpoint.step, self._execution.restore, checkpoint.folder)
        self._cursor.restore(checkpoint.state["data"])

    def _save_and_stop(self, step: int, saved: int) -> None:
        if step > max(saved, 0):
            attempt = self._run.checkpoints.begin(step)
            self._commit(step, attempt, self._alone(step, self._execution.save, attempt))
        raise RunFailed(f"stopped by a signal after step {max(step, 0)}; the same command resumes from there")

    def _alone(self, step: int, system_tasks: Sequence[Node], folder: Folder | None) -> StepRecord:
        """Runs system tasks that belong to no step in flight, and waits for them."""
        self._driver.admit(step, system_tasks, {}, {node.name: {"folder": folder} for node in system_tasks if folder})
        while (record := self._driver.take(step)) is None:
            self._recovery.advance(self._driver)
        self._run.record(None, record.events)
        return record
