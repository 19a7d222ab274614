"""Finds a PEFT adapter at a model's path, and the model that it adapts. It reads no weights."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from chatflow.records.errors import Refused
from chatflow.storage.hub import is_hub_name, pinned_folder, snapshot_in
from chatflow.storage.model_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, json_object

EXPORTED_ADAPTER = "adapter"
"""The folder, inside the export of a model with `lora`, that holds its adapter."""
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")


@dataclass(frozen=True)
class AdapterFolder:
    """A folder or a hub repository that peft wrote."""

    path: str
    settings: dict[str, Any]  # the content of adapter_config.json
    base: str
    """The folder, snapshot or hub name of the weights that it adapts. That is `path` for an adapter beside weights."""
    revision: str | None = None  # of a base on the hub

    def weights_file(self) -> str:
        for name in ADAPTER_WEIGHTS:
            if found := model_file(self.path, name):
                return found
        raise Refused(f"{self.path} has an {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}; save the adapter again")

    def tokenizer_source(self) -> tuple[str, str | None]:
        """The path and the revision of the adapter's own tokenizer, or else of its base's."""
        places, folder = [self.path], Path(self.path).absolute()
        if folder.name == EXPORTED_ADAPTER and (folder.parent / "config.json").is_file():
            places.append(str(folder.parent))  # a run's export, whose tokenizer is the one that it was trained with
        for place in places:
            if any(model_file(place, name) for name in _TOKENIZER_FILES):
                return place, None
        return self.base, self.revision


def find_adapter(path: str) -> AdapterFolder | None:
    """The adapter at `path`, if there is one.

    As in transformers, an adapter beside weights adapts those, and any other the model that its config names.
    """
    if not (file := model_file(path, ADAPTER_CONFIG)):
        return None
    try:
        settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise Refused(f"{file}: not valid JSON: {error}") from None
    if not isinstance(settings, dict) or not settings.get("peft_type"):
        raise Refused(f"{file} names no peft_type; save the adapter again with peft, or remove the file")
    if _holds_model(Path(path)):
        return AdapterFolder(path, settings, path)
    base = _base_of(path, settings.get("base_model_name_or_path"), settings.get("revision"))
    return AdapterFolder(path, settings, base, None if Path(base).is_dir() else settings.get("revision"))


def hub_base(path: str) -> tuple[str, str | None] | None:
    """The repository and the revision of the model that an adapter in the folder `path` adapts, if it is on the hub."""
    if not Path(path, ADAPTER_CONFIG).is_file() or _holds_model(Path(path)):
        return None
    settings = json_object(Path(path, ADAPTER_CONFIG))
    named = settings.get("base_model_name_or_path")
    on_hub = isinstance(named, str) and is_hub_name(named) and not Path(path, named).is_dir()
    return (str(named), settings.get("revision")) if on_hub else None


def model_file(path: str, name: str, revision: str | None = None) -> str | None:
    """Where the file `name` of a model's folder or hub repository is on this machine, or None if it has none."""
    if Path(path).is_dir() or Path(path).is_absolute():
        return str(Path(path, name)) if Path(path, name).is_file() else None
    return _hub_file(path, name, revision)


@cache  # the hub limits how often it may be asked
def _hub_file(repository: str, name: str, revision: str | None) -> str | None:
    from transformers.utils import cached_file

    try:
        found: str | None = cached_file(
            repository, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError):  # whatever reads the model's config says what is wrong with the name
        return None
    return found


def _holds_model(folder: Path) -> bool:
    if snapshot_in(str(folder)):  # an adapter on the hub adapts the model that it names
        return False
    weights = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    return (folder / "config.json").is_file() and any(file.name not in ADAPTER_WEIGHTS for file in weights)


def _base_of(path: str, named: Any, revision: str | None) -> str:
    advice = f"set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on"
    if not named or not isinstance(named, str):
        raise Refused(f"{path} is a PEFT adapter that names no base model; {advice}")
    folders = (Path(named).expanduser(), Path(path, named))
    base = next((str(folder) for folder in folders if folder.is_dir()), None) or pinned_folder(named, revision)
    if not Path(base).is_dir() and base.startswith(("/", ".", "~")):
        raise Refused(f"{path} is a PEFT adapter whose base model, {named}, is not on this machine; {advice}")
    if model_file(base, ADAPTER_CONFIG) and not _holds_model(Path(base)):
        raise Refused(
            f"{path} is a PEFT adapter whose base model, {named}, is an adapter too; "
            f"merge that one with peft's merge_and_unload, and {advice}"
        )
    return base
