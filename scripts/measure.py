"""Runs a trainer or a function in a process of its own, and measures its times and memory."""

import json
import multiprocessing
import re
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from chatflow.storage.jsonl import decode_rows


@dataclass
class Result:
    """Figures of the steps after the first, which warms up."""

    seconds: float  # a step
    tokens: float  # completion tokens a step
    phases: dict[str, float]  # seconds a step
    startup: float  # from the launch to the beginning of the first step
    memory: int  # peak PSS over all processes
    worker_memory: int = 0  # peak PSS of the largest process
    idle: float = 0.0  # the share of the time in which no worker computes

    @property
    def speed(self):
        return self.tokens / self.seconds


def write_json_lines(path, rows):
    """Writes one row at a time, since a benchmark's input may be gigabytes."""
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib():
    """This process's peak resident memory. `getrusage` would count that of its parent at the fork too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def launch(command, log):
    """The time of the launch, and the peak PSS of all its processes together and of the largest."""
    launched, total, largest = time.time(), 0, 0
    with open(log, "w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [each.memory_full_info().pss for each in (root, *root.children(recursive=True))]
                total, largest = max(total, sum(sizes)), max(largest, *sizes)
            time.sleep(2)  # reading PSS walks the page tables, which costs the measured run
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{Path(log).read_text()[-4000:]}")
    return launched, total, largest


def run_chatflow(config, folder):
    """On an embedded Ray, through the command line."""
    run = folder / "run"
    (folder / "config.yaml").write_text(json.dumps(config | {"output_dir": str(run), "checkpoint": {"every": None}}))
    command = [sys.executable, "-m", "chatflow", "run", folder / "config.yaml"]
    launched, memory, worker_memory = launch(command, folder / "log")

    tasks = [task for task in decode_rows((run / "tasks.jsonl").read_bytes()) if not task["name"].startswith("export")]
    rows = decode_rows((run / "metrics.jsonl").read_bytes())[1:]
    timed = [task for task in tasks if task["step"] > 1]
    begin = max(task["end"] for task in tasks if task["step"] == 1)
    seconds = max(task["end"] for task in timed) - begin
    phases, computing, covered = defaultdict(float), 0.0, begin
    for task in sorted(timed, key=lambda task: task["end"] - task["busy"]):
        phases[task["name"]] += task["busy"] / len(rows)
        computing += max(0.0, task["end"] - max(covered, task["end"] - task["busy"]))
        covered = max(covered, task["end"])
    return Result(
        seconds / len(rows),
        sum(row["completion_tokens"] or 0 for row in rows) / len(rows),
        dict(phases),
        min(task["start"] for task in tasks) - launched,
        memory,
        worker_memory,
        1 - computing / seconds,
    )
