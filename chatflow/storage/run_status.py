"""Reads `run.json`, which says whose a folder is and where its run stands."""

import copy
import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from chatflow.records.errors import Refused
from chatflow.records.run_files import CONFIG, FORMAT, METRICS, RELEASED_TOKENIZATION, RUN, TASKS
from chatflow.storage.append_log import PARTS_SUFFIX
from chatflow.storage.checkpoints import has_manifest
from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import first_problem

_Step = Annotated[int, Field(ge=1)]


class DamagedStatus(Refused):
    """`run.json` cannot be used. The message says why, and the caller adds what to do."""


class ForkedFrom(BaseModel):
    """The run and the step from which a fork began. The run may be gone."""

    run: str
    step: _Step


class EarlyStop(BaseModel):
    """Why a run ended before its last step, with the settings that it had. Raising one of those lets it go on."""

    step: _Step
    reason: str
    steps: _Step
    patience: int | None = None  # if that is what ended it

    def holds_for(self, steps: int, patience: int | None) -> bool:
        is_more_patient = self.patience is not None and (patience is None or patience > self.patience)
        return self.step <= steps <= self.steps and not is_more_patient


class RunStatus(BaseModel):
    """The content of `run.json`. Keys that a later release added are kept."""

    model_config = ConfigDict(strict=True, extra="allow", frozen=True)

    format: int
    finished_step: _Step | None
    committed_step: _Step | None = None  # of the newest checkpoint. The first release did not record it
    steps: _Step | None = None  # the run's length, which a config with `data.epochs` does not state
    stopped: EarlyStop | None = None
    forked_from: ForkedFrom | None = None
    new_models: list[str] = []  # those that a fork changes, and that the checkpoint from which it began lacks
    identity: dict[str, Any] = {}  # what a resume is compared with
    contents: Any = None  # of its model folders and its code, which earlier releases did not record
    tokenization: int = RELEASED_TOKENIZATION  # the way in which the run reads and encodes rows
    exports: dict[str, dict[str, int]] | None = None  # by model, the size of each file that a finished run exported

    @property
    def has_released_tokenization(self) -> bool:
        """Whether the run has so far read and encoded its rows as the first release did."""
        return self.tokenization == RELEASED_TOKENIZATION

    def checked_identity(self, folder: Folder) -> dict[str, Any]:
        """A copy of the identity. Raises `DamagedStatus` if it lacks a part. Only some releases store `episodes`."""
        for key in ("params", "data", "sampling", "episodes", "schedule", "models"):
            if not isinstance(self.identity.get(key, {} if key == "episodes" else None), dict):
                raise DamagedStatus(f"{folder / RUN} is damaged (identity.{key} is no mapping)")
        if "train" not in self.identity["data"]:
            raise DamagedStatus(f"{folder / RUN} is damaged (identity.data.train is missing)")
        return copy.deepcopy(self.identity)

    def write(self, folder: Folder) -> None:
        folder.write(RUN, json.dumps(self.model_dump(), indent=1).encode())


def read_status(folder: Folder) -> RunStatus | None:
    """None if `folder` holds no run. Raises `DamagedStatus`, also where a run has lost the file."""
    place = folder / RUN
    try:
        stored = json.loads(folder.read(RUN))
    except Missing:
        if has_run_files(folder):
            raise DamagedStatus(f"{place} is missing") from None
        return None
    except (ValueError, RecursionError):
        raise DamagedStatus(f"{place} is damaged (not JSON)") from None
    if isinstance(stored, dict) and isinstance(version := stored.get("format"), int) and version > FORMAT:
        raise Refused(f"a newer chatflow wrote {place} (format {version}); upgrade chatflow")
    try:
        return RunStatus.model_validate(stored)
    except ValidationError as error:
        raise DamagedStatus(f"{place} is damaged ({first_problem(error)})") from None


def has_run_files(folder: Folder) -> bool:
    """Whether its other files show that a folder is a run's."""
    names = {name.removesuffix(PARTS_SUFFIX) for name in folder.names()}
    return {CONFIG, METRICS, TASKS} <= names or has_manifest(folder)
