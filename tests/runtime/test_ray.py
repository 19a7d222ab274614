"""Runs on actor groups, against the in-process executor. Workers are slow to start, so each test shows much."""

import enum
import functools
import itertools
import json
import os
import pickle
import time

import numpy as np
import pytest
import torch

import chatflow as cf
from chatflow.data import batch as batch_module
from chatflow.data.batch import Batch
from chatflow.runtime.ray.wire import is_small, pack, unpack
from scripts.harness.runs import assert_same_run, metrics, samples

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_ray")]


def spans(run):
    return [event for event in json.loads((run / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]


def assert_released():
    assert all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values())
    deadline = time.monotonic() + 30
    while ray.util.list_named_actors() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not ray.util.list_named_actors()


@pytest.fixture
def payloads_read(monkeypatch):
    """The batches that this process, the driver, has unpacked or fetched. Workers are not watched."""
    read, rebuild, get = [], batch_module._unpickled, ray.get

    @functools.wraps(rebuild)  # a batch's pickle names this function
    def noting_rebuild(*args):
        read.append(rebuild(*args))
        return read[-1]

    def opening_get(*args, **kwargs):
        """A payload may arrive still packed. Opening all bytes tells it from an answer, which rebuilds no batch."""
        result = get(*args, **kwargs)
        for value in result if isinstance(result, list) else [result]:
            if isinstance(value, bytes):
                pickle.loads(value)
        return result

    monkeypatch.setattr(batch_module, "_unpickled", noting_rebuild)
    monkeypatch.setattr(ray, "get", opening_get)
    return read


@pytest.mark.parametrize("value", ["small", "large" * 20_000, np.zeros(20_000)], ids=["small", "text", "array"])
def test_the_watch_on_the_driver_sees_each_kind_of_payload_being_read(payloads_read, value):
    payload = pack(Batch([(0,)], {"value": [value]}))
    held = payload if is_small(payload) else ray.put(payload)
    assert not payloads_read
    unpack(held) if is_small(payload) else ray.get(held)
    assert len(payloads_read) == 1


def test_ppo_on_three_two_and_one_ranks_equals_the_in_process_run(shelf, tmp_path, payloads_read):
    params = {"mini_batches": 2}  # 5 rows, so mini-batches of 2 and 3 on 3 ranks
    cf.run(shelf.ppo(tmp_path / "local", params=params), local=True)

    models = {
        "actor": {"parallel": {"zero": 3}, "micro_batch_tokens": 16},
        "critic": {"pool": "other", "parallel": {"zero": 2}},
        "ref": {"devices": [2, 3]},
        "reward": {"pool": "other", "devices": [0, 1]},
    }
    pools = {"main": {"devices": 3}, "other": {"devices": 2}}
    cf.run(shelf.ppo(tmp_path / "ray", params=params, pools=pools, models=models), local=False)

    assert not payloads_read, "the driver read a payload"
    assert_same_run(tmp_path / "ray", tmp_path / "local", shelf.lm)
    for ours, theirs in zip(metrics(tmp_path / "ray"), metrics(tmp_path / "local"), strict=True):
        for key in ("reward", "kl", "completion_tokens", "actor/grad_norm", "critic/loss"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)
    overlapping = {
        (a["args"]["device"] == b["args"]["device"], a["name"], b["name"])
        for a, b in itertools.permutations(spans(tmp_path / "ray"), 2)
        if a["ts"] <= b["ts"] < a["ts"] + a["dur"]
    }
    assert not [pair for pair in overlapping if pair[0]], "colocated tasks ran together"
    assert (False, "ref.logprobs", "critic.values") in overlapping
    assert_released()


class Probe(cf.Role):
    @cf.method
    def work(self, prompts):
        if self.step == 1:  # healthy, although it takes longer than faults.hang_seconds
            end = time.monotonic() + 4
            while self.mesh.rank == 0 and time.monotonic() < end:
                torch.rand(100, 100).square()
            self.mesh.barrier()
        elif self.mesh.rank == 1 and self.config.params["fault"] == "raise":
            raise ValueError(f"boom with {os.environ['MY_SETTING']}")
        elif self.mesh.rank == 1:
            time.sleep(600)
        else:
            self.mesh.barrier()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"probe.work of step 2 failed on probe rank 1 .*test_ray.py.*ValueError: boom with mine"),
        ("sleep", r"probe hung in probe.work of step 2.*rank 0 .* waits in .*barrier.*rank 1 .* waits in work"),
    ],
)
def test_a_rank_that_fails_or_hangs_while_its_peer_waits_ends_the_run(shelf, tmp_path, fault, message):
    probe = {
        "role": f"{__file__}:Probe",
        "pool": "main",
        "params": {"fault": fault},
        "env": {"MY_SETTING": "mine"},
    }
    settings = {"pools": {"main": {"devices": 2}}, "faults": {"hang_seconds": 3, "max_restarts": 0}}
    config = shelf.grpo(tmp_path, params=None, **settings) | {"models": {"probe": probe}}
    with pytest.raises(cf.RunFailed, match=f"(?s){message}"):
        cf.run(config, lambda models, batch: models.probe.work(batch.prompt))
    assert [row["step"] for row in metrics(tmp_path)] == [1]
    assert_released()


def test_a_pool_that_never_fits_is_refused_with_need_and_supply(shelf, tmp_path):
    config = shelf.grpo(tmp_path, pools={"main": {"devices": 9}}, faults={"placement_seconds": 1})
    with pytest.raises(cf.Refused, match=r"needs 9 CPUs \(main: 9\), and the cluster has 8"):
        cf.run(config)
    assert not samples(tmp_path) and not os.listdir(tmp_path)
    assert_released()


def test_large_arrays_references_and_a_users_own_types_pass_between_tasks(shelf, tmp_path, payloads_read):
    class Name(enum.StrEnum):
        TOTAL = "total"

    @cf.op(scope="row")
    def make(index):
        return torch.full((20_000,), float(index)), ray.put(index), Name.TOTAL

    @cf.op(scope="row")
    def write(index):
        return "long text " * 20_000

    @cf.op(scope="row")
    def read(index, large, reference, name, text):
        cf.log(name, large.sum() == 20_000 * index and ray.get(reference) == index and len(text) == 200_000)

    def flow(models, batch):
        large, reference, name = make(batch.prompt_index)
        read(batch.prompt_index, large, reference, name, write(batch.prompt_index))

    assert [row["read/total"] for row in cf.run(shelf.grpo(tmp_path / "run", steps=2) | {"params": {}}, flow)] == [1, 1]
    assert not payloads_read, "the driver read a payload"


class BrokenSync(cf.Policy):
    """The sender sees the link close before the receiver has reported its error, as when vLLM's process ends."""

    def named_weights(self):
        yield from ()
        raise RuntimeError("gloo: Connection closed by peer")

    def load_weights(self, weights, mix=1.0):
        time.sleep(1)
        raise ValueError("the real cause")


def test_a_sync_that_fails_in_its_receiver_is_reported_by_that_error(shelf, tmp_path):
    actor = {"role": f"{__file__}:BrokenSync", "calls": {"generate": {"devices": [1, 2]}}, "devices": [0, 1]}
    placed = {"pools": {"main": {"devices": 2}}, "models": {"actor": actor, "ref": None}}
    config = shelf.grpo(tmp_path, params={"kl_coef": 0}, faults={"max_restarts": 0}, **placed)
    with pytest.raises(cf.RunFailed, match=r"(?s)failed on actor@generate.*the real cause"):
        cf.run(config)
