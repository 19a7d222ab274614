"""Checks that a job can go on from another run's checkpoint, and copies that into the job's own folder."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.flow.role import Role
from chatflow.job.contents import JobContents, recorded_files
from chatflow.job.file_records import changes_in_folder
from chatflow.job.fingerprint import differences, identify
from chatflow.job.fork_config import ForkPoint, refuse_used
from chatflow.job.output_dir import stored_names
from chatflow.job.resume_checks import changes_since
from chatflow.job.run_folder import RunFolder
from chatflow.job.stored_runs import choose_again_if_pruned, reading
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.run_files import BUDGETS, UNFINISHED_FORK
from chatflow.report.logs import metrics_log
from chatflow.roles.base import NetworkRole
from chatflow.roles.registry import BUILT_IN, role_class
from chatflow.storage.checkpoints import Checkpoints
from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import encode_rows
from chatflow.storage.lease import Lease
from chatflow.storage.model_files import changes
from chatflow.storage.run_status import DamagedStatus, ForkedFrom, read_status

_ROWS_IN_A_WRITE = 10_000
_POSSIBLE = (
    "A fork may change the flow, its params, the data, sampling, an optimizer's settings, placement and frozen "
    "models, and may add models. To change a trained model itself, chatflow export the step, and name that folder "
    "as the model's path in a new run."
)
_log = logging.getLogger("chatflow")


class Fork:
    """A job that begins at a `ForkPoint`. Making one refuses what cannot work, and writes nothing.

    `job` must have the redacted config.
    """

    def __init__(self, point: ForkPoint, job: JobSpec, execution: ExecutionGraph) -> None:
        self._point, self._job = point, job
        self._contents, self._identity = JobContents.read(job, point.run), identify(job)
        self._checkpoint = choose_again_if_pruned(point.run, point.config, point.step, point.checkpoint)
        self._step = self._checkpoint.step
        try:
            if (status := read_status(point.run)) is None:
                raise Refused(f"{point.run} no longer holds a run")
            self._status, self._before = status, status.checked_identity(point.run)
        except DamagedStatus as damage:
            raise Refused(f"{damage}; the run's own command writes it again, with --allow-changes") from None
        if self._step > job.config.steps:
            length = job.config.length_key
            raise Refused(
                f"{length}: the fork begins after step {self._step}, and would end with step {job.config.steps}; "
                f"raise {length}, which counts the parent's too"
            )
        saved, written = self._checkpoint.models(), [node.owner for node in execution.restore]
        misfits = [line for name in job.roles if name in saved for line in self._misfits(name, name in written)]
        if misfits:
            listed = "".join(f"  {line}\n" for line in misfits)
            raise Refused(f"the checkpoint of step {self._step} does not fit this fork:\n{listed}{_POSSIBLE}")
        self._new_models = [name for name in written if name not in saved]
        if written and self._new_models == written:
            trained = ", ".join(name for name in point.config.models if name in saved)
            raise Refused(f"models: the fork trains none of the checkpoint's models ({trained}); keep their names")

    def begin(self, folder: Folder, lease: Lease) -> RunFolder:
        """Gives `folder` all that a resume needs, so that the parent is never read again."""
        refuse_used(folder)  # again, now that no other job can take it
        folder.write(UNFINISHED_FORK, b"1")
        for name in stored_names(folder):
            if name != UNFINISHED_FORK:
                folder.remove(name)
        parent, run = self._point.run, RunFolder(folder, lease, self._job, False, self._contents)
        _log.info("Copying step %d of %s.", self._step, parent)
        with reading(parent, self._checkpoint):
            try:
                run.checkpoints.copy_from(Checkpoints(parent, keep=1), self._step)
            except RunFailed as error:
                raise RunFailed(f"cannot copy step {self._step} of {parent}: {error}") from None
        rows = takewhile(lambda row: (row["step"] or 0) <= self._step, metrics_log(parent).rows())
        while some := list(islice(rows, _ROWS_IN_A_WRITE)):
            run.logs.metrics.file.append(encode_rows(some))
        with suppress(Missing):  # a budget decides the micro-batches, and so the rounding
            folder.write(BUDGETS, parent.read(BUDGETS))
        stop = None if self._point.has_overrides else self._status.stopped  # `rewind` drops a stop of another step
        run.begin_fork(ForkedFrom(run=str(parent), step=self._step), self._new_models, stop)
        folder.remove(UNFINISHED_FORK)
        self._describe()
        return run

    def _describe(self) -> None:
        """Logs all that the fork trains otherwise than its parent did, including edits to files since then."""
        found = changes_since(self._status, self._before, self._job, self._identity, self._contents)
        before = self._status.steps or self._point.config.steps
        if before != self._job.config.steps:  # which a resume allows, and which moves a learning rate schedule
            found.append(f"steps was {before} and is now {self._job.config.steps}")
        listed = "".join(f"\n  {change}" for change in found)
        how = f", with these changes:{listed}" if found else ", with no change to its training."
        _log.info("This is a fork of step %d of %s%s", self._step, self._point.run, how)
        for name in self._new_models:
            _log.info("The checkpoint has no %s, which therefore starts afresh.", name)
        if self._step == self._job.config.steps:
            length = self._job.config.length_key
            _log.warning("%s: step %d is the fork's last, so it trains nothing; raise %s", length, self._step, length)

    def _misfits(self, name: str, is_written: bool) -> Iterator[str]:
        """Why the saved state of a model that the fork uses cannot be that model's."""
        key, role = f"models.{name}", self._job.roles[name]
        if not is_written:
            yield f"{key}: the flow no longer changes this model, so it would have its first weights"
            return
        if not (before := self._before["models"].get(name)):
            return
        now = self._identity["models"][name]
        model, earlier = self._job.config.models[name], self._point.config.models.get(name)
        with suppress(Refused):  # the code of the parent's role may be gone
            if earlier and _built_in_kind(role_class(name, earlier)) != _built_in_kind(role):
                yield f"{key}.role was {earlier.role!r} and is now {model.role!r}"
        if not issubclass(role, NetworkRole):
            return
        recorded, files = recorded_files(self._status).get(name), self._contents.files.get(name)
        compares_files = bool(recorded and files)
        if recorded and files:
            custom = before["role"] not in BUILT_IN  # for which more files count
            changed = (
                changes(recorded, files.contents)
                if custom == files.custom
                else changes_in_folder(recorded, str(model.path), custom=custom)
            )
            if changed:
                yield f"{key}.path: {changed}"
        yield from differences(_structure(before, compares_files), _structure(now, compares_files), ("models", name))


def _built_in_kind(role: type[Role]) -> str | None:
    return next((name for name, kind in BUILT_IN.items() if issubclass(role, kind)), None)


def _structure(model: dict[str, Any], without_source: bool) -> dict[str, Any]:
    """Those settings in a model's identity that decide what its saved state holds, and what that means."""
    keys = ("lora", "train_vision", *(() if without_source else ("path", "revision")))
    optimizer = model.get("optimizer")
    return {key: model[key] for key in keys if key in model} | {"optimizer": optimizer and {"name": optimizer["name"]}}
