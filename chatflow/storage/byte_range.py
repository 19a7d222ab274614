"""A part of a stored file, which can be sent to another process and read there."""

from dataclasses import dataclass

from chatflow.storage.folder import Folder


@dataclass(frozen=True)
class ByteRange:
    """`length` bytes of the file `name`, from `start` on. In an object store, reading them takes one request."""

    folder: Folder
    name: str
    start: int
    length: int

    def read(self) -> bytes:
        return bytes(self.folder.read_range(self.name, self.start, self.length))

    def __str__(self) -> str:
        return str(self.folder / self.name)
