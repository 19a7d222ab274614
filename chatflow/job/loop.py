"""The main loop of a run, top to bottom: admit a step, run its tasks, record it, and commit its checkpoint."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.flow.graph import BATCH, EVAL, Node
from chatflow.job.cursor import Cursor
from chatflow.job.recovery import POLL_SECONDS, Recovery
from chatflow.job.run_folder import RunFolder
from chatflow.job.signals import StopRequest
from chatflow.records.errors import RunFailed, WorkerLost
from chatflow.runtime.driver import Driver
from chatflow.runtime.step_state import StepRecord
from chatflow.schedule.tasks import steps_ahead
from chatflow.storage.checkpoints import Checkpoint
from chatflow.storage.folder import Folder
from chatflow.tracking.metrics import LARGE_GAP, Metrics, metrics_row

_log = logging.getLogger("chatflow")


class MainLoop:
    """The loop over a run's steps, from a checkpoint or the start to the exports.

    If a lost worker takes trained weights with it, `run` raises `RollBack`, and the job makes a new loop.
    """

    def __init__(
        self,
        job: JobSpec,
        execution: ExecutionGraph,
        run: RunFolder,
        recovery: Recovery,
        stop: StopRequest,
        readers: Sequence[Callable[[Metrics], None]],
    ) -> None:
        """Each of `readers` is given every row of metrics."""
        self._job, self._config, self._execution, self._run = job, job.config, execution, run
        self._recovery, self._stop, self._readers = recovery, stop, readers
        self._cursor = Cursor(job.train, job.config.seed, job.config.data.prompts_per_step)
        self._driver = Driver(execution.graph, recovery.executor, job.config.schedule, self._cursor.draw)
        self._saving_to: dict[int, Folder] = {}  # for each step in flight that ends with a checkpoint
        self._gap_warned = False

    def run(self, checkpoint: Checkpoint | None) -> None:
        config, execution, driver = self._config, self._execution, self._driver
        first = 0 if self._job.eval else 1  # step 0 only evaluates
        if checkpoint:
            self._run_alone(checkpoint.step, execution.restore, checkpoint.folder)
            self._cursor.restore(checkpoint.state["data"])
            first = checkpoint.step + 1
        self._stop.can_save = config.checkpoint.every is not None

        last = config.steps  # a request to stop lowers it
        admitted = saved = first - 1
        ahead, previous_end = steps_ahead(execution.train, config.schedule), time.monotonic()
        for step in range(first, config.steps + 1):
            # Later steps are admitted early, so that their sampling can overlap this one's training.
            while admitted < min(last, step + ahead):
                admitted += 1
                self._admit(admitted)

            # Run tasks, of any admitted step, until all of this one's have ended.
            while step <= last and driver.has_work(step):
                if self._stop.requested:  # a step that has begun to change a model must end; the others are dropped
                    last = min(last, max(step - 1, driver.last_written_step))
                    driver.cancel_after(last)
                if step <= last:
                    self._advance()
            if step > last:
                break
            record = driver.take(step)
            driver.dispatch()  # the workers need not wait for the writing below

            end = time.monotonic()
            self._record(step, end - previous_end, record)
            previous_end = end
            self._cursor.forget(step)
            if folder := self._saving_to.pop(step, None):
                self._commit(step, folder, record)
                saved = step

        if last < config.steps:
            if last > max(saved, 0):
                folder = self._run.checkpoints.begin(last)
                self._commit(last, folder, self._run_alone(last, execution.save, folder))
            raise RunFailed(f"stopped by a signal after step {max(last, 0)}; the same command resumes from there")
        self._run_alone(last, execution.export, None)  # after the commit, so that its failure loses nothing

    def _admit(self, step: int) -> None:
        """Gives the driver a step's prompts and nodes: the flow's, and when they are due, evaluation and saving."""
        config, execution, held_out = self._config, self._execution, self._job.eval
        nodes: list[Node] = []
        sources, folder, is_last = {}, None, step == config.steps
        if step:
            sources[BATCH] = self._cursor.draw(step)
            nodes += [node for node in execution.train if node.when.includes(step)]
        if held_out and (is_last or step % config.eval.every == 0):
            indices = itertools.islice(held_out.kept(), config.eval.max_prompts)
            sources[EVAL + BATCH] = held_out.batch((0, index) for index in indices)
            nodes += execution.evaluate
        if step and config.checkpoint.every and (is_last or step % config.checkpoint.every == 0):
            folder = self._saving_to[step] = self._run.checkpoints.begin(step)
            nodes += execution.save
        self._driver.admit(step, nodes, sources, {node.name: {"folder": folder} for node in execution.save})

    def _advance(self) -> None:
        """Starts the tasks that can start, and waits briefly for one to end. A lost worker's task is run again."""
        self._recovery.note_work()
        try:
            self._driver.advance(POLL_SECONDS)
        except WorkerLost as lost:
            self._recovery.recover(lost)
            self._driver.retry(lost.group_id)

    def _record(self, step: int, seconds: float, record: StepRecord) -> None:
        logged = [(node, record.metrics.get(name)) for name, node in self._execution.graph.nodes.items()]
        row = metrics_row(step, seconds, [(node, sums) for node, sums in logged if sums is not None], record.events)
        self._run.record(row, record.events)
        self._recovery.step_ended()
        if (row.get("logprob_gap") or 0) > LARGE_GAP and not self._gap_warned:
            self._gap_warned = True
            _log.warning(
                "logprob_gap is %.3g in step %d: the sampler and the trainer disagree on the same tokens, "
                "which biases the update. Try dtype: float32 for the policy.",
                *(row["logprob_gap"], step),
            )
        for read in self._readers:
            read(row)

    def _commit(self, step: int, folder: Folder, record: StepRecord) -> None:
        """Makes what the step's save tasks wrote into `folder` the newest checkpoint."""
        files = {node.owner: record.results[node.name] for node in self._execution.save}
        self._run.commit(step, folder, files, {"data": self._cursor.state(step)})

    def _run_alone(self, step: int, system_tasks: Sequence[Node], folder: Folder | None) -> StepRecord:
        """Runs system tasks that belong to no step in flight, and waits for them."""
        self._driver.admit(step, system_tasks, {}, {node.name: {"folder": folder} for node in system_tasks if folder})
        while self._driver.has_work(step):
            self._advance()
        record = self._driver.take(step)
        self._run.record(None, record.events)
        return record
