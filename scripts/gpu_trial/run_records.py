"""Reads what a run has written, also while it runs or after it was killed."""

import json
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]


def metrics(run: Path) -> Rows:
    return _whole_lines(run / "metrics.jsonl")


def samples(run: Path, step: int) -> Rows:
    return _whole_lines(run / "samples" / f"step-{step:06d}.jsonl")


def busy_seconds(run: Path, node: str, step: int) -> float:
    """How long a node computed in a step, which is 0 until that step has been recorded."""
    return sum(
        task["busy"] for task in _whole_lines(run / "tasks.jsonl") if (task["name"], task["step"]) == (node, step)
    )


def newest_checkpoint(run: Path) -> int:
    steps = [path.name.removeprefix("step-") for path in (run / "checkpoints").glob("step-*")]
    return max((int(step) for step in steps if step.isdigit()), default=0)


def _whole_lines(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
