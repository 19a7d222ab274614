"""The program that starts a process of a reward function's pool, and leaves nothing of it behind.

    python keeper.py OWNER_PID DESCRIPTOR IMPORT_PATH

It forks the pool's process and then only watches. When that process ends, when the owner dies, or on SIGTERM, it kills
all its descendants. As a subreaper it also finds those that have started a session of their own or lost their parent.

There are two keepers, one inside the other, because a Ray worker that exits kills its own children with SIGKILL. The
inner one is no child of the owner, so it lives to clean up. This file imports little, since keepers stay in memory.
It needs Linux.
"""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress

KILLED_BY = 128
"""A keeper exits with its process's status, or with this plus the number of the signal that killed the process."""
_SET_CHILD_SUBREAPER = 36  # an option of prctl(2)
_AWAITED = {signal.SIGCHLD, signal.SIGTERM}
_POLL_SECONDS = 0.1  # between looks at whether the parent lives


def _fork_and_keep(parent: int, descriptor: int) -> None:
    """Returns in a new child only. This process stays to keep it."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if (child := os.fork()) == 0:
        return
    os.close(descriptor)  # so that the owner sees the connection end with the pool's process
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
    """Goes on until none is left that it may kill, since one may fork in the meantime."""
    import psutil

    killed = True
    while killed:
        killed = False
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
                killed |= process.status() != psutil.STATUS_ZOMBIE
        time.sleep(0.002)
        killed |= bool(_reap())


def main(owner: int, descriptor: int, import_path: list[str]) -> None:
    sys.path[:] = import_path
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, there would be no status to wait for
    signal.pthread_sigmask(signal.SIG_SETMASK, _AWAITED)
    outer = os.getpid()
    _fork_and_keep(owner, descriptor)
    _fork_and_keep(outer, descriptor)
    os.setpgid(0, 0)  # a function that signals its own group must not reach the keepers
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    from chatflow.rewards.pool_process import serve

    serve(descriptor)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
