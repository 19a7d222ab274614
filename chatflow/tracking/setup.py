"""Refuses a tracker that is wrongly set up, before any model loads."""

import json
import logging
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from chatflow.config.addresses import is_uri
from chatflow.config.schema import Config
from chatflow.config.scrubbing import scrub
from chatflow.config.secret_rules import mask
from chatflow.config.secret_text import hide_secrets
from chatflow.records.errors import Refused
from chatflow.tracking.process import end_client, start_client
from chatflow.tracking.tracker_clients import Verdict

PROBE_SECONDS = 30.0  # for a client to be imported and to answer. Its one request has a shorter limit
_PACKAGES = {"mlflow": "mlflow-skinny"}  # where a client's package is not named as its module is
_WAY_OUT = "or take it out of tracking.trackers"


def check_trackers(config: Config) -> None:
    """Makes the checks that start no client and ask no server, so that every command can afford them."""
    for name in config.tracking.trackers:
        # wandb leaves a folder of its name behind, which is found as a package without an origin.
        if not getattr(find_spec(name), "origin", None):
            raise Refused(f"tracking.trackers: {name} is not installed; pip install {_PACKAGES.get(name, name)}")
    check_tracking_folder(config)


def check_tracking_folder(config: Config) -> None:
    settings = config.tracking
    if is_uri(settings.folder or ""):
        raise Refused("tracking.folder: trackers cannot write to an object store; give a folder")
    if "tensorboard" in settings.trackers and is_uri(config.output_dir) and not settings.folder:
        raise Refused("tracking.folder: output_dir is an object store, so give a folder for TensorBoard's files")


def probe_trackers(config: Config) -> list[str]:
    """Refuses a tracker that cannot work as it is set up here. Returns a message for each that does not answer."""
    names = list(dict.fromkeys(config.tracking.trackers))
    for name in ("tensorboard", "wandb"):
        if name in names:
            _require_writable(config, name)
    if "mlflow" in names and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise Refused(f"tracking.trackers: mlflow needs MLFLOW_TRACKING_URI; set it to the server's URL, {_WAY_OUT}")
    silent, deadline = [], time.monotonic() + PROBE_SECONDS
    with ExitStack() as stack:
        clients = {}
        for name in filter(_may_have_a_server, names):
            clients[name] = stack.enter_context(start_client(name, config.tracking.project, stderr=subprocess.DEVNULL))
            stack.callback(end_client, clients[name])
        for name, client in clients.items():
            verdict, problem = _verdict(client, deadline)
            if verdict == "wrong":
                raise Refused(scrub(f"tracking.trackers: {name} is wrongly set up: {problem}, {_WAY_OUT}"))
            if verdict == "silent":
                silent.append(scrub(f"tracking.trackers: {name} does not answer: {problem}"))
    return silent


def require_trackers(config: Config, *, has_begun: bool) -> None:
    """Refuses a new run whose tracker does not answer, as its address may be mistyped. A resumed run only warns."""
    for message in probe_trackers(config):
        if not has_begun:
            raise Refused(f"{message}; check its address and that it is running, {_WAY_OUT}")
        logging.getLogger("chatflow").warning("%s. The run goes on, and tries it again.", message)


def _may_have_a_server(name: str) -> bool:
    return name == "mlflow" or (name == "wandb" and os.environ.get("WANDB_MODE") not in ("offline", "disabled"))


def _verdict(client: "subprocess.Popen[bytes]", deadline: float) -> tuple[Verdict, str]:
    try:
        answer = client.communicate(timeout=max(deadline - time.monotonic(), 0.1))[0]
    except subprocess.TimeoutExpired:
        return "silent", f"its client was still waiting after {PROBE_SECONDS:g} s"
    if not answer:
        return "wrong", f"its client ended with status {client.returncode}; install it again"
    verdict, problem = json.loads(answer)
    return verdict, hide_secrets(problem, mask)


def _require_writable(config: Config, name: str) -> None:
    """Writes a temporary file in the tracker's folder, since permissions say nothing of a read-only mount."""
    if not (root := config.tracking.folder) and (is_uri(config.output_dir) or not os.path.isdir(config.output_dir)):
        return  # the run folder has checks of its own
    folder = Path((root or config.output_dir).removeprefix("file://"), name)
    try:
        tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if os.path.lexists(each))).close()
    except OSError as error:
        raise Refused(f"tracking.folder: {name} cannot write to {folder}: {error.strerror}; name another") from None
