import gc
import importlib.util
import os
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

# Before any import reads them: no test may reach a hub, a metadata address or a usage server.
os.environ.update(
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # or the other processes of the tests would starve Ray's workers
    TOKENIZERS_PARALLELISM="false",
    OMP_WAIT_POLICY="PASSIVE",  # with more threads than cores, one that spins holds up the one that it waits for
)
os.environ.pop("RAY_ADDRESS", None)
# DeepSpeed serves one kind of device in a process, and takes a GPU as soon as `save_pretrained` imports it.
# This process trains the references on the CPU, so a test that trains on a GPU starts another.
os.environ["DS_ACCELERATOR"] = "cpu"
# Each process that a test starts then runs `startup/sitecustomize.py`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent / "startup")])
)

import pytest
import torch

from scripts.harness.ranks import DEEPSPEED_LAZY_IMPORTS
from scripts.harness.runs import Shelf

pytest_plugins = ["tests.hub", "tests.s3", "tests.stores"]

# Tiny models gain nothing from threads, and a worker on Ray that shares its cores has one too.
torch.set_num_threads(1)


def pytest_configure(config):
    """Only `-m gpu` sees a GPU. The other tests leave `device: auto`, and their tolerances are those of float32."""
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    def starts_ray(item):
        return bool(item.get_closest_marker("ray")) or "shared_ray" in item.fixturenames

    # Ray's tests are the longest, so one process begins with them. Those that share a Ray run together.
    # The GPU trial's tests come next, since at the end they would keep one process busy for minutes after the others.
    items.sort(
        key=lambda item: (not starts_ray(item), "shared_ray" in item.fixturenames, item.path.stem != "test_gpu_trial")
    )
    for item in items:
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("ray" if starts_ray(item) else item.path.stem))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and -m gpu"))
        needed = [name for marker in item.iter_markers("needs") for name in marker.args] + ["ray"] * starts_ray(item)
        if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
            item.add_marker(pytest.mark.skip(reason=f"not installed: {', '.join(missing)}"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Hides the libraries and the collected tests from the garbage collector, which takes half a second over them."""
    if gc.get_freeze_count():  # only then is it quick. A sharded optimizer's start unfreezes everything
        gc.collect()
    gc.freeze()


@pytest.fixture
def large_disk(monkeypatch):
    """So that whether `check` warns of a large model does not depend on this machine's disk."""
    monkeypatch.setattr("chatflow.planner.disk_space.free_bytes", lambda folder: 10**15)


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """Tiny models, prompts and a reward function, with builders of configs that use them."""
    return Shelf(tmp_path_factory.mktemp("shelf"))


@pytest.fixture(scope="session")
def shared_ray():
    """An embedded Ray whose workers are forked, as a run's own are. `runtime/test_cluster.py` has new processes."""
    from chatflow.runtime.ray.embedded import embedded
    from scripts.harness.faults import running_fork_server

    # A worker imports the module of a test that defines a role or an op.
    preloads = ["pytest", "scripts.harness.runs", *DEEPSPEED_LAZY_IMPORTS]
    forking = running_fork_server(*preloads) if sys.platform == "linux" else nullcontext()
    with forking as fork_server, embedded(fork_server, num_cpus=8, num_gpus=0):
        yield


@pytest.fixture(autouse=True)
def forgetting_secrets(monkeypatch):
    """What one test's config holds as a secret must not be masked in another test's messages."""
    monkeypatch.setattr("chatflow.config.scrubbing._known", {})


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's tiny model that reads images, which no test may change."""
    from scripts.harness.vision import save_vision_model

    return cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))
