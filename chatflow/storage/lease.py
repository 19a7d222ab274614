"""Keeps two jobs from writing one run folder, by a file that its holder rewrites as a heartbeat.

A successor never compares clocks with the holder: it watches the file, and takes over when that has
not changed for a whole lease, or at once when it can see that the holder's process is gone.

In an outage of an object store neither can reach the file. That time does not count as silence, and the holder
changes nothing afterwards until it has renewed the lease.
"""

import json
import logging
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from chatflow.records.errors import Refused, RunFailed
from chatflow.storage.folder import Folder, Missing

LEASE_FILE = ".claim.json"  # part of the run folder's format, so that jobs of different releases exclude each other
LEASE_SECONDS = 30.0
_BEATS_PER_LEASE = 15
_LONGEST_SECONDS = 3600  # a lease file that claims more is damaged
_RELEASE_SECONDS = 5.0  # how long a job that is done waits for a store that is away

_RELEASED = "it was released"
_log = logging.getLogger(__name__)


class Lease:
    """A job's exclusive right to write its run folder, which lapses unless a heartbeat renews it."""

    def __init__(self, run: Folder, lease_seconds: float) -> None:
        self._run = run
        self._lease = lease_seconds
        self._beat = lease_seconds / _BEATS_PER_LEASE
        self._me: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_space": _pid_space(),
            "since": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
            "lease_seconds": lease_seconds,
            "beat": 0,
        }
        self._displaced: str | None = None  # the id of the lease that this one took over
        self._renewed = _now()
        self._lost: str | None = None
        self._renewing = threading.Lock()

    @property
    def was_taken(self) -> bool:
        """Whether the job lost the folder, as opposed to holding it still or having released it."""
        return self._lost not in (None, _RELEASED)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker's copy of the run folder gets a fence that only reads the lease."""
        return _WorkerFence, (self._run, {self._me["id"], self._displaced}, self._lease)

    def check(self) -> None:
        """Raises `RunFailed` if the folder is no longer this job's. Does no I/O while the lease is fresh."""
        if _now() - self._renewed > self._lease / 2:
            self._run.ride_out(self._renew)
        if self._lost:
            raise _lost(self._run, self._lost)

    def _acquire(self) -> None:
        while True:
            holder = _read(self._run)
            if (holder is None or self._wait_for_expiry(holder)) and self._take_from(holder):
                return self.check()  # an outage may have delayed the write

    def _take_from(self, holder: dict[str, Any] | None) -> bool:
        """Writes this job's lease if the file still has `holder`'s."""
        self._renewed = _now()
        self._displaced = holder.get("id") if holder else None

        def replace() -> bool:
            current = _read(self._run)
            if current == holder and not (may_live and self._was_cut_off(self._renewed)):
                self._run.write(LEASE_FILE, self._next_beat())
                return True
            return current is not None and current.get("id") == self._me["id"]  # a write whose answer was lost

        with self._run.exclusive(patience=self._lease):
            may_live = holder is not None and not _has_exited(holder)
            if may_live:
                time.sleep(2 * self._beat)  # the marker shows that writes succeed, so a live holder renews now
            return self._run.ride_out(replace)

    def _was_cut_off(self, since: float) -> bool:
        """Whether a few requests took so long that the store may have been away for the holder too."""
        return not self._run.is_local and _now() - since > max(self._lease / 2, 2.0)

    def _wait_for_expiry(self, holder: dict[str, Any]) -> bool:
        """Whether `holder` is dead or stays silent, up to two beats before its lease ends. Refuses if it renews."""
        lease = holder.get("lease_seconds", self._lease)
        start, told = time.monotonic(), not holder
        if not holder:
            _log.warning("%s is damaged; taking over in %.0f s unless a job renews it", self._run / LEASE_FILE, lease)
        while not _has_exited(holder) and (waited := time.monotonic() - start) < lease - 2 * self._beat:
            if waited > 2 * self._beat and not told:
                _log.warning(
                    "%s is leased by %s, which is silent; taking over in %.0f s unless it answers",
                    *(self._run, _describe(holder), lease - waited),
                )
                told = True
            time.sleep(self._beat / 8)
            asked = _now()
            if (current := _read(self._run)) is None:
                return False
            if current != holder:
                raise self._refusal(current)
            if self._was_cut_off(asked):
                return False
        return True

    def _renew(self) -> None:
        """After a failure this is repeated as a whole, since the lease may have changed hands since its read."""
        with self._renewing:
            start = _now()
            if not self._still_mine(self._displaced):
                return
            self._run.write(LEASE_FILE, self._next_beat())
            if _now() - self._renewed > self._lease:
                # The lease ran out, so a successor may have come between that read and the write. Its next
                # beat would overrule this one.
                time.sleep(2 * self._beat)
                self._still_mine(None)
            self._renewed = start

    def _still_mine(self, overruled: str | None) -> bool:
        """Reads the lease file. A late heartbeat of the job with the id `overruled` does not count as a takeover."""
        if self._lost is None:
            self._lost = _how_lost(self._run, {self._me["id"], overruled})
        return self._lost is None

    def _keep_beating(self, stop: threading.Event) -> None:
        while not stop.wait(self._beat) and self._lost is None:
            with suppress(RunFailed):  # if the storage stays away, `check` reports it
                self._run.ride_out(self._renew, patience=0)

    def _release(self) -> None:
        def remove() -> None:
            if self._still_mine(self._displaced):
                self._run.remove(LEASE_FILE)

        with self._renewing:
            with suppress(RunFailed):  # a lease left behind expires
                self._run.ride_out(remove, _RELEASE_SECONDS)
            self._lost = self._lost or _RELEASED

    def _next_beat(self) -> bytes:
        self._me["beat"] += 1
        return json.dumps(self._me).encode()

    def _refusal(self, holder: dict[str, Any]) -> Refused:
        return Refused(
            f"output_dir: {self._run} is in use by {_describe(holder)}; stop that job, or choose another output_dir"
        )


class _WorkerFence:
    """A worker's `Fence`, which keeps it from changing a run folder whose lease its job has lost."""

    def __init__(self, run: Folder, ids: Container[str | None], lease_seconds: float) -> None:
        self._run, self._ids, self._fresh_seconds = run, ids, lease_seconds / _BEATS_PER_LEASE
        self._checked = -math.inf

    def check(self) -> None:
        if (now := _now()) - self._checked > self._fresh_seconds:
            if how := _how_lost(self._run, self._ids):
                raise _lost(self._run, how)
            self._checked = now


@contextmanager
def lease(run: Folder, lease_seconds: float = LEASE_SECONDS) -> Iterator[Lease]:
    """Holds `run` for this job, creating it if need be. Raises `Refused` while another job holds it."""
    held = Lease(run, lease_seconds)
    try:
        held._acquire()
    except RunFailed as error:
        raise Refused(f"output_dir: {error}") from None
    stop = threading.Event()
    threading.Thread(target=held._keep_beating, args=(stop,), name="chatflow-lease", daemon=True).start()
    run.set_fence(held)
    try:
        yield held
    finally:
        run.set_fence(None)
        stop.set()
        held._release()


def _read(run: Folder) -> dict[str, Any] | None:
    """The lease as stored: None if there is none, and empty if it is unreadable."""
    try:
        holder = json.loads(run.read(LEASE_FILE))
    except Missing:
        return None
    except (ValueError, RecursionError):
        return {}
    return holder if _is_well_formed(holder) else {}


def _is_well_formed(holder: Any) -> bool:
    match holder:
        case {"id": str(), "pid": int(pid), "lease_seconds": int(seconds) | float(seconds)}:
            return 0 < pid < 2**31 and 0 < seconds <= _LONGEST_SECONDS
    return False


def _how_lost(run: Folder, ids: Container[str | None]) -> str | None:
    """Reads the lease file, and says what became of it unless it has one of `ids`."""
    if (holder := _read(run)) is None:
        return f"{LEASE_FILE} was removed"
    if not holder:  # damage, which the next beat mends. A rival's write is atomic, and so always readable
        return None
    return None if holder.get("id", "") in ids else f"{_describe(holder)} took it over"


def _lost(run: Folder, how: str) -> RunFailed:
    return RunFailed(f"this job lost its lease on {run}: {how}; it stops so as not to spoil the run")


def _now() -> float:
    # Unlike time.monotonic, this clock also counts the time that a machine spends suspended.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _pid_space() -> str | None:
    """Identifies this boot and pid namespace. The host name is not enough, since containers may share one."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _has_exited(holder: dict[str, Any]) -> bool:
    if holder.get("pid_space") is None or holder["pid_space"] != _pid_space():
        return False
    if not psutil.pid_exists(holder["pid"]):
        return True
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _describe(holder: dict[str, Any]) -> str:
    if not {"pid", "host", "since"} <= holder.keys():
        return "an unknown job"
    return f"process {holder['pid']} on {holder['host']} (since {holder['since']})"
