"""Runs the first steps of a config in this process, and writes its peak memory and its failed self-checks.

It is `python -m scripts.gpu_trial.timed_run CONFIG STEPS FILE`. The run is stopped by a signal once it has recorded
that many steps, because a run that ends exports its model, which for 8B weights is 32 GB.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import chatflow
from scripts.gpu_trial.device import peak_memory
from scripts.gpu_trial.run_records import busy_seconds
from scripts.gpu_trial.trial import write_json


def main(config: str, steps: str, file: str) -> None:
    settings, stopped = json.loads(Path(config).read_text()), threading.Event()

    def stop_when_done() -> None:
        while not busy_seconds(Path(settings["output_dir"]), "actor.train", int(steps)):
            time.sleep(0.2)
        stopped.set()
        os.kill(os.getpid(), signal.SIGTERM)

    def note_fallback(record: logging.LogRecord) -> bool:
        if record.module == "self_check":
            fallbacks.append(record.getMessage())
        return True

    fallbacks: list[str] = []
    logging.getLogger("chatflow").addFilter(note_fallback)
    threading.Thread(target=stop_when_done, daemon=True).start()
    try:
        chatflow.run(config, local=True)
    except chatflow.RunFailed:
        if not stopped.is_set():
            raise
    write_json(Path(file), {"memory": peak_memory(settings["device"]), "fallbacks": fallbacks})


if __name__ == "__main__":
    main(*sys.argv[1:])
