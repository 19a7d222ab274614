"""Wires a checked job to its folder and an executor, and runs it to the end."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from chatflow.compiler.checks.models import require_weights
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.config.redaction import redacted
from chatflow.config.schema import Config
from chatflow.job.code_records import discounting_changes
from chatflow.job.executors import start_executor, storage_token
from chatflow.job.fork_config import ForkPoint
from chatflow.job.forks import Fork
from chatflow.job.loop import MainLoop
from chatflow.job.output_dir import refuse_foreign, refuse_temporary
from chatflow.job.recovery import Recovery, RollBack
from chatflow.job.run_folder import RunFolder
from chatflow.job.run_log import RunLog
from chatflow.job.shared_images import sharing_images
from chatflow.job.shipping import build_program, portable
from chatflow.job.signals import StopRequest, stop_requests
from chatflow.job.template_date import with_template_date
from chatflow.planner.disk_space import disk_estimate, disk_warning
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.run_files import RUN
from chatflow.runtime.fork_server import ForkServer
from chatflow.storage.checkpoints import Checkpoint
from chatflow.storage.folder import Folder
from chatflow.storage.lease import lease
from chatflow.tracking.metrics import Metrics
from chatflow.tracking.setup import require_trackers
from chatflow.tracking.trackers import run_name, tracking

_log = logging.getLogger("chatflow")


def run_job(
    job: JobSpec,
    log: RunLog,
    *,
    local: bool,
    allow_changes: bool,
    on_step: Callable[[Metrics], None],
    fork_server: ForkServer | None = None,
    fork_point: ForkPoint | None = None,
) -> list[Metrics]:
    """Trains, or resumes, and returns every row of the run's metrics."""
    require_weights(job.config, job.model_info)
    refuse_temporary(folder := Folder(job.config.output_dir))
    if fork_point is None:  # a fork has a stricter rule of its own
        refuse_foreign(folder)
    if not (has_begun := folder.exists(RUN)):  # so that a refusal leaves no folder behind
        require_trackers(job.config, has_begun=False)
    job = with_template_date(job, folder)
    config = job.config if local else portable(job.config)
    execution = ExecutionGraph(job, config, folder)
    stored_job = replace(job, config=redacted(job.config))
    fork = Fork(fork_point, stored_job, execution) if fork_point else None
    # The trackers are waited for last, when the devices are free again.
    with stop_requests() as stop, ExitStack() as trackers, lease(folder) as held:
        run = fork.begin(folder, held) if fork else RunFolder(folder, held, stored_job, allow_changes)
        if run.finished_step == run.last_step:
            lost = run.lost_exports([node.owner for node in execution.export])
            execution.export = [node for node in execution.export if node.owner in lost]
            if not lost:
                run.tidy_finished()
                _log.info("%s", _already_complete(run, config))
                return run.metrics()
        if checkpoint := run.resume_point():
            run.refuse_unsaved(checkpoint, [node.owner for node in execution.restore])
        if has_begun:
            require_trackers(job.config, has_begun=True)
        if checkpoint:  # a new run's folder stays empty until the run has begun
            log.open(folder, held)
        if warning := disk_warning(disk_estimate(job, execution), folder):
            _log.warning("%s", warning)
        _log.info("Loading %s.", ", ".join(job.roles) or "the flow")
        with (
            storage_token(folder) as token,
            sharing_images(job, folder, token, local),
            discounting_changes(job, run.contents.code),
        ):
            program = build_program(job, config, execution.graph, folder, token)
            program = replace(program, model_files=run.contents.files)
            with start_executor(program, job, execution, local, fork_server) as executor:
                stop.listen()
                recovery = Recovery(executor, execution.stateful, config.faults.max_restarts)
                recovery.wait_until_idle()
                run.begin()
                log.open(folder, held)
                track = trackers.enter_context(tracking(job.config))
                readers = [track, on_step] if local else [_gauges(job.config), track, on_step]
                try:
                    _train(job, execution, run, recovery, stop, readers, checkpoint)
                finally:
                    with suppress(RunFailed):  # it must not hide the error that ended the run
                        run.end_logs()
                run.finish()
        return run.metrics()


def _already_complete(run: RunFolder, config: Config) -> str:
    stop = run.early_stop
    why = f", having ended after step {stop.step}: {stop.reason.rstrip('.')}" if stop else ""
    keys = "eval.patience" if stop and stop.patience else config.length_key
    return f"The run in {run.folder} is already complete{why}. To train, raise {keys} or set another output_dir."


def _gauges(config: Config) -> Callable[[Metrics], None]:
    from chatflow.runtime.ray.gauges import Gauges  # an in-process run imports no Ray

    return Gauges(run_name(config)).set


def _train(
    job: JobSpec,
    execution: ExecutionGraph,
    run: RunFolder,
    recovery: Recovery,
    stop: StopRequest,
    readers: Sequence[Callable[[Metrics], None]],
    checkpoint: Checkpoint | None,
) -> None:
    """Runs the main loop, and runs it again from the newest checkpoint whenever trained weights are lost."""
    is_restored = False
    try:
        while True:
            if checkpoint:
                _log.info("Resuming after step %d.", checkpoint.step)
            with suppress(RollBack):
                loop = MainLoop(job, execution, run, recovery, stop, readers)
                loop.restore(checkpoint)
                is_restored = True
                return loop.run()
            stop.can_save = False
            recovery.wait_until_idle()
            if checkpoint and (damage := recovery.take_damage()):
                run.pass_over(checkpoint, damage, [node.owner for node in execution.export])
            if (checkpoint := run.resume_point()) is None:
                _log.info("There is no checkpoint yet, so the run starts again.")
                recovery.reload_models()
            elif run.models_not_in(checkpoint):
                recovery.reload_models()
    except Refused as error:
        if is_restored:  # work has begun, so the exit status is that of a failure
            raise RunFailed(str(error)) from None
        raise
