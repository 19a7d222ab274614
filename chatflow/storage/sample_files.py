"""Names, finds and reads the files of a run's `samples/`: one for each step and sampler."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from pydantic import TypeAdapter

from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import RowReader

_NAME = re.compile(r"step-([0-9]+)(.*)\.jsonl")
_BLOCK_BYTES = 8 << 20
_ROW = TypeAdapter(dict[str, Any])


def file_name(step: int, suffix: str) -> str:
    """The flow's first sampler has no `suffix`."""
    return f"step-{step:06d}{suffix}.jsonl"


def suffix_of(name: str) -> str:
    return _NAME.sub(r"\2", name)


def files_by_step(samples: Folder) -> dict[int, list[str]]:
    """In the order of the steps."""
    files = defaultdict(list)
    for name in samples.names():
        if found := _NAME.fullmatch(name):
            files[int(found[1])].append(name)
    return dict(sorted(files.items()))


def stream_samples(samples: Folder, name: str) -> Iterator[tuple[list[dict[str, Any]], int]]:
    """Each sample's rows, with the bytes of their lines. Only an agent's episode has several, one for each branch.

    A file that the run has just removed has none.
    """
    rows, size = list[dict[str, Any]](), 0
    with suppress(Missing), samples.open(name) as file:
        for _, line, row in RowReader(samples / name).parse(_lines(file), _ROW, ended=True):
            if row is None:
                continue
            if rows and not _is_next_branch(rows[-1], row):
                yield rows, size
                rows, size = [], 0
            rows.append(row)
            size += len(line)
    if rows:
        yield rows, size


def _is_next_branch(last: dict[str, Any], row: dict[str, Any]) -> bool:
    """A prompt may come twice in a step, so its numbers alone do not tell one episode from the next."""
    before, index = last.get("branch_index"), row.get("branch_index")
    is_later = isinstance(before, int) and isinstance(index, int) and index > before
    return is_later and all(last.get(key) == row.get(key) for key in ("prompt_index", "sample_index"))


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset. The blocks are large, since each is a request to an object store."""
    offset = 0
    while block := file.read(_BLOCK_BYTES) + file.readline():
        for line in io.BytesIO(block):
            yield offset, line
            offset += len(line)
