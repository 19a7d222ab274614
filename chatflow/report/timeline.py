"""Tasks on their devices, in Chrome's trace format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any


def chrome_trace(events: Iterable[Mapping[str, Any]]) -> bytes:
    """`events` are `TaskEvent`s as dicts. Each device is a thread, and times are in microseconds."""
    threads: dict[str, int] = {}
    spans = [
        {
            "name": event["name"],
            "ph": "X",
            "pid": 0,
            "tid": threads.setdefault(device, len(threads)),
            "ts": round(event["start"] * 1e6),
            "dur": round(event["end"] * 1e6) - round(event["start"] * 1e6),
            "args": {"step": event["step"], "chunk": event["chunk"], "device": device, "busy_seconds": event["busy"]},
        }
        for event in events
        for device in event["devices"]
    ]
    names = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": tid, "args": {"name": device}}
        for device, tid in threads.items()
    ]
    return json.dumps({"traceEvents": names + spans, "displayTimeUnit": "ms"}).encode()
