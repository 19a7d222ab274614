"""Decides whether a job may write into its `output_dir`, by where that is and by what it holds already."""

from pathlib import Path

from chatflow.config.paths import job_directory
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.run_files import BUDGETS, COMPLETIONS, EVAL_RESULT, RUN
from chatflow.storage.folder import Folder
from chatflow.storage.lease import LEASE_FILE
from chatflow.storage.run_status import has_run_files

STORAGE_TOKEN = ".storage-"
"""The prefix of the files by which a job's workers check that they share its folder."""


def stored_names(folder: Folder) -> list[str]:
    """The folder's entries, without the lease and the file system's own `lost+found`."""
    try:
        return [name for name in folder.names() if not name.startswith((LEASE_FILE, "lost+found"))]
    except RunFailed as error:
        raise Refused(f"output_dir: {error}") from None


def names_to_keep(folder: Folder) -> list[str]:
    """The entries that a new run may not overwrite, which are all but the leavings of a job that trained nothing."""
    names = [name for name in stored_names(folder) if not name.startswith((STORAGE_TOKEN, BUDGETS))]
    if EVAL_RESULT in names:  # `chatflow eval` has written here
        names = [name for name in names if name not in (EVAL_RESULT, COMPLETIONS)]
    return names


def refuse_foreign(folder: Folder) -> None:
    """Refuses a folder that holds files and is no run, since those files belong to someone else."""
    names = names_to_keep(folder)
    if names and RUN not in names and not has_run_files(folder):
        raise Refused(
            f"output_dir: {folder} holds files that are not a chatflow run ({', '.join(names[:3])}); "
            "choose an empty or a new folder"
        )


def refuse_temporary(folder: Folder) -> None:
    """Refuses a folder that would be removed when the Ray job ends."""
    temporary = job_directory()
    if temporary and folder.is_local and Path(str(folder)).resolve().is_relative_to(temporary):
        raise Refused(
            f"output_dir: {folder} is inside the Ray job's temporary copy of its working directory, and would be "
            "lost with it. Give an absolute path on storage that every node shares, or an object store URI."
        )
