"""Reads rows from Parquet and from Arrow's batches, a bounded number of bytes at a time."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

from chatflow.data.arrow_rows import ArrowRows
from chatflow.data.text_files import MAX_ROW, NumberedRows, too_long
from chatflow.records.errors import Refused

BATCH_ROWS = 256
MAX_EXPANSION = 1_000  # of a file with a row group that is larger than `LARGE_GROUP_BYTES`
LARGE_GROUP_BYTES = 128 << 20
_BATCH_BYTES = 256 << 20
_BATCH_CELLS = 250_000
_USUAL_EXPANSION = 15
_ARROW_OVERHEAD = 4  # a small integer has 8 bytes in Arrow, and 2 in a stored row


def parquet_rows(file: IO[bytes], name: str, arrow: ArrowRows | None) -> NumberedRows:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        size = _batch_size(table.metadata, os.path.getsize(name) or 1, name)
        yield from batch_rows(table.iter_batches(size, use_threads=False), name, arrow)
    except (pyarrow.ArrowException, ValueError, KeyError) as error:
        raise Refused(f"{name}: not a readable Parquet file: {error}") from None


def _batch_size(metadata: Any, stored: int, name: str) -> int:
    """How many rows to decode at once. Refuses a file whose own figures show that it is too large to decode.

    `stored` is the file's size. The figures of single columns are not used: pyarrow aborts the process on damaged ones.
    """
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    expansion = sum(group.total_byte_size for group in groups) // stored
    size, first = min(BATCH_ROWS, _BATCH_CELLS // max(metadata.num_columns, 1)), 1
    for group in groups:
        plain, rows = max(group.total_byte_size, 1), max(group.num_rows, 1)
        if plain > _ARROW_OVERHEAD * MAX_ROW * rows:
            raise too_long(f"{name}, row {first}" + (f" or one of the next {rows - 1:,}" if rows > 1 else ""))
        if plain > LARGE_GROUP_BYTES and expansion > MAX_EXPANSION:
            raise Refused(
                f"{name}, row {first}: from here the file expands more than {MAX_EXPANSION:,} times, which is the "
                "limit; if it really holds rows, write it in smaller row groups"
            )
        # In a file that repeats itself, the group may be one huge value, to which each row refers.
        size = min(size, _BATCH_BYTES // (plain if expansion > _USUAL_EXPANSION else max(plain // rows, 1)))
        first += group.num_rows
    return max(size, 1)


def batch_rows(batches: Iterable[Any], name: str, arrow: ArrowRows | None) -> NumberedRows:
    return enumerate(itertools.chain.from_iterable(_lists_of_rows(batches, name, arrow)), 1)


def _lists_of_rows(batches: Iterable[Any], name: str, arrow: ArrowRows | None) -> Iterator[Iterable[Any]]:
    first = 1
    for batch in batches:
        if first == 1 and (twice := [each for each, count in Counter(batch.schema.names).items() if count > 1]):
            raise Refused(f'{name}: two columns are named "{twice[0]}"; rename one')
        for part in [batch] if batch.nbytes <= MAX_ROW else map(batch.slice, range(len(batch)), itertools.repeat(1)):
            if part.nbytes > _ARROW_OVERHEAD * MAX_ROW:
                raise too_long(f"{name}, row {first}")
            try:
                rows = part.to_pylist(maps_as_pydicts="strict")
            except (ValueError, KeyError, OverflowError, TypeError) as error:
                raise Refused(f"{name}, row {first + _first_unreadable(part)}: {error}; correct or remove it") from None
            yield map(arrow.restore, rows) if arrow and arrow.begin(batch.schema) else rows
            first += len(part)


def _first_unreadable(batch: Any) -> int:
    """The position of the first row with a value that Python cannot hold, such as text that is not UTF-8."""
    for position in range(len(batch)):
        try:
            batch.slice(position, 1).to_pylist(maps_as_pydicts="strict")
        except (ValueError, KeyError, OverflowError, TypeError):
            return position
    return 0
