"""Names, finds and reads the files of a run's `samples/`: one for each step and sampler."""

import io
import re
from collections import defaultdict
from itertools import accumulate
from typing import TypeVar

from pydantic import TypeAdapter

from chatflow.storage.folder import Folder, Missing
from chatflow.storage.jsonl import RowReader

_NAME = re.compile(r"step-([0-9]+)(.*)\.jsonl")
T = TypeVar("T")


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


def read_samples(samples: Folder, name: str, kind: TypeAdapter[T], size: int | None = None) -> list[T]:
    """The rows that lie whole in the first `size` bytes. A file that the run has just removed has none."""
    try:
        with samples.open(name) as file:
            data = file.read(size) if size else file.read()
    except Missing:
        return []
    lines = io.BytesIO(data).readlines()
    offsets = accumulate(map(len, lines), initial=0)
    return list(RowReader(samples / name).rows(zip(offsets, lines, strict=False), kind, ended=len(data) != size))
