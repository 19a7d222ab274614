"""Picks the samples that a page shows, within a fixed size however long the run and its texts are."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import TypeAdapter

from chatflow.records.events import TaskKind
from chatflow.records.run_files import SAMPLES
from chatflow.report.stored import StoredRun
from chatflow.storage.sample_files import file_name, files_by_step, read_samples

_FILES, _ROWS = 40, 64
_READ_BYTES, _SHOWN_BYTES = 8 << 20, 64 << 10  # of one file
_LETTERS, _FACTS = 2400, 16
_LISTED_STEPS = 1000  # which an object store lists in one request
_NOT_FACTS = {"step", "prompt", "completion", "reward", "reward_parts"}
T = TypeVar("T")


def excerpts(run: StoredRun) -> dict[str, Any]:
    """From files spread over the run, samples spread from the lowest reward to the highest."""
    folder = run.folder / SAMPLES
    files = _expected_files(run) or files_by_step(folder)
    shown, kind = [], TypeAdapter(dict[str, Any])
    for step in spread(list(files), _FILES * len(files) // max(sum(map(len, files.values())), 1)):
        for name in files[step]:
            rows = [_excerpt(row, step) for row in read_samples(folder, name, kind, _READ_BYTES)]
            rows.sort(key=lambda row: -math.inf if row["reward"] is None else row["reward"])
            count = _ROWS
            while count > 2 and len(json.dumps(spread(rows, count))) > _SHOWN_BYTES:
                count = count * 3 // 4
            shown += spread(rows, count)
    return {"rows": shown, "steps": len(files)}


def _expected_files(run: StoredRun) -> dict[int, list[str]]:
    """The files by step, as the metrics and the config imply them, where an object store would be slow to list them."""
    every, prefix = run.settings.get("samples.every", 1), f"time/{TaskKind.SAMPLES}:"
    if run.folder.is_local or run.settings.get("samples.keep") or not (isinstance(every, int) and every > 0):
        return {}
    writers = [key for key in run.metric_names() if key.startswith(prefix)]
    steps = {step for key in writers for step in run.column(key)[0] if step % every == 0}
    if len(steps) <= _LISTED_STEPS:
        return {}
    # The metrics do not say which of several samplers is the first, whose files have no suffix.
    suffixes = ["", *(f"-{key.removeprefix(prefix)}" for key in writers if len(writers) > 1)]
    return {step: [file_name(step, suffix) for suffix in suffixes] for step in sorted(steps)}


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` at even distances, with the first and the last."""
    count = max(count, 2)
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def _excerpt(row: dict[str, Any], step: int) -> dict[str, Any]:
    parts = row.get("reward_parts")
    facts = [item for item in row.items() if item[0] not in _NOT_FACTS and isinstance(item[1], str | int | float)]
    return {
        "step": step,
        "prompt": _shorten(_text(row.get("prompt", "")), _LETTERS),
        "completion": _shorten(_text(row.get("completion", "")), _LETTERS),
        "reward": _number(row.get("reward")),
        "parts": {name: _number(value) for name, value in parts.items()} if isinstance(parts, dict) else {},
        "facts": {
            name: f"{value:.4g}" if isinstance(value, float) else _shorten(str(value), 80)
            for name, value in facts[:_FACTS]
        },
    }


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if isinstance(value, dict) and value.keys() >= {"role", "content"}:
        return f"{value['role']}: {_text(value['content'])}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shorten(text: str, letters: int) -> str:
    """Keeps both ends, since an answer stands at the end."""
    if len(text) <= letters:
        return text
    return f"{text[: letters // 2]} [… {len(text) - letters:,} more characters …] {text[-letters // 2 :]}"


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
