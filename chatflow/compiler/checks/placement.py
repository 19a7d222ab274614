"""Checks where each model and each separately placed method would run."""

from collections.abc import Iterable, Mapping

from chatflow.compiler.checks.layouts import check_layout
from chatflow.config.degrees import device_unit
from chatflow.config.engines import DEFAULT_ENGINE, ENGINES
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph
from chatflow.flow.role import Role
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused, suggest
from chatflow.records.groups import GroupId
from chatflow.roles.policy import Policy
from chatflow.roles.protocols import WeightSync
from chatflow.rollout.engine import engine_class
from chatflow.schedule.placement import DEFAULT_POOL, pool_of, settings_of
from chatflow.schedule.shrinking import pool_sizes


def check_calls(config: Config, graph: Graph, roles: Mapping[str, type[Role]]) -> None:
    written = {node.model for node in graph.nodes.values() if node.writes}
    for name, role in roles.items():
        members = {method: getattr(getattr(role, method), "method_spec", None) for method in dir(role)}
        readers = [method for method, spec in members.items() if spec and not spec.writes]
        for method, call in config.models[name].calls.items():
            key = f"models.{name}.calls.{method}"
            if members.get(method) and method not in readers:
                raise Refused(f"{key}: a method that changes the model runs where the model is; place that instead")
            if method not in readers:
                raise Refused(f"{key}: the model has no such method; {suggest(method, readers)}")
            if name in written and not issubclass(role, WeightSync):
                raise Refused(f"{key}: this role cannot send its weights to a rollout replica; remove this")
            if call.engine != DEFAULT_ENGINE and not (issubclass(role, Policy) and method == Policy.generate.__name__):
                raise Refused(f"{key}.engine: {call.engine} serves only a policy's generate; remove it")
            if call.engine_args:
                engine_class(ENGINES[call.engine]).check_arguments(call.engine_args, f"{key}.engine_args")


def check_placement(
    config: Config,
    group_ids: Iterable[GroupId],
    model_info: Mapping[str, ModelInfo],
    default_devices: int | None,
    *,
    suggests: bool = True,
) -> None:
    """`default_devices` is the size of the default pool, which is None before Ray has started.

    Without `suggests`, no time is spent on finding a layout to name in a refusal.
    """
    sizes: dict[str, int | None] = {name: pool.devices for name, pool in config.pools.items()}
    sizes = sizes or {DEFAULT_POOL: default_devices}
    for group_id in group_ids:
        key, settings = group_id.config_key, settings_of(config, group_id)
        pool, layout, model = pool_of(settings), settings.parallel, group_id.model
        if pool and pool not in sizes:
            raise Refused(f'{key}.pool: there is no pool "{pool}"; add it under pools, or {suggest(pool, sizes)}')
        count = sizes[pool] if pool else 0
        if settings.devices:
            start, stop = settings.devices
            if start >= stop or (count is not None and stop > count):
                size = "" if count is None else f" of a pool of {count}"
                raise Refused(f"{key}.devices: [{start}, {stop}] is no range{size}; the first two devices are [0, 2]")
            count = stop - start
        if model in model_info:
            engine = ENGINES[call.engine] if (call := settings.calls.get(group_id.method)) else None
            check_layout(key, settings, model_info[model], count, engine, suggests=suggests)
        elif device_unit(layout) > 1:
            raise Refused(f"{key}.parallel: only the built-in roles' networks have tp, pp, cp and ep; remove them")


def check_elastic_pools(config: Config) -> list[str]:
    """Refuses a `min_devices` that can have no effect, and returns warnings. The placement must have been checked."""
    warnings = []
    for name, pool in config.pools.items():
        key = f"pools.{name}.min_devices"
        if pool.min_devices in (None, pool.devices):
            continue
        if (pool.min_devices or 0) > pool.devices:
            raise Refused(f"{key}: {pool.min_devices} is more than the pool's {pool.devices} devices; lower it")
        if len(pool_sizes(config, name)) == 1:
            unbounded = config.model_copy(update={"pools": {name: pool.model_copy(update={"min_devices": 1})}})
            smaller = pool_sizes(unbounded, name)[1:]
            way_out = f"lower it to {smaller[0]}" if smaller else "remove it, or give the models more replicas"
            raise Refused(
                f"{key}: at no size from {pool.min_devices} to {pool.devices - 1} does each model keep a whole number "
                f"of tp × pp × cp × ep devices in its range of the pool; {way_out}"
            )
        if config.checkpoint.every is None:
            warnings.append(f"{key}: without checkpoints, a run starts again if this pool shrinks, and never grows")
    return warnings
