"""Makes a fork's config from its parent's, and refuses a folder in which it cannot begin."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from chatflow.config.schema import Config
from chatflow.job.output_dir import stored_names
from chatflow.job.stored_runs import Step, choose_checkpoint, overridden_keys, stored_config
from chatflow.records.errors import Refused
from chatflow.records.run_files import CONFIG, UNFINISHED_FORK
from chatflow.storage.checkpoints import Checkpoint
from chatflow.storage.folder import Folder


@dataclass(frozen=True)
class ForkPoint:
    """The run and the checkpoint from which a fork begins."""

    run: Folder
    config: Config  # the parent's
    step: Step  # as it was asked for
    checkpoint: Checkpoint
    has_overrides: bool  # beyond `output_dir`


def plan_fork(parent: Folder, step: Step, overrides: Sequence[str]) -> tuple[Config, ForkPoint]:
    """The fork's config, and where it begins."""
    own, keys = stored_config(parent, must_exist=False), overridden_keys(overrides)
    checkpoint = choose_checkpoint(parent, own, step)
    if "output_dir" not in keys:
        raise Refused("a fork needs a folder of its own; add output_dir=NEW")
    config = stored_config(parent, overrides)
    if config.compute_flow is None:
        raise Refused("compute_flow: the run was given its flow in Python; add compute_flow=FILE.py:FUNCTION")
    if _is_within(folder := Folder(config.output_dir), parent):
        raise Refused(f"output_dir: a fork never writes to its parent; choose a folder outside {parent}")
    refuse_used(folder)
    if "tracking" not in keys:
        config = _with_own_tracking(config, parent, keys)
    return config, ForkPoint(parent, own, step, checkpoint, keys != {"output_dir"})


def refuse_used(folder: Folder) -> None:
    """A fork begins in an empty folder, or over the files of one that was killed as it copied its checkpoint."""
    names = stored_names(folder)
    if CONFIG in names:
        raise Refused(
            f"output_dir: {folder} holds a run already. Choose another folder, "
            f"or resume that run with: chatflow run {shlex.quote(str(folder / CONFIG))}"
        )
    if names and UNFINISHED_FORK not in names:
        raise Refused(f"output_dir: {folder} holds files ({', '.join(names[:3])}); choose an empty or a new folder")


def _with_own_tracking(config: Config, parent: Folder, keys: set[str]) -> Config:
    """The parent's name and folder would mix the two runs in a tracker."""
    changes: dict[str, str | None] = {} if "tracking.name" in keys else {"name": None}
    if (folder := config.tracking.folder) and "tracking.folder" not in keys:
        name = Folder(config.output_dir).place.rstrip("/").rpartition("/")[2]
        changes["folder"] = None if _is_within(Folder(folder), parent) else f"{folder.rstrip('/')}-{name}"
    return config.model_copy(update={"tracking": config.tracking.model_copy(update=changes)})


def _is_within(folder: Folder, other: Folder) -> bool:
    return f"{folder.place}/".startswith(f"{other.place.rstrip('/')}/")
