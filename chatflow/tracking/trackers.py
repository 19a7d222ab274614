"""Sends a run's metrics to its trackers. Each client has a process of its own, so none can stop the training."""

import json
import logging
import re
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from chatflow.config.addresses import without_credentials
from chatflow.config.redaction import redacted
from chatflow.config.schema import Config
from chatflow.config.scrubbing import scrub
from chatflow.config.timeouts import LONGEST_WAIT
from chatflow.storage.folder import Folder, Missing
from chatflow.tracking.metrics import Metrics
from chatflow.tracking.process import end_client, start_client
from chatflow.tracking.setup import check_trackers
from chatflow.tracking.tracker_clients import Run

_ID_FILE = "tracker-id"
_log = logging.getLogger("chatflow")


def run_name(config: Config) -> str:
    last_part = without_credentials(config.output_dir).partition("?")[0].rstrip("/").split("/")[-1]
    return config.tracking.name or scrub(last_part)


@contextmanager
def tracking(config: Config) -> Iterator[Callable[[Metrics], None]]:
    """Starts the trackers, and yields a function that sends them a row of metrics, without blocking or raising.

    It stores the trackers' run id in the run folder, so the job must hold that folder's lease.
    """
    check_trackers(config)
    trackers = []
    for name in dict.fromkeys(config.tracking.trackers):
        try:
            trackers.append(_Tracker(name))
        except OSError as error:
            _log.warning("%s cannot start, and training goes on without it: %s", name, error)

    def send(message: Mapping[str, Any]) -> None:
        for tracker in trackers:
            tracker.send(message)

    try:
        if trackers:
            send(_describe_run(config))
        yield send
        send({})  # says that the run has finished. Without it, a client marks the run as failed
    finally:
        for tracker in trackers:
            tracker.end_input()
        deadline = time.monotonic() + config.tracking.flush_seconds
        for tracker in trackers:
            tracker.wait(deadline)


def _run_id(folder: Folder) -> str:
    """The id that the folder has, or else a new one, which is stored."""
    with suppress(Missing):
        if re.fullmatch(rb"[0-9a-f]{32}", stored := folder.read(_ID_FILE).strip()):
            return stored.decode()
        _log.warning("%s is damaged, so the trackers get a new run, which lacks the earlier steps", folder / _ID_FILE)
    folder.write(_ID_FILE, (new := uuid.uuid4().hex).encode())
    return new


def _describe_run(config: Config) -> Run:
    folder, settings = Folder(config.output_dir), config.tracking
    return {
        "id": _run_id(folder),
        "project": settings.project,
        "name": run_name(config),
        "folder": settings.folder or (str(folder) if folder.is_local else ""),
        "config": redacted(config).model_dump(mode="json", exclude={"models": {"__all__": {"env"}}}),
        "flush_seconds": min(settings.flush_seconds, LONGEST_WAIT),
    }


class _Tracker:
    """The driver's end of one tracker's client."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._writer = ThreadPoolExecutor(1)  # writes block once a hung client's pipe is full
        self._process = start_client(name)
        assert self._process.stdin
        self._pipe = self._process.stdin
        self._reader = threading.Thread(target=self._relay_warnings, daemon=True)
        self._reader.start()

    def _relay_warnings(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                _log.warning("%s", line.decode(errors="replace").rstrip())

    def send(self, message: Mapping[str, Any]) -> None:
        # An error of a closed pipe stays in its future. The client has said why it ended.
        self._writer.submit(self._pipe.write, json.dumps(message).encode() + b"\n")
        self._writer.submit(self._pipe.flush)

    def end_input(self) -> None:
        self._writer.submit(self._pipe.close)
        self._writer.shutdown(wait=False)

    def wait(self, deadline: float) -> None:
        try:
            if self._process.wait(max(0.0, deadline - time.monotonic())):
                _log.warning("%s ended early, and may lack steps that metrics.jsonl has", self._name)
        except subprocess.TimeoutExpired:
            _log.warning("%s did not finish within tracking.flush_seconds, and may lack steps", self._name)
        finally:
            end_client(self._process)
            self._reader.join(1)
