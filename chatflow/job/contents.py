"""The contents of the model folders and of the code that a config names, which a resume compares too."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chatflow.compiler.hub_models import HubModels
from chatflow.compiler.preflight import JobSpec
from chatflow.job.code_records import PYTHON, CodeRecord, code_differences, config_keys, record_code
from chatflow.job.file_records import file_differences, read_model_files
from chatflow.job.fingerprint import FUNCTION_FLOW, differences
from chatflow.storage.folder import Folder
from chatflow.storage.model_files import Contents, ModelFiles
from chatflow.storage.run_status import DamagedStatus, RunStatus, read_status


@dataclass(frozen=True)
class JobContents:
    """The checksums of a job's model files, the commits of its hub models, and the digests of its code."""

    files: Mapping[str, ModelFiles]
    code: CodeRecord
    hub: HubModels
    hub_record: Mapping[str, Any]

    @classmethod
    def read(cls, job: JobSpec, folder: Folder) -> "JobContents":
        stored: dict[str, Any] = {}
        with suppress(DamagedStatus):  # `RunFolder` says what is wrong with the file
            stored = _checked((status := read_status(folder)) and status.contents)
        return cls(
            read_model_files(job, stored.get("files", {})), record_code(job), job.hub, job.hub.stored(stored.get("hub"))
        )

    def stored(self) -> dict[str, Any]:
        files = {name: each.contents for name, each in self.files.items()}
        return {"files": files, "python": PYTHON, "code": self.code, "hub": self.hub_record}

    def differences(self, contents: Any, before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
        """Every change since a run stored `contents` and the identity `before`. `now` is this job's identity."""
        stored = _checked(contents)
        files, code = stored.get("files", {}), stored.get("code", {})
        if code and stored.get("python") != PYTHON:
            logging.getLogger("chatflow").warning(
                "the run began on Python %s, so changes to the code of %s may go unnoticed this once",
                *(stored.get("python"), ", ".join(config_keys(code))),
            )
            code = {}
        # An identity has weaker digests of the same things, which count only where the run stored nothing else.
        before = copy.deepcopy(before)
        for name in files.keys() & self.files.keys():
            if isinstance(model := before["models"].get(name), dict):
                model["path"] = now["models"][name]["path"]
        flows = str(before.get("compute_flow")), now["compute_flow"]
        if "compute_flow" in code and all(flow.startswith(FUNCTION_FLOW) for flow in flows):
            before["compute_flow"] = now["compute_flow"]
        yield from differences(before, now)
        yield from file_differences(files, self.files)
        yield from self.hub.differences(stored.get("hub"))
        yield from code_differences(code, self.code)


def _checked(contents: Any) -> dict[str, Any]:
    """Stored contents, or none if they are absent or not in their form."""
    sections = [contents.get("files"), contents.get("code")] if isinstance(contents, dict) else [None]
    whole = all(isinstance(each, dict) and all(isinstance(v, dict) for v in each.values()) for each in sections)
    return contents if whole else {}


def recorded_files(status: RunStatus | None) -> dict[str, Contents]:
    """What a run recorded of its models' folders. The first release recorded nothing."""
    files: dict[str, Contents] = _checked(status and status.contents).get("files", {})
    return files
