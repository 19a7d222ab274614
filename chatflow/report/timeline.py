"""Tasks on their devices, in Chrome's trace format."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate

from chatflow.records.events import TaskEvent

MOST_SPANS = 100_000  # a span is one task on one device
_TASKS_IN_A_BLOCK = 256


def chrome_trace(tasks: Sequence[TaskEvent]) -> Iterator[bytes]:
    """Streams the trace of the last tasks that fit. Each device is a thread, and times are in microseconds."""
    count = sum(spans <= MOST_SPANS for spans in accumulate(len(task.devices) for task in reversed(tasks)))
    tasks = tasks[len(tasks) - count :]
    devices = dict.fromkeys(device for task in tasks for device in task.devices)
    threads = {device: tid for tid, device in enumerate(devices)}
    names = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": tid, "args": {"name": device}}
        for device, tid in threads.items()
    ]
    yield b'{"traceEvents": ' + json.dumps(names).removesuffix("]").encode()
    for start in range(0, len(tasks), _TASKS_IN_A_BLOCK):
        spans = [
            {
                "name": task.name,
                "ph": "X",
                "pid": 0,
                "tid": threads[device],
                "ts": round(task.start * 1e6),
                "dur": round(task.end * 1e6) - round(task.start * 1e6),
                "args": {"step": task.step, "chunk": task.chunk, "device": device, "busy_seconds": task.busy},
            }
            for task in tasks[start : start + _TASKS_IN_A_BLOCK]
            for device in task.devices
        ]
        if spans:
            yield b", " + json.dumps(spans)[1:-1].encode()
    yield b'], "displayTimeUnit": "ms"}'
