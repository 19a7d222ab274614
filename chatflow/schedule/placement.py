"""Which devices each model's ranks sit on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from chatflow.config.schema import CallConfig, Config, ModelConfig

DEFAULT_POOL = "main"


@dataclass(frozen=True)
class WorkerGroupSpec:
    """A group of workers: one for each of `slots` of a pool, or a single one without a device.

    Its name is a model's, `MODEL@METHOD` for the copy that serves one method, or an op worker's.
    """

    name: str
    model: str | None = None
    pool: str | None = None
    slots: tuple[int, ...] = (0,)
    tp: int = 1
    pp: int = 1
    offloads: bool = False  # leaves its devices' memory to the worker groups that share them

    @property
    def ranks_per_replica(self) -> int:
        """A replica's ranks are adjacent and get the same rows. The first one's result counts."""
        return self.tp * self.pp

    @property
    def replicas(self) -> int:
        return len(self.slots) // self.ranks_per_replica

    @property
    def devices(self) -> tuple[str, ...]:
        """A worker without a device still runs one task at a time, so it counts as a device of its own."""
        return tuple(f"{self.pool}:{slot}" for slot in self.slots) if self.pool else (self.name,)


@dataclass(frozen=True)
class Placement:
    pools: Mapping[str, int]  # only those in use
    worker_groups: Mapping[str, WorkerGroupSpec]  # the models', and then the op workers

    @property
    def op_workers(self) -> list[str]:
        return [name for name, worker_group in self.worker_groups.items() if worker_group.model is None]


def pool_of(settings: ModelConfig) -> str | None:
    return settings.pool or (DEFAULT_POOL if settings.path else None)


def worker_group_of(config: Config, model: str, method: str | None) -> str:
    """Where a method runs: with its model, unless `calls` puts it elsewhere."""
    own, copy = config.models[model], f"{model}@{method}"
    if method not in own.calls:
        return model

    def seat(settings: ModelConfig) -> object:
        return pool_of(settings), settings.devices, settings.parallel.tp, settings.parallel.pp

    return model if seat(settings_of(config, copy)) == seat(own) and not uses_vllm(config, copy) else copy


def settings_of(config: Config, worker_group: str) -> ModelConfig:
    """A worker group's model as its workers load it. A copy is frozen, and gets its weights by syncs."""
    model, _, method = worker_group.partition("@")
    own = config.models[model]
    if not method:
        return own
    call = own.calls[method]
    moved = call.pool not in (None, pool_of(own))
    seat = {"pool": call.pool or own.pool, "devices": call.devices or (None if moved else own.devices)}
    frozen: dict[str, object] = {"optimizer": None, "lora": None, "deepspeed": {}, "activation_checkpointing": False}
    return own.model_copy(update=seat | frozen | {"parallel": call.parallel or own.parallel})


def uses_vllm(config: Config, worker_group: str) -> bool:
    model, _, method = worker_group.partition("@")
    return config.models[model].calls.get(method, CallConfig()).engine == "vllm"


def place(config: Config, names: Iterable[str], default_devices: int, *, one_rank: bool = False) -> Placement:
    """Seats the named worker groups. Without pools in the config there is one, of `default_devices`."""
    sizes = {name: pool.devices for name, pool in config.pools.items()} or {DEFAULT_POOL: default_devices}
    worker_groups = []
    for name in names:
        settings, model = settings_of(config, name), name.partition("@")[0]
        pool, offloads = pool_of(settings), settings.offload or uses_vllm(config, name)
        if pool is None or one_rank:
            worker_groups.append(WorkerGroupSpec(name, model, pool, offloads=offloads))
        else:
            slots = tuple(range(*settings.devices or (sizes[pool],)))
            worker_groups.append(
                WorkerGroupSpec(name, model, pool, slots, settings.parallel.tp, settings.parallel.pp, offloads)
            )
    worker_groups += [WorkerGroupSpec(f"ops-{index}") for index in range(1 if one_rank else config.schedule.op_workers)]
    pools = {worker_group.pool: sizes[worker_group.pool] for worker_group in worker_groups if worker_group.pool}
    return Placement(pools, {worker_group.name: worker_group for worker_group in worker_groups})
