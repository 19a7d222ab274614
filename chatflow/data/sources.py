"""Finds what a source names (files, a folder, a hub dataset or rows in memory), and streams its raw rows."""

import glob
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from chatflow.config.objects import find_object, is_placeholder
from chatflow.config.schema import SourceConfig
from chatflow.config.text import decoded_lines
from chatflow.data.arrow_files import BATCH_ROWS, batch_rows, parquet_rows
from chatflow.data.arrow_rows import ArrowRows
from chatflow.data.compression import decompressed
from chatflow.data.json_files import json_rows
from chatflow.data.python_rows import python_rows
from chatflow.data.tables import table_rows
from chatflow.data.text_files import MAX_ROW, NumberedRows, TextFile, text_rows
from chatflow.records.errors import Refused, suggest

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}


@dataclass
class SourcePart:
    """One file of a source, or one split of a Hugging Face dataset, with its rows still to be read."""

    name: str
    rows: NumberedRows
    has_lines: bool
    """Whether a row's number is its line in the file. Otherwise it is the row's position, counted from 1."""
    skipped: Counter[str] = field(default_factory=Counter)
    is_table: bool = True
    folder: str = "."
    """Where the relative path of an image starts."""


def source_parts(
    source: SourceConfig, key: str, held_out: bool, prompt_columns: Sequence[str], arrow: ArrowRows | None
) -> Iterator[SourcePart]:
    """The files or the dataset split that `source` names, in the order that numbers their rows.

    `key` is the config key for messages, `held_out` picks a dataset's default split, and `prompt_columns` holds the
    lower-case names of the columns that a prompt can come from. Without `arrow`, the rows of Parquet and of datasets
    come as Arrow gives them.
    """
    path = source.path
    if is_placeholder(path):
        yield _given_part(source, key, held_out, arrow)
        return
    if os.path.isfile(path):
        files = [path]
    elif not os.path.isdir(path) and glob.escape(path) != path:
        files = sorted(filter(os.path.isfile, glob.glob(path, recursive=True)), key=_natural_order)
        if not files:
            raise Refused(f"{key}: no file matches {path}")
    elif os.path.isdir(path) or (path.count("/") == 1 and path[0] not in "./" and not _format(path)):
        yield _dataset_part(source, key, held_out, arrow)
        return
    else:
        raise Refused(f"{key}: there is no file {path}")
    if source.split or source.subset:
        raise Refused(f"{key}: {path} is a file and has no splits or subsets; remove those keys")
    for name in files:
        skipped: Counter[str] = Counter()
        kind = source.format or _format(name)
        if kind is None:
            raise Refused(
                f"{key}: the name {name} shows no format; save it as one of {', '.join(_FORMATS)}, or set data.format"
            )
        rows = _file_rows(name, kind, source, prompt_columns, skipped, arrow)
        is_table = kind in ("csv", "tsv", "parquet")
        yield SourcePart(name, rows, kind != "parquet", skipped, is_table, os.path.dirname(name))


def _natural_order(name: str) -> tuple[list[str], str]:
    """A sort key that puts `part-9` before `part-10`."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def _format(name: str) -> str | None:
    return _FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix)


def _file_rows(
    name: str,
    kind: str,
    source: SourceConfig,
    prompt_columns: Sequence[str],
    skipped: Counter[str],
    arrow: ArrowRows | None,
) -> NumberedRows:
    try:
        with open(name, "rb") as raw:
            file = decompressed(raw, name)
            magic = file.read(4)
            file.seek(0)
            if kind == "parquet":
                yield from parquet_rows(file, name, arrow)
                return
            if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise Refused(f"{name}: this is a spreadsheet or a zip archive; export or unpack it as CSV")
            text = TextFile(name, decoded_lines(file, name, MAX_ROW + 1, source.encoding), prompt_columns, skipped)
            if kind == "text":
                yield from text_rows(text)
            elif kind in ("csv", "tsv"):
                yield from table_rows(text, source.quoted is not False)
            else:
                yield from json_rows(text)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"{error}; is it damaged or cut short?"
        raise Refused(f"{name}: cannot read the file: {cause}") from None


def _dataset_part(source: SourceConfig, key: str, held_out: bool, arrow: ArrowRows | None) -> SourcePart:
    try:
        import datasets
    except ImportError:
        raise Refused(f"{key}: {source.path} is a folder or hub dataset, which needs: pip install datasets") from None

    path, split = source.path, source.split
    saved = any(os.path.isfile(os.path.join(path, name)) for name in ("state.json", "dataset_dict.json"))
    try:
        loaded = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, source.subset, split=split)
    except Exception as error:  # the library raises many kinds, for names, networks and files alike
        hint = "" if os.path.isdir(path) else "; it is no local path, so it was taken for a hub name"
        raise Refused(f"{key}: cannot load the dataset {path}: {error.__cause__ or error}{hint}") from None
    part = _split_part(loaded, path, split, saved, key, held_out, arrow)
    return replace(part, folder=path) if os.path.isdir(path) else part


def _given_part(source: SourceConfig, key: str, held_out: bool, arrow: ArrowRows | None) -> SourcePart:
    """A list of rows, a `Dataset` or a `DatasetDict` that `chatflow.run` was given."""
    rows, name = find_object(source.path, key), source.path.partition(":")[2]
    is_list = isinstance(rows, list | tuple)
    if unused := "subset" if source.subset else "split" if source.split and is_list else None:
        raise Refused(f"{name}: these rows were given in Python, and have no {unused}s; remove the {unused} key")
    if is_list:
        return SourcePart(name, python_rows(rows, name), has_lines=False, is_table=False)
    return _split_part(rows, name, source.split, True, key, held_out, arrow)


def _split_part(
    loaded: Any, path: str, split: str | None, is_whole: bool, key: str, held_out: bool, arrow: ArrowRows | None
) -> SourcePart:
    """Unless a dataset `is_whole`, `split` has already been taken from it."""
    if isinstance(loaded, dict):
        usual = ("validation", "test", "eval", "dev") if held_out else ("train",)
        split = split or next((name for name in usual if name in loaded), usual[0])
        if split not in loaded:
            raise Refused(f'{key}: {path} has no split "{split}"; set split: {suggest(split, loaded)}')
        loaded = loaded[split]
    elif is_whole and split:
        raise Refused(f"{key}: {path} holds a single split; remove the split key")
    name = f"{path} ({split})" if split else path
    if loaded.format["type"] == "custom":  # another format would drop its transform
        return SourcePart(name, python_rows(loaded, name), has_lines=False)
    batches = loaded.with_format("arrow").iter(BATCH_ROWS)
    return SourcePart(name, batch_rows(batches, name, arrow), has_lines=False)
