"""Names, finds and reads the files of a run's `samples/`: one for each step and sampler."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, BinaryIO

from pydantic import StringConstraints, TypeAdapter, ValidationError

from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import RowReader

_NAME = re.compile(r"step-([0-9]+)(.*)\.jsonl")
_BLOCK_BYTES = 8 << 20
_ROW = TypeAdapter(dict[str, Any])
_THUMBNAILS = TypeAdapter(dict[str, Annotated[str, StringConstraints(max_length=40_000, pattern=r"^[A-Za-z0-9+/=]+$")]])


def file_name(step: int, suffix: str) -> str:
    """The flow's first sampler has no `suffix`."""
    return f"step-{step:06d}{suffix}.jsonl"


def suffix_of(name: str) -> str:
    return _NAME.sub(r"\2", name)


def thumbnails_name(name: str) -> str:
    """The file that has the thumbnails of the images which the samples file `name` refers to."""
    return name.removesuffix(".jsonl") + ".thumbnails.json"


def write_thumbnails(samples: Folder, name: str, thumbnails: dict[str, str]) -> None:
    samples.write(thumbnails_name(name), json.dumps(thumbnails).encode())


def read_thumbnails(samples: Folder, name: str) -> dict[str, str]:
    """JPEG files in base64, by their images' digests. A file that is missing or damaged has none."""
    with suppress(Missing, ValidationError):
        return _THUMBNAILS.validate_json(samples.read(thumbnails_name(name)))
    return {}


def files_by_step(samples: Folder) -> dict[int, list[str]]:
    """The names of each step's files, in the order of the steps."""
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
