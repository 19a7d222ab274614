"""The upper bounds of a config's counts. A count that does no harm however large, such as `steps`, has none of its own.

`compiler/checks/sizes.py` has the bounds that depend on the flow.
"""

from collections.abc import Iterator

from pydantic import BaseModel

from chatflow.config.degrees import DEGREES, degrees_of, device_unit
from chatflow.config.document import Document, Key
from chatflow.config.schema import CallConfig, Config, ModelConfig
from chatflow.records.errors import Refused

MAX_PROMPTS = 1_000_000  # in a step
MAX_SAMPLES = 4_000_000  # that one call of `generate` makes for all the steps in flight
MAX_STALENESS = 1_000
MAX_DEVICES = 65_536
MAX_OP_WORKERS = 4_096
MAX_POOL_PROCESSES = 65_536  # of one reward function, on all op workers
MAX_LORA_RANK = 16_384
MAX_DIGITS = 100  # of any count, so that a product of counts is still a finite float


def check_bounds(config: Config, document: Document) -> None:
    """Refuses the first count that is over its bound, with its place."""
    for key, count, most, unit in _counts(config):
        if count > most:
            raise Refused(document.message(key, f"over the limit of {most:,} {unit}; lower it"))
    for key in _overlong_numbers(config, ()):
        raise Refused(document.message(key, f"has more than {MAX_DIGITS} digits; lower it"))


def _counts(config: Config) -> Iterator[tuple[Key, int, int, str]]:
    """Each bounded count's key, value, bound and unit."""
    schedule = config.schedule
    yield ("data", "prompts_per_step"), config.data.prompts_per_step, MAX_PROMPTS, "prompts in a step"
    if config.data.eval:
        yield ("eval", "samples_per_prompt"), config.eval.samples_per_prompt, MAX_SAMPLES, "samples"
    yield ("schedule", "op_workers"), schedule.op_workers, MAX_OP_WORKERS, "processes"
    staleness = min(schedule.max_staleness, config.steps) if config.has_steps else schedule.max_staleness
    yield ("schedule", "max_staleness"), staleness, MAX_STALENESS, "steps"
    devices = 0
    for name, pool in config.pools.items():
        devices += pool.devices
        yield ("pools", name, "devices"), devices, MAX_DEVICES, "devices in all pools"
    for name, model in config.models.items():
        if model.lora:
            yield ("models", name, "lora", "rank"), model.lora.rank, MAX_LORA_RANK, "for an adapter's rank"
        for index, function in enumerate(model.functions):
            processes, unit = (function.processes or 0) * schedule.op_workers, "processes on all op workers together"
            yield ("models", name, "functions", index, "processes"), processes, MAX_POOL_PROCESSES, unit
        places: dict[Key, ModelConfig | CallConfig] = {("models", name): model}
        places.update({("models", name, "calls", method): call for method, call in model.calls.items()})
        for key, placed in places.items():
            if placed.devices:
                yield (*key, "devices"), max(placed.devices), MAX_DEVICES, "devices"
            if layout := placed.parallel:
                larger = max(DEGREES, key=degrees_of(layout).__getitem__)
                yield (*key, "parallel", larger), device_unit(layout), MAX_DEVICES, "devices for tp × pp × cp × ep"


def _overlong_numbers(value: object, key: Key) -> Iterator[Key]:
    if isinstance(value, BaseModel | dict | tuple | list):
        for name, item in enumerate(value) if isinstance(value, tuple | list) else dict(value).items():
            yield from _overlong_numbers(item, (*key, name))
    elif isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        yield key
