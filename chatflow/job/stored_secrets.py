"""Keeps secrets out of a run's identity, so that one may change on a resume, and out of an earlier release's files."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import yaml

from chatflow.config.addresses import without_credentials
from chatflow.config.document import MAX_BYTES, Key
from chatflow.config.redaction import hidden, leaves, map_leaves
from chatflow.config.secret_rules import MASK
from chatflow.config.secret_text import REFERENCE
from chatflow.config.yaml_writer import to_yaml
from chatflow.records.run_files import CONFIG, RUN
from chatflow.storage.folder import Folder, Missing

_ABSENT = object()


def concealed(identity: dict[str, Any], written_params: Mapping[str, Any]) -> dict[str, Any]:
    """`identity` with a mask for each secret and each reference. `written_params` are the flow's, with references."""
    written = {tuple(map(str, key)): value for key, value in leaves(written_params, ("params",))}

    def as_written(key: Key, value: Any) -> Any:
        text = written.get(tuple(map(str, key)))
        return text if isinstance(text, str) and REFERENCE.search(text) else value

    def unnamed(key: Key, value: Any) -> Any:
        return REFERENCE.sub(MASK, value) if isinstance(value, str) else value

    result: dict[str, Any] = map_leaves(hidden(map_leaves(identity, as_written)), unnamed)
    return result


def reconciled(before: Any, now: Any) -> Any:
    """`before`, with what `now` has wherever the two differ only in secrets. Both have their secrets masked."""
    if isinstance(before, dict) and isinstance(now, dict):
        merged = {name: reconciled(before.get(name, _ABSENT), now.get(name, _ABSENT)) for name in before | now}
        return {name: value for name, value in merged.items() if value is not _ABSENT}
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return list(map(reconciled, before, now))
    if isinstance(before, str) and isinstance(now, str):
        only_login_differs = MASK in before + now and without_credentials(before) == without_credentials(now)
        return now if only_login_differs or _fits(before, now) or _fits(now, before) else before
    return now if _is_all_secret(before) or _is_all_secret(now) else before


def replacements(values: Any, masked: Any, others: Any) -> dict[str, str]:
    """Each text in `values` that differs from its `masked` form, with the text at its place in `others`."""
    shown, instead = dict(leaves(masked)), dict(leaves(others))
    return {
        value: instead[key]
        for key, value in leaves(values)
        if value and value != shown[key] and isinstance(value, str) and isinstance(instead.get(key), str)
    }


def remove_stored_secrets(folder: Folder, clean: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Masks what the first release wrote in the clear. `clean` does that for an identity.

    A file that cannot be read is left to whoever needs it.
    """
    with suppress(Missing, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        status = json.loads(folder.read(RUN))
        if (identity := clean(status["identity"])) != status["identity"]:
            folder.write(RUN, json.dumps(status | {"identity": identity}, indent=1).encode())
    with suppress(Missing, yaml.YAMLError, ValueError, RecursionError):
        values = yaml.safe_load(folder.read(CONFIG))
        if MASK in repr(shown := hidden(values)) and repr(shown) != repr(values):  # as text, since NaN is not NaN
            folder.write(CONFIG, to_yaml([shown], width=MAX_BYTES, allow_unicode=True).encode())


def _fits(masked: str, text: str) -> bool:
    """Whether `text` is `masked` with anything in place of each mask."""
    if MASK not in masked:
        return False
    first, *middle, last = masked.split(MASK)
    position = len(first)
    for part in middle:
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return text.startswith(first) and text[position:].endswith(last)


def _is_all_secret(value: Any) -> bool:
    values = [leaf for _, leaf in leaves(value)]
    return bool(values) and all(leaf == MASK for leaf in values)
