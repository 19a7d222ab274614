"""Streaming and bounded staleness, in whole runs."""

import itertools
import json
import math
import signal
from collections import Counter

import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.records.errors import WorkerLost
from chatflow.records.groups import GroupId
from chatflow.runtime.local import LocalExecutor
from scripts.harness.runs import assert_same_run, assert_same_update, metrics, read_rows, samples, weights, write_rows
from scripts.harness.tiny import save_tiny_lm
from tests import plain

ELSEWHERE = {
    "pools": {"main": {"devices": 1}, "gen": {"devices": 2}},
    "models": {"actor": {"calls": {"generate": {"pool": "gen"}}}},
}


def ages(run):
    return Counter(row["step"] - 1 - row["policy_version"] for row in samples(run))


def prompts_of(run):
    return [(row["step"], row["prompt_index"], row["sample_index"]) for row in samples(run)]


def test_calls_of_different_sizes_give_the_unchunked_result(shelf, tmp_path):
    sizes = {"actor.generate": 2, "reward.score": 1, "ref.logprobs": 3, "gae": 4}
    cf.run(shelf.ppo(tmp_path / "whole"), local=True)
    cf.run(shelf.ppo(tmp_path / "parts", schedule={"prompts_per_call": sizes}), local=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole", shelf.lm)
    tasks = Counter(task["name"] for task in read_rows(tmp_path / "parts/tasks.jsonl") if task["step"] == 1)
    assert [tasks[name] for name in (*sizes, "critic.values")] == [3, 5, 2, 2, 1]


@pytest.mark.parametrize(
    ("name", "message"), [("reward.scor", 'did you mean "reward.score"'), ("actor.train", "cannot be split")]
)
def test_a_size_for_no_call_or_for_a_whole_one_is_refused(shelf, tmp_path, name, message):
    with pytest.raises(cf.Refused, match=f"schedule.prompts_per_call.{name}: .*{message}"):
        cf.run(shelf.grpo(tmp_path, schedule={"prompts_per_call": {name: 2}}), local=True)


@pytest.mark.parametrize("placement", [{}, ELSEWHERE], ids=["colocated", "copy"])
@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_stale_runs_keep_the_bound_and_train_each_prompt_once_also_after_a_resume(shelf, tmp_path, recipe, placement):
    config = getattr(shelf, recipe)
    cf.run(config(tmp_path / "plain", steps=7), local=True)
    settings = {"schedule": {"max_staleness": 2, "chunks": 2}, "data": {"eval": shelf.prompts}, **placement}
    for steps in (4, 7):
        cf.run(config(tmp_path / "stale", steps=steps, **settings), local=True)
    assert prompts_of(tmp_path / "stale") == prompts_of(tmp_path / "plain")
    assert set(ages(tmp_path / "stale")) == {0, 1, 2}
    assert {row["policy_version"] for row in samples(tmp_path / "stale", 5)} == {4}


class Flattened(cf.Policy):
    """Its own way of training makes all tokens equally likely."""

    def train(self, loss, seqs, **_):
        self.model.network.model.get_output_embeddings().weight.data.zero_()


def test_nothing_cached_for_sampling_outlasts_a_subclasss_own_change_of_the_weights(shelf, tmp_path):
    untied, run = save_tiny_lm(tmp_path / "lm", tie_word_embeddings=False), tmp_path / "run"
    models = {"actor": {"role": f"{__file__}:Flattened", "path": untied}}
    cf.run(shelf.grpo(run, steps=3, schedule={"max_staleness": 1}, models=models), local=True)
    first, last = ([each for row in samples(run, step) for each in row["logprobs"]] for step in (1, 3))
    assert max(first) - min(first) > 0.1
    assert last == pytest.approx([-math.log(300)] * len(last), abs=1e-4)


def test_a_stale_update_is_the_decoupled_objectives(shelf, tmp_path):
    """Both steps sample from the first weights, so the second's tokens need importance weights."""
    settings = {"schedule": {"max_staleness": 1}, "params": {"kl_coef": 0.0}, "models": {"ref": None}}
    cf.run(shelf.grpo(tmp_path, **settings, checkpoint={"every": 1}), local=True)
    assert ages(tmp_path) == {0: 12, 1: 12}

    model = plain.load_lm(shelf.lm)
    for step in (1, 2):
        rows = samples(tmp_path, step)
        ids, attention, mask = plain.pad(rows)
        logprobs = plain.logprobs(model, ids, attention, 0.8)[mask.bool()]
        rewards = torch.tensor([row["reward"] for row in rows]).view(-1, 3)
        advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
        advantages = advantages.repeat_interleave(torch.tensor([len(row["logprobs"]) for row in rows]))
        weight = (logprobs.detach() - torch.tensor([x for row in rows for x in row["logprobs"]])).exp().clamp(max=2)
        (-weight * advantages * logprobs).mean().backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        model.zero_grad()
    assert (weight - 1).abs().max() > 0.2  # the plain objective would have clipped these
    exported = weights(tmp_path / "export/actor")
    assert_same_update(weights(shelf.lm), exported, {name: model.state_dict()[name] for name in exported})


def test_a_checkpoint_loses_no_prompt_that_later_steps_drew_before_its_own_refills(shelf, tmp_path):
    passes = cf.op(scope="row")(lambda answer: answer % 2 == 0)
    crash = tmp_path / "crash"

    @cf.op(scope="batch")
    def fragile(score):
        if crash.exists() and (tmp_path / "run/checkpoints/step-1").exists():
            raise ValueError("the job dies")
        return score

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2)
        score = models.reward.score(seqs)
        cf.keep_groups(passes(seqs.answer))
        models.actor.train(losses.clip, seqs, advantages=ops.whiten(fragile(score)), old=seqs.logprobs)

    data = write_rows(tmp_path / "data.jsonl", [{"prompt": "a", "answer": index} for index in range(99)])
    settings = {"schedule": {"max_staleness": 2}, "checkpoint": {"every": 1, "keep": 9}, "params": None, "steps": 4}
    config = shelf.grpo(tmp_path / "run", data={"train": data, "shuffle": False, "prompts_per_step": 2}, **settings)
    crash.touch()
    with pytest.raises(cf.RunFailed, match="the job dies"):
        cf.run(config, flow, local=True)
    last = max((tmp_path / "run/checkpoints").glob("step-?"))
    assert json.loads(next(last.glob("*.json")).read_text())["state"]["data"]["pending"]
    crash.unlink()
    cf.run(config, flow, local=True)
    assert sorted(row["prompt_index"] for row in samples(tmp_path / "run")[::2]) == list(range(0, 16, 2))


@pytest.mark.parametrize("fault", [GroupId("actor"), GroupId("actor", "generate"), "signal"], ids=str)
def test_a_fault_with_rows_in_flight_loses_no_prompt_and_repeats_none(shelf, tmp_path, monkeypatch, fault):
    cf.run(shelf.grpo(tmp_path / "plain", steps=6), local=True)
    config = shelf.grpo(
        tmp_path / "run", steps=6, schedule={"max_staleness": 2, "chunks": 2}, checkpoint={"every": 2}, **ELSEWHERE
    )
    wait, slices = LocalExecutor.wait, itertools.count()

    def faulty(executor, seconds):
        ended = wait(executor, seconds)
        if any(task.step == 5 and task.chunk < 0 for task, _ in ended) and not next(slices):
            if fault != "signal":
                raise WorkerLost("it died", fault)
            signal.raise_signal(signal.SIGTERM)
        return ended

    monkeypatch.setattr(LocalExecutor, "wait", faulty)
    if fault == "signal":
        with pytest.raises(cf.RunFailed, match="stopped by a signal"):
            cf.run(config, local=True)
    cf.run(config, local=True)
    assert next(slices) > 1
    assert prompts_of(tmp_path / "run") == prompts_of(tmp_path / "plain")
    assert set(ages(tmp_path / "run")) <= {0, 1, 2}


def test_a_copy_has_the_restored_weights_also_where_the_flow_trains_before_it_samples(shelf, tmp_path):
    def flow(models, batch):
        models.actor.train(losses.nll, models.actor.encode(batch, "prompt"))
        models.reward.score(models.actor.generate(batch))

    for steps in (3, 4):
        config = shelf.grpo(tmp_path, steps=steps, params=None, schedule={"max_staleness": 1}, **ELSEWHERE)
        cf.run(config, flow, local=True)
    assert min(row["policy_version"] for row in samples(tmp_path, 4)) >= 3


@pytest.mark.ray
def test_replicas_on_their_own_devices_sample_within_the_bound_and_rewards_use_every_op_worker(
    shelf, tmp_path, shared_ray
):
    cf.run(shelf.grpo(tmp_path, steps=6, schedule={"max_staleness": 1, "op_workers": 2}, **ELSEWHERE))
    assert set(ages(tmp_path)) == {0, 1}
    assert len(samples(tmp_path)) == 6 * 12
    assert all(row["actor/staleness"] <= 1 for row in metrics(tmp_path))
    scoring = [task for task in read_rows(tmp_path / "tasks.jsonl") if task["name"] == "reward.score"]
    assert {task["devices"][0] for task in scoring} == {"ops-0", "ops-1"}
