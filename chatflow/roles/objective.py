"""Feeds a `@cf.loss` function one micro-batch at a time, and checks what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from chatflow.data.batch import Batch, ids_of
from chatflow.flow.call import current_call, log
from chatflow.flow.declare import LossSpec
from chatflow.flow.leaves import find_leaves
from chatflow.flow.parameters import unknown_keywords
from chatflow.flow.placeholder import Placeholder
from chatflow.models.rows import TokenRow
from chatflow.records.errors import RunFailed, suggest
from chatflow.records.header import RowId
from chatflow.roles.sequences import token_rows

Counts = Mapping[str, float]
"""The tokens, rows and groups of one update, over all replicas."""


class Rows:
    """The layout of a micro-batch: which row each of its flat tokens belongs to, and which group each row.

    A loss gets one by declaring an argument named `rows`.
    """

    def __init__(self, lengths: Sequence[int], ids: Sequence[RowId], device: torch.device) -> None:
        sizes = [len(list(run)) for _, run in groupby(ids, key=lambda row: row[:1])]
        self.lengths = torch.tensor(lengths, device=device)
        self._row_of_token = torch.repeat_interleave(torch.tensor(lengths)).to(device)
        self._group_of_row = torch.repeat_interleave(torch.tensor(sizes)).to(device)
        self._counts = {"token": sum(lengths), "row": len(lengths), "group": len(sizes)}

    def sum(self, per_token: Tensor) -> Tensor:
        """Each row's sum."""
        return per_token.new_zeros(self._counts["row"]).index_add(0, self._row_of_token, per_token)

    def mean(self, per_token: Tensor) -> Tensor:
        """Each row's mean."""
        return self.sum(per_token) / self.lengths.clamp(min=1)

    def spread(self, per_row: Tensor) -> Tensor:
        """Each row's value, repeated for its tokens."""
        return per_row.index_select(0, self._row_of_token)

    def group_sum(self, per_row: Tensor) -> Tensor:
        """Each group's sum."""
        return per_row.new_zeros(self._counts["group"]).index_add(0, self._group_of_row, per_row)


def loss_spec(loss: Any) -> LossSpec:
    """What `@cf.loss` declared. Raises ValueError for anything that it has not marked."""
    if not hasattr(loss, "loss_spec"):
        raise ValueError(f"its first argument must be a function marked @cf.loss, not {loss!r}")
    spec: LossSpec = loss.loss_spec
    return spec


def check_loss_inputs(loss: Any, inputs: Mapping[str, Any], supplied: Sequence[str]) -> None:
    """Raises ValueError unless `inputs`, and what the role has `supplied`, fit the loss's signature."""
    signature = inspect.signature(loss)
    names = list(signature.parameters)[1:]
    for name in unknown_keywords(signature, inputs):
        known = [*names, "mini_batches", "epochs"]
        raise ValueError(f'the loss {loss.__name__} has no argument "{name}"; {suggest(name, known)}')
    for name, value in inputs.items():
        if not isinstance(value, Placeholder) and find_leaves(value, Placeholder):
            raise ValueError(f'"{name}" holds results inside a list or dict; pass each as a keyword of its own')
    if "logprobs_at_ids" in {*names} & {*supplied} - {*inputs} and not isinstance(inputs.get("ids"), Placeholder):
        raise ValueError(f"the loss {loss.__name__} takes logprobs_at_ids; pass it ids=, as in top_logprobs(...).ids")
    try:
        signature.bind(None, **{name: None for name in supplied if name in names} | dict(inputs))
    except TypeError as error:
        raise ValueError(f"the loss {loss.__name__}: {error}") from None


class Objective:
    """A loss with its inputs for all of one rank's rows, which it evaluates one micro-batch at a time."""

    network_options: tuple[Any, ...] = ()
    """What the network is called with, after its rows."""

    def __init__(self, loss: Callable[..., Tensor], seqs: Batch, inputs: Mapping[str, Any]) -> None:
        self.spec: LossSpec = loss.loss_spec  # type: ignore[attr-defined]
        self._loss, self._inputs, self._columns = loss, inputs, current_call().columns
        self._ids, self._lengths = ids_of(seqs), seqs["length"]
        self._declared = set(inspect.signature(loss).parameters) - set(inputs)

    def wants(self, name: str) -> bool:
        return name in self._declared

    def network_rows(self, seqs: Batch) -> list[TokenRow]:
        """What the network is given for `seqs`."""
        return token_rows(seqs)

    def counts(self, positions: Sequence[int]) -> dict[str, int]:
        """The tokens, rows and groups of the rows at `positions`."""
        tokens, groups = sum(self._lengths[at] for at in positions), {self._ids[at][:1] for at in positions}
        return {"token": tokens, "row": len(positions), "group": len(groups)}

    def share(self, output: Tensor, positions: Sequence[int], counts: Counts) -> Tensor:
        """The part of an update's loss that falls to the rows at `positions`, for which the network gave `output`."""
        return self.evaluate(output, positions, counts)

    def evaluate(self, output: Tensor, positions: Sequence[int], counts: Counts, **supplied: Tensor | None) -> Tensor:
        """Calls the loss with `output` as its first argument, and divides its sum by the update's count."""
        rows = Rows([self._lengths[at] for at in positions], [self._ids[at] for at in positions], output.device)
        arguments = {name: value for name, value in (supplied | {"rows": rows}).items() if self.wants(name)}
        for name, value in self._inputs.items():
            arguments[name] = self._select(name, value, positions, rows) if name in self._columns else value
        values = self._loss(output, **arguments)
        expected = self.counts(positions)[self.spec.per]
        if not isinstance(values, Tensor) or values.shape != (expected,):
            got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise RunFailed(
                f"the loss {self._loss.__name__} returned {got} for {expected} {self.spec.per}s. Return one "
                'value for each, unreduced, or declare another unit: @cf.loss(per="token"), "row" or "group".'
            )
        log("loss", values)
        return values.sum() / counts[self.spec.per]

    def _select(self, name: str, column: Any, positions: Sequence[int], rows: Rows) -> Any:
        device = rows.lengths.device
        if not isinstance(column, Tensor | list):
            raise RunFailed(f'the loss argument "{name}" is a whole batch; pass a field, such as seqs.logprobs')
        values = column[list(positions)] if isinstance(column, Tensor) else [column[at] for at in positions]
        if isinstance(values, list) and all(isinstance(value, Tensor) for value in values):
            for at, value in zip(positions, values, strict=True):
                if len(value) != self._lengths[at]:
                    raise RunFailed(
                        f'the loss argument "{name}" has {len(value)} values for a row of {self._lengths[at]} '
                        "trained tokens; it must come from the same sequences"
                    )
            return torch.cat(values).to(device)
        if isinstance(values, list):
            if not all(value is None or isinstance(value, int | float) for value in values):
                return values
            values = torch.tensor([math.nan if value is None else float(value) for value in values])
        return rows.spread(values.to(device)) if self.spec.per == "token" else values.to(device)
