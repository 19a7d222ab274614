"""`chatflow.run` leaves its caller's process as it was, and gives the same result when it is called again."""

import json
import os
import random
import subprocess
import sys
import uuid
import warnings

import numpy as np
import pytest
import torch

import chatflow as cf
from chatflow.parallel.rendezvous import local_mesh
from chatflow.runtime.process_state import preserving_process_state
from scripts.harness.runs import assert_identical_run, samples

FLOW = """
import chatflow as cf
from chatflow import losses, ops

@cf.op(scope="row")
def scaled(score):
    from scale import SCALE  # first imported during the run
    return SCALE * score

def flow(models, batch):
    seqs = models.actor.generate(batch, n=3)
    score = scaled(models.reward.score(seqs))
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(score), old=seqs.logprobs)
    return {"scaled": score}
"""
REWARDS = """
import os, random, sys, warnings
import numpy, torch

os.environ["SET_BY_REWARDS"] = "1"
os.environ.pop("SET_BY_CALLER", None)
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "library"))
warnings.simplefilter("ignore", BytesWarning)
random.seed(1), numpy.random.seed(1), torch.manual_seed(1)

def noisy(completions):
    import counter, in_library  # first imported during the run
    counter.calls += int(os.environ["SET_BY_REWARDS"])
    return [counter.calls + random.random() + numpy.random.rand() + torch.rand(()).item() for _ in completions]

def failing(completions):
    raise ValueError("boom")
"""
# In a new process, the run is also the first to import DeepSpeed and Ray, and to open a process group.
CALLER = """
import json, os, random, sys, warnings
import chatflow, numpy, torch

def state():
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), list(warnings.filters), generators, torch.distributed.is_initialized()

for config in json.loads(sys.argv[1]):
    random.random(), numpy.random.rand(), torch.rand(1)
    before = state()
    chatflow.run(config, local=sys.argv[2] == "local")
    assert not [(was, now) for was, now in zip(before, state()) if was != now], (before[:3], state()[:3])
"""
WITHOUT_TORCH = """
import sys
from chatflow.runtime.process_state import preserving_process_state

with preserving_process_state():
    assert "torch" not in sys.modules
    import torch
    from chatflow.parallel.rendezvous import local_mesh
    torch.manual_seed(1)
    local_mesh(torch.device("cpu"))
assert torch.initial_seed() != 1 and not torch.distributed.is_initialized()
"""


def project(shelf, folder, run="run", reward="noisy", scale=2, **changes):
    (folder / "library").mkdir(parents=True, exist_ok=True)
    files = {"flow": FLOW, "rewards": REWARDS, "scale": f"SCALE = {scale}", "counter": "calls = 0"}
    for name, source in (files | {"library/in_library": ""}).items():
        (folder / f"{name}.py").write_text(source)
    models = {"ref": None, "reward": {"functions": [f"{folder}/rewards.py:{reward}"]}, **changes.pop("models", {})}
    return shelf.grpo(folder / run, compute_flow=f"{folder}/flow.py:flow", params=None, models=models, **changes)


def state():
    _, keys, *position = np.random.get_state()
    generators = random.getstate(), keys.tolist(), position, torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), list(warnings.filters), generators


@pytest.mark.parametrize("mode", ["local", pytest.param("embedded", marks=pytest.mark.ray)])
def test_a_new_process_is_as_it_was_after_each_run_and_the_second_run_equals_the_first(shelf, tmp_path, mode):
    models = {"actor": {"dtype": "bfloat16"}}  # which trains under ZeRO, and so uses the process group
    configs = [project(shelf, tmp_path, run, models=models) for run in ("first", "second")]
    command = [sys.executable, "-c", CALLER, json.dumps(configs), mode]
    env = os.environ | {"SET_BY_CALLER": "1", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert_identical_run(tmp_path / "second", tmp_path / "first")


@pytest.mark.parametrize(("reward", "error"), [("failing", cf.RunFailed), ("absent", cf.Refused)])
def test_the_process_is_as_it_was_after_a_run_that_fails_or_is_refused(shelf, tmp_path, monkeypatch, reward, error):
    monkeypatch.setenv("SET_BY_CALLER", "1")
    config, before = project(shelf, tmp_path, reward=reward), state()
    with pytest.raises(error, match=reward):
        cf.run(config, local=True)
    assert state() == before


def test_two_projects_each_get_their_own_neighbour_of_one_name(shelf, tmp_path):
    for name, scale in (("single", 1), ("double", 2)):
        cf.run(project(shelf, tmp_path / name, scale=scale, steps=1), local=True)
    single, double = ([row["scaled"] for row in samples(tmp_path / name / "run")] for name in ("single", "double"))
    assert single and double == pytest.approx([2 * score for score in single])


def test_a_caller_that_had_not_imported_torch_is_left_with_neither_the_runs_seed_nor_its_process_group():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)


def test_the_callers_own_process_group_stays_open():
    with preserving_process_state():
        local_mesh(torch.device("cpu"))
        with preserving_process_state():
            pass
        assert torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("started_before", "started_after", "expected"),
    [(False, False, "not started"), (False, True, "seed 7"), (True, True, "the caller's")],
)
def test_made_up_gpus_get_their_generators_back_and_are_not_started_for_it(
    monkeypatch, started_before, started_after, expected
):
    cuda = {"generators": "the caller's" if started_before else "not started"}

    def read():
        assert cuda["generators"] != "not started", "reading the generators would start CUDA"
        return cuda["generators"]

    torch.default_generator.manual_seed(7)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: cuda["generators"] != "not started")
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", read)
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: cuda.update(generators=states))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: cuda.update(generators=f"seed {seed}"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with preserving_process_state():
        torch.default_generator.manual_seed(8)
        if started_after:
            cuda["generators"] = "the run's"
    assert cuda["generators"] == expected


GPU_CALLER = """
import json, sys
import chatflow, torch

torch.rand(3, device="cuda")
before = torch.cuda.get_rng_state()
chatflow.run(json.loads(sys.argv[1]), local=True)
assert torch.equal(torch.cuda.get_rng_state(), before)
"""


@pytest.mark.gpu
def test_a_gpus_generator_goes_on_where_the_caller_left_it(shelf, tmp_path):
    config = project(shelf, tmp_path, device="cuda", steps=1)
    subprocess.run([sys.executable, "-c", GPU_CALLER, json.dumps(config)], check=True)
