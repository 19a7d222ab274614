"""Kills and freezes parts of a real run on several loopback nodes. Used by a test and by scripts/faults.py."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import psutil

from chatflow.runtime.allocator import INHERITS_TUNABLES
from chatflow.runtime.fork_server import ForkServer

FAULT_SETTINGS = {"hang_seconds": 4, "max_restarts": 1000, "placement_seconds": 60}
PATIENCE_SECONDS = 240
PRELOADS = [
    *("chatflow.runtime.worker", "chatflow.models.language", "chatflow.models.scoring"),
    *("transformers.models.auto.tokenization_auto", "chatflow.training.backends:preload_for_cpus"),
    *("chatflow.roles.policy", "chatflow.rollout.builtin.engine", "transformers.models.llama.modeling_llama"),
]


def running_fork_server(*more_preloads):
    """A context with a fork server for the CPU workers of any run of tiny models."""
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return closing(ForkServer([*PRELOADS, *more_preloads], settings))


class Nodes:
    """A head without CPUs, and nodes of one CPU each, so that a rank has one thread wherever it lands.

    With a `fork_server`, the workers are forked from it, as those of an embedded Ray are.
    """

    def __init__(self, count, fork_server=None):
        from ray.cluster_utils import Cluster

        self.fork_server = fork_server
        # Ray takes up to a minute by default to give up on a frozen node.
        checks = {
            "health_check_period_ms": 1000,
            "health_check_timeout_ms": 2000,
            "health_check_failure_threshold": 4,
        }
        self.cluster = Cluster(shutdown_at_exit=False)
        self.add(num_cpus=0, include_dashboard=False, _system_config=checks)
        for _ in range(count):
            self.add()

    def add(self, num_cpus=1, **options):
        from chatflow.runtime.ray.embedded import own_raylet, private_start  # it imports Ray

        options |= {"labels": INHERITS_TUNABLES} if self.fork_server else {}
        for tries_left in (2, 1, 0):  # on a busy machine, a raylet may give up waiting for its agents
            with suppress(Exception) if tries_left else nullcontext(), private_start(), own_raylet(self.fork_server):
                return self.cluster.add_node(num_cpus=num_cpus, object_store_memory=100_000_000, **options)

    def workers(self, worker_group, driver_pid=None):
        """The pid and node id of each living rank, of any job or of that driver's."""
        state = self.cluster.global_state
        actors = state.actor_table(None, actor_state_name="ALIVE").values()
        if driver_pid:
            jobs = {job["JobID"] for job in state.job_table() if job["DriverPid"] == driver_pid}
            actors = [actor for actor in actors if actor["JobID"] in jobs]
        named = sorted((actor["Name"], actor["Pid"], actor["Address"]["NodeID"]) for actor in actors)
        return [(pid, node) for name, pid, node in named if name.startswith(f"chatflow/{worker_group}/")]

    def processes(self, node):
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        actors = self.cluster.global_state.actor_table(None, actor_state_name="ALIVE").values()
        found = [raylet, *raylet.children(recursive=True)]
        for actor in actors:  # a forked worker is no child of its raylet
            with suppress(psutil.Error):
                found += [psutil.Process(actor["Pid"])] if actor["Address"]["NodeID"] == node.node_id else []
        return found


@contextmanager
def running_nodes(count, forking=False):
    from ray._private.authentication_test_utils import reset_auth_token_state

    before = set(psutil.Process().children())
    try:
        with ExitStack() as stack:
            token = os.environ.get("RAY_AUTH_TOKEN", uuid.uuid4().hex)
            stack.enter_context(mock.patch.dict(os.environ, RAY_AUTH_TOKEN=token))
            yield Nodes(count, stack.enter_context(running_fork_server()) if forking else None)
    finally:
        for child in set(psutil.Process().children()) - before:
            with suppress(psutil.Error):
                send([child, *child.children(recursive=True)], signal.SIGKILL)
        reset_auth_token_state()  # or this process's next Ray would use a token that its daemons lack


def send(processes, number):
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


class Job:
    def __init__(self, nodes, config):
        self.nodes, self.run = nodes, Path(config["output_dir"])
        self.config, self.log = self.run.with_suffix(".yaml"), self.run.with_suffix(".log")
        self.config.write_text(json.dumps(config | {"faults": FAULT_SETTINGS | config.get("faults", {})}))
        self.start()

    def start(self):
        env = os.environ | {
            "RAY_ADDRESS": self.nodes.cluster.address,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "chatflow", "run", self.config]
            self.driver = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def step(self):
        """The steps that have ended."""
        with suppress(FileNotFoundError):
            return (self.run / "metrics.jsonl").read_bytes().count(b"\n")
        return 0

    def is_writing(self):
        """Whether some rank has begun to write a checkpoint that is not yet committed."""
        with suppress(FileNotFoundError):
            return any(self.run.glob("checkpoints/.attempt-*/*/*"))
        return False

    def wait_until(self, condition, poll=0.05):
        """False if the run ends first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            status = self.driver.poll()
            assert not status and time.monotonic() < deadline, f"status {status}:\n{self.log.read_text()[-6000:]}"
            if status == 0:
                return False
            time.sleep(poll)
        return True

    def finish(self):
        while self.wait_until(lambda step=self.step(): self.step() != step):  # noqa: B008
            pass

    def strike(self, target, how, rng):
        """Kills or hangs `target`. Returns the seconds until the run is further than it was, or None if it ended.

        A target is a worker group, "node" or "driver", after "saving " if it is to be hit in mid-save. A new node
        takes the place of a "node", but not of a "node for good".
        """
        number = signal.SIGKILL if how == "kill" else signal.SIGSTOP
        saving, for_good = target.startswith("saving "), target.endswith(" for good")
        target = target.removeprefix("saving ").removesuffix(" for good")
        group = "actor" if target in ("node", "driver") else target
        if not self.wait_until(lambda: self.nodes.workers(group)) or not (ranks := self.nodes.workers(group)):
            return None
        if saving and not self.wait_until(self.is_writing, poll=0.001):
            return None
        time.sleep(rng.uniform(0, 0.3) * saving)
        pid, node_id = rng.choice(ranks)
        began, victims = time.monotonic(), [psutil.Process(self.driver.pid if target == "driver" else pid)]
        if target == "node":
            node = next(node for node in self.nodes.cluster.worker_nodes if node.node_id == node_id)
            victims = self.nodes.processes(node)
        send(victims, number)
        reached = self.step()
        if target == "driver" and how == "kill":
            self.driver.wait()
            self.start()
        elif target == "driver":
            time.sleep(1.5 * FAULT_SETTINGS["hang_seconds"])
            send(victims, signal.SIGCONT)
        elif target == "node":
            self.nodes.cluster.worker_nodes.remove(node)
            if not for_good:
                self.nodes.add(wait=False)
        # Two steps may be in flight, and may end without the victim.
        went_on = self.wait_until(lambda: self.step() > reached + 2)
        if target == "node":
            send(victims, signal.SIGKILL)
        return time.monotonic() - began if went_on else None

    def grow(self, ranks):
        """Adds a node. Returns the seconds until the actor trains on so many ranks, or None if the run ended."""
        began = time.monotonic()
        self.nodes.add(wait=False)
        if not self.wait_until(lambda: len(self.nodes.workers("actor")) == ranks, poll=0.2):
            return None
        reached = self.step()
        return time.monotonic() - began if self.wait_until(lambda: self.step() > reached + 2) else None
