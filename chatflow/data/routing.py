"""How a sequence holds the experts that its sampler chose, for `routing_replay`. No flow or reward sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from chatflow.data.batch import Batch, columns_of

_COLUMN = "_routing"


@dataclass(frozen=True, eq=False)
class Routing:
    """The choice of experts for one sequence."""

    each: tuple[NDArray[Any], ...]
    """[positions, layers, k] for the sequence, or for each branch of an agent's episode.

    They are the first positions: a sampler never runs the last token. A layer without experts has zeros.
    """


def with_routing(row: Mapping[Any, Any], routing: Routing) -> dict[Any, Any]:
    """The row with one more column, under a name that it does not have."""
    name = _COLUMN
    while name in row:
        name += "_"
    return {**row, name: routing}


def without_routing(row: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in row.items() if not isinstance(value, Routing)}


def routings_of(seqs: Batch) -> list[Routing | None]:
    """Each row's routing, if it has one."""
    columns = [column for name, column in columns_of(seqs).items() if str(name).startswith(_COLUMN)]
    return [next((each[at] for each in columns if isinstance(each[at], Routing)), None) for at in range(len(seqs))]
