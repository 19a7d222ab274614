"""Ray's private API is confined to two modules, and the embedded start patches it only while a node starts."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import chatflow
from tests.plans import saved

PACKAGE = Path(chatflow.__file__).parent
EMBEDDED = "chatflow.runtime.ray.embedded"


def dotted_names(source):
    """Every name that `source` imports, and every chain of attributes that it reads."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.fixture(scope="module")
def names_by_file():
    return {str(file.relative_to(PACKAGE)): set(dotted_names(file.read_bytes())) for file in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"^ray(\.\w+)*\._[a-z]", {"runtime/ray/embedded.py", "runtime/ray/node.py"}),
        (r"internal_kv", {"runtime/ray/key_value.py"}),
        (r"^(unittest\.)?mock\b", set()),
        (rf"^{EMBEDDED}\b", {"runtime/ray/cluster.py"}),
    ],
)
def test_only_its_own_module_uses_a_private_api(names_by_file, pattern, allowed):
    users = {file for file, names in names_by_file.items() if any(re.search(pattern, name) for name in names)}
    assert users == allowed


PLAN_AND_CONNECT = f"""
import os, pkgutil, sys
sys.modules["{EMBEDDED}"] = None  # so that importing it fails

from chatflow.cli.main import main
assert main(["plan", sys.argv[1], "--device", "h200", "--devices-per-node", "1", "--as-is", "--seconds", "0.01"]) == 0
assert "ray" not in sys.modules

import ray, chatflow.runtime.ray as package
for module in pkgutil.iter_modules(package.__path__, "chatflow.runtime.ray."):
    if module.name != "{EMBEDDED}":
        __import__(module.name)
addresses = []
ray.init = lambda address, **_: addresses.append(address)
os.environ["RAY_ADDRESS"] = "127.0.0.1:1"
with package.cluster.connect(1) as is_embedded:
    assert not is_embedded and addresses == ["127.0.0.1:1"]
"""


@pytest.mark.needs("ray")
def test_planning_and_joining_a_running_cluster_do_without_the_embedded_start(shelf, tmp_path):
    """No Ray starts: `ray.init` only notes its address."""
    config = saved(tmp_path, shelf.grpo(tmp_path / "run"))
    done = subprocess.run([sys.executable, "-c", PLAN_AND_CONNECT, config], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.needs("ray")
def test_the_patches_hold_while_the_head_starts_and_are_gone_after_it_fails(monkeypatch):
    """No Ray starts: in place of `ray.init`, the test calls what that would."""
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    from chatflow.runtime.ray.embedded import embedded

    started = []

    def init(**_):
        Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)
        Node.start_monitor(None)
        node = SimpleNamespace(_ray_params=SimpleNamespace(dashboard_agent_listen_port=52365))
        Node.start_raylet(node)
        assert (
            node._ray_params.dashboard_agent_listen_port == 0
            and ("RAY_enable_worker_prestart", "0") in os.environ.items()
        )
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        raise ConnectionError

    def state():
        return Node.start_api_server, Node.start_monitor, ray_constants.ENABLE_RAY_CLUSTER, dict(os.environ)

    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: started.append("dashboard"))
    monkeypatch.setattr(Node, "start_monitor", lambda *_: started.append("autoscaler"))
    monkeypatch.setattr(Node, "start_raylet", lambda _: None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    before = state()
    with pytest.raises(ConnectionError), embedded(num_cpus=1, num_gpus=0):
        pass
    assert not started and state() == before


@pytest.mark.needs("ray")
def test_a_ray_that_lacks_what_is_patched_does_not_start(monkeypatch):
    import ray
    from ray._private.node import Node

    from chatflow.runtime.ray.embedded import embedded

    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray started with its dashboard process"))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with pytest.raises(AttributeError, match="start_api_server"), embedded(num_cpus=1, num_gpus=0):
        pass


@pytest.mark.needs("ray")
def test_a_start_that_fails_leaves_no_process(monkeypatch):
    from chatflow.runtime.ray import embedded

    started = []

    def start(**_):
        started.append(subprocess.Popen(["sleep", "600"]))
        raise KeyboardInterrupt

    monkeypatch.setattr(embedded, "ray", SimpleNamespace(init=start, shutdown=lambda: None))
    try:
        with pytest.raises(KeyboardInterrupt), embedded.embedded(num_gpus=0):
            pass
        started[0].wait(60)
    finally:
        started[0].kill()
