"""Runs one node of a Ray cluster in the foreground, for a batch job that builds its own cluster.

    python -m chatflow.runtime.ray.node --object-store-gib=N head ADDRESS_FILE
    python -m chatflow.runtime.ray.node --object-store-gib=N worker ADDRESS GROUP:CPUS:GPUS...

A node runs until SIGTERM, and a worker also ends with its head, since srun would kill it before it has cleaned up.

It differs from `ray start` in what matters on a shared machine. Every port is a free one, the temporary folder is the
node's own, and it ends no process but its own. It starts no dashboard process, which is the one that sends usage
reports and probes cloud metadata addresses. That takes Ray's private modules.
"""

import argparse
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]

from chatflow.runtime.ports import reserved_port
from chatflow.runtime.ray.cluster import NODE_GROUP

# Ray's own limits are too short where many nodes import Python's packages from one shared disk.
_PATIENCE = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}
_PORTS = ("node_manager_port", "min_worker_port", "max_worker_port")
# These are chosen beforehand, so that the raylet need not wait for the agents to start and choose their own.
_AGENT_PORTS = ("dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port")


class _NodeWithoutDashboard(Node):
    """A Ray node that lacks the dashboard process, and does not wait for its agents. Ray has no switch for either."""

    def start_api_server(self, *args: Any, **kwargs: Any) -> None:
        """Starts nothing."""

    def start_raylet(self, *args: Any, **kwargs: Any) -> None:
        """A raylet ends unless it knows its agents' ports within 15 s. This is the one that Ray does not tell it."""
        port = self._ray_params.dashboard_agent_listen_port
        session = self.get_session_dir_path()  # type: ignore[no-untyped-call]
        persist_port(session, self.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        super().start_raylet(*args, **kwargs)


def main() -> int:
    args, stops = _parser().parse_args(), list[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: stops.append(number))
    os.environ.update(_PATIENCE | dict(os.environ))
    folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))  # short, for its sockets
    try:
        node = _start(args, folder)
        if args.kind == "head":
            (partial := Path(f"{args.address_file}.part")).write_text(node.address)
            partial.replace(args.address_file)
        while not stops and (args.kind == "head" or not _is_closed(node.address)):
            if ended := ", ".join(name for name, _ in node.dead_processes()):
                print(
                    f"error: Ray's {ended} ended on {socket.gethostname()}; see its logs in {folder}", file=sys.stderr
                )
                return 1
            time.sleep(1)
    finally:
        _end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("--object-store-gib", type=int, required=True)
    kinds = parser.add_subparsers(dest="kind", required=True)
    kinds.add_parser("head").add_argument("address_file", help="where to write the address, once the head is up")
    worker = kinds.add_parser("worker")
    worker.add_argument("address", help="the head's")
    worker.add_argument("offers", nargs="+", metavar="GROUP:CPUS:GPUS", help="one for each Slurm task, in order")
    return parser


def _start(args: argparse.Namespace, folder: str) -> Node:
    is_head = args.kind == "head"
    address = None if is_head else args.address
    group, cpus, gpus = ("head:0:0" if is_head else args.offers[int(os.environ["SLURM_PROCID"])]).split(":")
    shared_memory = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else sys.maxsize
    settings = RayParams(
        gcs_address=address,
        node_ip_address=services.get_node_ip_address(address),
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        labels={NODE_GROUP: group},
        object_store_memory=min(args.object_store_gib * 2**30, max(shared_memory // 2, 2**27)),
        temp_dir=folder,
        no_monitor=True,  # a fixed cluster needs no autoscaler
        include_dashboard=False,
        **dict.fromkeys(_PORTS, 0) | {name: reserved_port() for name in _AGENT_PORTS},  # type: ignore[arg-type]
    )
    return _NodeWithoutDashboard(settings, head=is_head, shutdown_at_exit=False, spawn_reaper=True)


def _is_closed(address: str) -> bool:
    """Whether the head's machine says that nothing listens there. One that does not answer may only be busy."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _end_descendants() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


if __name__ == "__main__":
    sys.exit(main())
