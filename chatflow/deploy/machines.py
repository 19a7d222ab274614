"""Divides a pool into equal machines, which are pods on Kubernetes and nodes under Slurm."""

from collections.abc import Iterator
from typing import NamedTuple

from chatflow.records.errors import Refused
from chatflow.schedule.placement import Placement, WorkerGroupSpec, splits_tensor_group

GIB = 2**30
GPUS_PER_NODE = 8  # unless told otherwise


class Machine(NamedTuple):
    """What one pod or node needs. Its memory includes Ray's object store."""

    devices: int
    cores: int
    memory_gib: int
    object_store_gib: int
    disk_gib: int


def even_shares(placement: Placement, pool: str) -> Iterator[int]:
    """The devices that each of a pool's equal machines could have, largest first, with no tensor group across two."""
    devices = placement.pools[pool]
    for size in range(devices, 0, -1):
        if devices % size == 0 and not any(_is_split(spec, size) for spec in in_pool(placement, pool)):
            yield size


def devices_per_machine(placement: Placement, pool: str, most: int) -> int:
    """The largest of the pool's `even_shares` that is at most `most`."""
    shares = list(even_shares(placement, pool))
    if fitting := [size for size in shares if size <= most]:
        return fitting[0]
    widest = max(in_pool(placement, pool), key=lambda spec: spec.tp)
    raise Refused(
        f"{widest.id.config_key}.parallel.tp: the {placement.pools[pool]} devices of the pool {pool} cannot be divided "
        f"into equal nodes of at most {most} that each hold whole tensor groups of {widest.tp}; "
        f"lower tp, or set --devices-per-node {shares[-1]}"
    )


def in_pool(placement: Placement, pool: str) -> list[WorkerGroupSpec]:
    return [spec for spec in placement.worker_groups.values() if spec.pool == pool]


def _is_split(spec: WorkerGroupSpec, size: int) -> bool:
    return splits_tensor_group([slot // size for slot in spec.slots], spec.tp)
