"""The batch type: immutable columns without padding, whose rows join by id."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch

from chatflow.records.errors import RunFailed, suggest
from chatflow.records.header import RowId

Key = str | int  # a field's name, or a place in a returned tuple
VALUE = ""  # the name of the only column, when a call returns a single value for each row
_NUMPY = np.ndarray | np.generic


class Batch:
    """An immutable table of rows, stored by column and kept in the order of the rows' ids.

    `batch.text` is a column as ops and methods get it: numbers as one tensor, per-token values as a
    list of tensors, and anything else as a list. `batch["text"]` is the stored tuple, whose arrays are
    NumPy's because Ray moves those without a copy.
    """

    def __init__(self, ids: Iterable[RowId], columns: Mapping[Any, Iterable[Any]]) -> None:
        self._ids = tuple(ids)
        self._columns: dict[Key, tuple[Any, ...]] = {name: tuple(column) for name, column in columns.items()}
        for name, column in self._columns.items():
            if len(column) != len(self._ids):
                what = "the result" if name == VALUE else f"result {name!r}"
                raise RunFailed(f"{what} has {len(column)} values for {len(self._ids)} rows; give one a row")

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, name: Key) -> bool:
        return name in self._columns

    def __getitem__(self, name: Key) -> tuple[Any, ...]:
        if not self._ids:
            return ()  # a rank that got no rows got no columns either, so any name is accepted
        if name not in self._columns:
            if isinstance(name, int):
                raise RunFailed(f"the flow unpacks {name + 1} results or more, but fewer were returned")
            fields = [field for field in self._columns if isinstance(field, str) and field]
            raise RunFailed(f'there is no field "{name}"; {suggest(name, fields)}')
        return self._columns[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return show_column(self[name])

    def __repr__(self) -> str:
        return f"Batch({len(self)} rows of {', '.join(map(repr, self._columns))})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A per-token column travels as one array, because pickling has a fixed cost for each array."""
        return _unpickled, (self._ids, {name: _joined(column) for name, column in self._columns.items()})

    def __iter__(self) -> Iterator["Row"]:
        return (Row(self, position) for position in range(len(self)))

    def take(self, rows: Iterable[Any]) -> "Batch":
        """The rows at these positions, or where this mask is true. An op returns them to drop the others."""
        chosen = [store_value(row) for row in rows]
        if chosen and all(isinstance(row, bool) for row in chosen):
            chosen = [position for position, kept in zip(range(len(self)), chosen, strict=True) if kept]
        positions = sorted({range(len(self))[row] for row in chosen})
        return _pick(self, positions, [self._ids[position] for position in positions])


def _joined(column: tuple[Any, ...]) -> tuple[Any, list[int] | None]:
    """The column's arrays concatenated, and the offset at which each ends. Other columns come unchanged, with None."""
    kinds = {(value.dtype, value.ndim) if type(value) is np.ndarray else None for value in column}
    if len(kinds) > 1 or not column or None in kinds or column[0].ndim != 1:
        return column, None
    if len(set(map(id, column))) < len(column):  # pickle keeps one copy of an array that rows share
        return column, None
    return np.concatenate(column), list(accumulate(map(len, column)))


def _unpickled(ids: Sequence[RowId], columns: Mapping[Key, tuple[Any, list[int] | None]]) -> Batch:
    def parted(values: Any, ends: list[int] | None) -> Any:
        return values if ends is None else [values[start:stop] for start, stop in pairwise([0, *ends])]

    return Batch(ids, {name: parted(*column) for name, column in columns.items()})


class Row:
    """One row of a batch, with its fields as attributes."""

    def __init__(self, batch: Batch, position: int) -> None:
        self._batch, self._position = batch, position

    def __getitem__(self, name: Key) -> Any:
        return show_value(self._batch[name][self._position])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


# These are functions, not methods, because every attribute of a batch would hide a column of that name.


def ids_of(batch: Batch) -> tuple[RowId, ...]:
    return batch._ids


def columns_of(batch: Batch) -> Mapping[Key, tuple[Any, ...]]:
    return batch._columns


def records_of(batch: Batch) -> list[dict[Any, Any]]:
    return [{name: column[row] for name, column in batch._columns.items()} for row in range(len(batch))]


def from_records(ids: Sequence[RowId], records: Sequence[Mapping[Any, Any]]) -> Batch:
    names = dict.fromkeys(name for record in records for name in record)
    return Batch(ids, {name: [record.get(name) for record in records] for name in names})


def group_runs(ids: Sequence[RowId]) -> Iterator[list[int]]:
    """The positions of each group's rows."""
    return (list(run) for _, run in groupby(range(len(ids)), key=lambda position: ids[position][:1]))


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    names = dict.fromkeys(name for batch in batches for name in batch._columns)
    columns = {
        name: [value for batch in batches for value in batch._columns.get(name, [None] * len(batch))] for name in names
    }
    return Batch([row for batch in batches for row in batch._ids], columns)


def align(batch: Batch, ids: Sequence[RowId], *, fill: bool = False) -> Batch:
    """The rows of `batch` for `ids`. A sample that `batch` lacks takes the values of its prompt.

    If the prompt is missing too, the values are None with `fill`, and a KeyError is raised without it.
    """
    if batch._ids == tuple(ids):
        return batch
    places = {row: position for position, row in enumerate(batch._ids)}
    positions = []
    for row in ids:
        match = next((row[:depth] for depth in range(len(row), -1, -1) if row[:depth] in places), None)
        if match is None and not fill:
            raise KeyError(row)
        positions.append(None if match is None else places[match])
    return _pick(batch, positions, ids)


def _pick(batch: Batch, positions: Sequence[int | None], ids: Sequence[RowId]) -> Batch:
    columns = batch._columns.items()
    return Batch(ids, {name: [None if at is None else column[at] for at in positions] for name, column in columns})


def show_value(value: Any) -> Any:
    """A stored value as user code gets it: a copy, so that writing to it spoils no other call's input."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value) if value.dtype.kind in "biuf" else value.copy()
    if type(value) is list:
        return [show_value(item) for item in value]
    if type(value) is dict:
        return {key: show_value(item) for key, item in value.items()}
    return value


def show_column(column: Sequence[Any]) -> Any:
    """A stored column as user code gets it: one tensor if it holds only numbers, and otherwise a list."""
    if all(isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63) for value in column):
        return torch.tensor(column)
    return [show_value(value) for value in column]


def store_value(value: Any) -> Any:
    """What user code returned for one row, as a batch stores it."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True).copy()
    if isinstance(value, _NUMPY) and value.ndim == 0:
        return value.item()
    return value
