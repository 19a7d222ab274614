"""The job's own work on the workers: saving, restoring, exporting, and checking the storage."""

import socket
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chatflow.data.nested_state import Nested, flatten
from chatflow.data.storage import Folder
from chatflow.data.tensor_files import read_state, write_state
from chatflow.flow.role import Role
from chatflow.job.code_digest import file_digest
from chatflow.records.errors import Refused, RunFailed


def save(role: Role, folder: Folder) -> Any:
    state = role.state_dict()
    items = flatten(state.items() if isinstance(state, Mapping) else state)
    if role.mesh.rank == 0:
        return write_state(folder / role.name, items, role.progress)
    for _ in items:  # gathering a sharded tensor takes every rank
        role.progress()
    return None


def restore(role: Role, folder: Folder) -> None:
    with read_state(folder / role.name, role.progress) as state:
        role.load_state_dict(Nested(state))


def export(role: Role, folder: Folder) -> None:
    if role.mesh.rank:
        return role.export(None)
    with (folder / "export").staged(role.name, role.progress) as stage:
        role.export(stage)


def check_node(folder: Folder, token: str, code: Mapping[str, str]) -> None:
    """What every worker checks as it starts. `code` has the digests of the user's files."""
    check_storage(folder, token)
    for file, digest in code.items():
        if not Path(file).is_file():
            raise Refused(f"{socket.gethostname()} has no {file}; submit the run as a Ray job with --working-dir")
        if file_digest(Path(file)) != digest:
            raise Refused(f"{file} has changed since the job began; undo that, or resume with --allow-changes")


def check_storage(folder: Folder, token: str) -> None:
    """Refuses a run folder that this node does not share with the driver, who wrote the file `token`."""
    try:
        if folder.exists(token):
            folder.write(probe := f"{token}-{uuid.uuid4().hex}", b"")
            return folder.remove(probe)
        problem = "is not the folder that the driver sees there"
    except RunFailed as error:
        problem = f"cannot be written ({error})"
    raise Refused(
        f"output_dir: on {socket.gethostname()}, {folder} {problem}. "
        "Use storage that every node shares, or an object store URI."
    )
