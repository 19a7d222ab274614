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


def model_of(group_id: str) -> str:
    return group_id.partition("@")[0]


def budgets_of(config: Config) -> dict[str, Budgets]:
    return {name: Budgets(*(getattr(model, key) for key in Budgets._fields)) for name, model in config.models.items()}


def allocations_of(
    config: Config, worker_groups: Iterable[str], default_devices: int
) -> tuple[dict[str, Allocation], list[str]]:
    """The config's own placement, with its pools end to end, and the name of each device."""
    placement = place(config, worker_groups, default_devices)
    sizes = {pool: placement.pools[pool] for pool in config.pools or placement.pools if pool in placement.pools}
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    allocations = {}
    for name, spec in placement.worker_groups.items():
        if spec.pool:
            start, zero = offsets[spec.pool] + spec.slots[0], settings_of(config, name).parallel.zero
            allocations[name] = Allocation(start, start + len(spec.slots), spec.tp, spec.pp, zero, spec.offloads)
    return allocations, [f"{pool}:{slot}" for pool, size in sizes.items() for slot in range(size)]


def configured(config: Config, allocations: Allocations, budgets: Mapping[str, Budgets], devices: int) -> Config:
    """`config` with this placement, in one pool. An engine and its arguments stay."""

    def where(allocation: Allocation) -> dict[str, object]:
        parallel = ParallelConfig(tp=allocation.tp, pp=allocation.pp, zero=allocation.zero)
        return {"pool": None, "devices": (allocation.start, allocation.stop), "parallel": parallel}

    models = {}
    for name, model in config.models.items():
        changes: dict[str, object] = (
            {"pool": None, "devices": None, "parallel": ParallelConfig()} if pool_of(model) else {}
        )
        calls = {}
        for group_id, allocation in allocations.items():
            if group_id == name:
                changes |= where(allocation) | {
                    "offload": allocation.offload,
                    "pool": None if model.path else DEFAULT_POOL,
                }
                changes |= budgets[name]._asdict() if name in budgets else {}
            elif model_of(group_id) == name:
                method = group_id.partition("@")[2]
                calls[method] = model.calls.get(method, CallConfig()).model_copy(update=where(allocation))
        models[name] = model.model_copy(update=changes | {"calls": calls})
    return config.model_copy(update={"models": models, "pools": {DEFAULT_POOL: PoolConfig(devices=devices)}})
