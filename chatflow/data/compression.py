"""Opens gzip files, and refuses those that expand to far more than any data does."""

import gzip
from io import BufferedReader
from typing import IO, cast

from chatflow.records.errors import Refused

MAX_EXPANSION = 200  # text expands about 4 times, and rows that all repeat one long system prompt up to 100 times
WINDOW_BYTES = 64 << 20  # of the content, over which the expansion is measured
_BLOCK_BYTES = 1 << 20


def decompressed(raw: BufferedReader, name: str) -> IO[bytes]:
    """The content of a file that may be gzip."""
    # The content shows gzip. pyarrow's streams go by the name, which downloads often leave wrong, and cannot seek,
    # which the decoder and Parquet need.
    if not raw.peek(2).startswith(b"\x1f\x8b"):
        return raw
    file = gzip.GzipFile(fileobj=raw)
    # Decompressing is many times faster than reading rows, so this finds a bomb long before the rows would show it.
    line = first_line = 1
    start = size = 0
    while block := file.read(_BLOCK_BYTES):
        size, line = size + len(block), line + block.count(b"\n")
        if size >= WINDOW_BYTES:
            if size > MAX_EXPANSION * (raw.tell() - start):
                raise Refused(
                    f"{name}:{first_line}: from about here the file expands more than {MAX_EXPANSION} times, which is "
                    "the limit; if it really holds rows, unpack it first"
                )
            start, size, first_line = raw.tell(), 0, line
    file.seek(0)
    return cast(IO[bytes], file)
