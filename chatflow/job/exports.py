"""Tells whether a finished run still has the files that it exported."""

import json
from collections.abc import Mapping
from contextlib import suppress

from chatflow.storage.folder import Folder, Missing

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def what_is_lost(export: Folder, recorded: Mapping[str, int] | None, is_network: bool) -> str | None:
    """Says what one model's export lacks, if anything. `recorded` has its files, if the run's release noted them.

    Only the weights must have their size still, since people edit the other files.
    """
    if recorded is None:
        if not export.exists():
            return f"{export} is missing"
        expected = _files_of_a_network(export) if is_network else []
    else:
        expected = list(recorded)
    sizes = export.sizes()
    for name in expected:
        if name not in sizes:
            return f"{export} lacks {name}" if sizes else f"{export} is missing"
        if recorded and name.endswith(".safetensors") and sizes[name] != recorded[name]:
            return f"{export / name} has {sizes[name]} bytes and should have {recorded[name]}"
    return None


def _files_of_a_network(export: Folder) -> list[str]:
    weights = [_WEIGHTS]
    with suppress(Missing, ValueError, LookupError, TypeError, AttributeError):
        weights = sorted(set(json.loads(export.read(_INDEX))["weight_map"].values()))
    return ["config.json", *weights, "tokenizer_config.json"]
