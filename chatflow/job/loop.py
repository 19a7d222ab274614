"""The main loop of a run: it admits steps, waits for their tasks, records them, and has their checkpoints committed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.stopping import nodes_that_may_stop
from chatflow.flow.graph import BATCH, Node
from chatflow.job.best_steps import is_evaluated
from chatflow.job.cursor import Cursor
from chatflow.job.ending import Ending
from chatflow.job.recovery import Recovery, RollBack
from chatflow.job.run_folder import RunFolder
from chatflow.job.saves import BackgroundSaves
from chatflow.job.signals import StopRequest
from chatflow.job.step_rows import StepRows
from chatflow.job.task_runner import TaskRunner
from chatflow.job.unscored import UnscoredWatch
from chatflow.records.errors import RunFailed, Stopped
from chatflow.runtime.driver import Driver
from chatflow.runtime.recordings import discard_after
from chatflow.runtime.step_state import StepRecord
from chatflow.schedule.tasks import steps_ahead
from chatflow.storage.checkpoints import Checkpoint
from chatflow.storage.folder import Folder
from chatflow.tracking.metrics import Metrics


class MainLoop:
    """The loop over a run's steps, from a checkpoint or the start to the exports. `run` shows the whole of it.

    If a lost worker takes trained weights with it, `restore` or `run` raises `RollBack`, and the job makes a new loop.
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
        config = job.config
        self._config, self._execution, self._run, self._recovery, self._stop = config, execution, run, recovery, stop
        self._cursor = Cursor(job.train, config.seed, config.data.prompts_per_step)
        may_stop = nodes_that_may_stop(execution.graph, config)
        self._driver = Driver(execution.graph, recovery.executor, config.schedule, self._cursor.draw, may_stop)
        self._saves = BackgroundSaves(run, recovery, execution.save, config.faults.hang_seconds)
        self._tasks = TaskRunner(self._driver, recovery, self._saves)
        self._rows = StepRows(execution, readers)
        self._ending = Ending(config, execution, run)
        self._unscored = UnscoredWatch(execution, config.faults.max_unscored_steps)

        self._steps_ahead = steps_ahead(execution.train, config.schedule)
        self._first = 0 if job.eval else 1  # step 0 only evaluates
        self._last = config.steps  # of this loop, which may end before the run does
        self._admitted = self._first - 1  # the latest step that the driver was given
        self._saved = 0  # the latest step whose checkpoint is committed, or is being written
        self._saving_to: dict[int, Folder] = {}  # for each step in flight that ends with a checkpoint
        self._unevaluated: Metrics | None = None  # the restored step's row, if it was saved before its evaluation

    def run(self) -> None:
        """Trains from where `restore` left the run, and exports the models."""
        with self._saves.finishing():
            self._begin()
            for step in range(self._first, self._config.steps + 1):
                self._admit_ahead_of(step)  # the prompts and nodes of this step, and of those that may overlap it
                self._run_tasks_until_done(step)  # of any admitted step, until all of this one's have ended
                if step > self._last:
                    break
                self._end_early_if_due(step)  # by `cf.stop` or `eval.patience`
                self._end_step(step)  # records its metrics, and has its checkpoint committed in the background
                self._update_last_step()
            self._saves.wait()
            if self._last < self._ending.last_step:
                self._leave_unfinished()  # for a signal, a failed op, or an elastic pool that can grow
            self._export()

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Takes the models and then the run folder to `checkpoint`. Loading it may yet show that it is damaged."""
        events = []
        if checkpoint:
            absent = self._run.models_not_in(checkpoint)
            saved = [node for node in self._execution.restore if node.owner not in absent]
            events = self._tasks.run_alone(checkpoint.step, saved, folder=checkpoint.folder).events
        self._run.rewind(checkpoint)
        discard_after(self._run.folder, checkpoint.step if checkpoint else 0)
        self._ending.restore()
        self._rows.restore(self._run.logs)
        if checkpoint:
            self._run.record(None, events)
            self._cursor.restore(checkpoint.state["data"])
            self._unscored.restore(checkpoint.state.get("unscored"))
            self._unevaluated = checkpoint.state.get("before_evaluation")
            self._first = checkpoint.step + 1
            self._admitted = self._saved = checkpoint.step

    def _begin(self) -> None:
        if self._unevaluated:
            self._resume_evaluation(self._saved, self._unevaluated)
        self._stop.can_save = self._config.checkpoint.every is not None
        self._last = self._ending.last_step
        self._rows.start_clock()

    def _resume_evaluation(self, step: int, trained: Metrics) -> None:
        """Evaluates a saved step, unless the metrics have its evaluation. `trained` is the step's row without that."""
        if (recorded := self._run.last_row()) and recorded["step"] == step:
            if is_evaluated(recorded):
                return
            self._run.drop_row(step)
        self._driver.admit(step, self._execution.evaluate, self._execution.evaluation.sources(), {})
        self._rows.start_clock(elapsed=trained["step_seconds"] or 0.0)
        self._evaluate(step, trained)

    def _admit_ahead_of(self, step: int) -> None:
        """Admits `step` and the next ones, so that their sampling can overlap its training.

        A pool grows by a rollback. So if one can grow, the loop ends with the next step that saves, and loses nothing.
        """
        ending = self._ending
        while self._admitted < min(self._last, step + self._steps_ahead):
            if self._admitted >= self._first and ending.saves(self._admitted) and self._recovery.can_grow():
                self._last = self._admitted
            else:
                self._admitted = new = self._admitted + 1
                self._admit(new, trains=new > 0, evaluates=ending.evaluates(new), saves=ending.saves(new))

    def _admit(self, step: int, *, trains: bool, evaluates: bool, saves: bool) -> None:
        """Gives the driver these parts of a step: their nodes, and the prompts that those start from."""
        execution = self._execution
        nodes: list[Node] = []
        sources, folder = {}, self._saving_to.get(step)
        if trains:
            sources[BATCH] = self._cursor.draw(step)
            nodes += [node for node in execution.train if node.when.includes(step)]
        if evaluates:
            sources |= execution.evaluation.sources()
            nodes += execution.evaluate
        if saves:
            folder = self._saving_to[step] = self._run.checkpoints.begin(step)
            nodes += execution.save
        # The evaluation waits for the host copy, so that a failure in it cannot lose the checkpoint.
        held = {node.name for node in execution.evaluate if folder}
        saving = {node.name: {"folder": folder, "is_last": step == self._ending.last_step} for node in execution.save}
        self._driver.admit(step, nodes, sources, saving, held)

    def _run_tasks_until_done(self, step: int) -> None:
        """Returns sooner if a signal drops the step. One that has begun to change a model is never dropped."""
        while step <= self._last and self._driver.has_work(step):
            if self._stop.requested:
                self._last = min(self._last, max(step - 1, self._driver.last_written_step))
                self._driver.cancel_after(self._last)
            if step <= self._last:
                self._tasks.advance(step, will_save=step in self._saving_to)

    def _end_early_if_due(self, step: int) -> None:
        """If a step whose tasks have ended turns out to be the last, drops later steps, and evaluates and saves it."""
        ending, driver = self._ending, self._driver
        evaluated, saved = ending.evaluates(step), ending.saves(step)
        if not ending.stops_after(lambda: self._rows.row(step, driver.record(step)), step, driver.stop_call):
            return
        driver.cancel_after(step)
        evaluates, saves = ending.evaluates(step) and not evaluated, ending.saves(step) and not saved
        if evaluates or saves:
            self._admit(step, trains=False, evaluates=evaluates, saves=saves)
            self._tasks.finish(step, will_save=step in self._saving_to)

    def _end_step(self, step: int) -> None:
        """Records a step whose tasks have ended, and has its checkpoint committed while any held evaluation runs."""
        driver, folder = self._driver, self._saving_to.pop(step, None)
        record = driver.release(step)
        if step < self._ending.last_step:
            driver.dispatch()  # the workers need not wait for the writing below
        self._unscored.observe(step, record)
        position = self._cursor.state(step) if folder else {}
        self._cursor.forget(step)
        row = self._rows.row(step, record)

        if self._unscored.has_given_up:
            self._run.record(row, record.events)
            self._saves.settle()
            raise self._unscored.give_up(self._run)
        if folder and driver.has_work(step):
            self._run.record(None, record.events)
            self._commit(step, folder, position, before_evaluation=row)
            record.events.clear()
            self._evaluate(step, row)
            return
        self._record(row, driver.take(step))
        if folder:
            self._commit(step, folder, position)
        self._rows.show(row)  # last, so that an error in a user's `on_step` loses no checkpoint

    def _evaluate(self, step: int, trained: Metrics) -> None:
        """Waits for the evaluation of a step that is saved. `trained` is the step's row so far."""
        try:
            if step == self._ending.last_step:  # no training waits, and so even a crash in the evaluation loses nothing
                self._saves.wait()
            self._tasks.finish(step, will_save=False)
        except BaseException:
            with suppress(RunFailed):  # the checkpoint has this row too
                self._run.record(trained, [])
            raise
        record = self._driver.take(step)
        evaluated = self._rows.row(step, record)
        row = trained | {key: value for key, value in evaluated.items() if key not in trained or key == "step_seconds"}
        if self._ending.stops_after(lambda: row, step, self._driver.stop_call):
            self._driver.cancel_after(step)
        self._record(row, record)
        self._rows.show(row)

    def _record(self, row: Metrics, record: StepRecord) -> None:
        self._rows.start_clock()
        self._run.record(row, record.events)
        self._recovery.step_ended()
        self._ending.observe(row)

    def _commit(self, step: int, folder: Folder, position: Mapping[str, Any], **more: Any) -> None:
        """Commits what the step's save tasks are writing into `folder` once it is written, and does not wait for that.

        If no sample of the step was scored, older checkpoints are not pruned.
        """
        streak = self._unscored.state()
        state = {"data": position, **more} | ({"unscored": streak} if streak else {})
        self._saves.commit_when_written(step, folder, state, prune=not streak)
        self._saved = step

    def _update_last_step(self) -> None:
        """Takes note of what later steps have met so far: a failure, or a call of `cf.stop`."""
        if self._tasks.failure:
            raise self._tasks.failure
        self._last = min(self._last, self._ending.last_step)
        if stop_call := self._driver.stop_call:
            self._last = min(self._last, stop_call.step)
        if failed_op := self._tasks.failed_op:
            self._last = min(self._last, failed_op.step - 1)

    def _leave_unfinished(self) -> None:
        """Raises whatever has ended the loop before the run's last step. After a signal, it saves first."""
        last = max(self._last, 0)
        if self._stop.requested:
            if last > self._saved:
                folder = self._run.checkpoints.begin(last)
                self._run_system_tasks(last, self._execution.save, folder=folder, is_last=True)
                self._commit(last, folder, self._cursor.state(last))
                self._saves.wait()
            raise Stopped(f"The run was stopped by a signal after step {last}. The same command resumes it.")
        if self._tasks.failed_op:
            raise self._tasks.failed_op
        self._recovery.resize()
        raise RollBack

    def _export(self) -> None:
        """Call it after the last commit, so that a failed export loses nothing."""
        self._ending.finish(prune=not self._unscored.streak)
        self._run_system_tasks(self._last, self._execution.export)
        self._tasks.warn_of_failed_op(self._last)

    def _run_system_tasks(self, step: int, nodes: Sequence[Node], **arguments: Any) -> None:
        self._run.record(None, self._tasks.run_alone(step, nodes, **arguments).events)
