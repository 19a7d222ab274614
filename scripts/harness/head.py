"""A real Ray head with its job server, and further nodes, all on the loopback and contacting no one."""

import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from chatflow.runtime.ports import reserved_port

BIN = Path(sys.executable).parent
STORE_BYTES = 100_000_000


class Head:
    def __init__(self, home):
        self.home, self.port, self.jobs_port = Path(home), reserved_port(), reserved_port()
        # The dashboard asks the cloud metadata addresses where it runs, unless its home has a cluster config.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = os.environ | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "CHATFLOW_TEST_HEAD": uuid.uuid4().hex,  # marks the processes that are ours to end
        }

    def ray(self, *args, **options):
        return subprocess.run([BIN / "ray", *args], env=self.env, capture_output=True, text=True, **options)

    def start(self):
        """The head has no CPU and no GPU, as on Kubernetes."""
        ports = {"port": self.port, "dashboard-port": self.jobs_port}
        ports |= {"ray-client-server-port": reserved_port(), "dashboard-agent-listen-port": reserved_port()}
        options = [f"--{name}={port}" for name, port in ports.items()]
        options += ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={STORE_BYTES}"]
        done = self.ray("start", "--head", "--disable-usage-stats", *options, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr

    def add_node(self, **resources):
        # `ray start --address` refuses to run while Ray is held to the loopback.
        params = {"gcs_address": f"127.0.0.1:{self.port}", "object_store_memory": STORE_BYTES, **resources}
        params |= {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0}
        params |= {"dashboard_agent_listen_port": reserved_port(), "include_log_monitor": False}
        code = (
            "from ray._private.node import Node; from ray._private.parameter import RayParams; "
            f"Node(RayParams(**{params}), head=False, shutdown_at_exit=False, spawn_reaper=False)"
        )
        # Ray refuses a node with more GPUs than are visible, and the tests hide the machine's own.
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(resources.get("num_gpus", 0))))}
        subprocess.run([sys.executable, "-c", code], env=self.env | visible, check=True, timeout=120)

    def submit(self, folder, *command, options=()):
        """Starts `ray job submit`, whose output is the job's."""
        address = f"--address=http://127.0.0.1:{self.jobs_port}"
        return subprocess.Popen(
            [BIN / "ray", "job", "submit", address, "--working-dir", ".", *options, "--", *command],
            cwd=folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("CHATFLOW_TEST_HEAD") == self.env["CHATFLOW_TEST_HEAD"]:
                    yield from [process, *process.children(recursive=True)]


@contextmanager
def running_head():
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp", ignore_cleanup_errors=True
    ) as home:  # short, for sockets
        head = Head(home)
        try:
            head.start()
            yield head
        finally:
            for process in set(head.processes()):
                with suppress(psutil.Error):
                    process.kill()
