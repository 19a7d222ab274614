"""Finds the settings in which runs differ. Their secrets are masked already, as `StoredRun` holds them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from pydantic import ValidationError

from chatflow.config.schema import Config
from chatflow.config.secret_rules import MASK
from chatflow.report.stored import StoredRun
from chatflow.report.texts import shorten

_LETTERS, _CONTEXT = 400, 40
# The places at which a run's identity has a digest of what the config only names.
_BY_CONTENT = re.compile(r"compute_flow|data\.train|models\.[^.]+\.(path|role|functions\.\d+\.function)")


def differences(runs: Sequence[StoredRun]) -> dict[str, list[str | None]]:
    """By dotted key, each run's value as text, or None where its config has no such key."""
    if len(runs) < 2:
        return {}
    found = _differing(_settings(runs))
    for key, values in _differing([dict(_leaves(run.identity)) for run in runs]).items():
        is_named = any(re.fullmatch(rf"{re.escape(key)}(\.\d+\..+)?", other) for other in found)
        if _BY_CONTENT.fullmatch(key) and None not in values and not is_named:
            found[f"{key} (content)"] = values
    return found


def masked_keys(runs: Sequence[StoredRun]) -> list[str]:
    """The keys that read the same in all runs but hold a secret, so that nobody can tell whether they differ."""
    if len(runs) < 2:
        return []
    first, *others = (dict(_leaves(run.config)) for run in runs)
    masked = [key for key, value in first.items() if MASK in _text(value)]
    return [key for key in masked if all(other.get(key) == first[key] for other in others)]


def _settings(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """With the defaults of the flow's parameters, and of the keys that an earlier release did not store."""
    try:
        configs = [Config.model_validate(run.config).model_dump() for run in runs]
    except ValidationError:  # a later release wrote one
        configs = [run.config for run in runs]
    defaults = [dict(_leaves(run.identity.get("params", {}), "params.")) for run in runs]
    settings = [dict(_leaves(config)) for config in configs]
    return [default | given for default, given in zip(defaults, settings, strict=True)]


def _leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A list of plain values, such as `betas`, is one leaf. The entries of a list of mappings go by their indices."""
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield prefix.removesuffix("."), list(value) if isinstance(value, tuple) else value
        return
    for name, item in value.items():
        yield from _leaves(item, f"{prefix}{name}.")


def _differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    keys = dict.fromkeys(key for each in settings for key in each)
    sections = {key[: found.start()] for key in keys for found in re.finditer(r"\.", key)}
    rows: dict[str, list[str | None]] = {}
    for key in sorted(keys, key=lambda key: key.split(".")):
        values = [each[key] for each in settings if key in each]
        if key in sections and all(value in (None, []) for value in values):  # as `lora: null`, beside `lora.rank`
            continue
        texts = [_text(value) for value in values]
        if len(values) == len(settings) and all(_same(value, values[0]) for value in values):
            continue
        if len(set(texts)) < len(set(map(repr, values))):  # as for 1 and "1"
            texts = [_json(value) for value in values]
        shown = iter(_around_difference(texts))
        rows[key] = [next(shown) if key in each else None for each in settings]
    return rows


def _same(value: Any, other: Any) -> bool:
    return _json(value) == _json(other) or (value == other and isinstance(value, bool) == isinstance(other, bool))


def _around_difference(texts: list[str]) -> list[str]:
    """Long texts, such as rubrics, begin shortly before the first letter in which they differ."""
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    start = sum(1 for _ in alike) - _CONTEXT
    if len(set(texts)) > 1 and start > 0 and max(map(len, texts)) > _LETTERS:
        texts = [f"…{text[start:]}" for text in texts]
    return [shorten(text, _LETTERS) for text in texts]


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value and value == value.strip() else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
