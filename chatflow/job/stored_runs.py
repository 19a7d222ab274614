"""Reads another job's run folder, which may be in use: its config, and the checkpoint that a command names."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from chatflow.config.load import load_config
from chatflow.config.schema import Config
from chatflow.job.best_steps import BestSteps
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.run_files import CONFIG
from chatflow.report.logs import metrics_log
from chatflow.storage.checkpoints import Checkpoint, Checkpoints, Damaged
from chatflow.storage.folder import Folder

Step = int | Literal["best"] | None
"""A checkpoint as `--step` names it. None means the newest."""
_MOST_LISTED = 20


def stored_config(
    run: Folder, overrides: Sequence[str] = (), *, must_exist: bool = True, needs_secrets: bool = True, advice: str = ""
) -> Config:
    """The run's `config.yaml`, as `load_config` reads it. If that refuses it, `advice` is added."""
    try:
        text = run.read(CONFIG)
    except RunFailed as error:
        raise Refused(f"{error}; name a run's output_dir") from None
    keys = overridden_keys(overrides)
    # The config has the commit of each hub model, which another model would not have.
    moved = [key.removesuffix("path") for key in keys if re.fullmatch(r"models\.\w+\.path", key)]
    overrides = [*(f"{model}revision=null" for model in sorted(moved)), *overrides]
    with tempfile.TemporaryDirectory(prefix="chatflow-") as scratch:
        file = Path(str(run) if run.is_local else scratch, CONFIG)
        if not run.is_local:
            file.write_bytes(text)
        try:
            return load_config(file, overrides, must_exist=must_exist, needs_secrets=needs_secrets)
        except Refused as error:
            raise Refused(f"{str(error).replace(scratch, str(run))}\n{advice}".rstrip()) from None


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0].strip() for override in overrides}


def choose_checkpoint(run: Folder, config: Config, step: Step) -> Checkpoint:
    """Refuses a step without a whole checkpoint, and lists those that have one. `config` is the run's."""
    checkpoints = Checkpoints(run, config.checkpoint.keep)
    if not (steps := checkpoints.steps()):
        reason = "its checkpoint.every is null" if config.checkpoint.every is None else "wait until it has saved one"
        raise Refused(f"{run} has no checkpoint; {reason}")
    chosen = _best_step(run, config, steps) if step == "best" else steps[0] if step is None else step
    if chosen not in steps:
        raise Refused(f"--step: {run} has no checkpoint of step {chosen}; {_choices(steps)}")
    try:
        return checkpoints.at(chosen)
    except Damaged as damage:
        raise Refused(f"--step: {damage}; {_choices([each for each in steps if each != chosen])}") from None


def choose_again_if_pruned(run: Folder, config: Config, step: Step, chosen: Checkpoint) -> Checkpoint:
    """A run that is still training may have pruned `chosen` while this command was starting."""
    return choose_checkpoint(run, config, step) if _is_pruned(run, chosen) else chosen


@contextmanager
def reading(run: Folder, checkpoint: Checkpoint) -> Iterator[None]:
    """A block that reads the checkpoint. If it fails because the run has pruned that, the error says so."""
    try:
        yield
    except (Refused, RunFailed, OSError):
        if not _is_pruned(run, checkpoint):
            raise
        raise RunFailed(
            f"{run} has pruned its checkpoint of step {checkpoint.step} while that was being read. Repeat the command "
            "with a newer step. If the run saves too often for that, resume it with a higher checkpoint.keep."
        ) from None


def _is_pruned(run: Folder, checkpoint: Checkpoint) -> bool:
    return checkpoint.step not in Checkpoints(run, keep=1).steps()


def _best_step(run: Folder, config: Config, steps: Sequence[int]) -> int:
    if not (watched := config.checkpoint.keep_best):
        raise Refused(f"--step: the run has no checkpoint.keep_best, so no step is its best; {_choices(steps)}")
    if (step := BestSteps(watched, metrics_log(run).rows()).announce(steps)) is None:
        raise Refused(f"--step: no saved step has a value of {watched.metric}; {_choices(steps)}")
    return step


def _choices(steps: Sequence[int]) -> str:
    """`steps` has the newest first."""
    if not steps:
        return "the run has no other checkpoint"
    more = f", or one of {len(steps) - _MOST_LISTED} earlier ones" if len(steps) > _MOST_LISTED else ""
    return f"choose from steps {', '.join(map(str, sorted(steps[:_MOST_LISTED])))}{more}"
