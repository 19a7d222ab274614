"""Writes named tensors and values as safetensors shards plus one JSON file, and reads them back lazily."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from chatflow.records.errors import RunFailed
from chatflow.storage.disk import BLOCK_BYTES
from chatflow.storage.folder import FileRecord, Folder, no_progress

SHARD_BYTES = 128 << 20
_HEADER_BYTES = 1 << 20  # the most that the header of a shard may take
_INDEX = "state.json"
_DTYPES = {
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
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Shard:
    """Lays out safetensors files in one reused buffer. The library's writer would copy each twice more."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffer = np.empty(0, np.uint8)  # room for the header, then the data
        self.entries: list[str] = []
        self._header_bytes = self._data_bytes = 0

    def fits(self, tensor: torch.Tensor) -> bool:
        return (
            self._data_bytes + tensor.nbytes <= self._capacity
            and self._header_bytes < _HEADER_BYTES // 2
            and self._data_bytes % tensor.itemsize == 0  # the format has no padding to align a tensor with
        )

    def add(self, key: str, tensor: torch.Tensor) -> None:
        start, end = self._data_bytes, self._data_bytes + tensor.nbytes
        if (size := _HEADER_BYTES + max(end, self._capacity)) != len(self._buffer):
            self._buffer = np.empty(size, np.uint8)  # the size changes only while the shard is empty
        if tensor.numel():
            place = torch.from_numpy(self._buffer[_HEADER_BYTES + start : _HEADER_BYTES + end])
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        entry = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        self.entries.append(f"{json.dumps(key)}:{json.dumps(entry)}")
        self._header_bytes += len(self.entries[-1]) + 1
        self._data_bytes = end

    def take(self) -> memoryview:
        """The file so far, valid until the next `add`, which starts another."""
        header = f"{{{','.join(self.entries)}}}".encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header
        file = self._buffer.data[_HEADER_BYTES - len(header) : _HEADER_BYTES + self._data_bytes]
        file[: len(header)] = header
        self.entries, self._header_bytes, self._data_bytes = [], 0, 0
        return file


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
    shard = _Shard(shard_bytes)

    def write(name: str, data: bytes | memoryview) -> None:
        folder.write(name, data, on_progress)
        records[name] = {"size": len(data), "crc32": zlib.crc32(data)}

    def shard_name() -> str:
        return f"tensors-{len(records):05}.safetensors"

    for key, value in items:
        if not isinstance(key, str) or key in index or key == "__metadata__" or len(key) > 10_000:
            raise RunFailed(f"cannot save {key!r} in {folder}: each key must be a short string of its own")
        try:
            if isinstance(value, torch.Tensor | np.ndarray):
                tensor = _as_tensor(value)
                if shard.entries and not shard.fits(tensor):
                    write(shard_name(), shard.take())
                shard.add(key, tensor)
                index[key] = {"numpy" if isinstance(value, np.ndarray) else "torch": shard_name()}
            else:
                index[key] = {"value": _copy_json(value)}
        except (TypeError, RecursionError) as error:
            raise RunFailed(
                f'cannot save "{key}" in {folder}: {error}; state may hold tensors and NumPy arrays, '
                "each under a key of its own, and values that JSON can hold"
            ) from None
        on_progress()
    if shard.entries:
        write(shard_name(), shard.take())
    write(_INDEX, json.dumps(index).encode())
    return records


class State(Mapping[str, Any]):
    """What `write_state` wrote. A look-up reads that one tensor, in any order, into CPU memory of its own."""

    def __init__(self, folder: Folder, on_progress: Callable[[], object] = no_progress) -> None:
        self._folder, self._on_progress = folder, on_progress
        self._index: dict[str, dict[str, Any]] = json.loads(folder.read(_INDEX))
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}  # shard -> where its data starts, entries

    def __getitem__(self, key: str) -> Any:
        ((kind, content),) = self._index[key].items()
        if kind == "value":
            return _copy_json(content)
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
        # The library reads either a local file or a whole shard; a byte range suits object stores too.
        with self._folder.open(shard) as file:
            if shard not in self._headers:
                length = int.from_bytes(file.read(8), "little")
                self._headers[shard] = 8 + length, json.loads(file.read(length))
            start, entries = self._headers[shard]
            entry = entries[key]
            tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="cpu")
            if tensor.numel():
                file.seek(start + entry["data_offsets"][0])
                buffer = tensor.view(-1).view(torch.uint8).numpy()
                for offset in range(0, len(buffer), BLOCK_BYTES):
                    block = buffer[offset : offset + BLOCK_BYTES]
                    if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                        raise RunFailed(f'cannot read "{key}": {self._folder / shard} is cut short')
                    self._on_progress()
        return tensor


def read_state(folder: Folder, on_progress: Callable[[], object] = no_progress) -> State:
    """The state in `folder`, in the order written. Checksums are `Checkpoints.latest`'s job."""
    return State(folder, on_progress)


def _as_tensor(value: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if value.layout != torch.strided or value.is_meta:
        raise TypeError("it is not a dense tensor with data")
    if value.dtype not in _DTYPE_NAMES:
        raise TypeError(f"its type is {value.dtype}")
    return value.detach()


def _copy_json(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_copy_json(item) for item in value]
    if not isinstance(value, dict):
        raise TypeError(f"it holds a {type(value).__name__}")
    if not all(isinstance(key, str) for key in value):
        raise TypeError("it holds a dict whose keys are not strings, which would come back as strings")
    return {key: _copy_json(item) for key, item in value.items()}
