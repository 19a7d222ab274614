"""A run's progress: a bar on a terminal, and a plain line for each step elsewhere."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean, median

from rich.progress import BarColumn, Progress, TextColumn

from chatflow.cli.held_out import has_only_failures, held_out_lines
from chatflow.flow.graph import EVAL
from chatflow.tracking.metrics import Metrics

_RECENT_STEPS = 20


@contextmanager
def progress(steps: int) -> Iterator[Callable[[Metrics], None]]:
    # Redrawn only when a step ends, and with the streams left alone, so that a debugger's prompt works.
    bar = Progress(
        TextColumn("step {task.completed}/{task.total}"),
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not sys.stdout.isatty(),
    )
    task = bar.add_task("starting workers", total=steps)
    recent: deque[float] = deque(maxlen=_RECENT_STEPS)
    speeds: deque[float] = deque(maxlen=5)

    def show(row: Metrics) -> None:
        step = int(row["step"] or 0)
        if step:
            recent.append(row["step_seconds"] or 0.0)
            left = timedelta(seconds=round(fmean(recent) * (steps - step)))
            speeds.append((row["completion_tokens"] or 0) / max(recent[-1], 1e-9))
            # A median, which leaves out the steps that also evaluate or save.
            speed = [f"{median(speeds):,.0f} tokens/s"] if row["completion_tokens"] else []
            status = "  ".join([*_figures(row), *speed, f"{left} left"])
            if bar.disable:
                print(f"step {step}/{steps}  {status}", flush=True)
            else:
                bar.update(task, completed=step, description=status, refresh=True)
        for line in held_out_lines(row):
            if bar.disable:  # in a notebook, rich would make each line an output of its own
                print(line, flush=True)
            else:
                bar.console.out(line, highlight=False)

    if bar.disable:
        yield show
        return
    with bar:
        yield show


def _figures(row: Metrics) -> list[str]:
    shown = {"reward": row.get("reward"), "KL": row.get("kl")}
    if shown["reward"] is None:
        training = {key: value for key, value in row.items() if not key.startswith(EVAL)}
        if has_only_failures(training):
            return ["no sample scored"]
        shown["loss"] = next((value for key, value in training.items() if key.endswith("/loss")), None)
    return [f"{name} {value:.3f}" for name, value in shown.items() if value is not None]
