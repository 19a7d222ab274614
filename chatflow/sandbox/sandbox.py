"""`Sandbox`, which runs a model's code: directly, or as a tool."""

import math
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from itertools import product
from numbers import Integral, Real
from pathlib import PurePosixPath

from chatflow.records.errors import Refused, SandboxFailed
from chatflow.sandbox.bubblewrap import find_bubblewrap
from chatflow.sandbox.launch import Limits, Program, Result, launch
from chatflow.sandbox.supervisor import MOST_FILES, WRITABLE

_LEAST_MEMORY_MB = 32  # Python itself needs about half of that
_SHOWN = 10_000  # characters of each stream, in a tool's result
_TOOL = """Runs a Python program, and returns what it prints. It has no network, and keeps nothing between calls.

Args:
    code: The program's source.
"""
_ADVICE = """\
chatflow never runs a model's code without it.
- Install bubblewrap on every node: apt-get install bubblewrap, or conda install -c conda-forge bubblewrap.
- It needs user namespaces: sysctl user.max_user_namespaces above 0, and on Ubuntu 24.04 an AppArmor profile for bwrap.
- In Docker, add --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
--security-opt systempaths=unconfined.
- In Kubernetes, set the pod's hostUsers: false, and in the container's securityContext procMount: Unmasked, and \
seccompProfile and appArmorProfile of type Unconfined."""


class Sandbox:
    """A place to run a model's code, with no network, none of your files or variables, and limits on what it uses.

    Each run gets a new, empty sandbox, and several threads may run code at once.

        result = cf.Sandbox(timeout=2).run("print(6 * 7)")    # result.stdout, .stderr, .exit_code, .limit and .ok

        class Solve(cf.Env):
            tools = [cf.Sandbox()]                            # the model sees run_python(code)

    `timeout` is in seconds of computing or sleeping; a wait for a busy processor does not count. `memory_mb` and
    `processes`, which counts threads too, are for all its processes together. `output_bytes` is for each stream, and
    `disk_mb` for the files that it writes. `readable` lists further files and folders that it may read. `name` is the
    tool's. On a machine where code cannot be isolated, making one raises `Refused`.
    """

    def __init__(
        self,
        *,
        timeout: float = 10.0,
        memory_mb: float = 1024,
        processes: int = 64,
        output_bytes: int = 2**20,
        disk_mb: float = 64,
        readable: Sequence[str | os.PathLike[str]] = (),
        name: str = "run_python",
    ) -> None:
        self.limits = Limits(timeout, memory_mb, processes, output_bytes, disk_mb)
        _check_limits(self.limits)
        paths = [readable] if isinstance(readable, str | os.PathLike) else readable
        self.readable = tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)
        if absent := [path for path in self.readable if not os.path.exists(path)]:
            raise Refused(f"the sandbox's readable names {absent[0]}, which does not exist on {socket.gethostname()}")
        for path, own in product(self.readable, (*WRITABLE, "/proc")):
            if PurePosixPath(own).is_relative_to(path):
                raise Refused(
                    f"the sandbox's readable names {path}, which would hide its own {own}; name what is in it"
                )
        # With these, an instance is described to a model as a function is.
        self.__name__, self.__doc__, self.__annotations__ = name, _TOOL, {"code": str}
        try:
            _try_out(find_bubblewrap())
        except SandboxFailed as error:
            raise Refused(f"the sandbox cannot start on {socket.gethostname()}: {error}\n{_ADVICE}") from error

    def run(
        self, code: str | Sequence[str], *, stdin: str | bytes = "", files: Mapping[str, str | bytes] | None = None
    ) -> Result:
        """Runs Python source, or a command given as a list, in a folder that holds `files`.

        Whatever the code does is in the result. `SandboxFailed` means that the sandbox itself failed.
        """
        contents = {_file_name(name): _encoded(content) for name, content in (files or {}).items()}
        if isinstance(code, str):
            if "main.py" in contents:
                raise ValueError('the code is stored as main.py; rename that file, or run ["python", "main.py"]')
            return self._launch(Program(contents | {"main.py": _encoded(code)}, (), _encoded(stdin)))
        if not isinstance(code, list | tuple) or not code or not all(isinstance(word, str) for word in code):
            raise TypeError(f"the code must be Python source, or a command as a list of strings, not {code!r:.80}")
        return self._launch(Program(contents, code, _encoded(stdin)))

    def __call__(self, code: str) -> str:
        """The tool: what the code printed, with the value of a last expression, and why it failed if it did."""
        if not isinstance(code, str):
            raise TypeError("code must be a string")
        result = self._launch(Program({"main.py": _encoded(code)}, interactive=True))
        ending = "" if result.ok else f"[The program {self.describe_ending(result)}.]"
        parts = [_shortened(result.stdout.rstrip()), _shortened(result.stderr.rstrip()), ending]
        return "\n".join(filter(None, parts)) or "[The program printed nothing.]"

    def describe_ending(self, result: Result) -> str:
        """How a run ended, as the predicate of a sentence."""
        if result.limit:
            limits = self.limits
            amounts = {
                "time": f"{limits.timeout:g} s",
                "memory": f"{limits.memory_mb:g} MB",
                "processes": f"{limits.processes}",
                "output": f"{limits.output_bytes:,} bytes",
                "files": f"{limits.disk_mb:g} MB in {MOST_FILES:,} files",
            }
            return f"exceeded the limit on {result.limit} ({amounts[result.limit]})"
        if result.exit_code < 0:
            return f"was killed by signal {-result.exit_code} ({signal.strsignal(-result.exit_code)})"
        return f"exited with status {result.exit_code}"

    def _launch(self, program: Program) -> Result:
        if (size := sum(map(len, program.files.values())) / 2**20) > self.limits.disk_mb:
            raise SandboxFailed(f"the code and its files have {size:.3g} MB, so raise the sandbox's disk_mb above that")
        try:
            return launch(program, self.limits, self.readable)
        except SandboxFailed as error:
            raise SandboxFailed(f"the sandbox failed on {socket.gethostname()}: {error}") from None


def _check_limits(limits: Limits) -> None:
    for name, value in asdict(limits).items():
        kind, noun = (Integral, "a whole number") if name in ("processes", "output_bytes") else (Real, "a number")
        if isinstance(value, bool) or not isinstance(value, kind) or not 0 < float(value) < math.inf:
            raise Refused(f"the sandbox's {name} must be {noun} above 0, not {value!r:.80}")
    if limits.memory_mb < _LEAST_MEMORY_MB:
        raise Refused(f"the sandbox's memory_mb must be at least {_LEAST_MEMORY_MB}, for Python to start")


@cache
def _try_out(bubblewrap: str) -> None:
    """Raises `SandboxFailed` unless this program can run a sandbox here. Only a success is remembered."""
    result = launch(Program({"main.py": b"import json"}), Limits(10.0, 1024, 8, 10_000, 1))
    if not result.ok:
        raise SandboxFailed(f"Python fails inside {bubblewrap}: {result.stderr.strip()[-1000:]}")


def _file_name(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"a file's name must be a path inside the sandbox's folder, not {name!r}")
    return str(path)


def _encoded(text: str | bytes) -> bytes:
    return text.encode(errors="backslashreplace") if isinstance(text, str) else bytes(memoryview(text))


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN:
        return text
    return f"{text[: _SHOWN // 2]}\n[{len(text) - _SHOWN:,} characters are left out.]\n{text[-_SHOWN // 2 :]}"
