"""Says which steps evaluate and save, which checkpoint is the best, and with which step the run ends."""

import logging
from collections.abc import Callable

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.stopping import watched_metric
from chatflow.config.schema import Config
from chatflow.flow.graph import EVAL
from chatflow.job.best_steps import BestSteps, is_evaluated
from chatflow.job.run_folder import RunFolder
from chatflow.records.errors import RunFailed, suggest
from chatflow.runtime.driver import StopCall
from chatflow.storage.run_status import EarlyStop
from chatflow.tracking.metrics import Metrics

_log = logging.getLogger("chatflow")


class Ending:
    """The run's last step, which `cf.stop` or `eval.patience` may bring forward, and what is due on the way there."""

    def __init__(self, config: Config, execution: ExecutionGraph, run: RunFolder) -> None:
        self._config, self._run, self._has_evaluation = config, run, bool(execution.evaluate)
        self._watched = watched_metric(config, execution.evaluation)
        self._best: BestSteps | None = None
        self._has_warned = False

    @property
    def last_step(self) -> int:
        return self._run.last_step

    def restore(self) -> None:
        """Call it once the run's folder has been taken back to the checkpoint that the loop begins from."""
        if self._watched:
            self._best = BestSteps(self._watched, self._run.logs.metrics.rows())
            if self._config.checkpoint.keep_best:
                self._run.checkpoints.best_of = self._best.best

    def evaluates(self, step: int) -> bool:
        return self._has_evaluation and (step == self.last_step or step % self._config.eval.every == 0)

    def saves(self, step: int) -> bool:
        """With `keep_best`, an evaluated step is saved before anyone knows whether it is the best."""
        settings = self._config.checkpoint
        is_due = settings.every and (step == self.last_step or step % settings.every == 0)
        return bool(step and (is_due or (settings.keep_best and self.evaluates(step))))

    def stops_after(self, row: Callable[[], Metrics], step: int, call: StopCall | None) -> bool:
        """Whether `step`, whose `row` is not recorded yet, turns out to be the last. `call` is the first `cf.stop`.

        The decision is stored before the step's row and its checkpoint are, so that no resume trains beyond them.
        """
        config = self._config
        if step in (0, self.last_step):
            return False
        if call and call.step == step:
            stop = EarlyStop(step=step, reason=call.reason, steps=config.steps)
        elif config.eval.patience and (reason := self._out_of_patience(row())):
            stop = EarlyStop(step=step, reason=reason, steps=config.steps, patience=config.eval.patience)
        else:
            return False
        self._run.stop_early(stop)
        _log.info("The run ends after step %d of %d: %s", step, config.steps, stop.reason)
        return True

    def observe(self, row: Metrics) -> None:
        """Takes each row once it is recorded."""
        if not (best := self._best):
            return
        best.observe(row)
        if best.was_logged or self._has_warned:
            return
        problem = f'checkpoint.keep_best.metric: step {row["step"]} logged no "{best.metric}"'
        if best.metric.startswith(EVAL):
            if is_evaluated(row):
                raise RunFailed(f"{problem}; {suggest(best.metric, row)}")
        elif row["step"]:  # only a warning, since a flow may make a call only in some steps
            self._has_warned = True
            _log.warning("%s, and no step is the best until one does; %s", problem, suggest(best.metric, row))

    def finish(self, prune: bool) -> None:
        """Call it once the last checkpoint is committed. Its evaluation may have displaced the best one since."""
        if not (self._best and self._config.checkpoint.keep_best):
            return
        if prune:
            self._run.checkpoints.prune()
        if self._best.announce(self._run.checkpoints.steps()) is None:
            _log.warning("checkpoint.keep_best: no saved step has a value of %s", self._best.metric)

    def _out_of_patience(self, row: Metrics) -> str | None:
        patience, best = self._config.eval.patience, self._best
        if not (patience and best and is_evaluated(row) and (count := best.evaluations_since_best(row)) >= patience):
            return None
        since = "" if best.best_evaluated is None else f" since step {best.best_evaluated}"
        return f"{best.metric} has not improved in {count} evaluation{'s' * (count > 1)}{since} (eval.patience)"
