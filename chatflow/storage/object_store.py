"""An object store, through `pyarrow.fs`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from chatflow.config.addresses import scrubbed, without_credentials
from chatflow.records.errors import Refused
from chatflow.storage.disk import BLOCK_BYTES


class ObjectStore:
    """A connection to an object store, made on first use in each process."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._connection: tuple[Any, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, (self.uri,)

    @property
    def files(self) -> Any:
        return self._connect()[0]

    def locate(self, path: str) -> str:
        return f"{self._connect()[1].rstrip('/')}/{path}".rstrip("/")

    def names(self, path: str) -> list[str]:
        from pyarrow.fs import FileSelector

        return [entry.base_name for entry in self.files.get_file_info(FileSelector(path))]

    def upload(self, tree: Path, path: str, on_progress: Callable[[], object]) -> None:
        # Largest first: the small files that make a model loadable appear once its weights are there.
        for file in sorted(filter(Path.is_file, tree.rglob("*")), key=lambda file: -file.stat().st_size):
            target = f"{path}/{file.relative_to(tree).as_posix()}"
            with file.open("rb") as source, self.files.open_output_stream(target, compression=None) as stream:
                while block := source.read(BLOCK_BYTES):
                    stream.write(block)
                    on_progress()

    def _connect(self) -> tuple[Any, str]:
        if self._connection is None:
            from pyarrow.fs import FileSystem

            try:
                self._connection = FileSystem.from_uri(self.uri)
            except (ValueError, ImportError, NotImplementedError) as error:
                raise Refused(
                    f"cannot use {without_credentials(self.uri)}: {scrubbed(str(error), self.uri)}; give a folder, "
                    "or a URI such as s3://BUCKET/RUN with special characters percent-encoded"
                ) from None
        return self._connection
