"""How many devices a layout takes. The config, the placement and the planner all count them here."""

from typing import Protocol

DEGREES = ("tp", "pp", "cp", "ep")
"""The keys of `parallel` that split a model or its tokens over ranks."""


class Degrees(Protocol):
    """Anything that has the degrees of a layout, as `ParallelConfig` does."""

    @property
    def tp(self) -> int: ...

    @property
    def pp(self) -> int: ...

    @property
    def cp(self) -> int: ...

    @property
    def ep(self) -> int: ...


def replica_size(layout: Degrees) -> int:
    """The ranks of one data-parallel replica, which all get the same rows."""
    return layout.tp * layout.pp * layout.cp


def device_unit(layout: Degrees) -> int:
    """The fewest devices on which the layout runs. It runs on any multiple, since `ep` divides the replicas."""
    return replica_size(layout) * layout.ep


def degrees_of(layout: Degrees) -> dict[str, int]:
    return {key: getattr(layout, key) for key in DEGREES}
