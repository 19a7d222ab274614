"""Keeps a process, and leaves nothing of it behind. As a program, it runs a command in that way:

    python keeper.py OWNER_PID PROGRAM [ARGUMENT...]

A keeper forks the process and then only watches. When that process ends, when the owner dies, or on SIGTERM, it kills
all its descendants. As a subreaper it also finds those that have started a session of their own or lost their parent.

There are two keepers, one inside the other, because a Ray worker that exits kills its own children with SIGKILL. The
inner one is no child of the owner, so it lives to clean up. This file imports little, since keepers stay in memory.
It needs Linux.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

KILLED_BY = 128
"""A keeper exits with its process's status, or with this plus the number of the signal that killed the process."""
_CANNOT_START = 127  # as in a shell
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # options of prctl(2)
_AWAITED = {signal.SIGCHLD, signal.SIGTERM}
_POLL_SECONDS = 1.0  # between looks at whether the parent lives, in case no signal says that it has died


def fork_under_keepers(owner: int, *descriptors: int) -> None:
    """Returns in a new process only, which has two keepers above it. The keepers close `descriptors`."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, there would be no status to wait for
    signal.pthread_sigmask(signal.SIG_SETMASK, _AWAITED)
    outer = os.getpid()
    _fork_and_keep(owner, descriptors)
    _fork_and_keep(outer, descriptors)
    os.setpgid(0, 0)  # a process that signals its own group must not reach the keepers
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def killing_signal(status: int) -> signal.Signals | None:
    """The signal that killed a keeper or its process, by the keeper's exit status."""
    with suppress(ValueError):
        return signal.Signals(-status if status < 0 else status - KILLED_BY)
    return None


def _fork_and_keep(parent: int, descriptors: tuple[int, ...]) -> None:
    """Returns in a new child only. This process stays to keep it."""
    # The parent's death only wakes the keeper, since the signal also comes when one thread of the parent ends.
    for option, value in ((_SET_CHILD_SUBREAPER, 1), (_SET_PARENT_DEATH_SIGNAL, signal.SIGCHLD)):
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
    if (child := os.fork()) == 0:
        return
    for descriptor in descriptors:
        os.close(descriptor)
    status = _wait_for(child, parent)
    _kill_descendants()
    os._exit(status if status >= 0 else KILLED_BY - status)


def _wait_for(child: int, parent: int) -> int:
    """The child's exit code, which is that of SIGKILL if the child has to go."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(_AWAITED, _POLL_SECONDS)
        if received and received.si_signo == signal.SIGTERM:
            break
        if child in (ended := _reap()):
            return ended[child]
    return -signal.SIGKILL


def _reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by pid."""
    ended = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def _kill_descendants() -> None:
    """Kills its children until none is left that it may kill. The children of each become its own."""
    while True:
        killed = False
        for child in _children():
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
                killed = True
        if not (_reap() or killed):
            return
        time.sleep(0.001)


def _children() -> Iterator[int]:
    me = os.getpid()
    with suppress(FileNotFoundError), open(f"/proc/self/task/{me}/children") as listed:  # not in every kernel
        yield from map(int, listed.read().split())
        return
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == me:
                yield int(pid)


def _run(owner: int, command: list[str]) -> None:
    fork_under_keepers(owner)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):  # an ignored signal would stay ignored
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(_CANNOT_START)


if __name__ == "__main__":
    _run(int(sys.argv[1]), sys.argv[2:])
