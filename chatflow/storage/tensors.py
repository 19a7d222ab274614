"""Writes named tensors and values as safetensors shards plus one JSON file, and reads them back lazily.

Recordings are stored in this way, and so are the models of a checkpoint in format 1.
"""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from chatflow.records.errors import RunFailed
from chatflow.storage.disk import BLOCK_BYTES
from chatflow.storage.folder import FileRecord, Folder, no_progress, record_of
from chatflow.storage.threads import THREADS

SHARD_BYTES = 128 << 20
_MAX_HEADER_SIZE = 1 << 19  # characters: safetensors refuses a huge header, which many small tensors would make
_ENTRY_SIZE = 64  # about what a tensor's type, shape and offsets take in the header
_INDEX = "state.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class ShardWriter:
    """A buffer that gathers tensors into shards of at most `max_bytes`, and passes each full one to `write`.

    A larger tensor gets a shard to itself. With `copy`, the caller may change a tensor once `add` returns.
    """

    def __init__(self, write: Callable[[dict[str, torch.Tensor]], object], max_bytes: int, *, copy: bool) -> None:
        self._write, self._max_bytes, self._copy = write, max_bytes, copy
        self._tensors: dict[str, torch.Tensor] = {}
        self._data_bytes = self._header_size = 0
        self._written = 0

    def add(self, key: str, tensor: torch.Tensor) -> int:
        """Returns the number of the shard that holds the tensor, counted from 0."""
        if self._data_bytes + tensor.nbytes > self._max_bytes or self._header_size > _MAX_HEADER_SIZE:
            self.flush()
        number, alone = self._written, tensor.nbytes > self._max_bytes
        # A tensor that is alone in its shard is written at once, which spares the largest ones a copy.
        copy = self._copy and not alone
        self._tensors[key] = tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
        self._data_bytes += tensor.nbytes
        self._header_size += len(key) + _ENTRY_SIZE
        if alone:
            self.flush()
        return number

    def flush(self) -> None:
        """Writes the tensors that are still held. Call it after the last `add`."""
        if self._tensors:
            self._write(self._tensors)
            self._written += 1
        self._tensors, self._data_bytes, self._header_size = {}, 0, 0


def write_state(
    folder: Folder,
    items: Iterable[tuple[str, Any]],
    on_progress: Callable[[], object] = no_progress,
    shard_bytes: int = SHARD_BYTES,
) -> dict[str, FileRecord]:
    """Streams `items` into `folder`, and returns each file's record by name.

    A value is copied as it arrives, so `items` may free or reuse it afterwards. A tensor larger than
    `shard_bytes` gets a shard to itself. Tuples come back as lists, and NumPy scalars as Python's.
    """
    records: dict[str, FileRecord] = {}
    index: dict[str, dict[str, Any]] = {}

    def write(name: str, data: bytes) -> None:
        folder.write(name, data, on_progress)
        records[name] = record_of(data)

    def write_shard(tensors: dict[str, torch.Tensor]) -> None:
        write(_shard_name(len(records)), safetensors.torch.save(tensors))

    shards = ShardWriter(write_shard, shard_bytes, copy=True)
    for key, value in items:
        with checking_item(key, index, folder):
            if isinstance(value, torch.Tensor | np.ndarray):
                kind = "numpy" if isinstance(value, np.ndarray) else "torch"
                index[key] = {kind: _shard_name(shards.add(key, as_tensor(value)))}
            else:
                index[key] = {"value": copy_json(value)}
        on_progress()
    shards.flush()
    write(_INDEX, json.dumps(index).encode())
    return records


@contextmanager
def checking_item(key: str, earlier: Container[str], folder: Folder) -> Iterator[None]:
    """Refuses a key that cannot be stored, and explains an error of `as_tensor` or `copy_json` inside."""
    if not isinstance(key, str) or key in earlier or key == "__metadata__" or len(key) > 10_000:
        raise RunFailed(f"cannot save {key!r} in {folder}: each key must be a short string of its own")
    try:
        yield
    except (TypeError, RecursionError) as error:
        raise RunFailed(
            f'cannot save "{key}" in {folder}: {error}; state may hold tensors and NumPy arrays, '
            "each under a key of its own, and values that JSON can hold"
        ) from None


class StoredState(Mapping[str, Any]):
    """A read-only mapping of what `write_state` wrote.

    Keys may be looked up in any order. A look-up reads only that tensor, into CPU memory of its own.
    """

    def __init__(self, folder: Folder, on_progress: Callable[[], object] = no_progress) -> None:
        self._folder, self._on_progress = folder, on_progress
        self._index: dict[str, dict[str, Any]] = json.loads(folder.read(_INDEX))
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}  # by shard: the data's offset, and the header

    def __getitem__(self, key: str) -> Any:
        ((kind, content),) = self._index[key].items()
        if kind == "value":
            return copy_json(content)
        tensor = self._read_tensor(content, key)
        return tensor.numpy() if kind == "numpy" else tensor

    def __contains__(self, key: object) -> bool:
        return key in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._headers.clear()

    def _read_tensor(self, shard: str, key: str) -> torch.Tensor:
        # Not by safetensors, which opens only local files, or else decodes a whole shard: that takes twice the
        # shard's memory, repeats for look-ups out of order, and shows no progress. So this reads a byte range.
        with self._folder.open(shard) as file:
            if shard not in self._headers:
                length = int.from_bytes(file.read(8), "little")
                self._headers[shard] = 8 + length, json.loads(file.read(length))
            start, entries = self._headers[shard]
            entry = entries[key]
            tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu")
            if tensor.numel():
                file.seek(start + entry["data_offsets"][0])
                buffer = tensor.view(-1).view(torch.uint8).numpy()
                step = BLOCK_BYTES * (1 if self._folder.is_local else THREADS)  # a store splits a read among threads
                for offset in range(0, len(buffer), step):
                    block = buffer[offset : offset + step]
                    if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                        raise RunFailed(f'cannot read "{key}": {self._folder / shard} is cut short')
                    self._on_progress()
        return tensor


def read_state(folder: Folder, on_progress: Callable[[], object] = no_progress) -> StoredState:
    """The state in `folder`, in the order written. It verifies no checksum, which `Checkpoints` does."""
    return StoredState(folder, on_progress)


def _shard_name(number: int) -> str:
    return f"tensors-{number:05}.safetensors"


def as_tensor(value: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if value.layout != torch.strided or value.is_meta:
        raise TypeError("it is not a dense tensor with data")
    if value.dtype not in DTYPES.values():
        raise TypeError(f"its type is {value.dtype}")
    return value.detach()


def copy_json(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [copy_json(item) for item in value]
    if not isinstance(value, dict):
        raise TypeError(f"it holds a {type(value).__name__}")
    if not all(isinstance(key, str) for key in value):
        raise TypeError("it holds a dict whose keys are not strings, which would come back as strings")
    return {key: copy_json(item) for key, item in value.items()}
