"""Gated DeltaNet over a packing, in which a span starts from its parent's state and last inputs at the fork."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chatflow.kernels.causal_conv import causal_conv
from chatflow.kernels.delta_rule import DeltaInputs, Segments
from chatflow.kernels.fla_delta_rule import rules_for
from chatflow.models.packed.packing import Packing, Span


class PackedRecurrence:
    """The `Recurrence` of one packing, which all layers of the pass share."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        spans = packing.spans
        self._starts = np.array([span.places.start for span in spans])
        # The place of the token before each in its row, or -1. The last entry makes -1 lead to itself.
        self._previous = np.append(np.arange(len(packing.tokens)) - 1, -1)
        self._previous[self._starts] = [_place_before(span, spans) for span in spans]
        self._segments = self._cut_at_forks(device)
        self._windows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def _cut_at_forks(self, device: torch.device) -> Segments:
        """A state exists only at the end of a segment, so a span is cut wherever another leaves it."""
        edges = np.unique([*self._starts, *self._previous[self._starts] + 1, len(self._previous) - 1]).tolist()
        ending_at = {stop - 1: index for index, stop in enumerate(edges[1:])}
        parents = [ending_at.get(place) for place in self._previous[edges[:-1]].tolist()]
        return Segments([stop - start for start, stop in itertools.pairwise(edges)], parents, device)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        taps = weight.shape[1]
        if taps not in self._windows:
            self._windows[taps] = self._first_windows(taps)
        firsts, places, before_row = self._windows[taps]
        windows = x.index_select(0, places).masked_fill_(before_row, 0)
        return causal_conv(x, weight, firsts, windows.view(len(firsts), taps, x.shape[1]))

    def _first_windows(self, taps: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that see past the start of their span, the places of their inputs, and which of those are 0."""
        firsts = np.unique(self._starts[:, None] + np.arange(taps - 1))
        columns = [firsts[firsts < len(self._previous) - 1]]
        for _ in range(taps - 1):
            columns.insert(0, self._previous[columns[0]])
        places = self._segments.upload(np.stack(columns, 1).ravel())
        return self._segments.upload(columns[-1]), places.clamp(min=0), places[:, None] < 0

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        return rules_for(inputs).chunked(inputs, self._segments)


def _place_before(span: Span, spans: Sequence[Span]) -> int:
    return -1 if span.parent is None else spans[span.parent].places.start + span.fork - 1
