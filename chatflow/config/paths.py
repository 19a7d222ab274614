"""Makes a config's paths absolute, and tells them from hub names and module names."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from chatflow.config.document import Document, Key
from chatflow.config.objects import is_placeholder
from chatflow.config.redaction import is_server
from chatflow.config.schema import Config
from chatflow.config.secret_text import REFERENCE
from chatflow.records.errors import Refused, suggest

Kind = Literal["data", "model", "code"]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|pq|[ct]sv|txt|gz|arrow|xlsx?|zip|safetensors)$", re.I)


def job_directory() -> Path | None:
    """The temporary copy of its working directory that a Ray job runs in, if this is one."""
    here = Path.cwd().resolve()
    return next((path for path in (here, *here.parents) if path.parent.name == "working_dir_files"), None)


def input_paths(config: Config) -> dict[str, str]:
    """The local files, folders and globs that a loaded config reads, by key."""
    found = {}
    for key, value, kind in _inputs(config):
        path = value.rpartition(":")[0] if kind == "code" else value
        if os.path.isabs(path):
            found[".".join(map(str, key))] = path
    return found


def with_absolute_paths(config: Config, document: Document, must_exist: bool) -> Config:
    """`config` with inputs resolved against where each was written, and outputs against the working directory."""
    values = config.model_dump(exclude_unset=True)
    for key, value, kind in _inputs(config):
        if (key[-1] == "function" and is_server(value)) or (kind != "model" and is_placeholder(value)):
            continue
        section: Any = values
        for part in key[:-1]:
            section = section[part]
        try:
            section[key[-1]] = _resolve(value, kind, document.origin(key).folder, must_exist)
        except Refused as error:
            # A source or function that was given as plain text has no `path` or `function` key to name.
            shown = next(key[:n] for n in range(len(key), -1, -1) if key[:n] in document.origins)
            raise Refused(document.message(shown or key, str(error))) from None
    if not config.output_dir.strip():
        raise Refused(document.message(("output_dir",), "is empty; name a folder for the run"))
    if "://" not in config.output_dir and not REFERENCE.match(config.output_dir):
        values["output_dir"] = os.path.abspath(os.path.expanduser(config.output_dir))
    if (folder := config.tracking.folder) and "://" not in folder:
        values["tracking"]["folder"] = os.path.abspath(os.path.expanduser(folder))
    return Config.model_validate(values)


def _inputs(config: Config) -> Iterator[tuple[Key, str, Kind]]:
    """The key, value and kind of every setting that may name a local file or folder."""
    if config.compute_flow:
        yield ("compute_flow",), config.compute_flow, "code"
    for split, sources in (("train", config.data.train), ("eval", config.data.eval or ())):
        for index, source in enumerate(sources):
            yield ("data", split, index, "path"), source.path, "data"
    for name, model in config.models.items():
        yield ("models", name, "role"), model.role, "code"
        if model.path is not None:
            yield ("models", name, "path"), model.path, "model"
        for index, entry in enumerate(model.functions):
            yield ("models", name, "functions", index, "function"), entry.function, "code"


def _resolve(value: str, kind: Kind, folder: Path, must_exist: bool) -> str:
    """`value` as an absolute path or glob. A hub name, a module or a built-in name stays as it is."""
    if not value.strip():
        raise Refused("is empty; give it a value or remove it")
    if "://" in value:
        instead = "and write FILE.py:NAME" if kind == "code" else "or give a hub name such as owner/name"
        raise Refused(f"{value} is a URL; download it, {instead}")
    if REFERENCE.search(value) and not os.path.exists(folder / value):
        raise Refused(
            "a variable can stand only in env, params, engine_args, output_dir and a server's URL; "
            "write the value, or pass it as key=value"
        )
    name = ""
    if kind == "code":
        if value.endswith(".py"):
            raise Refused(f"{value} names a file only; write {value}:NAME")
        file, _, name = value.rpartition(":")
        if not file.endswith(".py"):
            return value
        value, name = file, f":{name}"
    written = os.path.expanduser(value)
    path = os.path.abspath(folder / written)
    if os.path.exists(path):
        if kind == "model" and not os.path.isdir(path):
            raise Refused(f"{path} is a file; name the folder that holds the model")
        return path + name
    if kind == "data" and glob.escape(written) != written:
        pattern = os.path.abspath(os.path.join(glob.escape(str(folder)), written))
        if must_exist and not glob.glob(pattern, recursive=True):
            raise Refused(f"no file matches {path}")
        return pattern
    owner, slash, _ = value.partition("/")
    hub_shaped = kind != "code" and _HUB_NAME.fullmatch(value) and not _FILE_NAME.search(value)
    if hub_shaped and (not os.path.isdir(folder / owner) if slash else kind == "model"):
        return value
    if must_exist:
        raise Refused(f"there is no {'folder' if kind == 'model' else 'file'} {path}; {_hint(written, path)}")
    return path + name


def _hint(written: str, path: str) -> str:
    if os.path.exists(written):
        return f"a path in a config is relative to the config, so write {os.path.abspath(written)}"
    if "\\" in written:
        return "separate folders with /"
    try:
        guess = suggest(os.path.basename(path), os.listdir(os.path.dirname(path)))
    except OSError:
        guess = ""
    if guess.startswith("did you mean"):
        return guess
    return "paths are relative to the config, or on the command line to the working directory"
