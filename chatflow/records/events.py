"""The record of one task on the timeline."""

from dataclasses import dataclass
from enum import StrEnum


class TaskKind(StrEnum):
    """What a task does. The values are stored in `tasks.jsonl`."""

    GENERATE = "generate"
    TRAIN = "train"
    CALL = "call"  # any other method of a role
    FUNCTION = "function"  # an op, or reward functions
    SYNC = "sync"
    OFFLOAD = "offload"
    ONLOAD = "onload"
    SAMPLES = "samples"  # writes a step's samples, and logs its reward and KL
    SAVE = "save"
    RESTORE = "restore"
    EXPORT = "export"


@dataclass(frozen=True)
class TaskEvent:
    """One task that has ended: a row of `tasks.jsonl`."""

    step: int
    name: str
    chunk: int
    devices: tuple[str, ...]
    start: float  # seconds since the epoch, on the driver's clock
    end: float
    busy: float  # seconds that its slowest rank computed
    needs: tuple[tuple[int, str, int], ...] = ()  # the step, name and chunk of each task that it depended on
    kind: TaskKind | None = None  # None only in a row that an earlier release wrote
    owner: str = ""  # the model or the op that it worked for
    part_of: str | None = None  # the flow's call, where this task does only a part of that
    evaluating: bool = False
    on_device: bool = False  # or else `devices` names a worker that has none
