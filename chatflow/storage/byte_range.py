"""A part of a stored file, which can be sent to another process and read there."""

from dataclasses import dataclass

from chatflow.storage.folder import Folder


@dataclass(frozen=True)
class ByteRange:
    """Reading it takes one request to an object store."""

    folder: Folder
    name: str
    start: int
    length: int

    def read(self) -> bytes:
        return bytes(self.folder.read_range(self.name, self.start, self.length))

    def __str__(self) -> str:
        return str(self.folder / self.name)
