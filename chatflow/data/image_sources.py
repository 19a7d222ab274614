"""The places from which a worker reads the images of a dataset."""

import os
import stat
from dataclasses import dataclass, field
from typing import Any, Self

from chatflow.config.paths import job_directory

MAX_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class ImageFile:
    """One of the user's files. A relative `path` is in a Ray job's working directory, of which each node has a copy."""

    path: str

    @classmethod
    def at(cls, path: str) -> Self:
        root = job_directory()
        return cls(path.removeprefix(f"{root}/") if root else path)

    def read(self) -> bytes:
        path = self.path if os.path.isabs(self.path) else os.path.join(job_directory() or "", self.path)
        check_file(path)
        with open(path, "rb") as file:
            return file.read()

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True)
class DriverBytes:
    """A part of a file that has no name, and that the driver holds open. Only the driver's machine can read it."""

    pid: int
    descriptor: int
    start: int
    length: int
    owner: object = field(default=None, compare=False, repr=False)
    """What closes the file once nothing in the driver refers to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return DriverBytes, (self.pid, self.descriptor, self.start, self.length)

    def read(self) -> bytes:
        with open(f"/proc/{self.pid}/fd/{self.descriptor}", "rb") as file:
            file.seek(self.start)
            return file.read(self.length)

    def __str__(self) -> str:
        return "the driver's copy of the data"


def check_file(path: str) -> None:
    """Raises `OSError` unless `path` is a file of an image's size. Opening a pipe would wait for ever."""
    try:
        status = os.stat(path)
    except ValueError as error:
        raise OSError(str(error)) from None
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise OSError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
