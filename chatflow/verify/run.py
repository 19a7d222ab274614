"""Verifies a checked job: records a short run in a temporary folder, and hands it to the reference."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from chatflow.compiler.checks.models import require_weights
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.flows import calls
from chatflow.compiler.preflight import JobSpec
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, MethodKind, Node
from chatflow.job.executors import start_executor, storage_token
from chatflow.job.shared_images import sharing_images
from chatflow.job.shipping import build_program, portable
from chatflow.records.errors import Refused
from chatflow.roles.call_sampling import call_token_limit
from chatflow.runtime.fork_server import joins_cluster
from chatflow.runtime.gpus import local_device
from chatflow.storage.folder import Folder
from chatflow.storage.hub import Pins, remember_pins
from chatflow.verify.findings import Finding, Verdict
from chatflow.verify.observer import RoleObserver
from chatflow.verify.recording import STEPS, RecordedRun, record_steps
from chatflow.verify.reference import Reference
from chatflow.verify.shortening import prompts_per_step, shortened, with_cut_models

_log = logging.getLogger("chatflow")


def verify_job(
    job: JobSpec, *, local: bool, given: Collection[str] = (), layers: int | None = None, scratch: str | None = None
) -> Verdict:
    """`given` are the keys that the command line sets. `scratch` is where to make the temporary folder."""
    require_weights(job.config, job.model_info)
    on_cluster = not local and joins_cluster()
    with _temporary_folder(scratch, job.config, on_cluster) as temporary, ExitStack() as stack:
        job, notes = with_cut_models(shortened(job, temporary, given), temporary, layers)
        config, folder = job.config if local else portable(job.config), Folder(str(temporary))
        execution = ExecutionGraph(job, config, folder)
        _log.info("Loading %s, and running %d short steps.", ", ".join(job.roles) or "the flow", len(STEPS))
        with storage_token(folder) as token:
            stack.enter_context(sharing_images(job, folder, token, local))  # which the reference reads too
            program = build_program(job, config, execution.graph, folder, token)
            written = {node.model for node in job.graph.nodes.values() if node.model and node.writes}
            program = replace(program, observe=partial(RoleObserver, folder, execution.graph.nodes, written))
            with start_executor(program, job, execution, local) as executor:
                recording = record_steps(job, execution, executor, prompts_per_step(config, executor.placement, given))
                del executor  # in this process it holds the models, whose memory the reference needs
        _log.info("Comparing with the reference.")
        compare = partial(_compare, config, job.hub.pins, _served(execution.train, job.graph), recording)
        if on_cluster:
            from chatflow.runtime.ray.remote_call import call_on_one_device  # an in-process run imports no Ray

            findings = call_on_one_device(program, compare)
        else:
            findings = compare()
    size = f"Each of {len(STEPS)} steps had {recording.prompts} prompts"
    if limits := [call_token_limit(config, node) for node in calls(job.graph, MethodKind.GENERATE)]:
        size += f", and completions of up to {max(limits)} tokens"
    names = [node.name for node in job.graph.nodes.values() if node.kind != "source"]
    return Verdict(names, findings, [f"{size}.", *notes, *recording.notes])


def _compare(config: Config, pins: Pins, nodes: Sequence[tuple[Node, Node]], recording: RecordedRun) -> list[Finding]:
    remember_pins(pins)
    return list(Reference(config, nodes, recording, local_device(config)).compare())


def _served(routed: Sequence[Node], flow: Graph) -> list[tuple[Node, Node]]:
    """Each node that ran, with the flow's node that it is, or that it was added for: a sync, or a classifier."""
    pairs = [(node, flow.nodes.get(node.part_of or node.name)) for node in routed]
    return [(node, own) for node, own in pairs if own and own.kind != "source"]


@contextmanager
def _temporary_folder(parent: str | None, config: Config, on_cluster: bool) -> Iterator[Path]:
    """A temporary folder in `parent`. On a cluster the default is beside `output_dir`, which every node sees."""
    if parent is None and on_cluster and Folder(config.output_dir).is_local:
        parent = str(next(each for each in Path(config.output_dir).absolute().parents if each.is_dir()))
    try:
        folder = tempfile.TemporaryDirectory(prefix="chatflow-verify-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise Refused(
            f"--scratch: cannot make a temporary folder in {parent or tempfile.gettempdir()} ({error.strerror}); "
            "name a folder that every node shares"
        ) from None
    with folder:
        try:
            yield (path := Path(folder.name).resolve())
        except Refused as error:
            if f"{path} " not in str(error):
                raise
            raise Refused(
                f"{error}\nThat is the temporary folder of verify, which --scratch DIR puts elsewhere."
            ) from None
