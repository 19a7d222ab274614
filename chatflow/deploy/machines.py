"""Divides a job's pools into equal machines, which are pods on Kubernetes and nodes under Slurm, and names them."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from chatflow.config.addresses import without_credentials
from chatflow.config.bounds import MAX_DEVICES
from chatflow.config.degrees import device_unit
from chatflow.config.schema import Config, PoolConfig
from chatflow.records.errors import Refused
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import (
    DEFAULT_POOL,
    Placement,
    WorkerGroupSpec,
    settings_of,
    splits_tensor_group,
    worker_group_of,
)

GIB = 2**30
GPUS_PER_NODE = 8  # unless told otherwise


class Machine(NamedTuple):
    """What one pod or node needs. Its memory includes Ray's object store."""

    devices: int
    cores: int
    memory_gib: int
    object_store_gib: int
    disk_gib: int


def with_devices(config: Config, cpu: bool, default_devices: int, warnings: list[str]) -> Config:
    """`config` with its kind and number of devices written in. Without pools, there are at least `default_devices`.

    Left open, both would follow whatever part of the cluster happens to be up when the job starts, or starts again.
    """
    if cpu and config.device == "cuda":
        warnings.append("device: --cpu replaces cuda with cpu")
    pools = config.pools
    if not pools:
        settings = [settings_of(config, group_id) for group_id in all_worker_groups(config)]
        unit = math.lcm(*(device_unit(each.parallel) for each in settings if not each.devices))
        least = max([1, *(each.devices[1] for each in settings if each.devices)])
        if (devices := max(unit * math.ceil(least / unit), default_devices)) > MAX_DEVICES:
            raise Refused(f"pools: {devices:,} devices are over the limit of {MAX_DEVICES:,}; ask for fewer")
        pools = {DEFAULT_POOL: PoolConfig(devices=devices)}
    return config.model_copy(update={"device": "cpu" if cpu or config.device == "cpu" else "cuda", "pools": pools})


def all_worker_groups(config: Config) -> list[GroupId]:
    """The worker groups that a flow would start if it called every method of every model."""
    with_workers = {name: model for name, model in config.models.items() if model.path or not model.functions}
    found = (
        worker_group_of(config, name, method) for name, model in with_workers.items() for method in (None, *model.calls)
    )
    return list(dict.fromkeys(found))


def _even_shares(placement: Placement, pool: str) -> Iterator[int]:
    """The devices that each of a pool's equal machines could have, largest first, with no tensor group across two."""
    devices = placement.pools[pool]
    for size in range(devices, 0, -1):
        if devices % size == 0 and not any(_is_split(spec, size) for spec in in_pool(placement, pool)):
            yield size


def devices_per_machine(placement: Placement, pool: str, most: int) -> int:
    """The largest of the pool's `_even_shares` that is at most `most`."""
    shares = list(_even_shares(placement, pool))
    if fitting := [size for size in shares if size <= most]:
        return fitting[0]
    widest = max(in_pool(placement, pool), key=lambda spec: spec.tp)
    raise Refused(
        f"{widest.id.config_key}.parallel.tp: the {placement.pools[pool]} devices of the pool {pool} cannot be divided "
        f"into equal nodes of at most {most} that each hold whole tensor groups of {widest.tp}; "
        f"lower tp, or set --devices-per-node {shares[-1]}"
    )


def nodes_of(placement: Placement, most: int, count: int | None) -> list[dict[str, int]]:
    """Each node's devices by pool, on `count` nodes of at most `most` devices, or on as few as there can be."""
    fewest = _packed(placement, most)
    if count is None:
        return fewest
    layouts = {}  # for each number of nodes, the layout whose fullest node has the fewest devices
    with suppress(Refused):  # once a node is too small for a tensor group
        size = most
        while size:
            nodes = _packed(placement, size)
            layouts[len(nodes)] = nodes
            size = max(sum(node.values()) for node in nodes) - 1
    if count not in layouts:
        pools = ", ".join(f"{pool}: {devices}" for pool, devices in placement.pools.items())
        raise Refused(
            f"--nodes: the pools ({pools}) cannot be divided evenly, with whole tensor groups, over {count} node(s) "
            f"of at most {most} devices; choose from {', '.join(map(str, sorted(layouts)))}, or change the pools "
            "or --devices-per-node"
        )
    return layouts[count]


def _packed(placement: Placement, most: int) -> list[dict[str, int]]:
    """Each node's devices by pool, on nodes of at most `most` devices.

    A pool that spans nodes has them to itself. Smaller pools may share a node, and each lies wholly on one.
    """
    own: list[dict[str, int]] = []
    shared: list[dict[str, int]] = []
    for pool, devices in sorted(placement.pools.items(), key=lambda each: -each[1]):
        if (share := devices_per_machine(placement, pool, most)) < devices:
            own += [{pool: share} for _ in range(devices // share)]
        elif node := next((node for node in shared if sum(node.values()) + devices <= most), None):
            node[pool] = devices
        else:
            shared.append({pool: devices})
    return own + shared


def job_name(output_dir: str) -> str:
    last = without_credentials(output_dir).partition("?")[0].rstrip("/").rpartition("/")[2]
    return re.sub("[^a-z0-9]+", "-", f"chatflow-{last.lower()}")[:47].rstrip("-")


def group_name(config: Config, pool: str) -> str:
    """The node group of a pool's machines. Its number keeps apart pools that differ only in case."""
    return re.sub("[^a-z0-9]+", "-", f"{pool.lower()[:20]}-{list(config.pools).index(pool)}")


def in_pool(placement: Placement, pool: str) -> list[WorkerGroupSpec]:
    return [spec for spec in placement.worker_groups.values() if spec.pool == pool]


def _is_split(spec: WorkerGroupSpec, size: int) -> bool:
    return splits_tensor_group([slot // size for slot in spec.slots], spec.tp)
