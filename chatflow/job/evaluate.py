"""Evaluates a checked job's models as they are configured, and trains nothing: the work of `chatflow eval`."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import NamedTuple

from chatflow.compiler.checks.models import require_weights
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.held_out_metrics import held_out_metrics
from chatflow.compiler.preflight import JobSpec
from chatflow.config.keys import FROZEN
from chatflow.config.schema import Config, DebugConfig, ScheduleConfig
from chatflow.flow.graph import MethodKind
from chatflow.job.completions import rewind_completions
from chatflow.job.cursor import Cursor
from chatflow.job.executors import start_executor, storage_token
from chatflow.job.output_dir import names_to_keep, refuse_temporary
from chatflow.job.recovery import POLL_SECONDS, Recovery, RollBack
from chatflow.job.shared_images import sharing_images
from chatflow.job.shipping import build_program, portable
from chatflow.job.signals import stop_requests
from chatflow.job.template_date import with_template_date
from chatflow.records.errors import Refused, RunFailed, Stopped, WorkerLost
from chatflow.records.run_files import COMPLETIONS, EVAL_RESULT, RUN
from chatflow.roles.critic import Critic
from chatflow.roles.policy import Policy
from chatflow.runtime.driver import Driver
from chatflow.runtime.fork_server import ForkServer
from chatflow.schedule.placement import Placement
from chatflow.storage.folder import Folder
from chatflow.storage.lease import lease
from chatflow.tracking.metrics import Metrics, metrics_row

_STEP = 0
_CHUNK_SAMPLES = 256  # for each replica. Chunks let the progress show, and smaller ones would leave a device idle
_MOST_CHUNKS = 20
_log = logging.getLogger("chatflow")


class Progress(NamedTuple):
    """How far an evaluation is: the share of all its work, and the prompts of the first node that has some left."""

    share: float
    node: str
    done: int
    prompts: int


def evaluate_job(
    job: JobSpec, *, local: bool, on_progress: Callable[[Progress], None], fork_server: ForkServer | None = None
) -> Metrics:
    """The row that a run would write as step 0. It goes into `output_dir` too, unless that holds something else."""
    output = Folder(job.config.output_dir)
    job = with_template_date(job, output)
    with stop_requests() as stop, ExitStack() as stack:
        try:
            require_weights(job.config, _networks(job, ExecutionGraph(job, job.config, output).only_evaluation()))
            folder = stack.enter_context(_claimed(output))
            job = _apart_from_the_run(job, stack.enter_context(TemporaryDirectory(prefix="chatflow-eval-")), folder)
            config = _frozen(job, job.config if local else portable(job.config))
            execution = ExecutionGraph(job, config, output).only_evaluation()
            used = dict.fromkeys(node.model or node.owner for node in execution.evaluate if node.method_kind)
            _log.info("Loading %s.", ", ".join(used) or "the flow")
            token = stack.enter_context(storage_token(folder) if folder else nullcontext(""))
            stack.enter_context(sharing_images(job, output, token, local))
            program = build_program(job, config, execution.graph, output, token)
            with start_executor(program, job, execution, local, fork_server) as executor:
                stop.listen()
                recovery = Recovery(executor, (), config.faults.max_restarts)
                recovery.wait_until_idle()
                if folder:
                    folder.write(EVAL_RESULT, b"null\n")  # marks the folder as an evaluation's, should this fail
                    rewind_completions(folder, _STEP - 1)
                row = _evaluate(job, execution, recovery, on_progress)
        except KeyboardInterrupt:
            raise Stopped("The evaluation was stopped by a signal.") from None
        if folder:
            folder.write(EVAL_RESULT, json.dumps(row, indent=2).encode() + b"\n")
            more = f", and the completions in {folder / COMPLETIONS}" if folder.exists(COMPLETIONS) else ""
            _log.info("The figures are in %s%s", folder / EVAL_RESULT, more)
        return row


def _networks(job: JobSpec, execution: ExecutionGraph) -> list[str]:
    return [group_id.model for group_id in execution.worker_groups if group_id.model in job.model_info]


@contextmanager
def _claimed(folder: Folder) -> Iterator[Folder | None]:
    """`folder` under a lease if it is new or holds only an earlier evaluation, and otherwise None."""
    refuse_temporary(folder)
    if not (names := names_to_keep(folder)):
        with lease(folder):
            if not (names := names_to_keep(folder)):  # a run may have come and gone before the lease was taken
                if folder.exists(EVAL_RESULT):
                    _log.info("This replaces the earlier evaluation in %s.", folder)
                yield folder
                return
    if RUN in names:
        _log.warning(
            "output_dir: %s holds a run, which is left as it is. The models are loaded from their paths in the config, "
            "and not from that run: for a trained one, set models.NAME.path to its export. "
            "To keep the completions, set another output_dir.",
            folder,
        )
    else:
        _log.warning(
            "output_dir: %s holds other files, so nothing is saved; to keep the completions, set another", folder
        )
    yield None


def _apart_from_the_run(job: JobSpec, scratch: str, folder: Folder | None) -> JobSpec:
    """Whatever else a job keeps in its folder, such as lowered budgets, goes to `scratch`."""
    settings = job.config.eval if folder else job.config.eval.model_copy(update={"write_completions": False})
    changes = {"output_dir": scratch, "eval": settings, "debug": DebugConfig()}
    return replace(job, config=job.config.model_copy(update=changes))


def _frozen(job: JobSpec, config: Config) -> Config:
    """The workers' config, in which policies and critics have no optimizer.

    Some keep theirs: a LoRA policy may serve as its own reference, and ZeRO-3 may be what lets the weights fit.
    """
    frozen = {
        name: model.model_copy(update=FROZEN)
        for name, model in config.models.items()
        if job.roles.get(name) in (Policy, Critic) and not model.lora and model.parallel.zero < 3
    }
    return config.model_copy(update={"models": config.models | frozen})


def _evaluate(
    job: JobSpec, execution: ExecutionGraph, recovery: Recovery, on_progress: Callable[[Progress], None]
) -> Metrics:
    """Starts again if a lost worker takes results with it."""
    try:
        while True:
            with suppress(RollBack):
                return _one_pass(job, execution, recovery, on_progress)
            recovery.wait_until_idle()
    except Refused as error:  # work has begun, so the exit status is that of a failure
        raise RunFailed(str(error)) from None


def _one_pass(
    job: JobSpec, execution: ExecutionGraph, recovery: Recovery, on_progress: Callable[[Progress], None]
) -> Metrics:
    config, evaluation = job.config, execution.evaluation
    schedule = _in_chunks(config, execution, recovery.executor.placement)
    driver = Driver(execution.graph, recovery.executor, schedule, Cursor(job.train, config.seed, 1).draw)
    driver.admit(_STEP, execution.evaluate, evaluation.sources(), {})
    sizes = {
        node.name: len(each.rows)
        for each, nodes in zip(evaluation.sets, evaluation.nodes_by_set, strict=True)
        for node in nodes
    }
    on_progress(_progress(driver, sizes))
    while driver.has_work(_STEP):
        try:
            driver.advance(POLL_SECONDS)
        except WorkerLost as lost:
            recovery.recover(lost)
            driver.retry(lost.group_id)
        on_progress(_progress(driver, sizes))
    record = driver.take(_STEP)
    return metrics_row(_STEP, 0.0, [], held_out_metrics(evaluation, record.metrics, record.results), record.events)


def _in_chunks(config: Config, execution: ExecutionGraph, placement: Placement) -> ScheduleConfig:
    """Divides the models' work on a large set, unless the config says how to."""
    if config.schedule.chunks > 1:
        return config.schedule
    calls = [node for node in execution.evaluate if node.model and node.twin_of]
    samples = max((node.samples for node in calls if node.method_kind is MethodKind.GENERATE), default=1)
    least = -(-max(len(each.rows) for each in execution.evaluation.sets) // _MOST_CHUNKS)
    replicas = max(spec.replicas for spec in placement.worker_groups.values())
    prompts = max(least, _CHUNK_SAMPLES * replicas // (samples if isinstance(samples, int) else 1))
    sizes = {str(node.twin_of): prompts for node in calls} | config.schedule.prompts_per_call
    return config.schedule.model_copy(update={"prompts_per_call": sizes})


def _progress(driver: Driver, sizes: dict[str, int]) -> Progress:
    """`sizes` has each node's prompts."""
    left: dict[str, int] = {}
    whole = 0
    for task, has_ended in sorted(driver.tasks(_STEP), key=lambda each: each[0].priority):
        whole += (prompts := sizes[task.id.node] if task.groups is None else len(task.groups))
        if not has_ended:
            left[task.id.node] = left.get(task.id.node, 0) + prompts
    node = next(iter(left), task.id.node)
    return Progress(1 - sum(left.values()) / whole, node, sizes[node] - left.get(node, 0), sizes[node])
