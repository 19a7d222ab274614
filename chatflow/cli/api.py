"""`chatflow.run`: the `run` command as a function."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from chatflow.cli.display import messages
from chatflow.cli.streams import lossy_streams
from chatflow.config.scrubbing import scrubbing
from chatflow.flow.call import Call, running
from chatflow.records.errors import Refused
from chatflow.runtime.allocator import collecting_seldom
from chatflow.runtime.process_state import preserving_process_state

if TYPE_CHECKING:
    from chatflow.config.schema import Config
    from chatflow.job.fork_config import ForkPoint

OnStep = Callable[[dict[str, float | None]], object]


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    compute_flow: Callable[..., Any] | None = None,
    *,
    overrides: Sequence[str] = (),
    local: bool = False,
    allow_changes: bool = False,
    on_step: OnStep | None = None,
) -> list[dict[str, float | None]]:
    """Trains as `config` says, or resumes, and returns the rows of `metrics.jsonl`.

    `config` is a YAML file or a mapping, and `overrides` are `key=value` texts. `compute_flow` takes the
    place of the config's. Raises `Refused` before any work, and `RunFailed` after.

    In a mapping, a `datasets.Dataset` or a list of rows may stand for a source, and a function or a class for any
    `FILE.py:NAME`. `on_step` is called in this process with each new row of the metrics.

    However it ends, it leaves this process's random generators, `os.environ`, `sys.path` and warnings filters
    as they were.
    """
    return launch(config, compute_flow, overrides=overrides, local=local, allow_changes=allow_changes, on_step=on_step)


def launch(
    config: "str | os.PathLike[str] | Mapping[str, Any] | Config",
    compute_flow: Callable[..., Any] | None = None,
    *,
    overrides: Sequence[str] = (),
    local: bool = False,
    allow_changes: bool = False,
    on_step: OnStep | None = None,
    fork_point: "ForkPoint | None" = None,
) -> list[dict[str, float | None]]:
    """`run`, which for `chatflow fork` begins from another run's checkpoint."""
    if on_step is not None and not _takes_a_row(on_step):
        raise Refused("on_step: give a function that takes one row of the metrics, and is not async")
    with scrubbing(), preserving_process_state(), lossy_streams(), messages(), ExitStack() as stack:
        # Imported inside the block, since some libraries draw random numbers or add filters as they are imported.
        from chatflow.cli.config_source import named_config
        from chatflow.cli.progress import progress
        from chatflow.cli.report import summarise_run
        from chatflow.config.addresses import without_credentials
        from chatflow.config.objects import find_object, is_placeholder
        from chatflow.config.placeholders import holding_objects
        from chatflow.job.run_log import run_log
        from chatflow.runtime.fork_server import fork_server_for

        log = stack.enter_context(run_log())
        settings = named_config(stack.enter_context(holding_objects(config)), overrides)
        if compute_flow is None and is_placeholder(flow := settings.compute_flow or ""):
            compute_flow = find_object(flow, "compute_flow")
        if compute_flow is not None:
            settings = settings.model_copy(update={"compute_flow": None})
        fork_server = stack.enter_context(fork_server_for(settings, local))
        with collecting_seldom():
            # Only now, so that a mistyped key is refused without waiting for torch.
            from chatflow.compiler.preflight import preflight
            from chatflow.job.run import run_job

            job = preflight(settings, compute_flow, fork_point.run if fork_point else None, to_run=True)
        for warning in job.warnings:
            logging.getLogger("chatflow").warning("%s", warning)
        with progress(job.config.steps) as show:
            rows = run_job(
                job,
                log,
                local=local,
                allow_changes=allow_changes,
                on_step=partial(_show_and_call, show, on_step),
                fork_server=fork_server,
                fork_point=fork_point,
            )
        logging.getLogger("chatflow").info("Done. The run is in %s", without_credentials(settings.output_dir))
        summarise_run(settings.output_dir, rows)
        return rows


def _takes_a_row(on_step: OnStep) -> bool:
    try:
        inspect.signature(on_step).bind({})
    except TypeError:
        return False
    except ValueError:  # some of Python's own functions have no signature
        pass
    return not inspect.iscoroutinefunction(on_step)


def _show_and_call(show: OnStep, on_step: OnStep | None, row: dict[str, float | None]) -> None:
    show(row)
    if on_step is not None:
        with running(Call("on_step", int(row["step"] or 0))):  # so that `cf.stop` warns that it has no effect here
            on_step(dict(row))  # a copy, because the run reads the row again
