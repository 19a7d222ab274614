"""Which devices each worker group runs on."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chatflow.config.degrees import degrees_of, device_unit, replica_size
from chatflow.config.engines import ENGINES, EngineSpec
from chatflow.config.keys import FROZEN
from chatflow.config.schema import Config, ModelConfig
from chatflow.records.groups import GroupId

DEFAULT_POOL = "main"


class Device(NamedTuple):
    """One device of a pool: a GPU, or a share of a node's cores."""

    pool: str
    slot: int

    def __str__(self) -> str:
        return f"{self.pool}:{self.slot}"


@dataclass(frozen=True)
class WorkerGroupSpec:
    """Where a worker group runs: with one rank on each of `slots` of a pool, or as one worker without a device."""

    id: GroupId
    model: str | None = None  # None for an op worker
    pool: str | None = None
    slots: tuple[int, ...] = (0,)
    tp: int = 1
    pp: int = 1
    offloads: bool = False  # leaves its devices' memory to the worker groups that share them
    replicas_apart: bool = False  # each data-parallel replica is a world of its own, and can be replaced alone
    cp: int = 1
    ep: int = 1

    @property
    def ranks_per_replica(self) -> int:
        """A data-parallel replica's ranks are adjacent and get the same rows. The first one's result counts."""
        return replica_size(self)

    @property
    def ranks_per_copy(self) -> int:
        """The number of adjacent ranks that hold one whole copy of the weights: tp × pp × cp × ep."""
        return device_unit(self)

    @property
    def replicas(self) -> int:
        return len(self.slots) // self.ranks_per_replica

    def world_of(self, rank: int) -> range:
        """The ranks that form a torch.distributed world with this one."""
        size = self.ranks_per_replica if self.replicas_apart else len(self.slots)
        return range(rank - rank % size, rank - rank % size + size)

    @property
    def devices(self) -> tuple[str, ...]:
        """A worker without a device still runs one task at a time, so it counts as a device of its own."""
        return tuple(str(Device(self.pool, slot)) for slot in self.slots) if self.pool else (str(self.id),)


@dataclass(frozen=True)
class Placement:
    """All the worker groups of a run, and the pools of devices that they need."""

    pools: Mapping[str, int]  # only those in use
    worker_groups: Mapping[GroupId, WorkerGroupSpec]  # the models', and then the op workers

    @property
    def op_workers(self) -> list[GroupId]:
        return [spec.id for spec in self.worker_groups.values() if spec.model is None]


def pool_of(settings: ModelConfig) -> str | None:
    return settings.pool or (DEFAULT_POOL if settings.path else None)


def worker_group_of(config: Config, model: str, method: str | None) -> GroupId:
    """Where a method runs: with its model, unless `calls` gives it other devices, another layout or its own engine."""
    own = config.models[model]
    if method is None or method not in own.calls:
        return GroupId(model)

    def location(settings: ModelConfig) -> object:
        return pool_of(settings), settings.devices, degrees_of(settings.parallel)

    replica = GroupId(model, method)
    apart = location(settings_of(config, replica)) != location(own) or own_engine(config, replica)
    return replica if apart else GroupId(model)


def settings_of(config: Config, group_id: GroupId) -> ModelConfig:
    """A worker group's model as its workers load it. A rollout replica is frozen, and gets its weights by syncs."""
    own = config.models[group_id.model]
    if not group_id.method:
        return own
    call = own.calls[group_id.method]
    moved = call.pool not in (None, pool_of(own))
    location = {"pool": call.pool or own.pool, "devices": call.devices or (None if moved else own.devices)}
    # An engine with weights of its own takes neither of these, and has more replicas in their place.
    inherited = own.parallel.model_copy(update={"cp": 1, "ep": 1}) if own_engine(config, group_id) else own.parallel
    return own.model_copy(update=location | FROZEN | {"parallel": call.parallel or inherited})


def own_engine(config: Config, group_id: GroupId) -> EngineSpec | None:
    """The sampling engine that holds a rollout replica's weights, if that is not a model which chatflow loads."""
    call = config.models[group_id.model].calls.get(group_id.method)
    return ENGINES[call.engine] if call and ENGINES[call.engine].holds_weights else None


def place(
    config: Config,
    group_ids: Iterable[GroupId],
    default_devices: int,
    *,
    one_rank: bool = False,
    replicas_apart: Collection[GroupId] = (),
) -> Placement:
    """Gives these worker groups their devices. Without pools in the config there is one, of `default_devices`.

    The replicas of the groups in `replicas_apart` never talk to each other.
    """
    sizes = {name: pool.devices for name, pool in config.pools.items()} or {DEFAULT_POOL: default_devices}
    specs = []
    for group_id in group_ids:
        settings = settings_of(config, group_id)
        pool, offloads = pool_of(settings), settings.offload or own_engine(config, group_id) is not None
        if pool is None or one_rank:
            specs.append(WorkerGroupSpec(group_id, group_id.model, pool, offloads=offloads))
        else:
            slots, layout = tuple(range(*settings.devices or (sizes[pool],))), settings.parallel
            apart = group_id in replicas_apart and layout.ep == 1  # replicas that divide the experts talk
            specs.append(
                WorkerGroupSpec(
                    group_id, group_id.model, pool, slots, offloads=offloads, replicas_apart=apart, **degrees_of(layout)
                )
            )
    op_workers = 1 if one_rank else config.schedule.op_workers
    specs += [WorkerGroupSpec(GroupId.op_worker(index)) for index in range(op_workers)]
    return Placement({spec.pool: sizes[spec.pool] for spec in specs if spec.pool}, {spec.id: spec for spec in specs})


def splits_tensor_group(nodes: Sequence[Hashable], tp: int) -> bool:
    """Whether the ranks of some tensor-parallel group would be on different machines. `nodes` has each rank's."""
    return any(len(set(nodes[first : first + tp])) > 1 for first in range(0, len(nodes), tp))
