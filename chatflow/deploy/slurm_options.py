"""The options of `chatflow slurm`, checked so that no value can add another option to an #SBATCH line."""

import re
from dataclasses import dataclass

from chatflow.config.bounds import MAX_DEVICES
from chatflow.records.errors import Refused

MOST_SAVE_SECONDS = 65535  # Slurm's limit for --signal

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,199}"
_TIME = r"([0-9]{1,4}-)?[0-9]{1,6}(:[0-9]{1,2}){0,2}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user says of the allocation. Each field is the flag of its name."""

    nodes: int | None = None
    devices_per_node: int | None = None
    cpu: bool = False
    name: str | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    save_seconds: int | None = None
    max_requeues: int = 20

    def __post_init__(self) -> None:
        plain = "use letters, digits and any of _.@+-"
        for flag, text, pattern, fix in (
            ("--name", self.name, _NAME, plain),
            ("--account", self.account, _NAME, plain),
            ("--partition", self.partition, rf"{_NAME}(,{_NAME})*", plain),
            ("--time", self.time, _TIME, "write MINUTES, HOURS:MM:SS or DAYS-HOURS"),
        ):
            if text is not None and not re.fullmatch(pattern, text):
                raise Refused(f"{flag}: {text!r} cannot stand in an #SBATCH line; {fix}")
        for flag, number, least, most in (
            ("--nodes", self.nodes, 1, MAX_DEVICES),
            ("--devices-per-node", self.devices_per_node, 1, MAX_DEVICES),
            ("--save-seconds", self.save_seconds, 1, MOST_SAVE_SECONDS),
            ("--max-requeues", self.max_requeues, 0, 10000),
        ):
            if number is not None and not least <= number <= most:
                raise Refused(f"{flag}: must be from {least} to {most:,}, but is {number}")
        if self.save_seconds and self.limit_seconds and self.save_seconds >= self.limit_seconds:
            raise Refused(f"--save-seconds: {self.save_seconds} leaves nothing of --time {self.time} for training")

    @property
    def limit_seconds(self) -> int:
        """`time` in seconds, as Slurm reads it. It is 0 where there is no limit, or only the partition's."""
        days, dash, clock = (self.time or "0").rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
