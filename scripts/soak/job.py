"""Runs `chatflow run` on a cluster, again and again if need be, and measures it step by step."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

import psutil

PATIENCE_SECONDS = 300
_STEP = re.compile(r"step (\d+)/")
_STEPS_A_READING = 20
_SETTLING_STEPS = 50  # after a mishap or a start, whose repeated steps and fresh processes would flatter the figures


class Job:
    """One run folder and the commands that work on it. `readings[FIGURE]` is a list of (step, value)."""

    def __init__(self, nodes, config, path, relay=None):
        self.nodes, self.config, self.relay = nodes, config, relay
        self.file, self.log = path.with_suffix(".yaml"), path.with_suffix(".log")
        self.file.write_text(json.dumps(config))
        self.readings = defaultdict(list)
        self.step = self.disturbed_in = 0
        self.first_step_seconds = None
        self._paused_at = self._paused_seconds = 0.0

    def start(self, *overrides):
        env = os.environ | {"RAY_ADDRESS": self.nodes.cluster.address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        command = [sys.executable, "-m", "chatflow", "run", self.file, *overrides]
        self.driver = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._reader = threading.Thread(target=self._read, args=(time.monotonic(),), daemon=True)
        self._reader.start()

    def wait_for(self, step):
        """Until the run has ended `step`, or has ended altogether if that is None. Returns its exit status."""
        seen, since = self.step, time.monotonic()
        while (step is None or self.step < step) and self._reader.is_alive():
            if self.step != seen:
                seen, since = self.step, time.monotonic()
            self.expect(time.monotonic() - since < PATIENCE_SECONDS, f"no step for {PATIENCE_SECONDS} s")
            self._reader.join(0.02)
        self.expect(step is None or self.step >= step, f"it ended before step {step}")
        return self.driver.wait() if step is None else None

    def pause(self):
        """Freezes the driver, and the clock of its readings."""
        self._paused_at = time.monotonic()
        self.driver.send_signal(signal.SIGSTOP)

    def go_on(self):
        self._paused_seconds += time.monotonic() - self._paused_at
        self.driver.send_signal(signal.SIGCONT)

    def expect(self, holds, problem):
        if not holds:
            sys.exit(f"{self.log.read_text()[-6000:]}\n{self.file.stem}, in step {self.step}: {problem}")

    def workers(self, group):
        return [psutil.Process(pid) for pid, _ in self.nodes.workers(group, self.driver.pid)]

    def _read(self, launched):
        marks, self.first_step_seconds = [], None  # the step, the time and the bytes written at each reading
        with self.log.open("a", buffering=1) as log:
            for line in self.driver.stdout:
                log.write(line)
                if not (found := _STEP.match(line)):
                    continue
                self.step = step = int(found[1])
                self.first_step_seconds = self.first_step_seconds or time.monotonic() - launched
                if step % _STEPS_A_READING == 0:
                    marks = [*marks[-1:], (step, time.monotonic() - self._paused_seconds, self._written())]
                    if step > self.disturbed_in + _SETTLING_STEPS and marks[0][0] == step - _STEPS_A_READING:
                        with suppress(psutil.Error):
                            self._measure(step, *marks)

    def _written(self):
        """Bytes sent to the object store, requests and all, and those in the tracker's files."""
        folder = self.config.get("tracking", {}).get("folder")
        tracked = sum(os.path.getsize(f"{root}/{name}") for root, _, names in os.walk(folder or "") for name in names)
        return tracked + (self.relay.sent if self.relay else 0)

    def _measure(self, step, before, now):
        figures = {"ms a step": 1000 * (now[1] - before[1]) / _STEPS_A_READING, "ms of a fixed loop": _fixed_loop()}
        if self.relay:
            figures["bytes written a step"] = (now[2] - before[2]) / _STEPS_A_READING
        driver = psutil.Process(self.driver.pid)
        groups = {"driver": [driver, *driver.children(recursive=True)]}
        groups |= {name: self.workers(name) for name in (*self.config["models"], "ops-0")}
        for name, processes in groups.items():
            if processes:
                figures[f"{name} MiB"] = sum(each.memory_info().rss for each in processes) / 2**20
        everyone = [each for processes in groups.values() for each in processes]
        figures["threads"] = sum(each.num_threads() for each in everyone)
        figures["open files"] = sum(each.num_fds() for each in everyone)
        for name, value in figures.items():
            self.readings[name].append((step, value))


def _fixed_loop():
    """The processor time of constant work, which shows how the machine's own speed drifts."""
    began = time.thread_time()
    sum(number * number for number in range(50_000))
    return 1000 * (time.thread_time() - began)
