"""Checkpoints that are written while the run goes on. A gate holds a write back, so no test depends on timing."""

import errno
import json
import os
import re
import signal
import threading
from types import SimpleNamespace

import pytest
import torch

import chatflow as cf
from chatflow.flow.call import running_call
from chatflow.job.recovery import Recovery
from chatflow.job.saves import BackgroundSaves
from chatflow.records.errors import WorkerLost
from chatflow.records.groups import GroupId
from chatflow.records.writes import WriteReport
from chatflow.runtime.local import LocalExecutor
from chatflow.storage import disk
from chatflow.storage.checkpoints import Checkpoints
from chatflow.storage.folder import Folder
from chatflow.storage.model_state import read_model_state
from scripts.harness.runs import write_rows
from tests.job.test_resume import contents
from tests.job.test_run_folder import flip

HOOKS = SimpleNamespace()


class Total(cf.Role):
    """Adds up the steps, in place."""

    def setup(self):
        self.total = torch.zeros(300)

    @cf.method(writes=True, scope="batch")
    def add(self, batch):
        HOOKS.in_step(self.step)
        self.total += self.step
        cf.log("total", self.total[0])

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def export(self, folder):
        (folder / "total.txt").write_text(str(self.total[0]))


def adding(models, batch):
    models.total.add(batch)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(tmp_path, run, monkeypatch):
    """Calls `in_step(step)` as a step trains, and `in_write(step)` in the thread that writes a step's tensors."""
    prompts, replace = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "p"}]), disk.replace_file_by_blocks

    def hooked(target, blocks):
        if target.suffix == ".safetensors":
            blocks = HOOKS.in_write(int(target.parts[-3].split("-")[1]), blocks) or blocks
        replace(target, blocks)

    def train(
        in_step=lambda step: None, in_write=lambda step, blocks: None, steps=4, flow=adding, on_step=None, **changes
    ):
        HOOKS.in_step, HOOKS.in_write = in_step, in_write
        config = {
            "steps": steps,
            "output_dir": str(run),
            "data": {"train": prompts, "prompts_per_step": 1},
            "models": {"total": {"role": f"{__name__}:Total"}},
            "checkpoint": {"every": 2, "keep": 9},
        }
        return [
            row["total/total"]
            for row in cf.run(config | changes, flow, local=True, allow_changes=True, on_step=on_step)
        ]

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(disk, "replace_file_by_blocks", hooked)
    return train


def saved(run):
    """Each checkpoint's total."""
    checkpoints = Checkpoints(Folder(run), keep=1)
    return {step: read_model_state(checkpoints.at(step), "total")["total"][0] for step in checkpoints.steps()}


def until(event, held=2):
    def in_write(step, blocks):
        assert step != held or event.wait(60)

    return in_write


def opened_by(monkeypatch, method):
    """An event that is set once the driver calls this method while a save is pending."""
    gate, original = threading.Event(), getattr(BackgroundSaves, method)
    monkeypatch.setattr(BackgroundSaves, method, lambda self: (self._pending and gate.set(), original(self)))
    return gate


def test_training_goes_on_during_a_write_which_holds_the_state_of_its_step(train, run):
    gate, seen = threading.Event(), []

    def in_step(step):
        if step == 4:
            seen.append(saved(run))
            gate.set()

    assert train(in_step, until(gate)) == [1, 3, 6, 10]
    assert seen == [{}] and saved(run) == {2: 3, 4: 10}


def test_a_rank_takes_no_further_copy_until_its_write_has_ended(train, run, monkeypatch):
    order, next_step = [], threading.Event()

    def in_write(step, blocks):
        assert step != 1 or next_step.wait(60)
        threading.Event().wait(0.05)
        yield from blocks
        order.append("written")

    monkeypatch.setattr(Total, "state_dict", lambda self: (order.append("copied"), {"total": self.total})[1])
    train(lambda step: step == 2 and next_step.set(), in_write, steps=3, checkpoint={"every": 1})
    assert order == ["copied", "written"] * 3


def test_a_run_is_exported_and_finished_only_after_its_last_commit(train, run, monkeypatch):
    gate, seen = opened_by(monkeypatch, "wait"), []
    monkeypatch.setattr(Total, "export", lambda self, folder: seen.append(saved(run)))
    train(in_write=until(gate), steps=2)
    assert seen == [{2: 3}]


def test_a_failure_in_the_next_step_commits_the_save_first(train, run, monkeypatch):
    with pytest.raises(cf.RunFailed, match="ZeroDivisionError"):
        train(lambda step: 1 / (step - 3), until(opened_by(monkeypatch, "settle")))
    assert saved(run) == {2: 3}


def test_an_error_in_on_step_loses_no_checkpoint(train, run):
    with pytest.raises((ZeroDivisionError, cf.RunFailed)):
        train(on_step=lambda row: 1 / (row["step"] - 2))
    assert saved(run) == {2: 3}


def test_a_step_that_saves_is_ended_although_the_next_has_failed_before_it(train, run):
    @cf.op(scope="batch")
    def late(value):
        return 0

    def flow(models, batch):
        done = models.total.add(batch)
        for _ in range(4):  # which the next step's first call overtakes
            with cf.after(done):
                done = late(batch.prompt)

    with pytest.raises(cf.RunFailed, match="ZeroDivisionError"):
        train(lambda step: 1 / (step - 3), flow=flow)
    assert saved(run) == {2: 3}


def test_a_signal_commits_the_save_under_way(train, run, monkeypatch):
    gate = opened_by(monkeypatch, "wait")
    with pytest.raises(cf.RunFailed, match="stopped by a signal after step 2"):
        train(lambda step: step == 2 and signal.raise_signal(signal.SIGTERM), until(gate))
    assert saved(run) == {2: 3}


@pytest.mark.parametrize("fatal", [4, 6])
def test_a_full_disk_ends_the_run_and_leaves_the_previous_checkpoint(train, run, fatal):
    def in_write(step, blocks):
        yield next(blocks)
        if step == fatal:
            raise OSError(errno.ENOSPC, "No space left on device")
        yield from blocks

    message = f"(?s)writing the checkpoint of step {fatal} failed on total rank 0.*No space left.*free some space"
    with pytest.raises(cf.RunFailed, match=message):
        train(in_write=in_write, steps=6, checkpoint={"every": 2, "keep": 1})
    assert list(saved(run)) == [fatal - 2] and json.loads((run / "run.json").read_text())["finished_step"] is None
    assert train(steps=6) == [1, 3, 6, 10, 15, 21]
    assert all(name.startswith("step-") for name in os.listdir(run / "checkpoints"))


def test_a_stuck_write_is_noticed_and_spoils_nothing_when_it_wakes(train, run, capsys):
    gate, stuck = threading.Event(), []

    def in_write(step, blocks):
        if step == 4 and not stuck:
            stuck.append(threading.current_thread())
            gate.wait(60)

    assert train(in_write=in_write, faults={"hang_seconds": 0.5}) == [1, 3, 6, 10]
    assert "total rank 0 hung in writing the checkpoint of step 4" in capsys.readouterr().err
    before = contents(run)
    gate.set()
    stuck[0].join()
    assert contents(run) == before and saved(run) == {2: 3, 4: 10}


def test_a_slow_write_is_no_hang(train, run, monkeypatch):
    def in_write(step, blocks):
        for block in blocks:
            threading.Event().wait(0.01)
            yield block

    monkeypatch.setattr("chatflow.storage.piece_files._WRITE_BYTES", 8)  # over 1.5 s in all
    assert train(in_write=in_write, steps=1, faults={"hang_seconds": 1, "max_restarts": 0}) == [1]


@pytest.mark.parametrize("writer_died", [False, True])
def test_a_lost_worker_s_save_is_committed_only_if_its_write_can_end(train, run, monkeypatch, writer_died):
    gate, wait, lost, trained = opened_by(monkeypatch, "settle"), LocalExecutor.wait, [], []

    def losing(executor, seconds):
        if executor._queue and executor._queue[0][1].step == 3 and not lost:
            lost.append(executor._queue.popleft())
            if writer_died:
                executor._workers[GroupId("total")].writer.publish = lambda *_: None
                executor._writes[GroupId("total"), attempts[0]] = WriteReport(died=True)
            raise WorkerLost("total died", GroupId("total"))
        return wait(executor, seconds)

    attempts, begin = [], Checkpoints.begin
    monkeypatch.setattr(Checkpoints, "begin", lambda *args: (attempts.append((new := begin(*args)).name), new)[1])
    monkeypatch.setattr(LocalExecutor, "wait", losing)
    assert train(trained.append, until(gate)) == [1, 3, 6, 10]
    assert trained == [1, 2] * writer_died + [1, 2, 3, 4]
    assert sorted(os.listdir(run / "checkpoints")) == ["step-2", "step-4"] and saved(run) == {2: 3, 4: 10}


@pytest.mark.parametrize("offset", [20, -20], ids=["header", "values"])
def test_damage_that_a_worker_meets_leads_to_an_older_checkpoint_or_a_refusal(train, run, capsys, offset):
    train(steps=6)
    for step in (2, 4, 6):
        flip(run / f"checkpoints/step-{step}/total/rank-00000-000.safetensors", offset)
    before = (run / "metrics.jsonl").read_bytes(), contents(run / "checkpoints")
    with pytest.raises(cf.Refused, match="no whole checkpoint to go on from"):
        train(steps=7, faults={"max_restarts": 0})
    assert ((run / "metrics.jsonl").read_bytes(), contents(run / "checkpoints")) == before

    flip(run / "checkpoints/step-2/total/rank-00000-000.safetensors", offset)
    Folder(run).remove("export")
    with pytest.raises(cf.Refused, match="no whole checkpoint of step 6 to export from"):
        train(steps=6)
    assert train(steps=7, faults={"max_restarts": 0}) == [1, 3, 6, 10, 15, 21, 28]
    assert "step-4 is damaged and was passed over: total/rank-00000-000.safetensors fails" in capsys.readouterr().err
    assert saved(run) == {2: 3, 4: 10, 6: 21, 7: 28}


def test_the_driver_reads_no_tensor(train, run, monkeypatch):
    train()
    readers, opened = set(), Folder._at

    def at(self, name, verb):
        if verb == "read" and name.endswith(".safetensors"):
            readers.add(running_call() and running_call().name)
        return opened(self, name, verb)

    monkeypatch.setattr(Folder, "_at", at)
    train(steps=6, checkpoint={"every": 1, "keep": 4})
    assert readers == {"restore:total"}


FRAGILE = '''
import os, signal, time
from pathlib import Path

import torch

import chatflow as cf
from chatflow.storage import disk

class Fragile(cf.Role):
    """In the first write of step 4, rank 0 damages the checkpoint of step 3 and is killed."""

    def setup(self):
        self.total, replace, mark = torch.zeros(9000), disk.replace_file_by_blocks, Path(self.config.params["mark"])

        def dying(target, blocks):
            if self.mesh.rank == 0 and "attempt-4" in str(target) and not mark.exists():
                while not (file := target.parents[2] / "step-3/total/rank-00001-000.safetensors").exists():
                    time.sleep(0.01)
                file.write_bytes(file.read_bytes()[:-1] + b"!")
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            replace(target, blocks)

        disk.replace_file_by_blocks = dying

    @cf.method(writes=True, scope="batch")
    def add(self, batch):
        self.total += self.step

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
'''


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
def test_on_ray_a_rank_dies_in_its_write_and_the_checkpoint_before_is_damaged(tmp_path, run, capsys):
    (role := tmp_path / "fragile.py").write_text(FRAGILE)
    config = {
        "steps": 4,
        "output_dir": str(run),
        "data": {"train": write_rows(tmp_path / "prompts.jsonl", [{"prompt": "p"}]), "prompts_per_step": 1},
        "models": {"total": {"role": f"{role}:Fragile", "pool": "main", "params": {"mark": str(tmp_path / "mark")}}},
        "pools": {"main": {"devices": 2}},
        "checkpoint": {"every": 1, "keep": 9},
        "faults": {"max_restarts": 1},
    }
    cf.run(config, lambda models, batch: models.total.add(batch))
    assert re.search(r"(?s)total rank 0 .*died in .*step-3 is damaged", capsys.readouterr().err)
    assert saved(run) == {1: 1, 2: 3, 3: 6, 4: 10} and len(os.listdir(run / "checkpoints")) == 4


def test_a_resume_that_changes_a_model_which_was_never_saved_is_refused(train, run):
    def adding_twice(models, batch):
        models.total.add(batch)
        models.other.add(batch)

    train(steps=2)
    saved_before, models = saved(run), {name: {"role": f"{__name__}:Total"} for name in ("total", "other")}
    with pytest.raises(cf.Refused, match=r"models\.other: .* step 2 does not hold it.*chatflow fork"):
        train(steps=3, flow=adding_twice, models=models)
    assert saved(run) == saved_before


def test_a_pool_grows_at_a_checkpoint_and_no_step_runs_twice(train, monkeypatch):
    happened = []
    monkeypatch.setattr(Recovery, "can_grow", lambda recovery: "resize" not in happened)
    monkeypatch.setattr(Recovery, "resize", lambda recovery: happened.append("resize"))
    assert train(in_step=happened.append) == [1, 3, 6, 10]
    assert happened == [1, 2, "resize", 3, 4]
