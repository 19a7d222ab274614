"""Follows the metric of `checkpoint.keep_best` and `eval.patience` through a run's rows."""

import logging
from collections.abc import Iterable

from chatflow.config.schema import BestConfig
from chatflow.flow.graph import EVAL
from chatflow.tracking.metrics import Metrics

_log = logging.getLogger("chatflow")


class BestSteps:
    """The value of one metric at each step. It follows from the rows alone, so a resume needs no state for it.

    Of equal values, the earliest is the best.
    """

    def __init__(self, watched: BestConfig, rows: Iterable[Metrics]) -> None:
        self.metric, self._sign = watched.metric, 1 if watched.mode == "max" else -1
        self.values: dict[int, float] = {}
        self.was_logged = False  # also if its value was null
        self.best_evaluated: int | None = None  # the best of the steps that were evaluated
        self._since_best = 0  # the number of evaluations after that step
        for row in rows:
            self.observe(row)

    def observe(self, row: Metrics) -> None:
        step, self._since_best = int(row["step"] or 0), self.evaluations_since_best(row)
        self.was_logged |= self.metric in row
        if (value := row.get(self.metric)) is not None:
            self.values[step] = value
            if is_evaluated(row) and not self._since_best:
                self.best_evaluated = step

    def evaluations_since_best(self, row: Metrics) -> int:
        """The count once `row`, the next row, is included. An evaluation without a value counts as no better."""
        if not is_evaluated(row):
            return self._since_best
        value, best = row.get(self.metric), self.best_evaluated
        if value is None:
            return self._since_best + (row["step"] != 0)
        return 0 if best is None or self._sign * value > self._sign * self.values[best] else self._since_best + 1

    def best(self, steps: Iterable[int]) -> int | None:
        """The best of `steps`, or None if none has a value."""
        known = (step for step in steps if step in self.values)
        return max(known, key=lambda step: (self._sign * self.values[step], -step), default=None)

    def announce(self, saved: Iterable[int]) -> int | None:
        """Logs and returns the best of the `saved` steps. It warns if an evaluation of another step was better."""
        if (step := self.best(saved)) is None:
            return None
        _log.info("The best checkpoint is of step %d, where %s is %.4g.", step, self.metric, self.values[step])
        other = self.best_evaluated
        if other is not None and self._sign * self.values[other] > self._sign * self.values[step]:
            when = f"at step {other}, which has no checkpoint here" if other else "before training"
            _log.warning("%s was better, at %.4g, %s", self.metric, self.values[other], when)
        return step


def is_evaluated(row: Metrics) -> bool:
    return any(key.startswith(EVAL) for key in row)
