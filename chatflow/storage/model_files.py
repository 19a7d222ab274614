"""Which files of a model's folder a load depends on, and what they hold, so that a change can be named."""

import json
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from chatflow.records.errors import Refused
from chatflow.records.run_files import RUN
from chatflow.storage.adapter_folder import find_adapter
from chatflow.storage.checksums import Checksum, checksums, text_checksum
from chatflow.storage.hub import snapshot_in
from chatflow.storage.model_layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    SETTINGS,
    chosen_weights,
    json_object,
    listing,
    small_files,
    tokenizer_files,
)

Contents = dict[str, str]
"""A checksum for each file, or for each setting in a file of settings, which is then named `FILE: KEY`."""

# These say where or by what a file was written. An adapter's base counts by its own files.
_PROVENANCE = {"transformers_version", "peft_version", "_name_or_path", "name_or_path", "base_model_name_or_path"}
_PROVENANCE |= {"is_local", "local_files_only"}
_NOT_DATA = (
    *("readme*", "licen[cs]e*", "notice*", "*.md", "*.png", "*.jpg", "*.pdf"),
    *("*.py", "*.ipynb", "*.yaml", "*.yml", "*.log", "*.out", "*.err", "*.tfevents.*", "*.jsonl", "*.lock"),
)
_OF_BASE, _OF_EXPORT = "the base model's ", "../"
_MOST_NAMED = 5


@dataclass(frozen=True)
class ModelFiles:
    """What a model's folder held when the job began. Each worker compares that with what it loads."""

    contents: Contents
    custom: bool
    """Whether the role is the user's own, which may read any file of the folder."""
    large: Mapping[str, Checksum] = field(default_factory=dict)  # the files that need no second reading, by name

    @classmethod
    def read(
        cls, path: str, custom: bool, known: dict[Path, Checksum], progress: Callable[[], None] = lambda: None
    ) -> "ModelFiles":
        """`known` has the checksums of files that were read before, and gains those of this folder."""
        return cls._of(files_of(path, custom), custom, known, progress)

    @classmethod
    def _of(
        cls, files: Mapping[str, Path], custom: bool, known: dict[Path, Checksum], progress: Callable[[], None]
    ) -> "ModelFiles":
        contents: Contents = {}
        whole = {}
        try:
            for name, file in files.items():
                if (settings := _settings(file, custom)) is None:
                    whole[name] = file.resolve()
                else:
                    contents |= {f"{name}: {key}": _value_checksum(value) for key, value in settings.items()}
            known |= checksums(whole.values(), known, progress)
        except OSError as error:
            raise Refused(f"cannot read {error.filename or 'a file of the model'}: {error.strerror}") from None
        contents |= {name: known[file].value for name, file in whole.items()}
        return cls(contents, custom, {name: known[file] for name, file in whole.items() if known[file].stamp})

    def without_later_files(self, path: str, earlier: Contents) -> "ModelFiles":
        """Less the files that are new since `earlier` and that transformers would not read, such as a role's cache."""
        counted = {*files_of(path, custom=False), *map(_file_of, earlier)}
        return replace(self, contents={name: each for name, each in self.contents.items() if _file_of(name) in counted})

    def checked(self, path: str, key: str, progress: Callable[[], None]) -> "ModelFiles":
        """Refuses a folder that holds something else now. The result has this node's stamps, for a later check."""
        if not Path(path).is_dir():
            raise Refused(f"{key}: {socket.gethostname()} has no folder {path}; every node needs the model there")
        counted = {*files_of(path, custom=False), *map(_file_of, self.contents)}
        files = {name: file for name, file in files_of(path, self.custom).items() if name in counted}
        known = {files[name].resolve(): checksum for name, checksum in self.large.items() if name in files}
        now = self._of(files, self.custom, known, progress)
        if changed := changes(self.contents, now.contents):
            raise Refused(
                f"{key}: {path} on {socket.gethostname()} is not the model that the run began with: {changed}.\n"
                "Put its files back, and the same command resumes from the last checkpoint. "
                "To go on with the new files, add --allow-changes."
            )
        return now


def file_check(files: ModelFiles | None, path: str, model: str, progress: Callable[[], None]) -> Callable[[], None]:
    """A function that refuses the folder `path` unless it holds `files`. It reads a large file at most once."""

    def check() -> None:
        nonlocal files
        files = files and files.checked(path, f"models.{model}.path", progress)

    return check


def changes(before: Contents, now: Contents) -> str:
    """What differs, in words. It is empty if nothing does."""
    keys: dict[str, list[str]] = defaultdict(list)
    for name in sorted(before | now):
        if before.get(name) != now.get(name):
            file, _, key = name.partition(": ")
            keys[file] += [key] if key else []
    had, has = set(map(_file_of, before)), set(map(_file_of, now))

    def describe(file: str) -> str:
        how = "has changed" if file in had and file in has else "is new" if file in has else "is missing"
        if keys[file] and (how == "has changed" or file.endswith(GENERATION_CONFIG)):
            how = f"has changed in {_some(keys[file], ', ')}"
        return f"{file}{_kind(file)} {how}"

    return _some([describe(file) for file in keys], "; ")


def files_of(path: str, custom: bool) -> dict[str, Path]:
    """The files that count for the folder `path`, by the names under which they are recorded."""
    folder = Path(path)
    files = {name: folder / name for name in (*(_data_files(folder) if custom else ()), *_loaded_files(folder))}
    try:
        adapter = find_adapter(path)
    except Refused:
        if not custom:
            raise
        adapter = None  # the role has its own way of finding a base
    if adapter and adapter.base != path:
        if (base := Path(adapter.base)).is_dir() and not snapshot_in(adapter.base):  # which counts by its commit
            names = set(_loaded_files(base)) - {ADAPTER_CONFIG, *ADAPTER_WEIGHTS}
            files |= {_OF_BASE + name: base / name for name in sorted(names)}
        if (source := adapter.tokenizer_source()[0]) not in (path, adapter.base):
            files |= {_OF_EXPORT + name: Path(source, name) for name in tokenizer_files(listing(Path(source)))}
    return files


def _loaded_files(folder: Path) -> list[str]:
    names = listing(folder)
    loaded = [*small_files(names), *chosen_weights(names, folder.joinpath)]
    return [name for name in loaded if (folder / name).is_file()]


def _data_files(folder: Path) -> Iterator[str]:
    """Every file but documents, code, logs and what is hidden. Runs that are kept in the folder are left out too."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name for name in folders if not name.startswith((".", "__")) and not Path(parent, name, RUN).exists()
        )
        for name in sorted(names):
            ignored = name.startswith(".") or any(fnmatchcase(name.lower(), pattern) for pattern in _NOT_DATA)
            if not ignored and (file := Path(parent, name)).is_file():
                yield file.relative_to(folder).as_posix()


def _settings(file: Path, custom: bool) -> dict[str, Any] | None:
    """The settings in `file` that count, or None for a file that counts by its bytes."""
    if file.name not in SETTINGS or not (settings := json_object(file)):
        return None
    if file.name == GENERATION_CONFIG and not custom:  # the run's own sampling settings replace all the others
        return {key: value for key, value in settings.items() if key == "eos_token_id" and value is not None}
    return {key: value for key, value in settings.items() if key not in _PROVENANCE}


def _value_checksum(value: Any) -> str:
    return text_checksum(json.dumps(value, sort_keys=True))


def _file_of(name: str) -> str:
    return name.partition(": ")[0]


def _kind(file: str) -> str:
    name = file.removeprefix(_OF_BASE).removeprefix(_OF_EXPORT)
    if "chat_template" in name:
        return " (chat template)"
    if name.endswith((".safetensors", ".bin")):
        return " (weights)"
    return " (tokenizer)" if "tokenizer" not in name and tokenizer_files([name]) else ""


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return separator.join([*items[:_MOST_NAMED], *more])
