"""A pool of processes for one reward function, in which a timeout kills the call and everything that it started.

The standard library's pools do not fit: they cannot end one call, and their processes either run the user's main
script again or are forks of a process with threads. These are new interpreters, which `pool_main` starts.
"""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from chatflow.keeper import killing_signal
from chatflow.records.errors import RunFailed
from chatflow.rewards import pool_main
from chatflow.rewards.pool_process import FailedInPool, Reply, Request, Setup, receive, send
from chatflow.user_code import TimedOut

_STARTS = 3  # tries to start a process that dies as it starts, as one may when the node is short of memory
_EXIT_SECONDS = 2.0  # for idle processes to run their exit handlers
_KILL_SECONDS = 30.0  # for a keeper to kill its processes
_LONGEST_WAIT = 2e6  # seconds; a socket's timeout cannot be much longer


class Crashed(Exception):
    """The process died in a call."""


class ProcessPool:
    """The processes of one reward function. Each thread that calls it at the same time gets one of its own.

    A process starts when a call finds none idle, and serves later calls until it times out or dies.
    """

    def __init__(self, setup: Setup, env: Mapping[str, str], timeout: float | None) -> None:
        self._setup, self._env, self._timeout = setup, env, timeout
        self._lock, self._closed = threading.Lock(), False
        self._idle: list[_Process] = []
        self._all: set[_Process] = set()
        self._digests: dict[str, str] = {}
        self._end_all = weakref.finalize(self, _end, self._all, self._idle, os.getpid())

    def call(self, request: Request) -> Reply:
        """Raises `FailedInPool`, `TimedOut` or `Crashed`, and `RunFailed` if no process can start."""
        process = self._take()
        try:
            reply: Reply = process.ask(request, self._timeout)
        except BaseException:
            self._discard(process)
            raise
        with self._lock:
            self._idle.append(process)
        if isinstance(reply.outcome, FailedInPool):
            raise reply.outcome
        return reply

    def close(self) -> None:
        """Ends all processes, in the middle of a call too."""
        with self._lock:
            self._closed = True
        self._end_all()

    def _take(self) -> "_Process":
        while True:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            if process is None:
                return self._start()
            if process.is_alive():
                return process
            self._discard(process)

    def _start(self) -> "_Process":
        key = self._setup.key
        for _ in range(_STARTS):
            process = self._spawn()
            try:
                answer = process.ask(self._setup, None)
            except Crashed as crash:
                self._discard(process)
                cause = f"it {crash}"
                continue
            if not isinstance(answer, str):
                self._require_same_code(answer)
                return process
            cause = answer.removeprefix(f"{key}: ")
            break
        raise RunFailed(f"{key}: a process of its pool cannot load the function: {cause}")

    def _spawn(self) -> "_Process":
        with self._lock:
            if self._closed:
                raise RunFailed(f"{self._setup.key}: its processes have been ended")
            try:
                self._all.add(process := _Process(self._env))
            except OSError as error:
                raise RunFailed(f"{self._setup.key}: cannot start a process: {error}; lower processes") from None
        return process

    def _require_same_code(self, digests: Mapping[str, str]) -> None:
        for file, digest in digests.items():
            if self._digests.setdefault(file, digest) != digest:
                raise RunFailed(
                    f"{self._setup.key}: {file} has changed during the run, and a new process would score by the new "
                    "code. Put it back and run again, or keep the change with --allow-changes."
                )

    def _discard(self, process: "_Process") -> None:
        process.kill()
        with self._lock:
            self._all.discard(process)


class _Process:
    """One process of a pool, under its keepers, and the connection to it."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._connection, theirs = socket.socketpair()
        self._stream = self._connection.makefile("rb")
        arguments = [str(os.getpid()), str(theirs.fileno()), json.dumps([str(entry) for entry in sys.path])]
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-P", pool_main.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=_descriptor(sys.stdout),
                stderr=_descriptor(sys.stderr),
                pass_fds=[theirs.fileno()],
                env=os.environ | dict(env),
                start_new_session=True,  # Ctrl-C is for the driver, which may still finish its step
            )

    def ask(self, message: Any, seconds: float | None) -> Any:
        """Sends a message, and waits up to `seconds` for the answer."""
        self._connection.settimeout(seconds and min(seconds, _LONGEST_WAIT))
        try:
            send(self._connection, message)
            return pickle.loads(receive(self._stream))
        except TimeoutError:
            raise TimedOut(f"took over {seconds:g} s") from None
        except (EOFError, ConnectionError):
            self.wait(_EXIT_SECONDS)
            raise Crashed(_cause_of_death(self._keeper.returncode)) from None

    def is_alive(self) -> bool:
        return self._keeper.poll() is None

    def hang_up(self) -> None:
        """Shuts the connection down, at which an idle process exits by itself."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(seconds)

    def kill(self) -> None:
        """Returns once the process and its descendants are gone."""
        self._keeper.terminate()
        self.wait(_KILL_SECONDS)
        self.hang_up()  # which wakes a thread that is reading
        self._stream.close()
        self._connection.close()


def _end(processes: Iterable[_Process], idle: Iterable[_Process], owner: int) -> None:
    if os.getpid() != owner:  # a fork of the owner is exiting
        return
    leaving, deadline = list(idle), time.monotonic() + _EXIT_SECONDS
    for process in leaving:
        process.hang_up()
    for process in leaving:
        process.wait(max(deadline - time.monotonic(), 0))
    for process in list(processes):
        process.kill()


def _descriptor(stream: Any) -> int | None:
    """Where this process's prints go, which is standard error under `--json`. None leaves the inherited one."""
    try:
        return int(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return None


def _cause_of_death(status: int | None) -> str:
    if status is None:
        return "closed its process's connection"
    if (killer := killing_signal(status)) is None:
        return f"ended its process with status {status}"
    hint = ", as the system does when memory runs out" if killer is signal.SIGKILL else ""
    return f"lost its process to {killer.name}{hint}"
