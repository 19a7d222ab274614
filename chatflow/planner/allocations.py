"""A placement as the planner varies it, and its conversion from and to a config."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from chatflow.config.degrees import degrees_of, replica_size
from chatflow.config.schema import CallConfig, Config, ParallelConfig, PoolConfig
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import DEFAULT_POOL, Device, place, pool_of, settings_of


class Allocation(NamedTuple):
    """A worker group's range among all the cluster's devices, and its layout there."""

    start: int
    stop: int
    tp: int = 1
    pp: int = 1
    zero: int = 0
    offload: bool = False
    cp: int = 1
    ep: int = 1

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def replicas(self) -> int:
        return self.size // replica_size(self)


class Budgets(NamedTuple):
    """A model's settings that trade memory for time, under their config keys."""

    micro_batch_tokens: int
    kv_cache_tokens: int
    activation_checkpointing: bool


Allocations = Mapping[GroupId, Allocation]  # a worker group without a device is absent


def budgets_of(config: Config) -> dict[str, Budgets]:
    return {name: Budgets(*(getattr(model, key) for key in Budgets._fields)) for name, model in config.models.items()}


def allocations_of(
    config: Config, group_ids: Iterable[GroupId], default_devices: int
) -> tuple[dict[GroupId, Allocation], list[Device]]:
    """The config's own placement, with its pools end to end, and the devices in that order."""
    placement = place(config, group_ids, default_devices)
    sizes = {pool: placement.pools[pool] for pool in config.pools or placement.pools if pool in placement.pools}
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    allocations = {}
    for spec in placement.worker_groups.values():
        if spec.pool:
            start, zero = offsets[spec.pool] + spec.slots[0], settings_of(config, spec.id).parallel.zero
            allocations[spec.id] = Allocation(
                start, start + len(spec.slots), spec.tp, spec.pp, zero, spec.offloads, spec.cp, spec.ep
            )
    return allocations, [Device(pool, slot) for pool, size in sizes.items() for slot in range(size)]


def configured(config: Config, allocations: Allocations, budgets: Mapping[str, Budgets], devices: int) -> Config:
    """`config` with this placement, in one pool. An engine and its arguments stay."""

    def where(allocation: Allocation) -> dict[str, object]:
        parallel = ParallelConfig(**degrees_of(allocation), zero=allocation.zero)
        return {"pool": None, "devices": (allocation.start, allocation.stop), "parallel": parallel}

    models = {}
    for name, model in config.models.items():
        changes: dict[str, object] = (
            {"pool": None, "devices": None, "parallel": ParallelConfig()} if pool_of(model) else {}
        )
        calls = {}
        for group_id, allocation in allocations.items():
            if group_id == GroupId(name):
                changes |= where(allocation)
                changes |= {"offload": allocation.offload, "pool": None if model.path else DEFAULT_POOL}
                changes |= budgets[name]._asdict() if name in budgets else {}
            elif group_id.model == name:
                call = model.calls.get(group_id.method, CallConfig())
                calls[group_id.method] = call.model_copy(update=where(allocation))
        models[name] = model.model_copy(update=changes | {"calls": calls})
    return config.model_copy(update={"models": models, "pools": {DEFAULT_POOL: PoolConfig(devices=devices)}})
