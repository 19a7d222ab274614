"""Picks the samples that a page shows, within a fixed size however long the run and its texts are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from chatflow.records.events import TaskKind
from chatflow.records.run_files import SAMPLES
from chatflow.report.held_out import held_out_sets
from chatflow.report.images import shown_digests, thumbnails_for
from chatflow.report.picking import coarse_to_fine
from chatflow.report.sample_text import excerpt, size_in_page
from chatflow.report.stored import StoredRun
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import file_name, files_by_step, read_thumbnails, stream_samples, suffix_of
from chatflow.storage.threads import THREADS, in_parallel

_FILES = 120  # of one sampler or held-out set
_SHOWN_BYTES, _READ_BYTES = 2560 << 10, 320 << 20  # of one run's samples: in the page, and read from its folder
_FILE_BYTES = 64 << 10  # that one file may always fill. With fewer files than that allows, each has more
_HELD_OUT_SHARE = 0.3
_LISTED_STEPS = 1000  # which an object store lists in one request
_Excerpt = dict[str, Any]


def excerpts(run: StoredRun) -> list[dict[str, Any]]:
    """An entry for each sampler of training and each held-out set, with files that are spread over the run."""
    folder = run.folder / SAMPLES
    training = [
        (f"training {suffix.removeprefix('-')}".strip(), SAMPLES, files)
        for suffix, files in _by_sampler(_expected_files(run) or files_by_step(folder)).items()
    ]
    held_out = [
        (f"held-out {each.name} {suffix.removeprefix('-')}".strip(), each.path, files)
        for each in held_out_sets(run).values()
        for suffix, files in _by_sampler(each.files).items()
    ]
    held_out_share = _HELD_OUT_SHARE if training and held_out else float(bool(held_out))
    sources = []
    for group, share in ((training, 1 - held_out_share), (held_out, held_out_share)):
        for name, path, files in group:
            if shown := _read_files(run.folder / path, files, share / len(group)):
                limit = run.settings.get("samples.max_prompts") if group is training else None
                limit = limit if isinstance(limit, int) else None
                sources.append(
                    {"name": name, "folder": path, "steps": len(files), "max_prompts": limit, "files": shown}
                )
    return sources


def _by_sampler(files: dict[int, list[str]]) -> dict[str, dict[int, str]]:
    by_suffix: dict[str, dict[int, str]] = defaultdict(dict)
    for step, names in files.items():
        for name in names:
            by_suffix[suffix_of(name)][step] = name
    return dict(sorted(by_suffix.items()))


def _read_files(folder: Folder, files: dict[int, str], share: float) -> list[dict[str, Any]]:
    """Takes files for as long as the source's `share` of the page and of the reading lasts. The newest is first."""
    room, to_read = _SHOWN_BYTES * share, _READ_BYTES * share
    file_room = max(room / min(len(files), _FILES), min(_FILE_BYTES, room / 2))
    steps, shown = islice(coarse_to_fine(list(files)), _FILES), list[dict[str, Any]]()
    at_once = 1 if folder.is_local else THREADS
    while to_read > 0 and (batch := list(islice(steps, at_once))):
        for file, size in in_parallel(lambda step: _read_file(folder, files[step], step, file_room), batch):
            room, to_read = room - size_in_page(file["rows"]) - _size_of(file.get("thumbnails", {})), to_read - size
            if room < 0 and shown:
                to_read = 0
            elif file["rows"]:
                shown.append(file)
    return sorted(shown, key=lambda file: -file["step"])


def _read_file(folder: Folder, name: str, step: int, room: float) -> tuple[dict[str, Any], int]:
    """What the page holds of a file, and the file's size. Each scored row has its `rank`, from 1 for the lowest."""
    rows, size = [], 0
    for sample, line_bytes in stream_samples(folder, name):
        rows.append(excerpt(sample))
        size += line_bytes
    scored = sorted((row for row in rows if row["reward"] is not None), key=lambda row: row["reward"])
    for rank, row in enumerate(scored, 1):
        row["rank"] = rank
    stored = read_thumbnails(folder, name) if any(map(shown_digests, rows)) else {}
    kept, thumbnails = set[int](), dict[str, str]()
    room -= 1  # for the list's brackets
    for row in _by_interest(scored, [row for row in rows if row["reward"] is None]):
        if id(row) not in kept:
            new = {digest: file for digest, file in thumbnails_for(row, stored).items() if digest not in thumbnails}
            if (room := room - size_in_page(row) - 1 - _size_of(new)) < 0 and len(kept) >= 2:
                break
            thumbnails |= new
            kept.add(id(row))
    shown = [row for row in rows if id(row) in kept]
    file = {"step": step, "total": len(rows), "scored": len(scored), "rows": shown}
    return file | ({"thumbnails": thumbnails} if thumbnails else {}), size + _size_of(stored)


def _size_of(thumbnails: dict[str, str]) -> int:
    return size_in_page(thumbnails) if thumbnails else 0


def _by_interest(scored: Sequence[_Excerpt], unscored: Sequence[_Excerpt]) -> Iterator[_Excerpt]:
    """Orders samples in rounds: the next three worst and three best, an unscored one, and one from between."""
    ends = chain.from_iterable(zip(scored, reversed(scored), strict=True))
    rounds = zip_longest(*[ends] * 6, unscored, islice(coarse_to_fine(scored), 2, None))
    return filter(None, chain.from_iterable(rounds))


def _expected_files(run: StoredRun) -> dict[int, list[str]]:
    """The files by step, as the metrics and the config imply them, where an object store would be slow to list them."""
    every, prefix = run.settings.get("samples.every", 1), f"time/{TaskKind.SAMPLES}:"
    if run.folder.is_local or run.settings.get("samples.keep") or not (isinstance(every, int) and every > 0):
        return {}
    writers = [key for key in run.metric_names() if key.startswith(prefix)]
    last = run.settings.get("steps")
    steps = {step for key in writers for step in run.column(key)[0] if step % every == 0 or step == last}
    if run.forked_from:  # a fork copies its parent's metrics, but not its samples
        steps = {step for step in steps if step > run.forked_from.step}
    if len(steps) <= _LISTED_STEPS:
        return {}
    # The metrics do not say which of several samplers is the first, whose files have no suffix.
    suffixes = ["", *(f"-{key.removeprefix(prefix)}" for key in writers if len(writers) > 1)]
    return {step: [file_name(step, suffix) for suffix in suffixes] for step in sorted(steps)}
