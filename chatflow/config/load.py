"""Turns a YAML file or a mapping, with overrides, into a Config, and a Config back into YAML."""

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from chatflow.config.document import MAX_BYTES, MAX_DEPTH, Document, Key, Origin, dotted, parse
from chatflow.config.paths import with_absolute_paths
from chatflow.config.schema import Config, RewardFunctionConfig, SourceConfig
from chatflow.config.text import decoded_lines
from chatflow.config.validation import validate
from chatflow.config.yaml_writer import to_yaml
from chatflow.records.errors import Refused


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Sequence[str] = (),
    *,
    must_exist: bool = True,
) -> Config:
    """Reads and validates a config. `overrides` are `dotted.key=value`, with YAML values.

    With `must_exist=False`, input paths may be absent from this machine.
    """
    if isinstance(source, Config):
        source = source.model_dump()
    if isinstance(source, Mapping):
        document = Document(_plain(source, ()), {(): Origin("", Path.cwd())})
    else:
        document = _read(Path(source).expanduser())
    for override in overrides:
        _override(document, override)
    config = validate(document)
    if not config.data.train:
        raise Refused(document.message(("data", "train"), "is empty; name the training rows"))
    return with_absolute_paths(config, document, must_exist)


def dump_config(config: Config) -> str:
    """The config as YAML with every key written out. Loading that gives an equal config."""
    values = _plain(config.model_dump(), ())
    for split in ("train", "eval"):
        if sources := getattr(config.data, split):
            entries = [_shortest(source, "path") for source in sources]
            values["data"][split] = entries[0] if len(entries) == 1 else entries
    for name, model in config.models.items():
        values["models"][name]["functions"] = [_shortest(entry, "function") for entry in model.functions]
    return to_yaml([values], width=MAX_BYTES, allow_unicode=True)


def _shortest(entry: SourceConfig | RewardFunctionConfig, main_key: str) -> Any:
    """An entry without its defaults, or just the value of `main_key` if nothing else is set."""
    values = _plain(entry.model_dump(exclude_defaults=True), ())
    return values[main_key] if len(values) == 1 else values


def _read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Refused(f"{path}: cannot read the config: {error.strerror}; name a YAML file") from None
    if len(raw) > MAX_BYTES:
        raise Refused(f"{path}: a config is limited to {MAX_BYTES >> 20} MiB; is this a data file?")
    text = "".join(decoded_lines(io.BytesIO(raw), str(path), MAX_BYTES + 1))
    # Text copied from a web page has no-break spaces around its keys, which YAML takes for letters.
    text = re.sub(r"(?m)^[ \xa0]*(\w+:\xa0|-\xa0)?", lambda key: key[0].replace("\xa0", " "), text.rstrip("\x1a"))
    document = parse(text, lambda line: f"{path}:{line}", Path(os.path.abspath(path)).parent)
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "holds no keys"
        raise Refused(f'{path}: the config {found}; it needs lines such as "steps: 10"')
    document.origins[()] = Origin(str(path), document.origins[()].folder)
    return document


def _plain(value: Any, key: Key) -> Any:
    """A copy of `value` in the types that YAML can hold."""
    if len(key) > MAX_DEPTH:
        raise Refused(f"{dotted(key[:4])}: nested more than {MAX_DEPTH} levels deep; flatten it")
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {name: _plain(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise Refused(f"{dotted(key)}: a {type(value).__name__} cannot be saved in a config; use plain values")


def _override(document: Document, override: str) -> None:
    """Applies one `dotted.key=value` to `document`, creating the sections on the way to the key."""
    name, equals, text = override.partition("=")
    place = f'override "{override[:80]}"'
    parts = name.strip().split(".")
    if not equals or not all(parts) or name.startswith("-") or len(parts) > MAX_DEPTH:
        raise Refused(f"{place}: write key=value, such as models.actor.optimizer.lr=1e-5")
    section = document.value
    key: Key = ()
    for depth, part in enumerate(parts):
        step: str | int = part
        if isinstance(section, list):
            if not part.isdecimal() or int(part) >= len(section):
                raise Refused(f"{place}: {dotted(key)} is a list of {len(section)}; name an entry from 0")
            step = int(part)
        elif not isinstance(section, dict):
            raise Refused(f"{place}: {dotted(key)} is one value and has no keys; set it as a whole")
        key = (*key, step)
        if depth == len(parts) - 1:
            break
        if isinstance(section, dict) and section.get(step) is None:
            section[step] = {}
            document.origins[key] = Origin(place, Path.cwd())
        section = section[step]
    if re.match(r"""\s*[^\s[{"'].*(:\s|:$|\s#)""", text, re.DOTALL):
        text = json.dumps(text, ensure_ascii=False)  # prose with ": " or " #", whose quotes the shell removed
    parsed = parse(text, lambda _: place, Path.cwd(), key)
    section[key[-1]] = parsed.value
    kept = {known: origin for known, origin in document.origins.items() if known[: len(key)] != key}
    document.origins = kept | parsed.origins
