"""The smaller sizes of an elastic pool, and where its models then run. Only their data-parallel sizes change."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from chatflow.config.degrees import device_unit
from chatflow.config.schema import CallConfig, Config, ModelConfig
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import pool_of, settings_of

_Placed = TypeVar("_Placed", ModelConfig, CallConfig)


class _Stretch(NamedTuple):
    """Adjacent devices of a pool that the same worker groups use."""

    size: int
    unit: int  # it gives up devices in multiples of this, which is a whole number of replicas of each group
    spare: int  # the units that it can give up


def pool_sizes(config: Config, pool: str) -> list[int]:
    """The sizes at which the pool can run, from its `devices` down to no fewer than its `min_devices`."""
    settings = config.pools[pool]
    if settings.min_devices is None:
        return [settings.devices]
    removable, sizes = _removable(_stretches(config, pool)), range(settings.devices, settings.min_devices - 1, -1)
    return [size for size in sizes if removable >> (settings.devices - size) & 1]


def shrunk(config: Config, sizes: Mapping[str, int]) -> Config:
    """The config with these pools at one of their `pool_sizes`. The ranges of devices shrink about in proportion."""
    smaller = [pool for pool, settings in config.pools.items() if sizes.get(pool, settings.devices) < settings.devices]
    edges = {pool: _moved_edges(config, pool, sizes[pool]) for pool in smaller}

    def moved(placed: _Placed, pool: str | None) -> _Placed:
        if not placed.devices or pool not in edges:
            return placed
        return placed.model_copy(update={"devices": tuple(edges[pool][edge] for edge in placed.devices)})

    models = {}
    for name, model in config.models.items():
        calls = {method: moved(call, call.pool or pool_of(model)) for method, call in model.calls.items()}
        models[name] = moved(model, pool_of(model)).model_copy(update={"calls": calls})
    pools = {pool: config.pools[pool].model_copy(update={"devices": sizes[pool]}) for pool in edges}
    return config.model_copy(update={"pools": config.pools | pools, "models": models})


def smallest(config: Config) -> Config:
    """The config with every pool at its smallest size."""
    return shrunk(config, {pool: pool_sizes(config, pool)[-1] for pool in config.pools})


def _users(config: Config, pool: str) -> Iterator[tuple[range, int]]:
    """The devices of each model and separately placed method in the pool, and the fewest on which it runs."""
    for name, model in config.models.items():
        for method in ("", *model.calls):
            if pool_of(settings := settings_of(config, GroupId(name, method))) == pool:
                devices = range(*settings.devices or (config.pools[pool].devices,))
                yield devices, device_unit(settings.parallel)


def _stretches(config: Config, pool: str) -> list[_Stretch]:
    users = sorted(_users(config, pool), key=lambda user: len(user[0]))
    edges = sorted({0, config.pools[pool].devices, *(edge for used, _ in users for edge in (used.start, used.stop))})
    kept: set[int] = set()  # the first devices of the stretches that may not vanish, so that each group keeps a replica
    for used, _ in users:
        if not any(start in used for start in kept):
            kept.add(used.start)
    stretches = []
    for start, stop in pairwise(edges):
        unit = math.lcm(*(replica for used, replica in users if start in used))
        stretches.append(_Stretch(stop - start, unit, (stop - start - (start in kept)) // unit))
    return stretches


def _removable(stretches: list[_Stretch]) -> int:
    """A set of bits. Bit n says whether the stretches can give up exactly n devices between them."""
    counts = 1
    for stretch in stretches:
        for _ in range(stretch.spare):
            counts |= counts << stretch.unit
    return counts


def _moved_edges(config: Config, pool: str, size: int) -> dict[int, int]:
    """Where each stretch begins or ends at that size of the pool, by where it does at the full size."""
    stretches, excess, sizes = _stretches(config, pool), config.pools[pool].devices - size, []
    for index, (length, unit, spare) in enumerate(stretches):
        rest = _removable(stretches[index + 1 :])
        fair = excess * length / sum(stretch.size for stretch in stretches[index:])
        possible = [count for count in range(0, min(spare * unit, excess) + 1, unit) if rest >> (excess - count) & 1]
        removed = min(possible, key=lambda count: abs(count - fair))
        sizes.append(length - removed)
        excess -= removed
    before = accumulate((stretch.size for stretch in stretches), initial=0)
    return dict(zip(before, accumulate(sizes, initial=0), strict=True))
