"""Finds bubblewrap, and writes its arguments: what a sandbox sees of the machine."""

import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from chatflow.records.errors import SandboxFailed
from chatflow.sandbox.supervisor import FOLDER, NOBODY, WRITABLE

_PREFIX_ENTRIES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "pyvenv.cfg")  # the rest may be a user's files
_SYSTEM_PATHS = ("/usr/include", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache")
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def find_bubblewrap() -> str:
    if sys.platform != "linux":
        raise SandboxFailed("it needs Linux")
    if found := shutil.which("bwrap") or shutil.which("bwrap", path=os.path.dirname(sys.executable)):
        return found
    raise SandboxFailed("bubblewrap's program bwrap is not on the PATH")


def runs_as_nobody() -> bool:
    """Whether this process is root and can hand the code to another user, since no limit on processes binds root."""
    if os.geteuid() != 0:
        return False
    ranges = [[int(word) for word in line.split()] for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(first <= NOBODY < first + count for first, _, count in ranges)


def counts_own_processes() -> bool:
    """Whether RLIMIT_NPROC counts only a sandbox's processes. Before Linux 5.14 it counts all of the user's."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


def package_folders() -> list[str]:
    """The folders of this Python's installed packages."""
    of_the_user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []  # of `pip install --user`
    return [folder for folder in (*of_the_user, *site.getsitepackages()) if os.path.isdir(folder)]


def environment() -> dict[str, str]:
    """All the variables that the code in a sandbox has."""
    return {
        "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
        "HOME": FOLDER,
        "USER": "sandbox",  # there is no /etc/passwd, and libraries ask for a name as they are imported
        "LANG": "C.UTF-8",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # so that a set has the same order in every run
        "PYTHONDONTWRITEBYTECODE": "1",
        **dict.fromkeys(_ONE_THREAD, "1"),
        **({"LD_LIBRARY_PATH": ":".join(folders)} if (folders := _library_folders()) else {}),
    }


def arguments(program: str, disk_bytes: int, readable: Sequence[str]) -> list[str]:
    """Bubblewrap's command line, without the arguments that name descriptors and without the command to run."""
    listed = [f"--unshare-{each}" for each in ("user", "pid", "net", "ipc", "uts", "cgroup-try")]
    listed += ["--as-pid-1", "--new-session", "--hostname", "sandbox", "--cap-drop", "ALL"]
    listed += ["--proc", "/proc", "--dev", "/dev"]
    for folder in WRITABLE:
        listed += [*(["--size", str(disk_bytes)] if _has_size_option(program) else []), "--tmpfs", folder]
    listed += _installed_software()
    for path in readable:
        listed += _read_only(path)
    return [program, *listed, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", FOLDER]


def _read_only(path: str) -> list[str]:
    """The arguments that bind a path read-only. Its parents are made first, since a bind makes them private."""
    return ["--dir", os.path.dirname(path), "--ro-bind", path, path]


@cache
def _has_size_option(program: str) -> bool:
    """Whether bubblewrap has `--size`, from version 0.7. Without it, only the supervisor limits the files."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True, stdin=subprocess.DEVNULL).stdout


@cache
def _installed_software() -> list[str]:
    """The arguments that show the system's programs and libraries, and this Python with its packages, read-only."""
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, sys.base_exec_prefix, *_interpreter_prefixes()}
    paths = {os.path.join(prefix, name) for prefix in prefixes for name in _PREFIX_ENTRIES}
    listed: list[str] = []
    shown: list[Path] = []
    for path in sorted(map(Path, {*paths, *_SYSTEM_PATHS, *package_folders(), *_library_folders()})):
        if path.exists() and not any(path.is_relative_to(other) for other in shown):
            shown.append(path)
            is_alias = path.parent == Path("/") and path.is_symlink()  # as /bin is of /usr/bin
            listed += ["--symlink", os.readlink(path), str(path)] if is_alias else _read_only(str(path))
    return listed


def _interpreter_prefixes() -> Iterator[str]:
    """The prefix of each link on the way from a virtual environment's `python` to the program itself."""
    path = sys.executable
    yield str(Path(path).resolve().parent.parent)
    while os.path.islink(path):
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        yield str(Path(path).parent.parent)


def _library_folders() -> list[str]:
    """The library folders in LD_LIBRARY_PATH, which a Python from a cluster's module system needs."""
    folders = [Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    return [str(folder) for folder in folders if folder.is_absolute() and folder.name in ("lib", "lib64")]
