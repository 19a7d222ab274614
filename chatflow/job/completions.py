"""Removes the held-out completions of steps that will be evaluated again."""

import os

from chatflow.records.run_files import COMPLETIONS
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import files_by_step, thumbnails_name


def rewind_completions(run: Folder, step: int) -> None:
    """Removes those after `step` from every set, also from one that the config no longer has."""
    for name in (run / COMPLETIONS).names():
        folder = run / COMPLETIONS / name
        if not folder.is_local or os.path.isdir(str(folder)):  # a file manager may have left a file here
            _rewind_set(folder, step)


def _rewind_set(folder: Folder, step: int) -> None:
    if folder.is_local:
        folder.tidy()
    later = [name for each, names in files_by_step(folder).items() if each > step for name in names]
    for name in later:
        folder.remove(thumbnails_name(name))
        folder.remove(name)
    if later and not folder.names():
        folder.remove("")
