"""The outputs of one node in one step, indexed by row, so that a task costs the driver only its own rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from chatflow.records.header import SHARED, RowId
from chatflow.runtime.messages import RankOutput

_Place = tuple[int, int]  # a chunk, and an output's position in it
_GROUP = itemgetter(slice(1))  # a row's id cut to its prompt's, or the empty id as it is


class NodeOutputs:
    """What the ranks returned for a node's chunks, until those are dropped. A source's chunks are its rounds.

    An output is indexed when a task first asks for it, which for many never happens.
    """

    def __init__(self) -> None:
        self.chunks: dict[int, list[RankOutput]] = {}
        self._first: dict[int, RankOutput] = {}  # each chunk's first output that has rows
        self._places: dict[RowId, _Place] = {}
        self._tokens: dict[RowId, int] = {}
        self._groups: dict[RowId, list[RowId]] = defaultdict(list)
        self._unplaced: list[_Place] = []
        self._ungrouped: list[_Place] = []

    def add(self, chunk: int, outputs: Sequence[RankOutput]) -> None:
        known = self.chunks.setdefault(chunk, [])
        places = [(chunk, at) for at, output in enumerate(outputs, len(known)) if output.header.ids]
        known += outputs
        if places:
            self._first.setdefault(chunk, known[places[0][1]])
        self._unplaced += places
        self._ungrouped += places

    def drop(self, chunk: int) -> None:
        """Frees a chunk's payloads. Its rows may stay in the index, but are no longer found."""
        self.chunks.pop(chunk, None)
        self._first.pop(chunk, None)

    def rows(self, groups: Iterable[int] | None) -> list[RowId]:
        """The ids of the rows in these groups, or in all."""
        chunks = self.chunks
        if (first := self._first_output()) and first.header.ids == SHARED:  # each chunk made the same
            return list(SHARED)
        if groups is None:
            return [row for chunk in sorted(chunks) for output in chunks[chunk] for row in output.header.ids]
        for _, output in self._take(self._ungrouped):
            for group, rows in groupby(output.header.ids, _GROUP):
                self._groups[group] += rows
        self._index()
        wanted = [(), *((group,) for group in groups)]
        return [row for group in wanted for row in self._groups.get(group, ()) if self._places[row][0] in chunks]

    def tokens(self) -> Mapping[RowId, int]:
        """The length of each row that is a sequence."""
        self._index()
        return self._tokens

    def holding(self, wanted: Sequence[Collection[RowId]]) -> list[list[RankOutput]]:
        """For each set of ids, the outputs that hold any of them, in order.

        A set that finds none gets the first output, from which a rank without rows learns the columns.
        """
        if (first := self._first_output()) is None or first.header.ids == SHARED:
            return [[first] if first else []] * len(wanted)
        self._index()
        find, chunks = self._places.get, self.chunks
        found = []
        for rows in wanted:
            outputs = []
            for chunk, at in sorted(set(filter(None, map(find, rows)))):
                if chunk in chunks:
                    outputs.append(chunks[chunk][at])
            found.append(outputs or [first])
        return found

    def _first_output(self) -> RankOutput | None:
        return self._first[min(self._first)] if self._first else None

    def _index(self) -> None:
        for place, output in self._take(self._unplaced):
            for row in output.header.ids:
                self._places[row] = place
            if output.header.tokens:
                self._tokens.update(zip(output.header.ids, output.header.tokens, strict=False))

    def _take(self, pending: list[_Place]) -> list[tuple[_Place, RankOutput]]:
        """Empties `pending`, and returns those of its outputs that have not been dropped."""
        taken = [(place, self.chunks[place[0]][place[1]]) for place in pending if place[0] in self.chunks]
        pending.clear()
        return taken
