"""A placement as the planner varies it, and its way from and back to a config."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from chatflow.config.schema import CallConfig, Config, ParallelConfig, PoolConfig
from chatflow.schedule.placement import DEFAULT_POOL, place, pool_of, settings_of


class Allocation(NamedTuple):
    """A worker group's range among all the cluster's devices, and its layout there."""

    start: int
    stop: int
    tp: int = 1
    pp: int = 1
    zero: int = 0
    offload: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def replicas(self) -> int:
        return self.size // (self.tp * self.pp)


class Budgets(NamedTuple):
    """A model's settings that trade memory for time, under their config keys."""

    micro_batch_tokens: int
    kv_cache_tokens: int
    activation_checkpointing: bool


Allocations = Mapping[str, Allocation]  # by worker group. One without a device is absent


def model_of(worker_group: str) -> str:
    return worker_group.partition("@")[0]


def budgets_of(config: Config) -> dict[str, Budgets]:
    return {name: Budgets(*(getattr(model, key) for key in Budgets._fields)) for name, model in config.models.items()}


def seats_of(
    config: Config, worker_groups: Iterable[str], default_devices: int
) -> tuple[dict[str, Allocation], list[str]]:
    """The config's own placement, with its pools end to end, and the name of each device."""
    placement = place(config, worker_groups, default_devices)
    sizes = {pool: placement.pools[pool] for pool in config.pools or placement.pools if pool in placement.pools}
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    seats = {}
    for name, worker_group in placement.worker_groups.items():
        if worker_group.pool:
            start, zero = offsets[worker_group.pool] + worker_group.slots[0], settings_of(config, name).parallel.zero
            seats[name] = Allocation(
                start, start + len(worker_group.slots), worker_group.tp, worker_group.pp, zero, worker_group.offloads
            )
    return seats, [f"{pool}:{slot}" for pool, size in sizes.items() for slot in range(size)]


def configured(config: Config, seats: Allocations, budgets: Mapping[str, Budgets], devices: int) -> Config:
    """`config` with this placement, in one pool. An engine and its arguments stay."""

    def where(seat: Allocation) -> dict[str, object]:
        parallel = ParallelConfig(tp=seat.tp, pp=seat.pp, zero=seat.zero)
        return {"pool": None, "devices": (seat.start, seat.stop), "parallel": parallel}

    models = {}
    for name, model in config.models.items():
        changes: dict[str, object] = (
            {"pool": None, "devices": None, "parallel": ParallelConfig()} if pool_of(model) else {}
        )
        calls = {}
        for worker_group, seat in seats.items():
            if worker_group == name:
                changes |= where(seat) | {"offload": seat.offload, "pool": None if model.path else DEFAULT_POOL}
                changes |= budgets[name]._asdict() if name in budgets else {}
            elif model_of(worker_group) == name:
                method = worker_group.partition("@")[2]
                calls[method] = model.calls.get(method, CallConfig()).model_copy(update=where(seat))
        models[name] = model.model_copy(update=changes | {"calls": calls})
    return config.model_copy(update={"models": models, "pools": {DEFAULT_POOL: PoolConfig(devices=devices)}})
