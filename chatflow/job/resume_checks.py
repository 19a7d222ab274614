"""Refuses to resume a run with a job that would train it otherwise, and names the changes."""

import logging
from typing import Any

from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.released_runs import has_trained
from chatflow.job.contents import JobContents
from chatflow.job.fingerprint import stored_rows, with_later_settings, without_secrets
from chatflow.job.released_tokens import token_warning
from chatflow.records.errors import Refused
from chatflow.storage.checkpoints import Checkpoints
from chatflow.storage.folder import Folder
from chatflow.storage.run_status import DamagedStatus, RunStatus, has_run_files

_log = logging.getLogger("chatflow")


def changes_since(
    stored: RunStatus, before: dict[str, Any], job: JobSpec, now: dict[str, Any], contents: JobContents
) -> list[str]:
    """How `job` trains otherwise than the run of `stored` did. `before` and `now` are their identities."""
    if stored.has_released_tokenization and job.train.dataset.had_fingerprint(stored_rows(before)):
        before["data"]["train"] = now["data"]["train"]  # the same files, of which more is read now
    return list(contents.differences(stored.contents, with_later_settings(without_secrets(before, now, job)), now))


def check_resume(
    folder: Folder, stored: RunStatus, job: JobSpec, now: dict[str, Any], contents: JobContents, allow_changes: bool
) -> None:
    """Refuses `job`, whose identity is `now`, if it differs from the run in `folder`. With `allow_changes` it warns."""
    before = stored.checked_identity(folder)
    if not (stored.committed_step or has_trained(folder)):
        return  # nothing was trained, as when the first step met a bug that has now been fixed
    changes = "\n".join(f"  {change}" for change in changes_since(stored, before, job, now, contents))
    if changes and not allow_changes:
        raise Refused(
            f"output_dir: {folder} holds a run that was trained otherwise:\n{changes}\n"
            "Choose another output_dir, undo the change, or go on with it by --allow-changes."
        )
    if changes:
        _log.warning("resuming with changes:\n%s", changes)
    if stored.has_released_tokenization and (warning := token_warning(job)):
        _log.warning("%s", warning)


def check_resume_without_status(
    folder: Folder, checkpoints: Checkpoints, damage: DamagedStatus, allow_changes: bool
) -> None:
    """Without `run.json` there is nothing to compare with, so a resume needs a whole checkpoint and `allow_changes`."""
    if not has_run_files(folder):
        raise Refused(
            f"output_dir: {damage}, or is not chatflow's. The folder has no checkpoint; choose another output_dir"
        )
    if (checkpoint := checkpoints.latest(lambda message: None)) is None:
        raise Refused(
            f"output_dir: {damage}, and the run has no whole checkpoint to go on from. "
            "Restore its files from a copy, choose another output_dir, or remove this one to start again."
        )
    if not allow_changes:
        raise Refused(
            f"output_dir: {damage}, so this config cannot be compared with the run's. Restore the file from "
            f"a copy, or go on unchecked from the checkpoint of step {checkpoint.step} by --allow-changes."
        )
    _log.warning("%s, so this config was not compared with the run's; the file is written again", damage)
