"""The run folder: whose it is, where the run stands, and its metrics and timeline."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.released_runs import has_trained
from chatflow.config.addresses import without_credentials
from chatflow.config.load import dump_config
from chatflow.data.dataset import ReleasedDataset
from chatflow.job.fingerprint import differences, identify, stored_rows, with_later_settings
from chatflow.job.released_tokens import token_warning
from chatflow.records.errors import Refused
from chatflow.records.events import TaskEvent
from chatflow.records.run_files import (
    CONFIG,
    CURRENT_TOKENIZATION,
    FORMAT,
    GRAPH,
    METRICS,
    RELEASED_TOKENIZATION,
    RUN,
    TASKS,
    TOKENIZATION,
)
from chatflow.report.outline import outline
from chatflow.report.timeline import chrome_trace
from chatflow.storage.checkpoints import Checkpoint, Checkpoints
from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import decode_rows, encode_rows
from chatflow.storage.lease import LEASE_FILE, Lease
from chatflow.tracking.metrics import Metrics

STORAGE_TOKEN = ".storage-"
_log = logging.getLogger("chatflow")


def refuse_foreign(folder: Folder) -> None:
    """A folder that holds anything but a run is somebody's, and is never written."""
    names = [name for name in folder.names() if not name.startswith((LEASE_FILE, STORAGE_TOKEN, "lost+found"))]
    if names and RUN not in names:
        raise Refused(
            f"output_dir: {folder} holds files that are not a chatflow run ({', '.join(names[:3])}); "
            "choose an empty or a new folder"
        )


class RunFolder:
    """A run's `output_dir`, held under a lease: it checks a resume, and writes all but samples and weights."""

    def __init__(self, folder: Folder, lease: Lease, job: JobSpec, allow_changes: bool) -> None:
        self.folder, self._lease, self._job = folder, lease, job
        self._identity = identify(job)
        self.checkpoints = Checkpoints(folder, job.config.checkpoint.keep)
        self.finished_step: int | None = None
        if folder.exists(RUN):
            self._check_resume(allow_changes)

    def _check_resume(self, allow_changes: bool) -> None:
        try:
            stored = json.loads(self.folder.read(RUN))
            version, identity, self.finished_step = (stored["format"], stored["identity"], stored["finished_step"])
        except (ValueError, KeyError, TypeError):
            raise Refused(f"output_dir: {self.folder / RUN} is not chatflow's; choose another folder") from None
        if version > FORMAT:
            raise Refused(f"output_dir: a newer chatflow wrote {self.folder} (format {version}); upgrade chatflow")
        if not has_trained(self.folder):
            return  # nothing was trained, as when the first step met a bug that has now been fixed
        was_released = stored.get(TOKENIZATION, RELEASED_TOKENIZATION) == RELEASED_TOKENIZATION
        if was_released and self._job.train.dataset.had_fingerprint(stored_rows(identity)):
            identity["data"]["train"] = self._identity["data"]["train"]  # the same files, of which more is read now
        changes = "\n".join(f"  {change}" for change in differences(with_later_settings(identity), self._identity))
        if changes and not allow_changes:
            raise Refused(
                f"output_dir: {self.folder} holds a run that was trained otherwise:\n{changes}\n"
                "Choose another output_dir, undo the change, or go on with it by --allow-changes."
            )
        if changes:
            _log.warning("resuming with changes:\n%s", changes)
        if was_released and (warning := token_warning(self._job)):
            _log.warning("%s", warning)

    def resume_point(self) -> Checkpoint | None:
        """Where a new job begins. Refuses to go back to the start over a run that had got somewhere safe."""
        damaged: list[str] = []
        checkpoint = self.checkpoints.latest(damaged.append)
        steps, reached = (self._job.config.steps, max(checkpoint.step if checkpoint else 0, self.finished_step or 0))
        for message in damaged:
            _log.warning("%s", message)
        if reached > steps:
            raise Refused(
                f"steps: the run in {self.folder} has reached step {reached}; raise steps, or choose another output_dir"
            )
        if checkpoint is None and (damaged or self.finished_step):
            raise Refused(
                f"output_dir: the run in {self.folder} has no whole checkpoint to go on from; "
                "choose another output_dir, or remove this one to start again"
            )
        return checkpoint

    def begin(self) -> None:
        config = self._job.config
        self.finished_step = None
        self._write_status(None)
        shown = config.model_copy(update={"output_dir": without_credentials(config.output_dir)})
        self.folder.write(CONFIG, dump_config(shown).encode())
        self.folder.write(GRAPH, json.dumps([asdict(box) for box in outline(self._job.graph, config)]).encode())

    def rewind(self, step: int | None) -> None:
        """Removes what was written after `step`, so that each step is there once. None removes step 0 too."""
        self._lease.check()
        last = -1 if step is None else step
        for name in (METRICS, TASKS):
            self.folder.write(name, encode_rows(row for row in self._read(name) if row["step"] <= last))
        samples = self.folder / "samples"
        for place in (self.folder, samples, self.folder / "export"):
            place.tidy()
        for name in samples.names():
            if (found := re.match(r"step-(\d+).*\.jsonl$", name)) and int(found[1]) > last:
                samples.remove(name)
        self.checkpoints.discard_unfinished()

    def record(self, row: Metrics | None, events: Sequence[TaskEvent]) -> None:
        self._lease.check()
        if row:
            self.folder.append(METRICS, encode_rows([row]))
        self.folder.append(TASKS, encode_rows(map(vars, events)))

    def last_row(self) -> Metrics | None:
        return next(reversed(self.metrics()), None)

    def drop_row(self, step: int) -> None:
        """Removes the metrics of `step`, which is the last, and leaves its tasks and samples."""
        self._lease.check()
        self.folder.write(METRICS, encode_rows(row for row in self._read(METRICS) if row["step"] < step))

    def commit(
        self, step: int, attempt: Folder, files: Mapping[str, Any], state: Mapping[str, Any], prune: bool = True
    ) -> None:
        self._lease.check()
        self.checkpoints.commit(step, attempt, files, state, prune)

    def withdraw_checkpoints(self, first_step: int) -> int | None:
        """Removes the checkpoints from `first_step` on. Returns the step of the one that a resume will then take."""
        self._lease.check()
        kept = self.checkpoints.before(first_step)
        self.checkpoints.withdraw(first_step)
        return kept.step if kept else None

    def write_trace(self) -> None:
        self._lease.check()
        self.folder.write("trace.json", chrome_trace(self._read(TASKS)))

    def finish(self) -> None:
        self._write_status(self._job.config.steps)

    def metrics(self) -> list[Metrics]:
        return self._read(METRICS)

    def _write_status(self, finished_step: int | None) -> None:
        self._lease.check()
        version = (
            RELEASED_TOKENIZATION if isinstance(self._job.train.dataset, ReleasedDataset) else CURRENT_TOKENIZATION
        )
        status = {"format": FORMAT, "finished_step": finished_step, "identity": self._identity, TOKENIZATION: version}
        self.folder.write(RUN, json.dumps(status, indent=1).encode())

    def _read(self, name: str) -> list[dict[str, Any]]:
        with suppress(Missing):
            return decode_rows(self.folder.read(name))
        return []
