"""Runs a stage in a process of its own, shows its output, and ends it at its time limit."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from scripts.gpu_trial.stages import Stage
from scripts.gpu_trial.trial import RESULT, ROOT

_KEPT_LINES = 400  # of a failed stage's output
_STACK_SECONDS = 2  # for an aborted process to print its stack
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",  # a crash, or the SIGABRT at the time limit, prints where each thread was
}
_SMALL = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # tiny models gain nothing from threads


@dataclass(frozen=True)
class Outcome:
    """What became of a stage."""

    status: str
    seconds: float
    summary: str
    figures: dict[str, Any]
    output: list[str]


def run_stage(stage: Stage, work: Path, small: bool, limit_seconds: float) -> Outcome:
    folder, began = Path(tempfile.mkdtemp(prefix=f"{stage.name}-", dir=work)), time.monotonic()
    arguments = [stage.function, str(folder), "small" if small else "full"]
    command = [sys.executable, "-m", "scripts.gpu_trial.stage_process", *arguments]
    code, lines = _supervise(command, _environment(small), limit_seconds)
    result = json.loads((folder / RESULT).read_text()) if (folder / RESULT).exists() else {}
    if code != 0 or "status" not in result:
        ending = f"ran past its limit of {limit_seconds:g} s" if code is None else describe_exit(code)
        before = f", after it had {result['status']}: {result['summary']}" if "status" in result else ""
        result |= {"status": "failed", "summary": f"its process {ending}{before}"}
    output = lines[-_KEPT_LINES:] if result["status"] == "failed" else []
    seconds = round(time.monotonic() - began, 1)
    return Outcome(result["status"], seconds, result["summary"], result.get("figures", {}), output)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which most often means that the host ran out of memory"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def _environment(small: bool) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **_ENVIRONMENT, "PYTHONPATH": path} | (_SMALL if small else {})


def _supervise(command: list[str], env: dict[str, str], limit_seconds: float) -> tuple[int | None, list[str]]:
    """Returns the exit status, which is None past the limit, and the lines that were printed.

    The command leads a new process group, so that whatever it started ends with it and frees the GPU.
    """
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, cwd=ROOT, env=env, text=True, errors="replace", process_group=0, **streams)
    lines: list[str] = []
    reader = threading.Thread(target=_show, args=(process.stdout, lines), daemon=True)
    reader.start()
    code = None
    try:
        code = process.wait(limit_seconds)
    except subprocess.TimeoutExpired:
        _abort_in_turn(process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the GPU's driver cannot be ended
            process.wait(20)
    reader.join(5)
    return code, lines


def _abort_in_turn(pid: int) -> None:
    """Has a process and each of its descendants print its stack and end. All at once, they would mix their lines."""
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        deadline = time.monotonic() + _STACK_SECONDS
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGABRT)
            # `process.wait` would not see the end of an orphan that nothing reaps, as in a container without an init.
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def _show(stream: Iterable[str], lines: list[str]) -> None:
    for line in stream:
        lines.append(line.rstrip())
        print(f"    {lines[-1]}", flush=True)
