"""The first process inside a sandbox. It forks the model's code, keeps it within its limits, and reports its end.

As process 1 of its namespace it cannot be signalled from inside, and when it exits the kernel kills all the others.
`launch` sends it compiled, so it imports nothing of chatflow, and little else, since every start pays for that.

Resource limits bind each process alone. So the sums over all processes are measured here, many times a second.
"""

import _ast
import ctypes
import os
import resource
import site
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    Job = dict[str, Any]
else:
    import _signal as signal  # without the enums, whose import takes longer than all the rest

FOLDER = "/sandbox"
WRITABLE = (FOLDER, "/tmp", "/dev/shm")
NOBODY = 65534
MOST_FILES = 10_000
STARTED = b"started\n"
_OPEN_FILES = 1024
_POLL_SECONDS = 0.02
_SET_DUMPABLE = 4  # an option of prctl(2)
_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
# Places in /proc/PID/stat, counted from the field after the process's name.
_STATE, _OWN_TIME, _CHILDREN_TIME, _THREADS, _RESIDENT = 0, slice(11, 13), slice(13, 15), 17, 21


def main(job: "Job", report: int) -> None:
    """Runs the job in a child, and reports its end on the socket `report` to the process that started the sandbox."""
    os.closerange(3, report)
    os.closerange(report + 1, job["last_descriptor"] + 1)
    _prepare(job)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGCHLD})
    if child := os.fork():
        os.write(report, " ".join(map(str, _watch(child, job, report))).encode())
        os._exit(0)
    _restrict(job)
    os.write(report, STARTED)
    os.close(report)
    if job["command"]:
        _run_command(job["command"])
    _run_python(job)


def _prepare(job: "Job") -> None:
    if job["as_nobody"]:
        for folder in WRITABLE:
            os.chmod(folder, 0o1777)
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)
    _set_dumpable(False)  # so that the code can open neither this process's memory nor its socket
    os.listdir(os.path.dirname(os.__file__))  # fails if this user could not import the standard library
    os.umask(0o022)
    for name, content in job["files"].items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(content)


def _set_dumpable(value: bool) -> None:
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _restrict(job: "Job") -> None:
    _set_dumpable(True)  # so that its memory can be measured
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the machine runs out of memory, this goes before any worker
    limits = {
        resource.RLIMIT_DATA: job["memory_bytes"],
        resource.RLIMIT_FSIZE: job["disk_bytes"],
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    if job["counts_own_processes"]:
        limits[resource.RLIMIT_NPROC] = job["processes"] + 1  # with the supervisor
    for kind, value in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)


def _run_command(command: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def _run_python(job: "Job") -> None:
    """Runs main.py in this interpreter, which saves the start of a second one."""
    path = f"{FOLDER}/main.py"
    sys.argv[:], sys.path[:] = [path], [FOLDER, *sys.path, *job["packages"]]
    site.setquit()
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = path
    try:
        tree = compile(job["files"]["main.py"], path, "exec", _ast.PyCF_ONLY_AST)
        assert isinstance(tree, _ast.Module)
        last = None
        if job["interactive"]:
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            if tree.body and isinstance(tree.body[-1], _ast.Expr):
                last = compile(_ast.Interactive([tree.body.pop()]), path, "single")
        exec(compile(tree, path, "exec"), vars(module))
        if last:
            exec(last, vars(module))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _watch(child: int, job: "Job", report: int) -> tuple[int, str, float]:
    """The child's exit code, the limit that ended it or "-", and the seconds that it used.

    The seconds are the processor time of all processes, plus the time in which all of them slept. A wait for a
    processor or a disk does not count, so a loaded machine causes no timeout.
    """
    os.set_blocking(report, False)
    asleep, before = 0.0, time.monotonic()
    while True:
        signal.sigtimedwait({signal.SIGCHLD}, _POLL_SECONDS)
        status = _reap(child)
        stats = {pid: stat for pid in os.listdir("/proc") if pid.isdigit() and pid != "1" and (stat := _stat(pid))}
        now = time.monotonic()
        if status is None and not any(_is_busy(pid, stat) for pid, stat in stats.items()):
            asleep += now - before
        before, reaped = now, os.times()
        ticks = sum(int(each) for stat in stats.values() for each in (*stat[_OWN_TIME], *stat[_CHILDREN_TIME]))
        seconds = asleep + ticks / _TICKS + reaped.children_user + reaped.children_system
        if status is not None:
            return status, "-", seconds
        if limit := "time" if seconds > job["timeout"] else _exceeded(stats, job):
            return -signal.SIGKILL, limit, seconds
        try:
            os.read(report, 1)
            os._exit(1)  # the other end is closed, so nobody waits for this sandbox
        except BlockingIOError:
            pass


def _reap(child: int) -> int | None:
    """Collects the processes that have ended, and returns the exit code of `child` if it is one."""
    for _ in range(100):  # orphans may end as fast as they are collected
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in (0, child):
            return os.waitstatus_to_exitcode(status) if pid else None
    return None


def _read(path: str) -> bytes:
    """The content of a file under /proc, which is empty if its process has gone."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(process: str) -> list[bytes]:
    return _read(f"{process}/stat").rpartition(b")")[2].split()


def _is_busy(pid: str, stat: list[bytes]) -> bool:
    """Whether one of its threads runs, or waits for a processor or a disk."""
    try:
        threads = [_stat(f"{pid}/task/{each}") for each in os.listdir(f"/proc/{pid}/task") if each != pid]
    except OSError:
        threads = []
    return any(each and each[_STATE] in (b"R", b"D") for each in (stat, *threads))


def _exceeded(stats: dict[str, list[bytes]], job: "Job") -> str | None:
    if sum(int(stat[_THREADS]) for stat in stats.values()) > job["processes"]:
        return "processes"
    resident = {pid: int(stat[_RESIDENT]) * _PAGE for pid, stat in stats.items()}
    # The first sum is quick, but counts libraries, and counts the pages that forks share in each of them.
    if all(sum(sizes) > job["memory_bytes"] for sizes in (resident.values(), map(_own_memory, resident))):
        return "memory"
    disks = [os.statvfs(folder) for folder in WRITABLE]
    stored = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
    if stored > job["disk_bytes"] or sum(disk.f_files - disk.f_ffree for disk in disks) > MOST_FILES:
        return "files"
    return None


def _own_memory(pid: str) -> int:
    """A process's share of the pages that no file on a disk backs, in bytes."""
    for file, names in (("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")), ("status", (b"RssAnon:", b"RssShmem:"))):
        if sizes := [int(line.split()[1]) for line in _read(f"{pid}/{file}").splitlines() if line.startswith(names)]:
            return 1024 * sum(sizes)
    return 0
