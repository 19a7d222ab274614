"""The program that drives one tracker's client. It imports nothing of chatflow.

Its input is JSON Lines: the run, then rows of metrics, and `{}` if the run ended well.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any


class TensorBoard:
    """A client that writes TensorBoard's event files."""

    def __init__(self, run: dict[str, Any]) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(os.path.join(run["folder"], "tensorboard"))
        self._last_step = float("inf")

    def log(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        if step <= self._last_step:  # tells TensorBoard to hide what it has from this step on
            self._writer.add_event(Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START}))
        self._last_step = step
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A client for Weights & Biases, which continues the same run after a resume."""

    def __init__(self, run: dict[str, Any]) -> None:
        import wandb

        named = {key: run[key] for key in ("id", "project", "name", "config")}
        self._run = wandb.init(**named, dir=run["folder"], resume="allow", allow_val_change=True)
        # wandb's own step only rises, so it would drop the rows that follow a roll-back.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class MLflow:
    """A client for MLflow, which continues the same run after a resume."""

    def __init__(self, run: dict[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        known = client.get_experiment_by_name(run["project"])
        experiment = known.experiment_id if known else client.create_experiment(run["project"])
        if earlier := client.search_runs([experiment], f"tags.chatflow_id = '{run['id']}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            return  # parameters cannot change, so they stay those of the first job
        self._id = client.create_run(experiment, tags={"chatflow_id": run["id"]}, run_name=run["name"]).info.run_id
        client.log_batch(self._id, params=[Param(self._key(key), text) for key, text in _leaves(run["config"], "")])

    def log(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        self._client.log_batch(self._id, [Metric(self._key(name), value, now, step) for name, value in values.items()])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "FAILED")

    @staticmethod
    def _key(name: str) -> str:
        return re.sub(r"[^\w./ -]", "_", name)


def _leaves(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _read_ahead(lines: Iterator[str], rows: SimpleQueue[Any], flush_seconds: float) -> None:
    """Queues the input's rows. After its end, kills a client that hangs, since the driver may be dead and cannot."""
    for line in lines:
        rows.put(json.loads(line) if line.endswith("\n") else None)
    rows.put(None)
    time.sleep(flush_seconds + 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # with the processes that the client started


def main(name: str) -> None:
    lines = os.fdopen(0)  # not sys.stdin, which Python cannot close at its exit while a thread reads it
    run, warned = json.loads(next(lines)), False
    rows: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read_ahead, args=(lines, rows, run["flush_seconds"]), daemon=True).start()
    try:
        client: Any = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}[name](run)
        while row := rows.get():
            try:
                client.log(row.pop("step"), {key: value for key, value in row.items() if value is not None})
            except Exception as error:  # a server that is down may come back
                if not warned:
                    print(f"warning: {name} lost a step, and training goes on: {error!r}", file=sys.stderr)
                warned = True
        client.close(finished=row is not None)
    except Exception as error:
        sys.exit(f"warning: {name} failed, and training goes on without it: {error!r}")


if __name__ == "__main__":
    main(sys.argv[1])
