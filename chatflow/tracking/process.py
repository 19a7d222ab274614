"""Starts and ends the process of a tracker's client. Unlike a thread, it can be killed when the client hangs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from chatflow.tracking import tracker_clients

_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def start_client(*arguments: str, stderr: int | None = None) -> "subprocess.Popen[bytes]":
    """Starts `tracker_clients.py` in a session of its own, so that it outlives Ctrl-C and sends the last rows."""
    return subprocess.Popen(
        [sys.executable, "-P", tracker_clients.__file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=_NO_TELEMETRY | dict(os.environ),
        start_new_session=True,
    )


def end_client(process: "subprocess.Popen[bytes]") -> None:
    """Kills a client that still runs, with the processes that it started."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
