"""Makes each step's row of metrics, and hands it to those who watch the run."""

import time
from collections.abc import Callable, Sequence

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.held_out_metrics import held_out_metrics
from chatflow.job.learning_watch import FIRST_STEPS, LATEST_STEPS, LearningWatch
from chatflow.job.step_logs import StepLogs
from chatflow.runtime.step_state import StepRecord
from chatflow.tracking.metrics import Metrics, metrics_row


class StepRows:
    """The source of a run's rows of metrics, with the clock that times its steps."""

    def __init__(self, execution: ExecutionGraph, readers: Sequence[Callable[[Metrics], None]]) -> None:
        self._execution, self._readers = execution, readers
        self._learning = LearningWatch([])
        self._step_began = 0.0  # on the monotonic clock

    def restore(self, logs: StepLogs) -> None:
        """Reads the earlier rows with which the warnings about learning compare new ones."""
        self._learning = LearningWatch(logs.first_and_latest_metrics(FIRST_STEPS, LATEST_STEPS))

    def start_clock(self, elapsed: float = 0.0) -> None:
        """Begins to time the next row. Steps overlap, so a step's time is that since the one before it ended."""
        self._step_began = time.monotonic() - elapsed

    def row(self, step: int, record: StepRecord) -> Metrics:
        """Adds up what the step's tasks have logged so far."""
        nodes = [node for node in self._execution.graph.nodes.values() if not node.evaluating]
        logged = [(node, record.metrics[node.name]) for node in nodes if node.name in record.metrics]
        evaluated = held_out_metrics(self._execution.evaluation, record.metrics, record.results)
        return metrics_row(step, time.monotonic() - self._step_began, logged, evaluated, record.events)

    def show(self, row: Metrics) -> None:
        """Hands a recorded row to the readers, such as trackers, and then warns of any trouble that it shows."""
        for read in self._readers:
            read(row)
        self._learning.observe(row)
