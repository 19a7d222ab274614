"""A safetensors file of pieces, of which any byte range can be read and checked without reading the rest."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_hexdigest

from chatflow.storage.checkpoints import Damaged
from chatflow.storage.folder import FileRecord, Folder, Missing
from chatflow.storage.pieces import Box, Piece, whole_box
from chatflow.storage.tensors import DTYPES

# Stored checkpoints hold checksums that depend on these, and on `_block_bytes`.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 256, 256 << 10
_DIGITS = 8

_WRITE_BYTES = 4 << 20  # between two signs of progress
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class HeaderRecord(NamedTuple):
    """What a reader must be told of a file: its header's length and checksum. The header has those of the values."""

    size: int
    checksum: str


@dataclass(frozen=True)
class StoredPiece:
    """Where a piece lies, and the checksums of its blocks."""

    file: str
    box: Box
    offset: int
    size: int
    checksums: str

    def read(self, folder: Folder, start: int, stop: int) -> torch.Tensor:
        """Its bytes from `start` to `stop`. It reads the blocks that hold them, and raises `Damaged` if one differs."""
        block = _block_bytes(self.size)
        first, end = start // block, math.ceil(stop / block)
        data = _read(folder, self.file, self.offset + first * block, min(end * block, self.size) - first * block)
        if _checksums(memoryview(data), block) != self.checksums[first * _DIGITS : end * _DIGITS]:
            raise Damaged(f"{folder.name}/{self.file} fails its checksum")
        return torch.frombuffer(data, dtype=torch.uint8)[start - first * block : stop - first * block]


def write_pieces(
    folder: Folder,
    name: str,
    pieces: Sequence[Piece],
    shapes: Mapping[str, Sequence[int]],
    on_progress: Callable[[], object],
) -> tuple[FileRecord, HeaderRecord]:
    """Writes pieces from host memory as one file. One that is only a part of its tensor is named `KEY[0:8,16:32]`."""
    pieces = sorted(pieces, key=lambda piece: -piece.values.itemsize)  # which keeps each aligned
    contents = [_bytes_of(piece.values) for piece in pieces]
    entries: dict[str, Any] = {}
    checksums, offset = [], 0
    for (key, box, values), data in zip(pieces, contents, strict=True):
        indices = "" if box == whole_box(shapes[key]) else f"[{','.join(f'{r.start}:{r.stop}' for r in box)}]"
        place = [offset, offset := offset + len(data)]
        entries[key + indices] = {"dtype": _DTYPE_NAMES[values.dtype], "shape": values.shape, "data_offsets": place}
        checksums.append(_checksums(data, _block_bytes(len(data))))
        on_progress()
    text = json.dumps({"__metadata__": {"checksums": " ".join(checksums)}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header, crc32 = len(text).to_bytes(8, "little") + text, 0

    def blocks() -> Iterator[bytes | memoryview]:
        nonlocal crc32
        for block in _in_blocks([memoryview(header), *contents]):
            crc32 = zlib.crc32(block, crc32)
            yield block
            on_progress()

    folder.write_blocks(name, blocks(), on_progress)
    return {"size": len(header) + offset, "crc32": crc32}, HeaderRecord(len(header), xxh3_64_hexdigest(header))


def read_header(
    folder: Folder, name: str, record: HeaderRecord, is_key: Callable[[str], bool]
) -> list[tuple[str, StoredPiece]]:
    """The pieces of a file, each with the key of its tensor."""
    header = _read(folder, name, 0, record.size)
    if xxh3_64_hexdigest(header) != record.checksum:
        raise Damaged(f"{folder.name}/{name} fails its checksum")
    entries, found = json.loads(header[8:]), []
    checksums = entries.pop("__metadata__")["checksums"].split()
    for (key, entry), digits in zip(entries.items(), checksums, strict=True):
        box, (start, stop) = whole_box(entry["shape"]), entry["data_offsets"]
        if not is_key(key):
            key, _, indices = key.removesuffix("]").rpartition("[")
            box = tuple(range(*map(int, each.split(":"))) for each in indices.split(","))
        found.append((key, StoredPiece(name, box, record.size + start, stop - start, digits)))
    return found


def _bytes_of(values: torch.Tensor) -> memoryview:
    """Weights are viewed by NumPy, since each of torch's views would wait for the interpreter's lock anew."""
    values = values.contiguous()
    array = (values if values.dtype == torch.float32 else values.view(-1).view(torch.uint8)).numpy()
    return array.reshape(-1).view("uint8").data


def _in_blocks(contents: Sequence[memoryview]) -> Iterator[bytes | memoryview]:
    """Small pieces are joined, since each write hands the interpreter's lock to the training thread and back."""
    joined: list[memoryview] = []
    size = 0
    for part in (
        data[start : start + _WRITE_BYTES] for data in contents for start in range(0, len(data), _WRITE_BYTES)
    ):
        if size + len(part) > _WRITE_BYTES:
            yield joined[0] if len(joined) == 1 else b"".join(joined)
            joined, size = [], 0
        joined.append(part)
        size += len(part)
    yield b"".join(joined)


def _read(folder: Folder, name: str, start: int, length: int) -> bytearray:
    try:
        data = folder.read_range(name, start, length)
    except Missing:
        raise Damaged(f"{folder.name}/{name} is missing") from None
    if len(data) < length:
        raise Damaged(f"{folder.name}/{name} is cut short")
    return data


def _block_bytes(piece_bytes: int) -> int:
    """A power of two. Small blocks cost more checksums, and large ones more reading beside what is wanted."""
    size = max(math.isqrt(32 * piece_bytes), piece_bytes // 256, _SMALLEST_BLOCK)
    return min(1 << size.bit_length() - 1, _LARGEST_BLOCK)


def _checksums(data: memoryview, block: int) -> str:
    return "".join(xxh3_64_hexdigest(data[start : start + block])[:_DIGITS] for start in range(0, len(data), block))
