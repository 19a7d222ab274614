"""Gives the report's warnings while the run goes on, from a bounded part of its metrics."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from chatflow.report.warnings import is_watched, warnings_by_metric
from chatflow.tracking.metrics import LARGE_GAP, Metrics

# Of each metric. The warnings compare tenths of at most 20 steps, so they see a longer run's ends as the report does.
FIRST_STEPS, LATEST_STEPS = 20, 180
_LEAST_STEPS = 3  # a median needs them
_QUIET_STEPS = 100  # for which a trouble must be gone before it is named again
_log = logging.getLogger("chatflow")


class LearningWatch:
    """A reader of each step's metrics, which warns of a collapse once, in the step in which it shows."""

    def __init__(self, earlier: Iterable[Metrics]) -> None:
        """`earlier` are rows from before a resume, of which only the first and the latest matter."""
        self._curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._last_seen: dict[str, int] = {}  # by metric, the latest step in which it showed trouble
        for row in earlier:
            self._add(row)

    def observe(self, row: Metrics) -> None:
        step = self._add(row)
        if (gap := row.get("logprob_gap") or 0) > LARGE_GAP and self._should_warn("logprob_gap", step):
            _log.warning(
                "logprob_gap is %.3g in step %d: the sampler and the trainer disagree on the same tokens, "
                "which biases the update. Try dtype: float32 for the policy.",
                *(gap, step),
            )
        for key, found in warnings_by_metric(self).items():
            if len(self._curves[key]) >= _LEAST_STEPS and self._should_warn(key, step):
                _log.warning("in step %d: %s\n  %s", step, found.headline, found.advice)

    def metric_names(self) -> list[str]:
        return list(self._curves)

    def series(self, key: str) -> list[tuple[int, float]]:
        return self._curves.get(key, [])

    def _add(self, row: Metrics) -> int:
        step = int(row["step"] or 0)
        for key, value in row.items():
            if value is not None and is_watched(key):
                self._curves[key].append((step, value))
                del self._curves[key][FIRST_STEPS:-LATEST_STEPS]
        return step

    def _should_warn(self, key: str, step: int) -> bool:
        """Notes that the metric shows trouble in `step`. True unless it also did in one of the last `_QUIET_STEPS`."""
        last_seen, self._last_seen[key] = self._last_seen.get(key), step
        return last_seen is None or step - last_seen > _QUIET_STEPS
