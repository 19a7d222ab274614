"""Turns a sample of a samples file into what the page shows of it, at a bounded size."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from chatflow.report.conversation import conversation
from chatflow.report.images import digests_in
from chatflow.report.texts import LEAST_LETTERS, LETTERS, label, plain_text, shorten

_FACTS = 16
_NOT_FACTS = {"step", "prompt", "completion", "reward", "reward_parts", "reward_reasons", "env_error"}


def excerpt(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of one sample's rows. An episode has `turns` in place of its `completion`, which is only the last turn."""
    row = {**rows[-1], "prompt": rows[0].get("prompt", "")}
    if len(rows) > 1 or (row.get("branch_index") == 0 and "env_transcript" in row):
        del row["branch_index"]
    facts = [item for item in row.items() if item[0] not in _NOT_FACTS and isinstance(item[1], str | int | float)]
    reasons = {name: text for name, text in _mapping(row.get("reward_reasons")).items() if text}
    if row.get("env_error"):
        reasons["env_error"] = row["env_error"]
    letters = max(LETTERS // max(len(reasons), 1), LEAST_LETTERS)
    is_episode = len(rows) > 1 or (isinstance(row.get("env_transcript"), list) and row["env_transcript"])
    return {
        "prompt": shorten(plain_text(row["prompt"])),
        **({"images": images} if (images := digests_in(row["prompt"])) else {}),
        **(conversation(rows) if is_episode else {"completion": shorten(plain_text(row.get("completion", "")))}),
        "reward": number(row.get("reward")),
        "parts": {name: number(value) for name, value in _mapping(row.get("reward_parts")).items()},
        "reasons": {name: shorten(plain_text(text), letters) for name, text in reasons.items()},
        "facts": {
            label(name): f"{value:.4g}" if isinstance(value, float) else label(value) for name, value in facts[:_FACTS]
        },
    }


def size_in_page(value: Any) -> int:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return len(text.encode(errors="backslashreplace")) + 5 * text.count("<")  # which the page escapes


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


def _mapping(value: Any) -> dict[str, Any]:
    """Many more parts than a reward has would fill the page."""
    return {label(name): item for name, item in islice(value.items(), 4 * _FACTS)} if isinstance(value, dict) else {}
