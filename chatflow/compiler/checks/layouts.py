"""Refuses a layout that cannot work, before any worker starts, and names one that can."""

import itertools
from collections.abc import Callable, Iterator

from chatflow.config.degrees import DEGREES, degrees_of, device_unit
from chatflow.config.engines import EngineSpec
from chatflow.config.schema import ModelConfig, ParallelConfig
from chatflow.models.info import ModelInfo
from chatflow.models.splitting import shares_heads
from chatflow.records.errors import Refused
from chatflow.training.backends import check_backend_settings

_ZERO_STAGES = range(4)
_INSTEAD = {"cp": "save memory with activation_checkpointing"}


def check_layout(
    key: str,
    model: ModelConfig,
    model_info: ModelInfo,
    devices: int | None,
    engine: EngineSpec | None = None,
    *,
    suggests: bool = True,
) -> None:
    """`model` has one worker group's settings, which stand under `key`. `devices` is None if unknown.

    `engine` is that of a rollout replica. With `suggests`, a refusal ends with the nearest layout that passes, if the
    layout alone is at fault.
    """

    def check(settings: ModelConfig) -> None:
        _check_engine(f"{key}.parallel", settings.parallel, engine)
        _check_adapters(f"{key}.parallel", settings)
        check_backend_settings(key, settings)
        _check_model(f"{key}.parallel", settings, model_info)
        _check_devices(f"{key}.parallel", settings.parallel, devices)

    def passes(layout: ParallelConfig) -> bool:
        try:
            check(model.model_copy(update={"parallel": layout}))
        except Refused:
            return False
        return True

    try:
        check(model)
    except Refused as refusal:
        if not suggests or (working := _nearest(model.parallel, model_info, passes)) is None:
            raise
        written = ", ".join(f"{name}: {value}" for name, value in working.model_dump().items())
        raise Refused(f"{refusal}. A layout that works is parallel: {{{written}}}") from None


def _check_engine(where: str, layout: ParallelConfig, engine: EngineSpec | None) -> None:
    for name, degree in degrees_of(layout).items():
        if engine and degree > 1 and name not in engine.degrees:
            raise Refused(
                f"{where}.{name}: {engine.label} samples with {' and '.join(engine.degrees)} alone here; "
                f"give this call a layout with {name}: 1"
            )


def _check_adapters(where: str, model: ModelConfig) -> None:
    if model.lora and model.parallel.pp > 1:
        raise Refused(
            f"{where}.pp: merging and exporting adapters takes all of a model's layers on one rank, so LoRA needs "
            "pp: 1; shard the base weights with tp or zero: 3"
        )


def _check_model(where: str, model: ModelConfig, model_info: ModelInfo) -> None:
    layout, experts = model.parallel, model_info.shape.experts
    if layout.ep > 1 and experts == 1:
        raise Refused(f"{where}.ep: {model.path} is no mixture of experts, so it has none to divide; set ep to 1")
    for name, degree in degrees_of(layout).items():
        if degree > 1 and (reason := getattr(model_info.obstacles, name)):
            raise Refused(
                f"{where}.{name}: {model.path} cannot be split in this way, because {reason}; "
                f"set {name} to 1, and {_INSTEAD.get(name, 'shard a trained model with zero: 3')}"
            )
    if layout.tp > 1 and not shares_heads(layout.tp, model_info.heads, model_info.key_heads):
        fitting = [n for n in range(1, model_info.heads + 1) if shares_heads(n, model_info.heads, model_info.key_heads)]
        raise Refused(
            f"{where}.tp: {layout.tp} ranks cannot evenly share the model's {model_info.heads} attention heads and "
            f"{model_info.key_heads} key-value heads; choose from {', '.join(map(str, fitting))}"
        )
    if layout.pp > max(model_info.layers, 1):
        raise Refused(
            f"{where}.pp: {layout.pp} stages need a layer each, and the model has {model_info.layers}; lower it"
        )
    if experts % layout.ep:
        fitting = [n for n in range(1, experts + 1) if not experts % n]
        raise Refused(
            f"{where}.ep: {layout.ep} ranks cannot evenly share the {experts} experts of a layer; "
            f"choose from {', '.join(map(str, fitting))}"
        )


def _check_devices(where: str, layout: ParallelConfig, devices: int | None) -> None:
    if devices is not None and devices % (unit := device_unit(layout)):
        names = " × ".join(name for name, degree in degrees_of(layout).items() if degree > 1)
        whole = "one copy of the model takes" if layout.ep == 1 else "the replicas that divide the experts take"
        raise Refused(f"{where}: {whole} {names} = {unit} devices, and it has {devices}; give it a multiple of {unit}")


def _nearest(
    asked: ParallelConfig, model_info: ModelInfo, passes: Callable[[ParallelConfig], bool]
) -> ParallelConfig | None:
    """It changes the fewest keys and raises no degree. Of such layouts, it is the one that splits most."""
    if not any(passes(ParallelConfig(zero=zero)) for zero in _ZERO_STAGES):
        return None
    most = {"tp": model_info.heads, "pp": model_info.layers, "cp": asked.cp, "ep": model_info.shape.experts}
    others: dict[str, range] = {name: range(1, min(max(most[name], 1) + 1, getattr(asked, name))) for name in DEGREES}

    def changed(names: tuple[str, ...]) -> Iterator[ParallelConfig]:
        for values in itertools.product(*(others.get(name, _ZERO_STAGES) for name in names)):
            yield asked.model_copy(update=dict(zip(names, values, strict=True)))

    for count in range(1, len(DEGREES) + 2):
        layouts = [each for names in itertools.combinations((*DEGREES, "zero"), count) for each in changed(names)]
        layouts.sort(key=lambda layout: (-device_unit(layout), abs(layout.zero - asked.zero)))
        if working := next(filter(passes, layouts), None):
            return working
    return None
