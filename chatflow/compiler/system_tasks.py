"""The job's own work on the workers: saving, restoring and exporting."""

from collections.abc import Mapping
from typing import Any

from chatflow.flow.role import Role
from chatflow.storage.folder import Folder
from chatflow.storage.nested_state import Nested, flatten
from chatflow.storage.tensors import read_state, write_state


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
