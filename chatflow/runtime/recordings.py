"""Stores what a rank was given for a task, as tensors and JSON, and joins the ranks' shares again."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import torch

from chatflow.data.batch import Batch, from_records, ids_of, records_of
from chatflow.data.routing import without_routing
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.header import RowId
from chatflow.runtime.recorded_images import restored_images, storable_images
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder
from chatflow.storage.nested_state import Nested, flatten
from chatflow.storage.tensors import read_state, write_state

FORMAT = 1
RECORDINGS = "recordings"
_SHARE = re.compile(r"chunk-(\d+)-replica-(\d+)-of-(\d+)")
_log = logging.getLogger("chatflow")


@dataclass(frozen=True)
class Recording:
    """What one task was given, as `debug.record` stores it for `chatflow replay`."""

    task: TaskId
    mini_batches: Sequence[Sequence[RowId]]  # the rows of each mini-batch
    inputs: dict[str, Batch]  # by the node that made each


def task_folder(root: Folder, step: int, node: str) -> Folder:
    return root / f"step-{step}" / quote(node, safe="#:<>")


def record(run: Folder, recording: Recording, replica: int, replicas: int) -> None:
    """A failure is only a warning, since the training does not depend on it."""
    task = recording.task
    folder = task_folder(run / RECORDINGS, task.step, task.node) / f"chunk-{task.chunk}-replica-{replica}-of-{replicas}"
    as_text: set[str] = set()
    images: dict[str, Any] = {}
    try:
        inputs = {
            name: (
                ids_of(batch),
                _storable(storable_images(list(map(without_routing, records_of(batch))), images), as_text),
            )
            for name, batch in recording.inputs.items()
        }
        state = {"format": FORMAT, "parts": recording.mini_batches, "inputs": inputs, "as_text": sorted(as_text)}
        write_state(folder, flatten((state | {"images": images}).items()))
    except RunFailed as error:
        _log.warning("%s was not recorded: %s", task, error)


def _storable(value: Any, as_text: set[str]) -> Any:
    """What only pickle could store becomes its `repr`, and its type is added to `as_text`."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_storable(key, as_text): _storable(item, as_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_storable(item, as_text) for item in value)
    if value is None or isinstance(value, str | int | float | np.ndarray | torch.Tensor):
        return value
    as_text.add(type(value).__name__)
    return repr(value)


def recorded_steps(run: Folder) -> dict[str, list[int]]:
    """By node, in rising order."""
    found = defaultdict(list)
    for step in sorted(int(name[5:]) for name in (run / RECORDINGS).names() if re.fullmatch(r"step-\d+", name)):
        for node in (run / RECORDINGS / f"step-{step}").names():
            found[unquote(node)].append(step)
    return dict(found)


def discard_after(run: Folder, step: int) -> None:
    """Steps that run again may do so on other ranks and chunks, whose files must not mix with the old ones."""
    for name in (run / RECORDINGS).names():
        if re.fullmatch(r"step-\d+", name) and int(name[5:]) > step:
            (run / RECORDINGS).remove(name)


def read_recordings(run: Folder, step: int, node: str) -> list[Recording]:
    """One for each chunk, with the rows of all replicas."""
    folder, chunks = task_folder(run / RECORDINGS, step, node), defaultdict(list)
    shares = filter(None, map(_SHARE.fullmatch, folder.names()))
    for share in sorted(shares, key=lambda share: (int(share[1]), int(share[2]))):
        chunks[int(share[1]), int(share[3])].append(_read_share(folder / share[0]))
    if not chunks:
        raise Refused(f"{folder} holds no recording; choose another step")
    for (chunk, replicas), states in chunks.items():
        if len(states) < replicas:
            _log.warning("only %d of %d replicas recorded chunk %d, so rows are missing", len(states), replicas, chunk)
    if as_text := sorted({kind for states in chunks.values() for state in states for kind in state["as_text"]}):
        _log.warning("values of type %s were recorded as text", ", ".join(as_text))
    return [_join(TaskId(step, node, chunk), states) for (chunk, _), states in chunks.items()]


def _read_share(folder: Folder) -> dict[str, Any]:
    try:
        with read_state(folder) as flat:
            state = Nested(flat)
            if state["format"] > FORMAT:
                raise Refused(f"a newer chatflow wrote {folder} (format {state['format']}); upgrade chatflow")
            inputs = restored_images(state["inputs"], state.get("images", {}))
            return {"parts": state["parts"], "inputs": inputs, "as_text": state["as_text"]}
    except (RunFailed, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refused(f"{folder} is unfinished or damaged ({error}); choose another step, or record it again") from None


def _join(task: TaskId, states: Sequence[Mapping[str, Any]]) -> Recording:
    """Replicas may have been given the same rows, which count once."""
    shares_by_part = zip(*(state["parts"] for state in states), strict=True)
    mini_batches = [list(dict.fromkeys(row for share in shares for row in share)) for shares in shares_by_part]
    rows: dict[str, dict[RowId, Any]] = defaultdict(dict)
    for state in states:
        for name, (ids, records) in state["inputs"].items():
            rows[name].update(zip(ids, records, strict=True))
    inputs = {name: from_records(sorted(each), [each[row] for row in sorted(each)]) for name, each in rows.items()}
    return Recording(task, mini_batches, inputs)
