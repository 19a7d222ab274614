"""glibc's settings spare page faults, and slowing the garbage collector still bounds the garbage."""

import gc
import json
import os
import platform
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import chatflow as cf
from chatflow.config.load import load_config
from chatflow.parallel.mesh import Mesh
from chatflow.records.groups import GroupId
from chatflow.records.header import Header
from chatflow.runtime import worker
from chatflow.runtime.allocator import TUNABLES, collecting_seldom
from chatflow.runtime.messages import Program
from scripts.harness.driven_roles import DrivenRole
from tests.engines import ALONE

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
BLOCK = 100 << 20  # bytes: above the size from which glibc by itself always maps fresh pages
MEASURE = f"""
import json, resource, sys
import psutil
from chatflow.runtime import allocator

def fill_and_free(size):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(size)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

process = psutil.Process()
start = process.memory_info().rss
for call in sys.argv[1:]:
    getattr(allocator, call)()
    kept_at_call = process.memory_info().rss - start
    first = fill_and_free({BLOCK})
again = fill_and_free({BLOCK})
kept = process.memory_info().rss - start
medium = [fill_and_free(4 << 20) for _ in range(3)][-1]
print(json.dumps(dict(first=first, again=again, medium=medium, kept=kept, kept_at_call=kept_at_call)))
"""


def measure(*calls, tunables=""):
    """Page faults and resident bytes of a new process that fills and frees a block after each of these calls."""
    command = [sys.executable, "-c", MEASURE, *calls]
    return json.loads(subprocess.check_output(command, env=os.environ | {"GLIBC_TUNABLES": tunables}))


@needs_glibc
@pytest.mark.parametrize(("call", "tunables"), [("keep_freed_memory", ""), ("release_freed_memory", TUNABLES)])
def test_a_freed_block_is_kept_and_used_again_without_page_faults(call, tunables):
    """With `TUNABLES` the call must do nothing, since `keep_freed_memory` did not make those settings."""
    seen = measure(call, tunables=tunables)
    assert seen["again"] < seen["first"] / 10 and seen["kept"] > 0.9 * BLOCK


@needs_glibc
@pytest.mark.parametrize("calls", [["release_freed_memory"], ["keep_freed_memory", "release_freed_memory"]])
def test_releasing_gives_memory_back_and_leaves_an_allocator_that_acts_as_an_untouched_one(calls):
    seen = measure(*calls)
    assert seen["kept_at_call"] < 0.1 * BLOCK and seen["kept"] < 0.1 * BLOCK
    assert seen["again"] > seen["first"] / 2 and seen["medium"] < 100  # of 1,024 pages


@needs_glibc
def test_a_trim_gives_kept_memory_back_and_the_allocator_goes_on_keeping():
    seen = measure("release_freed_memory", "trim_heap", tunables=TUNABLES)
    assert seen["kept_at_call"] < 0.1 * BLOCK and seen["kept"] > 0.9 * BLOCK


class Idle(cf.Role):
    pass


@pytest.mark.parametrize(("model", "colocated", "trims"), [("ref", 2, 1), ("ref", 1, 0), ("actor", 2, 0)])
def test_only_a_frozen_model_with_neighbours_trims_after_a_task(shelf, tmp_path, monkeypatch, model, colocated, trims):
    config, calls = load_config(shelf.grpo(tmp_path)), []
    config.models[model] = config.models[model].model_copy(update={"role": f"{__file__}:Idle"})
    monkeypatch.setattr(worker, "trim_heap", lambda: calls.append(model))
    monkeypatch.setattr(worker.Worker, "_run", lambda *_: (Header(()), None))
    mesh = Mesh(torch.device("cpu"))
    rank = worker.Worker(Program(config, {}, int), GroupId(model), mesh, int, loading_with=colocated)
    rank.run(SimpleNamespace(task=SimpleNamespace(step=1), slice=None, budgets={}), [])
    assert len(calls) == trims


class Cycle:
    def __init__(self):
        self.me = self


def test_garbage_does_not_pile_up_with_the_data():
    with collecting_seldom():
        first = weakref.ref(Cycle())
        for _ in range(300_000):
            Cycle()
        assert first() is None


def test_the_thresholds_come_back_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), collecting_seldom():
        assert gc.get_threshold() > before
        raise KeyError
    assert gc.get_threshold() == before


def test_a_reference_loads_no_tokenizer(shelf):
    actor, ref = DrivenRole(ALONE, "policy", shelf.lm), DrivenRole(ALONE, "policy", shelf.other_lm)
    ref.call(1, "logprobs", actor.call(1, "generate", actor.prompts(1), 2))
    assert "tokenizer" in vars(actor.role) and "tokenizer" not in vars(ref.role)
