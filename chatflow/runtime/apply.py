"""Runs a node's function on batches: joins its arguments by id, and turns its result into a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import torch

from chatflow.data import batch as batches
from chatflow.data.batch import VALUE, Batch, Key
from chatflow.flow.call import show_progress
from chatflow.flow.graph import Node, Ref
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import RunFailed
from chatflow.records.header import SHARED, RowId


@dataclass(frozen=True)
class _Leaf:
    """A column inside a list or dict of arguments."""

    values: Iterator[Any]


def apply_node(
    node: Node,
    function: Callable[..., Any],
    inputs: Mapping[str, Batch],
    ids: Sequence[RowId],
    reseed: Callable[[RowId], None],
) -> Batch:
    """Calls `function` for the rows `ids`: once for each row or group if that is its scope, or else once.

    Only an op is called row by row.
    """
    joined = {name: _join(name, batch, ids, node.lenient) for name, batch in inputs.items()}

    def is_absent(ref: Ref) -> bool:
        return node.lenient and not batches.columns_of(inputs[ref.node])

    def call(source: Mapping[str, Batch]) -> Any:
        def resolve(ref: Ref) -> Any:
            if is_absent(ref):
                return None
            shared = batches.ids_of(inputs[ref.node]) == SHARED
            return next(_each_row(inputs[ref.node], ref)) if shared else _all_rows(source[ref.node], ref)

        args, kwargs = replace_leaves((node.args, dict(node.kwargs)), Ref, resolve)
        return function(*args, **kwargs)

    def each(value: Any) -> Iterator[Any]:
        """An argument as one row after another gets it."""
        if isinstance(value, Ref):
            return repeat(None) if is_absent(value) else _each_row(joined[value.node], value)
        if not isinstance(value, list | tuple | dict):
            return repeat(value)
        leaves = replace_leaves(value, Ref, lambda ref: _Leaf(each(ref)))
        return (replace_leaves(leaves, _Leaf, lambda leaf: next(leaf.values)) for _ in ids)

    if tuple(ids) == SHARED or (node.kind == "op" and node.scope == "row"):
        records, positional = [], [each(value) for value in node.args]
        named = [(name, each(value)) for name, value in node.kwargs.items()]
        for row in ids:
            reseed(row)
            show_progress()
            args, kwargs = [next(values) for values in positional], {name: next(values) for name, values in named}
            records.append(_store_row(function(*args, **kwargs)))
        return batches.from_records(ids, records)
    # `train` has the scope of its loss, but takes all its groups at once.
    declared = getattr(function, "method_spec", node)
    if node.kind in ("op", "call") and declared.scope == "group":
        groups = []
        for run in batches.group_runs(ids):
            reseed(ids[run[0]][:1])
            show_progress()
            group = {name: batch.take(run) for name, batch in joined.items()}
            groups.append(_store_columns(call(group), [ids[at] for at in run], shared=False))
        return batches.concatenate(groups)
    reseed(ids[0] if ids and node.scope != "batch" else ())
    return _store_columns(call(joined), ids, shared=node.scope == "batch")


def _join(name: str, batch: Batch, ids: Sequence[RowId], fill: bool) -> Batch:
    try:
        return batches.align(batch, ids, fill=fill)
    except KeyError as error:
        raise RunFailed(
            f"{name} has no value for row {error.args[0]}, as (prompt, sample). The first argument with the "
            "most samples decides a call's rows, and every other must cover them: pass filtered rows first."
        ) from None


def _column(batch: Batch, ref: Ref) -> Sequence[Any]:
    first, *rest = ref.path or (VALUE,)
    column: Sequence[Any] = batch[first]
    for key in rest:
        try:
            column = [None if value is None else value[key] for value in column]
        except (KeyError, TypeError, IndexError):
            raise RunFailed(f'{ref.node}.{first} has no field "{key}"') from None
    return column


def _all_rows(batch: Batch, ref: Ref) -> Any:
    return batches.show_column(_column(batch, ref)) if ref.path or VALUE in batch else batch


def _each_row(batch: Batch, ref: Ref) -> Iterator[Any]:
    return map(batches.show_value, _column(batch, ref)) if ref.path or VALUE in batch else iter(batch)


def _fields(result: Any) -> Mapping[Key, Any]:
    if isinstance(result, tuple):
        return dict(enumerate(result))
    return result if isinstance(result, dict) else {VALUE: result}


def _store_row(result: Any) -> dict[Key, Any]:
    return {name: batches.store_value(value) for name, value in _fields(result).items()}


def _store_columns(result: Any, ids: Sequence[RowId], *, shared: bool) -> Batch:
    if isinstance(result, Batch):
        return result
    fields = _fields(result)
    if shared and not any(map(_is_column, fields.values())):
        return batches.from_records(SHARED, [_store_row(result)])
    columns = {name: values if _is_column(values) else [values] * len(ids) for name, values in fields.items()}
    return Batch(ids, {name: map(batches.store_value, values) for name, values in columns.items()})


def _is_column(values: Any) -> bool:
    return isinstance(values, list | tuple) or (isinstance(values, torch.Tensor | np.ndarray) and values.ndim > 0)
