"""Tells whether a finished run still has the files that it exported."""

import json
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress

from chatflow.storage.folder import Folder, Missing

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def find_lost_exports(
    exports: Folder, models: Iterable[str], recorded: Mapping[str, Mapping[str, int]] | None, networks: Container[str]
) -> dict[str, str]:
    """What each damaged export lacks, by model. `recorded` has the size of each model's files, if they were noted."""
    problems = {
        model: _what_is_lost(exports / model, None if recorded is None else recorded.get(model, {}), model in networks)
        for model in models
    }
    return {model: problem for model, problem in problems.items() if problem}


def _what_is_lost(export: Folder, recorded: Mapping[str, int] | None, is_network: bool) -> str | None:
    """Only the weights must still have their size, since people edit the other files."""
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
