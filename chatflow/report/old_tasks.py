"""Reads the rows of `tasks.jsonl` that have no `kind`, as format 1 allows. Only their names say what they did."""

from dataclasses import replace

from chatflow.records.events import TaskEvent, TaskKind

_BY_PREFIX = TaskKind.OFFLOAD, TaskKind.ONLOAD, TaskKind.SAMPLES, TaskKind.SAVE, TaskKind.RESTORE, TaskKind.EXPORT
_BY_METHOD = {"generate": TaskKind.GENERATE, "train": TaskKind.TRAIN, "sync": TaskKind.SYNC}


def with_kind(event: TaskEvent) -> TaskEvent:
    """Such a name is `[eval/]MODEL.METHOD[#N][:sync|:classifier]`, an op's, or `KIND:MODEL`."""
    if event.kind:
        return event
    name, on_device = event.name.removeprefix("eval/"), any(":" in device for device in event.devices)
    head, _, tail = name.partition(":")
    owner, _, method = head.partition("#")[0].partition(".")
    part_of = None
    if tail and head in _BY_PREFIX:
        kind, owner = TaskKind(head), tail.partition("@")[0].partition(".")[0]
    elif tail:
        kind, part_of = _BY_METHOD.get(tail, TaskKind.CALL), event.name.removesuffix(f":{tail}")
    else:
        kind = _BY_METHOD.get(method, TaskKind.CALL) if on_device else TaskKind.FUNCTION
    return replace(event, kind=kind, owner=owner, part_of=part_of, evaluating=name != event.name, on_device=on_device)
