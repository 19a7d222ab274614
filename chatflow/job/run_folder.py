"""The run folder: where its run stands, and from where a job may go on."""

import json
import logging
import shlex
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from chatflow.compiler.preflight import JobSpec
from chatflow.config.load import dump_config
from chatflow.config.placeholders import code_placeholder
from chatflow.data.dataset import ReleasedDataset
from chatflow.job.completions import rewind_completions
from chatflow.job.contents import JobContents
from chatflow.job.exports import find_lost_exports
from chatflow.job.fingerprint import identify, without_secrets
from chatflow.job.resume_checks import check_resume, check_resume_without_status
from chatflow.job.sample_retention import SampleRetention
from chatflow.job.step_logs import StepLogs, cut_after
from chatflow.job.stored_secrets import remove_stored_secrets
from chatflow.records.errors import Refused
from chatflow.records.events import TaskEvent
from chatflow.records.run_files import (
    CONFIG,
    CURRENT_TOKENIZATION,
    EVAL_RESULT,
    EXPORT,
    FORMAT,
    GRAPH,
    RELEASED_TOKENIZATION,
    SAMPLES,
)
from chatflow.report.outline import outline
from chatflow.report.stored import DamagedFile, read_boxes, read_settings
from chatflow.storage.checkpoints import Checkpoint, Checkpoints
from chatflow.storage.folder import Folder
from chatflow.storage.lease import Lease
from chatflow.storage.run_status import DamagedStatus, EarlyStop, ForkedFrom, RunStatus, read_status
from chatflow.tracking.metrics import Metrics

_log = logging.getLogger("chatflow")


class RunFolder:
    """A run's `output_dir`, held under a lease. Making one refuses a job that may not resume the run there.

    The driver writes the status, the logs and the checkpoints' manifests through it. Workers write samples and weights.
    """

    def __init__(
        self, folder: Folder, lease: Lease, job: JobSpec, allow_changes: bool, contents: JobContents | None = None
    ) -> None:
        self.folder, self._lease, self._job = folder, lease, job
        self._changing_status = threading.Lock()  # checkpoints are committed from a thread
        self._identity = identify(job)
        self.contents = contents or JobContents.read(job, folder)
        self.checkpoints = Checkpoints(folder, job.config.checkpoint.keep)
        self.logs, self._samples = StepLogs(folder), SampleRetention(folder / SAMPLES, job, allow_changes)
        self._status = RunStatus(format=FORMAT, finished_step=None, committed_step=None)
        try:
            if stored := read_status(folder):
                check_resume(folder, stored, job, self._identity, self.contents, allow_changes)
                self._status = stored
                remove_stored_secrets(folder, lambda identity: without_secrets(identity, self._identity, job))
        except DamagedStatus as damage:
            check_resume_without_status(folder, self.checkpoints, damage, allow_changes)
        if "committed_step" not in self._status.model_fields_set:  # as in a run of the first release
            committed = max(self.logs.saved_steps() - self.checkpoints.attempted_steps(), default=0)
            self._status = self._status.model_copy(update={"committed_step": committed or None})

    @property
    def finished_step(self) -> int | None:
        return self._status.finished_step

    @property
    def early_stop(self) -> EarlyStop | None:
        """The stored decision to end early, unless this job has raised the setting that led to it."""
        stop, config = self._status.stopped, self._job.config
        return stop if stop and stop.holds_for(config.steps, config.eval.patience) else None

    @property
    def last_step(self) -> int:
        return stop.step if (stop := self.early_stop) else self._job.config.steps

    def stop_early(self, stop: EarlyStop) -> None:
        self._write_status(stopped=stop)

    def lost_exports(self, models: Sequence[str]) -> list[str]:
        """Those of a finished run's models whose export must be written again. Refuses if it cannot be."""
        (exports := self.folder / EXPORT).tidy()
        lost = find_lost_exports(exports, models, self._status.exports, networks=self._job.model_info)
        if not lost:
            return []
        problems, checkpoint = "; ".join(lost.values()), self.checkpoints.latest(_log.warning)
        if checkpoint is None or checkpoint.step != self.finished_step:
            further = f", raise steps to train on from step {checkpoint.step}" if checkpoint else ""
            raise Refused(
                f"output_dir: {problems}, and there is no whole checkpoint of step {self.finished_step} "
                f"to export from. Put the export or that checkpoint back{further}, or choose another output_dir."
            )
        _log.warning("%s, so it is exported again from the checkpoint of step %d", problems, checkpoint.step)
        return list(lost)

    def tidy_finished(self) -> None:
        """Mends a finished run's small files, and removes what a later job that failed at its start has left."""
        assert self.finished_step
        self._lease.check()
        stored, config = self._stored_settings(), self._job.config
        if (stored.get("data.epochs") or stored.get("steps")) != (config.data.epochs or config.steps):
            self._write_config()
        self._samples.rewind(self.finished_step, self._recorded_step())
        rewind_completions(self.folder, self.finished_step)
        self.logs.join()
        self.logs.check_ended(self.finished_step)

    def resume_point(self) -> Checkpoint | None:
        """Where a new job begins. Refuses to go back to the start over a run that had got somewhere safe."""
        damaged: list[str] = []
        checkpoint, committed = self.checkpoints.latest(damaged.append), self._status.committed_step
        steps, reached = (self._job.config.steps, max(checkpoint.step if checkpoint else 0, self.finished_step or 0))
        for message in damaged:
            _log.warning("%s", message)
        if reached > steps:
            key = self._job.config.length_key
            raise Refused(
                f"{key}: the run in {self.folder} has reached step {reached}; raise {key}, or choose another output_dir"
            )
        place = self.folder / "checkpoints"
        if checkpoint is None and (damaged or committed or self.finished_step):
            saved = f", although it saved step {committed}. Put that back into {place}," if committed else ";"
            raise Refused(
                f"output_dir: the run in {self.folder} has no whole checkpoint to go on from{saved} "
                "choose another output_dir, or remove this one to start again"
            )
        if checkpoint and committed and checkpoint.step < committed:
            _log.warning(
                "the run saved step %d, but the newest whole checkpoint in %s is of step %d; later steps run again",
                *(committed, place, checkpoint.step),
            )
        return checkpoint

    def refuse_unsaved(self, checkpoint: Checkpoint, changed: Sequence[str]) -> None:
        """Refuses a job whose flow changes a model that `checkpoint` lacks. Only a fork may add one."""
        known = {*checkpoint.models(), *self.models_not_in(checkpoint)}
        if unsaved := [model for model in changed if model not in known]:
            raise Refused(
                f"models.{unsaved[0]}: the flow now changes this model, and the checkpoint of step {checkpoint.step} "
                f"does not hold it. To add it to the run, use: chatflow fork {shlex.quote(str(self.folder))} "
                "output_dir=NEW, with your changes."
            )

    def pass_over(self, checkpoint: Checkpoint, damage: str, exported: Sequence[str]) -> None:
        """Has `resume_point` skip a checkpoint in which the workers met damage. Refuses if it was to be exported."""
        self.checkpoints.mark_damaged(checkpoint, damage)
        if self.finished_step == self.last_step:
            self.lost_exports(exported)

    def begin(self) -> None:
        """Writes this job's config and status. A finished run keeps its status until it has trained a further step."""
        if self.finished_step is None:
            self._write_status()
        self._stored_settings()  # for its warning
        self._write_config()

    def begin_fork(self, origin: ForkedFrom, new_models: list[str], stop: EarlyStop | None) -> None:
        """Makes a run of a folder that has been given another run's checkpoint."""
        self._write_status(committed_step=origin.step, forked_from=origin, new_models=new_models, stopped=stop)
        self._write_config()

    def models_not_in(self, checkpoint: Checkpoint) -> list[str]:
        """The models that a fork has added, if this is the checkpoint from which it began."""
        origin = self._status.forked_from
        return self._status.new_models if origin and origin.step == checkpoint.step else []

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Removes what was written after `checkpoint`, so that each step is there once. None removes step 0 too."""
        self._lease.check()
        step = checkpoint.step if checkpoint else None
        if (self.finished_step or self._status.committed_step) != step:
            self._write_status(finished_step=None, committed_step=step)
        if self._status.stopped and self._status.stopped.step != step:
            self._write_status(stopped=None)
        if step is None and (row := self.last_row()) and row["step"]:
            _log.warning("no checkpoint holds the run's %d steps, so their metrics and samples are lost", row["step"])
        last = -1 if step is None else step
        self._samples.rewind(last, self._recorded_step())  # first, since it goes by the metrics
        self.logs.rewind(last, may_lack_row=bool(checkpoint and checkpoint.state.get("before_evaluation")))
        rewind_completions(self.folder, last)
        self.folder.remove(EVAL_RESULT)  # of a `chatflow eval` before the run, whose completions are now gone
        for place in (self.folder, self.folder / EXPORT):
            place.tidy()
        self.checkpoints.discard_unfinished()

    def record(self, row: Metrics | None, events: Sequence[TaskEvent]) -> None:
        self._lease.check()
        if row and self.finished_step:
            self._write_status(finished_step=None)
        self.logs.append(row, events)
        if row and row["step"]:
            self._samples.step_ended(int(row["step"]))

    def last_row(self) -> Metrics | None:
        return next(iter(self.logs.latest_metrics(1)), None)

    def drop_row(self, step: int) -> None:
        """Removes the metrics of `step`, which is the last, and leaves its tasks and samples."""
        self._lease.check()
        cut_after(self.logs.metrics, step - 1)

    def commit(
        self, step: int, attempt: Folder, files: Mapping[str, Any], state: Mapping[str, Any], prune: bool = True
    ) -> None:
        self._lease.check()
        if self.finished_step:  # a step that is evaluated is saved before its row is recorded
            self._write_status(finished_step=None)
        self.checkpoints.commit(step, attempt, files, state, prune)
        self._write_status(committed_step=step)

    def withdraw_checkpoints(self, first_step: int) -> int | None:
        """Removes the checkpoints from `first_step` on. Returns the step of the one that a resume will then take."""
        self._lease.check()
        kept = self.checkpoints.before(first_step)
        self._write_status(committed_step=kept.step if kept else None)  # first, or a kill would leave it too high
        self.checkpoints.withdraw(first_step)
        return self._status.committed_step

    def end_logs(self) -> None:
        """Joins the parts of each log into one file, and writes the trace. Call it however the job ends."""
        self._lease.check()
        self.logs.join()
        self.logs.write_trace()

    def finish(self) -> None:
        """Marks the run as complete, with the size of each exported file."""
        self._samples.prune()  # a job that resumes from the last step ends no step
        exports = self.folder / EXPORT
        files = {model: (exports / model).sizes() for model in exports.names() if model in self._job.roles}
        self._write_status(finished_step=self.last_step, stopped=self.early_stop, exports=files)

    def metrics(self) -> list[Metrics]:
        """Every row, which takes longer the longer the run is."""
        return list(self.logs.metrics.rows(ended=self.finished_step is not None))

    def _recorded_step(self) -> int | None:
        return self.logs.metrics.step_of(row) if (row := self.last_row()) else None

    def _write_status(self, **changes: Any) -> None:
        self._lease.check()
        is_released = isinstance(self._job.train.dataset, ReleasedDataset)
        own = {
            "steps": self._job.config.steps,
            "identity": self._identity,
            "contents": self.contents.stored(),
            "tokenization": RELEASED_TOKENIZATION if is_released else CURRENT_TOKENIZATION,
            "exports": None,
        }
        with self._changing_status:
            status = self._status.model_copy(update=own | changes)
            status.write(self.folder)
            self._status = status

    def _stored_settings(self) -> dict[str, Any]:
        """The settings in `config.yaml`. If that or `graph.json` is damaged, it warns and returns none."""
        try:
            read_boxes(self.folder)
            return read_settings(self.folder)
        except DamagedFile as damage:
            _log.warning("%s, and is written again", damage)
            return {}

    def _write_config(self) -> None:
        config = self._job.config
        named = config.model_copy(update={"compute_flow": config.compute_flow or code_placeholder(self._job.flow)})
        self.folder.write(CONFIG, dump_config(named).encode())
        self.folder.write(GRAPH, json.dumps([asdict(box) for box in outline(self._job.graph, config)]).encode())
