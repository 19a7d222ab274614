"""Holds a model on the Hugging Face hub at one commit, and downloads its files once on each node.

Only the driver calls the hub's API. Everything then loads from the commit's folder in the hub's cache, as from any
other folder, so that no library asks the hub again.
"""

import fcntl
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path

from chatflow.config.schema import ModelConfig
from chatflow.flow.call import show_progress
from chatflow.records.errors import Refused
from chatflow.storage.model_layout import (
    ADAPTER_CONFIG,
    PROCESSOR_FILES,
    USUAL_FILES,
    chosen_weights,
    listing,
    small_files,
)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_DOWNLOADS = 8
_API_SECONDS, _POLL_SECONDS = 30, 0.1


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    repository: str
    commit: str
    files: tuple[str, ...]

    @property
    def folder(self) -> Path:
        """Where this node's cache has the files that it has downloaded."""
        return _cache_of(self.repository) / "snapshots" / self.commit

    def __str__(self) -> str:
        return f"{self.repository} at {self.commit}"


Pins = Mapping[tuple[str, str | None], Snapshot]
"""The snapshot that stands for a repository and a revision."""

_pins: dict[tuple[str, str | None], Snapshot] = {}


def remember_pins(pins: Pins) -> None:
    """From now on this process loads each of these repositories and revisions from its snapshot."""
    _pins.update(pins)


def is_hub_name(path: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path)) and not Path(path).is_dir()


def resolve(repository: str, revision: str | None) -> Snapshot:
    """Asks the hub what `revision` is now. Where its API fails, the cache answers, or else the files' own addresses."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError

    snapshot: Snapshot | None
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=_API_SECONDS)
    except Exception as error:  # the hub's client raises many kinds, for names, networks and logins alike
        moved_on = isinstance(error, RevisionNotFoundError) and not _COMMIT.fullmatch(revision or "")
        if not moved_on and (commit := cached_commit(repository, revision)):
            return Snapshot(repository, commit, tuple(listing(Snapshot(repository, commit, ()).folder)))
        if moved_on or not _status(error) or not (snapshot := _probed(repository, revision)):
            raise Refused(_why_unresolved(repository, revision, error)) from None
    else:
        snapshot = Snapshot(repository, str(info.sha), tuple(each.rfilename for each in info.siblings or ()))
        if not (snapshot.files and _COMMIT.fullmatch(snapshot.commit)):
            snapshot = _probed(repository, revision)
        if snapshot is None:
            raise Refused(f'cannot load "{repository}": the hub lists no files of a model in it')
    if revision != snapshot.commit and cached_commit(repository, revision) != snapshot.commit:
        with suppress(OSError):  # as the hub's client does, so that the name can be loaded offline
            reference = _cache_of(repository) / "refs" / (revision or "main")
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(snapshot.commit)
    return snapshot


def cached_commit(repository: str, revision: str | None) -> str | None:
    """What `revision` was when this node last asked the hub, if it has files of that commit."""
    commit = revision or "main"
    if not _COMMIT.fullmatch(commit):
        with suppress(OSError, ValueError):
            commit = (_cache_of(repository) / "refs" / commit).read_text().strip()
    return commit if _COMMIT.fullmatch(commit) and Snapshot(repository, commit, ()).folder.is_dir() else None


def model_folder(model: ModelConfig) -> str:
    """What to load `model` from. A hub model's folder lacks its weights until `fetch_weights` is called."""
    path = str(model.path)
    if model.revision and is_hub_name(path) and (path, model.revision) not in _pins:
        _pins[path, model.revision] = resolve(path, model.revision)
    return pinned_folder(path, model.revision)


def pinned_folder(path: str, revision: str | None) -> str:
    """The folder of the snapshot that stands for `path`, with its small files, or else `path` itself."""
    if (snapshot := _pins.get((path, revision))) is None or Path(path).is_dir():
        return path
    _download(snapshot, sorted({*small_files(snapshot.files), *set(PROCESSOR_FILES).intersection(snapshot.files)}))
    return str(snapshot.folder)


def snapshot_in(folder: str) -> Snapshot | None:
    """The snapshot whose folder this is."""
    return next(
        (each for each in reversed(_pins.values()) if each.commit in folder and str(each.folder) == folder), None
    )


def name_and_revision(path: str) -> tuple[str, str | None]:
    """What names the model at `path` on any machine."""
    return (snapshot.repository, snapshot.commit) if (snapshot := snapshot_in(path)) else (path, None)


def fetch_weights(folder: str) -> None:
    """Downloads the weights that a snapshot's folder lacks. Any other folder is left as it is."""
    if (snapshot := snapshot_in(folder)) is None:
        return

    def place(name: str) -> Path:
        _download(snapshot, [name])
        return snapshot.folder / name

    # The driver's cache may have given the list of files, and lacked the weights.
    names = chosen_weights(snapshot.files, place) or chosen_weights(listing(snapshot.folder), place)
    if not (names := names or chosen_weights(resolve(snapshot.repository, snapshot.commit).files, place)):
        raise Refused(
            f"{snapshot} has no weights that transformers loads, or they are not in the cache and the hub is out of "
            "reach; choose a repository that save_pretrained wrote"
        )
    _download(snapshot, names)


def _download(snapshot: Snapshot, names: Sequence[str]) -> None:
    def missing() -> list[str]:
        return [name for name in names if not (snapshot.folder / name).exists()]

    if not missing():
        return
    from huggingface_hub import hf_hub_download

    with _turn_to_download(snapshot), ExitStack() as stack:
        pool = ThreadPoolExecutor(_DOWNLOADS)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        jobs = {n: pool.submit(hf_hub_download, snapshot.repository, n, revision=snapshot.commit) for n in missing()}
        while wait(jobs.values(), timeout=_POLL_SECONDS).not_done:
            show_progress()  # the client has a time limit of its own
    for name, job in jobs.items():
        if error := job.exception():
            raise Refused(
                f"cannot download {name} of {snapshot}: {_cause(error)}\n"
                "Check that this node reaches the hub, has room in HF_HOME, and has HF_TOKEN for a gated model."
            ) from error


@contextmanager
def _turn_to_download(snapshot: Snapshot) -> Iterator[None]:
    """One process of those that share a cache is inside at a time, so that the others find the files there."""
    cache = _cache_of(snapshot.repository)
    lock = cache.parent / ".locks" / cache.name / f"chatflow-{snapshot.commit}.lock"
    with ExitStack() as stack:
        with suppress(OSError):  # a file system without locks
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("a"))
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                show_progress()
                time.sleep(_POLL_SECONDS)
        yield


def _probed(repository: str, revision: str | None) -> Snapshot | None:
    """Finds the commit and the usual files without the API, which has a lower rate limit and a mirror may lack."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    def commit_with(name: str, at: str | None) -> str | None:
        with suppress(EntryNotFoundError):
            return get_hf_file_metadata(hf_hub_url(repository, name, revision=at)).commit_hash
        return None

    with suppress(Exception), ThreadPoolExecutor(_DOWNLOADS) as pool:  # the API's error is the one to report
        commit = commit_with("config.json", revision) or commit_with(ADAPTER_CONFIG, revision) or ""
        if _COMMIT.fullmatch(commit):
            found = pool.map(partial(commit_with, at=commit), USUAL_FILES)
            return Snapshot(repository, commit, tuple(compress(USUAL_FILES, found)))
    return None


def _why_unresolved(repository: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub.errors import RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError):
        return f'{repository} has no revision "{revision}"; give a branch, a tag or a commit of it, or remove revision'
    cannot = f'cannot load "{repository}"{f" at {revision}" if revision else ""}'
    if _status(error) == 429:
        return f"{cannot}: the hub limits how often it is asked (429); try again in a few minutes, or set HF_TOKEN"
    advice = "Give a folder or a name on the Hugging Face hub, and set HF_TOKEN for a private model."
    return f"{cannot}: {_cause(error)}\n{advice}"


def _cause(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cache_of(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / "--".join(["models", *repository.split("/")])
