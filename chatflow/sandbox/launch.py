"""Starts one sandbox, collects its output, and reads the supervisor's report."""

import json
import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import IO, Literal, cast

from chatflow.records.errors import SandboxFailed
from chatflow.sandbox import bubblewrap, supervisor

Limit = Literal["time", "memory", "processes", "output", "files"]

_MEGABYTE = 2**20
# By the wall clock, a sandbox may take this many times its time limit, plus the time to start.
_WALL_CLOCK_FACTOR, _START_SECONDS = 30, 60.0
_END_SECONDS = 10.0
_BOOTSTRAP = """
import marshal, sys
with open(int(sys.argv[1]), "rb") as file:
    code, job = marshal.loads(file.read())
exec(code, scope := {"__name__": "supervisor"})
scope["main"](job, int(sys.argv[2]))
"""


@dataclass(frozen=True)
class Limits:
    """What one run may use, over all its processes. `Sandbox` describes each."""

    timeout: float
    memory_mb: float
    processes: int
    output_bytes: int
    disk_mb: float


@dataclass(frozen=True)
class Program:
    """What a sandbox runs: a `command`, or else the Python in `files["main.py"]`."""

    files: Mapping[str, bytes]
    command: Sequence[str] = ()
    stdin: bytes = b""
    interactive: bool = False
    """Whether Python writes each line at once, and prints the value of a last expression."""


@dataclass(frozen=True)
class Result:
    """How a program ended in the sandbox."""

    stdout: str
    stderr: str
    exit_code: int
    """Negative for the signal that killed it, as in `subprocess`."""
    limit: Limit | None
    """The limit at which the sandbox killed it. Where the kernel denies a request, the program gets an error."""
    seconds: float
    """What counted against the time limit. It is 0 if the output ended the run."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


def launch(program: Program, limits: Limits, readable: Sequence[str] = ()) -> Result:
    """Runs a program in a new sandbox, and returns once all its processes are gone.

    Raises `SandboxFailed` for a failure that is not the program's fault.
    """
    try:
        with ExitStack() as stack:
            return _Launch(stack, program, limits, readable).result()
    except OSError as error:
        raise SandboxFailed(str(error)) from error


class _Launch:
    """One running sandbox, as seen from outside. Leaving `stack` ends it."""

    def __init__(self, stack: ExitStack, program: Program, limits: Limits, readable: Sequence[str]) -> None:
        self._limits, self._supervisor = limits, 0
        self._deadline = time.monotonic() + _START_SECONDS + _WALL_CLOCK_FACTOR * limits.timeout
        disk_bytes = int(limits.disk_mb * _MEGABYTE)
        command = bubblewrap.arguments(bubblewrap.find_bubblewrap(), disk_bytes, readable)
        as_nobody = bubblewrap.runs_as_nobody()
        with ExitStack() as passed:
            # Bubblewrap says on the first socket what it has started, and the supervisor reports on the second.
            (setup, their_setup), (self._report, their_report) = (_socket_pair(stack, passed) for _ in range(2))
            job_file = passed.enter_context(tempfile.TemporaryFile())
            descriptors = [job_file.fileno(), their_report.fileno(), their_setup.fileno()]
            command += ["--info-fd", str(descriptors[2])]
            if as_nobody:
                descriptors.append(passed.enter_context(their_setup.dup()).fileno())
                command += ["--userns-block-fd", str(descriptors[3])]
                command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            job = {
                "files": dict(program.files),
                "command": list(program.command),
                "interactive": program.interactive,
                "timeout": float(limits.timeout),
                "memory_bytes": int(limits.memory_mb * _MEGABYTE),
                "processes": int(limits.processes),
                "disk_bytes": disk_bytes,
                "packages": bubblewrap.package_folders(),
                "as_nobody": as_nobody,
                "counts_own_processes": bubblewrap.counts_own_processes(),
                "last_descriptor": max(descriptors),
            }
            job_file.write(marshal.dumps((_compiled_supervisor(), job)))
            job_file.seek(0)
            self._outputs = [_pipe(stack, passed) for _ in range(2)]
            self._bubblewrap = subprocess.Popen(
                [*command, sys.executable, "-S", "-P", "-c", _BOOTSTRAP, *map(str, descriptors[:2])],
                stdin=passed.enter_context(_read_only_file(program.stdin)),
                stdout=self._outputs[0][1],
                stderr=self._outputs[1][1],
                pass_fds=descriptors,
                env=bubblewrap.environment(),
                start_new_session=True,  # Ctrl-C is for the driver, which may still finish its step
            )
            stack.callback(self._end)
        self._supervisor = _read_pid(setup)
        if self._supervisor and as_nobody:
            for name in ("uid_map", "gid_map"):
                mapping = f"0 0 1\n{supervisor.NOBODY} {supervisor.NOBODY} 1\n"
                Path(f"/proc/{self._supervisor}/{name}").write_text(mapping)
            setup.sendall(b"1")

    def result(self) -> Result:
        outputs, has_overflowed = self._collect()
        self._end()
        stdout, stderr = (output.decode(errors="replace") for output in outputs)
        report = b""
        with suppress(BlockingIOError):
            report = self._report.recv(1024, socket.MSG_DONTWAIT)
        if not report.startswith(supervisor.STARTED):
            raise SandboxFailed(stderr.strip()[-1000:] or f"bwrap ended with status {self._bubblewrap.returncode}")
        if has_overflowed:
            return Result(stdout, stderr, -signal.SIGKILL.value, "output", 0.0)
        if not (words := report.removeprefix(supervisor.STARTED).decode().split()):
            raise SandboxFailed("its supervisor died")
        return Result(
            stdout, stderr, int(words[0]), None if words[1] == "-" else cast(Limit, words[1]), float(words[2])
        )

    def _collect(self) -> tuple[list[bytearray], bool]:
        """Both streams, until they end or one is over the limit, and whether it is."""
        outputs, most = [bytearray(), bytearray()], self._limits.output_bytes
        with selectors.PollSelector() as selector:
            for (pipe, _), output in zip(self._outputs, outputs, strict=True):
                selector.register(pipe, selectors.EVENT_READ, output)
            while selector.get_map():
                if time.monotonic() > self._deadline:
                    raise SandboxFailed("the machine is too loaded: the code did not get its time on a processor")
                for key, _ in selector.select(1.0):
                    if not (data := os.read(key.fd, 65536)):
                        selector.unregister(key.fileobj)
                    key.data.extend(data)
                    if len(key.data) > most:
                        del key.data[most:]
                        return outputs, True
        return outputs, False

    def _end(self) -> None:
        """Kills the supervisor, and waits for bubblewrap, which exits only once all the sandbox's processes have."""
        if self._bubblewrap.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._supervisor or -self._bubblewrap.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._bubblewrap.wait(_END_SECONDS)
            self._bubblewrap.kill()
            self._bubblewrap.wait()


@cache
def _compiled_supervisor() -> CodeType:
    return compile(Path(supervisor.__file__).read_bytes(), "<sandbox>", "exec", optimize=0)


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair()
    second.setblocking(True)  # whatever default timeout a library has set
    first.setblocking(True)
    return ours.enter_context(first), theirs.enter_context(second)


def _pipe(ours: ExitStack, theirs: ExitStack) -> tuple[int, int]:
    reading, writing = os.pipe()
    ours.callback(os.close, reading)
    theirs.callback(os.close, writing)
    os.fchmod(writing, 0o622)  # so that another user can open it as /dev/stdout
    return reading, writing


def _read_only_file(content: bytes) -> IO[bytes]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), 0o444)
        return open(f"/proc/self/fd/{file.fileno()}", "rb")


def _read_pid(setup: socket.socket) -> int:
    """The supervisor's pid outside the sandbox, or 0 if bubblewrap has failed."""
    setup.settimeout(_START_SECONDS)
    text = b""
    while data := setup.recv(4096):
        text += data
        with suppress(ValueError):
            return int(json.loads(text)["child-pid"])
    return 0
