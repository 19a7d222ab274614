"""`chatflow eval`: evaluates a config's models on its held-out sets, and shows the figures."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from chatflow.cli.display import messages, warn
from chatflow.records.errors import Refused
from chatflow.records.text import as_text

if TYPE_CHECKING:
    from chatflow.job.evaluate import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the row that `run` would write as step 0")


def execute(args: argparse.Namespace) -> None:
    from chatflow.cli.config_source import named_config
    from chatflow.runtime.allocator import collecting_seldom
    from chatflow.runtime.fork_server import fork_server_for
    from chatflow.runtime.process_state import preserving_process_state

    with preserving_process_state(), messages(), ExitStack() as stack:
        config = named_config(args.config, args.overrides)
        if not config.data.eval:
            raise Refused("data.eval: missing; name the held-out rows in the config, or as data.eval=FILE")
        if args.json:  # what the user's code prints must not spoil the JSON
            stack.enter_context(redirect_stdout(sys.stderr))
        fork_server = stack.enter_context(fork_server_for(config, args.local))
        with collecting_seldom():
            from chatflow.cli.held_out import held_out_table
            from chatflow.compiler.preflight import preflight
            from chatflow.job.evaluate import evaluate_job

            job = preflight(config, to_run=True, trains=False)
        warn(*job.warnings)
        with _progress_bar() as on_progress:
            row = evaluate_job(job, local=args.local, on_progress=on_progress, fork_server=fork_server)
    print(json.dumps(row, indent=2) if args.json else as_text(held_out_table(row)))


@contextmanager
def _progress_bar() -> Iterator[Callable[["Progress"], None]]:
    """A bar on standard error if that is a terminal, and otherwise a line there for each change."""
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar

    # Redrawn only between tasks, and with the streams left alone, so that a debugger's prompt works.
    bar = Bar(
        *(BarColumn(20), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)),
        console=Console(file=sys.stderr),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, shown = bar.add_task("", total=1), ""

    def show(progress: "Progress") -> None:
        nonlocal shown
        status = f"{progress.node}: {progress.done:,}/{progress.prompts:,} prompts"
        if sys.stderr.isatty():
            bar.update(task, completed=progress.share, description=status)
            bar.start()
            bar.refresh()
            if progress.share == 1:
                bar.stop()
        elif status != shown:
            print(f"{progress.share:4.0%}  {status}", file=sys.stderr, flush=True)
        shown = status

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
