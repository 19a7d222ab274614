"""The program that drives one tracker's client. It imports nothing of chatflow.

    python tracker_clients.py TRACKER            sends a run's metrics
    python tracker_clients.py TRACKER PROJECT    only tries the tracker's setup, and prints a verdict and a problem

The input of the first is JSON Lines: the run, then rows of metrics, and `{}` if the run ended well. Each line that it
prints is a warning.
"""

import json
import math
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Literal, Protocol, TypedDict
from urllib.parse import unquote, urlsplit

RETRY_SECONDS = 60.0  # between two attempts to start a client
_REQUEST_SECONDS = 5  # of a probe
_MOST_WAITING_ROWS = 10_000
_SECONDS_AFTER_SIGTERM = 1.0  # for the rows that are still to be sent. Ray kills a job's processes after 3 s

Verdict = Literal["fine", "wrong", "silent"]
"""What a probe finds: the tracker works, it is wrongly set up, or its server does not answer."""


class Run(TypedDict):
    """The description of a run, which is the first line of a client's input."""

    id: str  # the same after a resume
    project: str
    name: str
    folder: str  # for the client's files. It is empty for a run in an object store without `tracking.folder`
    config: dict[str, Any]  # without secrets
    flush_seconds: float


class Client(Protocol):
    """The connection to one tracker. Any of its methods may raise, and training then goes on."""

    def __init__(self, run: Run) -> None:
        """Begins the tracker's run, or continues the one that has this id."""

    def log(self, step: int, values: dict[str, float | None]) -> None:
        """Sends a row of metrics. After a roll-back or a resume, a step may come again."""

    def close(self, finished: bool) -> None:
        """Ends the tracker's run, as a failed one unless it has `finished`."""


class WronglySetUp(Exception):
    """A tracker will not work until its settings change. The message says what to do."""


class TensorBoard:
    """A client that writes TensorBoard's event files."""

    def __init__(self, run: Run) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(os.path.join(run["folder"], "tensorboard"))
        self._last_step = float("inf")

    def log(self, step: int, values: dict[str, float | None]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        if step <= self._last_step:  # tells TensorBoard to hide what it has from this step on
            self._writer.add_event(Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START}))
        self._last_step = step
        scalars = [{"tag": name, "simple_value": value} for name, value in _present(values).items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A client for Weights & Biases, which continues the same run after a resume."""

    def __init__(self, run: Run) -> None:
        import wandb

        self._run = wandb.init(
            id=run["id"],
            project=run["project"],
            name=run["name"],
            config=run["config"],
            dir=run["folder"] or None,
            resume="allow",
            allow_val_change=True,
        )
        # wandb's own step only rises, so it would drop the rows that follow a roll-back.
        self._run.define_metric("*", step_metric="step")

    @staticmethod
    def probe(project: str) -> None:
        import wandb

        settings = wandb.setup().settings
        if settings.mode in ("offline", "dryrun", "disabled"):
            return
        if not wandb.login(prompt=False, verify=False):
            raise WronglySetUp("it has no key; run `wandb login`, set WANDB_API_KEY or WANDB_MODE=offline")
        if key := wandb.setup().settings.api_key:
            _try_wandb_key(settings.base_url, key)

    def log(self, step: int, values: dict[str, float | None]) -> None:
        self._run.log({"step": step, **_present(values)})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class MLflow:
    """A client for MLflow, which continues the same run after a resume."""

    def __init__(self, run: Run) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        known = client.get_experiment_by_name(run["project"])
        experiment = known.experiment_id if known else client.create_experiment(run["project"])
        # A server does not say how it stores runs. But a file store's experiment ids are random, with 18 digits.
        in_files = _file_store_root() is not None or bool(re.fullmatch(r"\d{18}", experiment))
        if earlier := client.search_runs([experiment], f"tags.chatflow_id = '{run['id']}'"):
            self._id, self._keys = earlier[0].info.run_id, MLflowKeys(in_files, earlier[0].data.metrics)
            client.update_run(self._id, status="RUNNING")
            return  # parameters cannot change, so they stay those of the first job
        self._id = client.create_run(experiment, tags={"chatflow_id": run["id"]}, run_name=run["name"]).info.run_id
        self._keys = MLflowKeys(in_files)
        params = dict(_leaves(run["config"], ""))
        keys = MLflowKeys(in_files).of(params)
        client.log_batch(self._id, params=[Param(keys[name], text) for name, text in params.items()])

    @staticmethod
    def probe(project: str) -> None:
        address = urlsplit(os.environ["MLFLOW_TRACKING_URI"])
        if address.scheme in ("http", "https") and not (address.hostname and address.port != 0):
            raise WronglySetUp("MLFLOW_TRACKING_URI names no server; write http://HOST:PORT")
        if not address.scheme and re.match(r"[\d.]+:\d+", address.path):  # MLflow would take it for a folder
            raise WronglySetUp("MLFLOW_TRACKING_URI has no scheme; write http://HOST:PORT")
        os.environ.update(MLFLOW_HTTP_REQUEST_TIMEOUT=str(_REQUEST_SECONDS), MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
        from mlflow import MlflowClient

        if (root := _file_store_root()) is not None:
            place = root
            while not os.path.lexists(place):
                place = os.path.dirname(place)
            try:
                scratch = tempfile.TemporaryDirectory(dir=place)
            except OSError as error:
                raise WronglySetUp(f"it cannot write to {root}: {error.strerror}; change MLFLOW_TRACKING_URI") from None
            with scratch:
                if place != root:  # opening the store would create it
                    MlflowClient(os.path.join(scratch.name, "store"))
                    return
        known = MlflowClient().get_experiment_by_name(project)
        if known and known.lifecycle_stage != "active":
            raise WronglySetUp(f'its experiment "{project}" was deleted; restore it, set another tracking.project')

    def log(self, step: int, values: dict[str, float | None]) -> None:
        from mlflow.entities import Metric

        now, keys = round(time.time() * 1000), self._keys.of(values)
        metrics = [Metric(keys[name], value, now, step) for name, value in _present(values).items()]
        self._client.log_batch(self._id, metrics)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "FAILED")


class MLflowKeys:
    """A map from the names of metrics or parameters to distinct keys that MLflow accepts.

    A file store makes each key a path, so that `reward` and `reward/score` cannot both exist. There, the slash after
    a key becomes a dot, and a name that is already a folder gets a `_`.
    """

    def __init__(self, in_files: bool, stored: Iterable[str] = ()) -> None:
        self._in_files, self._taken = in_files, set(stored)
        self._keys: dict[str, str] = {}

    def of(self, names: Iterable[str]) -> dict[str, str]:
        for name in sorted((name for name in names if name not in self._keys), key=lambda name: name.count("/")):
            self._keys[name] = key = self._choose(name)
            self._taken.add(key)
        return self._keys

    def _choose(self, name: str) -> str:
        key = ""
        for part in re.sub(r"[^\w./ -]", "_", name)[:250].split("/"):
            separator = "." if self._in_files and key in self._taken else "/"
            key += (separator if key else "") + (part if part.strip(".") else "_")
        key, given, count = re.sub(r"^\.\.", "__", key)[:250], set(self._keys.values()), 0
        while key in given or (self._in_files and any(other.startswith(f"{key}/") for other in self._taken)):
            count += 1
            key = f"{key}_" if len(key) < 250 else f"{key[:240]}_{count}"
        return key


CLIENTS: dict[str, type[Client]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
# For each tracker with a server, a function of the project's name that raises if no run could be sent.
_PROBES: dict[str, Callable[[str], None]] = {"wandb": WeightsAndBiases.probe, "mlflow": MLflow.probe}


def _present(values: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}


def _file_store_root() -> str | None:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    parts = urlsplit(uri)
    if parts.scheme == "file":
        return os.path.abspath(unquote(parts.path))
    return os.path.abspath(uri) if uri and not parts.scheme and uri != "databricks" else None


def _try_wandb_key(server: str, key: str) -> None:
    """wandb's own check tries again for minutes, and raises the same error for a wrong key and for no answer."""
    import base64
    import ssl
    from urllib.error import HTTPError, URLError
    from urllib.request import Request, urlopen

    request = Request(f"{server}/graphql", b'{"query": "{viewer {id}}"}', {"Content-Type": "application/json"})
    request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(f"api:{key}".encode()).decode())
    try:
        urlopen(request, timeout=_REQUEST_SECONDS).close()
    except HTTPError as error:
        if error.code == 401:
            raise WronglySetUp(f"{server} does not accept its key; set WANDB_API_KEY, run `wandb login`") from None
        if error.code >= 500:
            raise ConnectionError(f"{server} answered {error.code}") from None
    except URLError as error:
        if not isinstance(error.reason, ssl.SSLError):  # wandb has settings of its own for certificates
            raise ConnectionError(f"{server}: {error.reason}") from None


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


class _Sender:
    """A client that is started again until it works, with the rows that wait for that."""

    def __init__(self, name: str, run: Run, warn: Callable[[str], None]) -> None:
        self._name, self._run, self._warn = name, run, warn
        self._client: Client | None = None
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING_ROWS)
        self._next_attempt, self._warned = 0.0, set[str]()
        self.deadline = math.inf  # after which no more rows are sent
        self.send()

    def send(self, *rows: dict[str, Any]) -> None:
        self._waiting.extend(rows)
        if self._client is None and time.monotonic() >= self._next_attempt:
            try:
                self._client = CLIENTS[self._name](self._run)
            except Exception as error:
                self._next_attempt = time.monotonic() + RETRY_SECONDS
                self._warn_once("failed, and training goes on without it until it can start", error)
        while self._client and self._waiting and time.monotonic() < self.deadline:
            row = self._waiting.popleft()
            try:
                self._client.log(row.pop("step"), row)
            except Exception as error:  # a server that is down may come back
                self._warn_once("lost a step, and training goes on", error)

    def close(self, finished: bool) -> bool:
        """Returns whether every row was handed to a client."""
        self._next_attempt = 0.0
        self.send()
        try:
            if self._client:
                self._client.close(finished)
        except Exception as error:
            self._warn_once("could not end its run", error)
        return self._client is not None and not self._waiting

    def _warn_once(self, what: str, error: Exception) -> None:
        if what not in self._warned:
            self._warned.add(what)
            self._warn(f"{self._name} {what}: {error!r}")


def send_run(name: str, warn: Callable[[str], None]) -> bool:
    """Returns whether the tracker got every row. SIGTERM ends the tracker's run as a failed one."""
    rows: SimpleQueue[Any] = SimpleQueue()
    sender, terminated = None, False

    def terminate(*_: object) -> None:
        nonlocal terminated
        terminated = True
        rows.put(None)
        if sender:
            sender.deadline = time.monotonic() + _SECONDS_AFTER_SIGTERM

    signal.signal(signal.SIGTERM, terminate)
    lines = os.fdopen(0)  # not sys.stdin, which Python cannot close at its exit while a thread reads it
    run = json.loads(next(lines))
    threading.Thread(target=_read_ahead, args=(lines, rows, run["flush_seconds"]), daemon=True).start()
    sender = _Sender(name, run, warn)
    while row := rows.get():
        sender.send(row)
    return sender.close(finished=row is not None) and not (terminated and row is None)


def probe(name: str, project: str) -> tuple[Verdict, str]:
    """Tries a tracker's setup without beginning a run. Returns the verdict, and the problem if there is one."""
    try:
        _PROBES[name](project)
    except WronglySetUp as error:
        return "wrong", str(error)
    except Exception as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        problem = " ".join(str(error).split())[:600]
        server = os.environ.get("MLFLOW_TRACKING_URI", "") if name == "mlflow" else ""
        # An OSError without a file is one of the network. MLflow tells of a busy server only in words.
        if isinstance(cause, OSError) and not isinstance(cause, ValueError) and not cause.filename:
            return "silent", f"{server}: {cause}" if server else problem
        if re.search(r"(code|many) (5\d\d|429|408)|INTERNAL_ERROR|UNAVAILABLE|OperationalError", problem):
            return "silent", problem
        return "wrong", f"{problem.rstrip('.')}; check {'MLFLOW_TRACKING_URI' if server else 'its variables'}"
    return "fine", ""


def main(name: str, project: str | None = None) -> None:
    to_driver = os.dup(1)
    os.dup2(2, 1)  # for whatever the client prints

    def tell(line: str) -> None:
        with suppress(OSError):  # the driver may be dead
            os.write(to_driver, " ".join(line.splitlines()).encode(errors="replace") + b"\n")

    if project is not None:
        tell(json.dumps(probe(name, project)))
    elif not send_run(name, tell):
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
