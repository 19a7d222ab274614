"""Commits, finds and prunes a run's checkpoints, so that `checkpoints/step-N/` exists only when whole.

Workers write into `checkpoints/.attempt-N-ID/MODEL/`. In a folder, the commit adds `manifest.json` and
renames the attempt to `step-N`. An object store cannot rename: the files stay in `checkpoints/files-N-ID/`,
and the commit is the one atomic write of `step-N/manifest.json`, which points at them.

In format 2, this module checks sizes and the small files. Whoever reads a tensor checks the bytes that they read.
"""

import json
import logging
import re
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chatflow.records.errors import Refused, RunFailed
from chatflow.records.writes import WrittenFiles
from chatflow.storage.disk import BLOCK_BYTES
from chatflow.storage.folder import FileRecord, Folder, Missing, record_of
from chatflow.storage.threads import in_parallel, stop_if_cancelled

FORMAT = 2
ITEMS = "items.json"
"""In a model's folder: its values, and the dtype and shape of each whole tensor."""
FILES = "files.json"
"""In a model's folder: each rank's files, with the length and checksum of their headers."""
_MANIFEST = "manifest.json"
_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_ATTEMPT = re.compile(r"(?:\.attempt|files)-([0-9]+)-[0-9a-f]+")
_REPORT_EVERY_SECONDS = 15.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint: its step, its files, and the job's own state from its manifest."""

    step: int
    folder: Folder
    """Holds a sub-folder for each model."""
    state: dict[str, Any]

    def models(self) -> list[str]:
        """The names of the models whose state it holds."""
        return [name for name in self.folder.names() if name != _MANIFEST]


class Damaged(RunFailed):
    """A checkpoint's files differ from what was committed. Storage that cannot be reached is another error."""


class Checkpoints:
    """The checkpoints of one run folder. Only the job that holds its lease may change them."""

    def __init__(self, run: Folder, keep: int) -> None:
        self._root = run / "checkpoints"
        self._keep = keep
        self.best_of: Callable[[list[int]], int | None] = lambda steps: None
        """Chooses a step whose checkpoint stays, beside the newest ones."""
        self._whole: dict[int, bool] = {}  # by step; spares pruning from reading a checkpoint at every save
        self._found: dict[int, str] = {}  # by step, the damage that readers have met

    def begin(self, step: int) -> Folder:
        """Returns a folder for the workers to write into. Its name is unique, so no earlier attempt writes there."""
        prefix = ".attempt" if self._root.is_local else "files"
        return self._root / f"{prefix}-{step}-{uuid.uuid4().hex[:12]}"

    def commit(
        self,
        step: int,
        folder: Folder,
        files: Mapping[str, Mapping[str, FileRecord]],
        state: Mapping[str, Any],
        prune: bool = True,
        version: int = FORMAT,
    ) -> None:
        """Makes `folder` the checkpoint of `step`, in place of any earlier one, and then prunes."""
        attempt = folder.name
        assert folder == self._root / attempt, "commit takes what begin returned"
        records = {f"{model}/{name}": record for model in files for name, record in files[model].items()}
        try:
            _check_sizes(folder, records)
        except Damaged as damage:
            raise RunFailed(
                f"cannot commit step {step} in {folder}: {damage}; output_dir must be storage that all nodes share"
            ) from None
        location = None if folder.is_local else attempt
        content = {"format": version, "step": step, "location": location, "files": records, "state": state}
        manifest = json.loads(json.dumps(content))  # the checksum must be that of what a reader will parse
        data = json.dumps({**manifest, "crc32": _checksum(manifest)}).encode()
        if folder.is_local:
            folder.write(_MANIFEST, data)
            self._root.rename(attempt, f"step-{step}")
        else:
            self._root.write(f"step-{step}/{_MANIFEST}", data)
        self._whole[step] = True
        self._found.pop(step, None)
        try:
            if prune:
                self._prune(step, attempt)
        except (RunFailed, Refused) as error:
            _log.warning("step %d is saved, but older checkpoints stay for now: %s", step, error)

    def copy_from(self, other: "Checkpoints", step: int) -> None:
        """Commits a copy of another run's checkpoint, whose every byte is checked on the way."""
        manifest, source, attempt = other._manifest(step), other._load(step, read=False).folder, self.begin(step)
        files: dict[str, dict[str, FileRecord]] = {}
        for name, record in manifest["files"].items():
            model, _, file = name.partition("/")
            files.setdefault(model, {})[file] = record
        in_parallel(
            lambda name: attempt.write_blocks(name, _blocks(source, name, manifest["files"])), manifest["files"]
        )
        self.commit(step, attempt, files, manifest["state"], version=manifest["format"])

    def latest(self, on_damaged: Callable[[str], None]) -> Checkpoint | None:
        """The newest checkpoint that is not known or found to be damaged. Raises if the storage cannot be reached."""
        self._root.tidy()
        for step in self.steps():
            try:
                return self._load(step, read=True)
            except Damaged as damage:
                on_damaged(f"{self._root / f'step-{step}'} is damaged and was passed over: {damage}")
        return None

    def mark_damaged(self, checkpoint: Checkpoint, damage: str) -> None:
        """Takes note of what a reader has found, until the step is saved again."""
        self._found[checkpoint.step] = damage

    def before(self, step: int, *, tensors: bool = False) -> Checkpoint | None:
        """The newest intact checkpoint before `step`. This only reads, so it is safe while the run goes on.

        With `tensors`, it checks every byte.
        """
        for each in self.steps():
            if each < step and self._is_whole(each):
                with suppress(Damaged):
                    return self._load(each, read=False, tensors=tensors)
        return None

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, intact or not, the newest first."""
        return sorted(int(found[1]) for name in self._root.names() if (found := _STEP.fullmatch(name)))[::-1]

    def at(self, step: int) -> Checkpoint:
        """The checkpoint of `step`, for a program that reads it by itself. Raises `Damaged`, then or as it reads."""
        try:
            return self._load(step, read=True)
        except Damaged as damage:
            raise Damaged(f"{self._root / f'step-{step}'} is damaged: {damage}") from None

    def withdraw(self, first_step: int) -> None:
        """Removes the checkpoints from `first_step` on, the newest first."""
        for step in self.steps():
            if step >= first_step:
                self._root.remove(f"step-{step}")
                self._whole.pop(step, None)

    def attempted_steps(self) -> set[int]:
        """The steps whose save has left files, but no checkpoint."""
        return {step for _, step in self._attempts()} - set(self.steps())

    def discard_unfinished(self) -> None:
        """Removes attempts that were never committed. Call it only while no save is under way."""
        self._root.tidy()
        steps = self.steps()
        for name, step in self._attempts():
            try:
                in_use = step in steps and self._manifest(step)["location"] == name
            except (Damaged, Refused):
                in_use = not name.startswith(".")  # may belong to the manifest that cannot be understood
            if not in_use:
                self._root.remove(name)

    def _attempts(self) -> list[tuple[str, int]]:
        return [(name, int(found[1])) for name in self._root.names() if (found := _ATTEMPT.fullmatch(name))]

    def _manifest(self, step: int) -> dict[str, Any]:
        place = self._root / f"step-{step}"
        try:
            manifest = json.loads(place.read(_MANIFEST))
        except Missing:
            raise Damaged(f"{_MANIFEST} is missing") from None
        except (ValueError, RecursionError):
            raise Damaged(f"{_MANIFEST} is not JSON") from None
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
            raise Damaged(f"{_MANIFEST} names no format")
        if manifest["format"] > FORMAT:
            raise Refused(
                f"{place} has format {manifest['format']}, and this chatflow reads up to format {FORMAT}; "
                "upgrade chatflow, or choose another output_dir"
            )
        if manifest.pop("crc32", None) != _checksum(manifest):
            raise Damaged(f"{_MANIFEST} fails its checksum")
        if manifest["step"] != step:
            raise Damaged(f"it holds step {manifest['step']}")
        return manifest

    def _load(self, step: int, *, read: bool, tensors: bool = False) -> Checkpoint:
        """Checks the manifest and each file's size, and raises `Damaged`.

        `read` adds the checksums of the files that no reader checks, and `tensors` those of all files.
        """
        try:
            if step in self._found:
                raise Damaged(self._found[step])
            manifest = self._manifest(step)
            folder = self._root / (manifest["location"] or f"step-{step}")
            _check_sizes(folder, files := manifest["files"])
            if read or tensors:
                everything = tensors or manifest["format"] == 1
                _check_checksums(folder, {n: files[n] for n in files if everything or not n.endswith(".safetensors")})
        except Damaged:
            self._whole[step] = False
            raise
        self._whole[step] = True
        return Checkpoint(step, folder, manifest["state"])

    def _is_whole(self, step: int) -> bool:
        try:
            return self._whole.get(step, True) and bool(self._load(step, read=step not in self._whole))
        except Damaged:
            return False

    def prune(self) -> None:
        """As after a commit, for when the best step has changed since. Call it only while no save is under way."""
        try:
            for newest in self.steps()[:1]:
                self._prune(newest, self._manifest(newest)["location"])
        except (RunFailed, Refused) as error:
            _log.warning("older checkpoints stay for now: %s", error)

    def _prune(self, newest: int, attempt: str | None) -> None:
        """Keeps `keep` whole checkpoints up to the step `newest`, whose files are in `attempt`, and the best one."""
        kept, removed = 1, {newest}
        best = self.best_of([step for step in self.steps() if step <= newest])
        for step in self.steps():
            if step >= newest:
                continue
            if kept < self._keep:
                kept += self._is_whole(step)
            elif step != best:
                self._root.remove(f"step-{step}")
                self._whole.pop(step, None)
                removed.add(step)
        for name, step in self._attempts():
            if step in removed and name != attempt:
                self._root.remove(name)


def list_files(model: Folder, ranks: Sequence[WrittenFiles]) -> dict[str, FileRecord]:
    """Completes a model's folder once all its ranks have written, and returns the records that `commit` takes."""
    model.write(FILES, data := json.dumps([rank.headers for rank in ranks], separators=(",", ":")).encode())
    records = {name: record for rank in ranks for name, record in rank.records.items()}
    return records | {FILES: record_of(data)}


def has_manifest(run: Folder) -> bool:
    """Whether `run` holds what looks like a committed checkpoint. Nothing is read."""
    root = run / "checkpoints"
    with suppress(RunFailed):  # as where `checkpoints` is a file
        return any(_STEP.fullmatch(name) and root.exists(f"{name}/{_MANIFEST}") for name in root.names())
    return False


def _blocks(folder: Folder, name: str, records: Mapping[str, FileRecord]) -> Iterator[bytes]:
    """A file's content. Raises `Damaged` at its end if it fails its checksum."""
    crc32 = 0
    with folder.open(name) as file:
        while block := file.read(BLOCK_BYTES):
            crc32 = zlib.crc32(block, crc32)
            yield block
            stop_if_cancelled()
    if crc32 != records[name]["crc32"]:
        raise Damaged(f"{name} fails its checksum")


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _check_sizes(folder: Folder, records: Mapping[str, FileRecord]) -> None:
    sizes = folder.sizes()
    for name, record in records.items():
        if name not in sizes:
            # A network file system may answer a listing from its cache, and so miss another node's new file.
            try:
                sizes[name] = folder.size(name)
            except Missing:
                raise Damaged(f"{name} is missing") from None
        if sizes[name] != record["size"]:
            raise Damaged(f"{name} has {sizes[name]} bytes and should have {record['size']}")


def _check_checksums(folder: Folder, records: Mapping[str, FileRecord]) -> None:
    total = sum(record["size"] for record in records.values())
    done, reported, counting = 0, time.monotonic(), threading.Lock()

    def check(name: str) -> None:
        left = records[name]["size"]

        def count_block() -> None:
            nonlocal done, left, reported
            with counting:
                done, left = done + min(left, BLOCK_BYTES), max(left - BLOCK_BYTES, 0)
                if time.monotonic() - reported >= _REPORT_EVERY_SECONDS:
                    reported = time.monotonic()
                    _log.info("Checking %s: %.0f%% of %.1f GB.", folder, 100 * done / total, total / 1e9)

        try:
            if folder.record(name, count_block) != records[name]:
                raise Damaged(f"{name} fails its checksum")
        except Missing:
            raise Damaged(f"{name} is missing") from None

    in_parallel(check, records)
