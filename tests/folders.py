"""Writes run folders by hand, for what a real run would take too long to show."""

import json

from chatflow.records.events import TaskEvent
from chatflow.report.old_tasks import with_kind
from chatflow.report.stored import read_run
from chatflow.storage.folder import Folder
from scripts.harness.runs import write_rows


def task(step, name, devices, start, end, needs=(), chunk=0):
    return with_kind(TaskEvent(step, name, chunk, tuple(devices.split()), start, end, end - start, tuple(needs)))


def write_run(path, metrics=(), tasks=(), config=None, samples=()):
    (path / "samples").mkdir(parents=True)
    (path / "run.json").write_text('{"format": 1, "finished_step": null}')
    (path / "config.yaml").write_text(json.dumps(config or {}))
    write_rows(path / "metrics.jsonl", [{"step": step, **row} for step, row in enumerate(metrics, 1)])
    write_rows(path / "tasks.jsonl", map(vars, tasks))
    for step, rows in enumerate(samples, 1):
        write_rows(path / f"samples/step-{step:06d}.jsonl", [{"step": step, **row} for row in rows])
    return read_run(Folder(path))
