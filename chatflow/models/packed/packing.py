"""Lays rows end to end as a prefix tree, with no padding, so that each needed token appears once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chatflow.data.image_tokens import PlacedImage
from chatflow.models.prefixes import prefix_order
from chatflow.models.rows import Reads, TokenRow, needed_tokens, shared_with_previous


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of a row, which are a path in the prefix tree.

    A token sees the earlier tokens of its span, the first `fork` tokens of the `parent` span, and all that those see.
    """

    places: range
    """Where in the packing its tokens are."""
    parent: int | None = None
    """An index into the packing's spans, or None if the span begins at position 0."""
    fork: int = 0


@dataclass(frozen=True, eq=False)
class PackedImage:
    """An image of a packing, which all rows that share its prefix have in common."""

    placed: PlacedImage
    positions: NDArray[np.int64]
    """Those of its tokens' positions in their row that no earlier row has brought, and that are needed."""
    path: NDArray[np.int64]
    """Where in the packing the row's tokens are, from position 0 to the last of `positions`."""


@dataclass(frozen=True, eq=False)
class Packing:
    """The rows of one forward pass as a single sequence, with each common prefix once."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    """Each token's position in its own row."""
    spans: tuple[Span, ...]
    """They cover the tokens in order, depth first: all the descendants of a span follow it directly."""
    reads: NDArray[np.int64]
    """Where the wanted states are, concatenated over the rows in their given order. Rows may share a state."""
    images: tuple[PackedImage, ...] = ()
    sources: tuple[tuple[int, range], ...] = ()
    """What the tokens are, run by run: the index of a row, and positions in it."""


def pack(rows: Sequence[TokenRow], reads: Reads) -> Packing:
    """Packs what is needed for the states at `reads`: for each row, positions in ascending order.

    Rows share the tokens that they begin with wherever they stand in `rows`, and may share scored tokens too.
    """
    needed = needed_tokens(rows, reads)
    if not any(map(len, needed)):
        # Sharded ranks gather weights together, so a call that wants nothing must still run the model.
        needed[0] = rows[0].tokens[:1]
    order = prefix_order(needed)
    spans: list[Span] = []
    tokens, positions, wanted = [], [], list(reads)
    images, sources = [], []
    # For each position of the latest row: where in the packing its token is, and in which span.
    place_at, span_at = np.empty((2, max(map(len, needed))), np.int64)
    size = 0
    for index, shared in zip(order, shared_with_previous(rows, needed, order), strict=True):
        if shared < (length := len(needed[index])):
            places = range(size, size + length - shared)
            if shared:
                _attach(spans, places, int(span_at[shared - 1]), int(place_at[shared - 1]) + 1)
            else:
                spans.append(Span(places))
            place_at[shared:length], span_at[shared:length] = np.arange(places.start, places.stop), len(spans) - 1
            tokens.append(rows[index].tokens[shared:length])
            positions.append(np.arange(shared, length))
            sources.append((index, range(shared, length)))
            for placed in rows[index].images:
                if len(own := placed.places[(shared <= placed.places) & (placed.places < length)]):
                    images.append(PackedImage(placed, own, place_at[: own[-1] + 1].copy()))
            size = places.stop
        wanted[index] = place_at[reads[index]]
    laid_out = np.concatenate(tokens), np.concatenate(positions), tuple(spans), np.concatenate(wanted)
    return Packing(*laid_out, tuple(images), tuple(sources))


def token_places(rows: Sequence[TokenRow], reads: Reads) -> list[NDArray[np.int64]]:
    """For each row, where `pack` puts those of its tokens that are needed."""
    lengths = [len(tokens) for tokens in needed_tokens(rows, reads)]
    return np.split(pack(rows, list(map(np.arange, lengths))).reads, np.cumsum(lengths)[:-1])


def _attach(spans: list[Span], places: range, parent: int, stop: int) -> None:
    """Adds the tokens at `places` to the tree. They follow those of the span `parent` that lie before `stop`."""
    own = spans[parent].places
    fork = stop - own.start
    if stop == places.start:  # nothing forks, because the row goes on where the latest one ends
        spans[parent] = replace(spans[parent], places=range(own.start, places.stop))
        return
    if parent == len(spans) - 1:
        # The first sample becomes a span like its siblings, so that those of equal length make one batch on a CPU.
        spans[parent:] = [replace(spans[parent], places=own[:fork]), Span(own[fork:], parent, fork)]
    spans.append(Span(places, parent, fork))
