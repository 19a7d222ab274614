"""`generate` in parts. A slice of next to no time is one forward pass, or one for each stage."""

import numpy as np
import pytest
import torch

from chatflow import losses
from chatflow.config.schema import ScheduleConfig
from chatflow.data.batch import Batch, ids_of
from chatflow.parallel.forwards import replaced_by
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import RunFailed
from chatflow.rollout.engine import SamplingEngine
from scripts.harness.driven_roles import SGD, DrivenRole
from scripts.harness.ranks import as_if_large, run_ranks
from scripts.harness.tiny import save_tiny_lm
from tests.engines import ALONE, INSTANT, assert_same, drain, prompts, whole
from tests.models.architectures import save
from tests.models.reference import assert_close, plain_lm, plain_scores, row
from tests.rollout.sampled import counting_tokens


def sliced_equals_whole(mesh, path, **settings):
    if settings.get("parallel"):
        as_if_large()
    worker = DrivenRole(mesh, "policy", path, **settings)
    calls = {1: (worker.prompts(1), 3), 2: (worker.prompts(2), 2), 3: (prompts("a long one " * 3, "b"), 1)}
    options = {1: {}, 2: {}, 3: {"temperature": 0}}
    expected = {step: whole(worker, step, *calls[step], **options[step]) for step in calls}
    for step in calls:
        worker.call(step, "begin_rollouts", step, *calls[step], **options[step])
        worker.call(step, "advance_rollouts", INSTANT)
    assert_same(whole(worker, 2, *calls[2]), expected[2])
    drain(worker, lambda: worker.call(1, "logprobs", expected[3]))
    for step in calls:
        assert_same(worker.call(step, "collect_rollouts", step), expected[step])
    assert worker.role.unfinished_rollouts() == {}


@pytest.mark.parametrize(("name", "budget"), [("llama", 4096), ("llama", 60), ("bloom", 60)])
def test_slices_give_what_generate_gives_whatever_runs_between_them(tmp_path, name, budget):
    sliced_equals_whole(ALONE, save(tmp_path, name), kv_cache_tokens=budget)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {}], ids=["tp", "pp", "zero3"])
def test_the_ranks_of_any_layout_stay_in_step(shelf, layout):
    settings = {} if layout else {"optimizer": SGD, "parallel": {"zero": 3}}
    run_ranks(sliced_equals_whole, 2, shelf.lm, kv_cache_tokens=120, **layout, **settings)


def with_two_batches(shelf, budget):
    worker = DrivenRole(ALONE, "policy", shelf.lm, kv_cache_tokens=budget)
    for key, text in enumerate(["a", "b b b"]):
        worker.call(1, "begin_rollouts", key, prompts(text), 12)
    worker.call(1, "advance_rollouts", 0)
    assert worker.role.unfinished_rollouts() == {0: 12, 1: 12}
    return worker


def test_slicing_feeds_no_token_twice(shelf):
    worker = with_two_batches(shelf, 4096)
    with counting_tokens(worker.role.model.network) as fed:
        drain(worker)
    batches = [worker.call(1, "collect_rollouts", key) for key in range(2)]
    assert sum(fed) == sum(len(seqs["prompt_ids"][0]) + sum(seqs["length"]) - len(seqs) for seqs in batches)
    assert not any(replaced_by(module) for module in worker.role.model.network.modules())


def test_the_first_comer_is_served_first(shelf):
    worker, left = with_two_batches(shelf, 20), []
    drain(worker, lambda: left.append(worker.role.unfinished_rollouts()))
    assert next(each[1] for each in left if not each[0]) >= 10


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom"])
def test_each_token_has_the_logprob_and_version_of_the_weights_that_sampled_it(tmp_path, name):
    paths = [save(tmp_path / "0", name), str(tmp_path / "1")]
    other = plain_lm(paths[0])
    torch.manual_seed(0)
    for weight in other.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.1)
    other.save_pretrained(paths[1])
    worker = DrivenRole(ALONE, "policy", paths[0])
    worker.call(1, "begin_rollouts", "key", prompts("one two three four five", "six"), 4)
    for _ in range(3):
        worker.call(1, "advance_rollouts", INSTANT)
    worker.role.load_weights(other.named_parameters())
    worker.role.counters.version = 1
    drain(worker)
    seqs = worker.call(1, "collect_rollouts", "key")

    rows = [row(*pair) for pair in zip(seqs["prompt_ids"], seqs["completion_ids"], strict=True)]
    with torch.no_grad():
        old, new = (plain_scores(plain_lm(path), rows, 0.8)[0] for path in paths)
    assert [0, 0, 0, 1, 1, 1] in [versions.tolist() for versions in seqs["token_versions"]]
    assert_close(np.concatenate(seqs["logprobs"]), torch.where(torch.cat(seqs.token_versions) == 0, old, new))
    assert seqs["policy_version"] == tuple(versions[0] for versions in seqs["token_versions"])
    worker.call(2, "logprobs", seqs)
    gap = worker.metrics[2]["logprob_gap"]
    assert gap.count == torch.cat(seqs.token_versions).sum() and gap.value < 1e-5


def test_training_corrects_for_stale_rows_up_to_the_limit(tmp_path):
    worker = DrivenRole(local_mesh(ALONE.device), "policy", save_tiny_lm(tmp_path), optimizer=SGD)
    worker.role.run_config = worker.role.run_config.model_copy(update={"schedule": ScheduleConfig(max_staleness=1)})
    seqs = worker.call(1, "generate", worker.prompts(1), 2)
    worker.call(1, "begin_rollouts", "key", worker.prompts(3), 2)
    worker.call(1, "advance_rollouts", INSTANT)

    def train(step):
        inputs = {"advantages": [1.0] * len(seqs), "old": seqs.logprobs}
        worker.call(step, "train", losses.clip, seqs, rows=ids_of(seqs), **inputs)

    for step in (1, 1, 2):
        train(step)
    assert [worker.metrics[step]["staleness"].value for step in (1, 2)] == [0, 1]
    assert worker.metrics[2]["importance_weight"].value > 1 and "logprob_gap" not in worker.metrics[2]
    with pytest.raises(RunFailed, match=r"2 steps of training ago, and schedule\.max_staleness is 1"):
        train(3)
    drain(worker)
    worker.call(4, "logprobs", worker.call(4, "collect_rollouts", "key"))
    assert worker.metrics[4]["logprob_gap"].value < 1e-5


def test_an_engine_needs_only_to_add_tokens_and_abandoned_rows_are_gone(shelf):
    class Constant(SamplingEngine):
        def decode(self, rows, go_on):
            rows[0].add(7, -1.0)

    worker = DrivenRole(ALONE, "policy", shelf.lm)
    worker.role.generator.engine = Constant()
    worker.call(1, "begin_rollouts", "dropped", prompts("a"), 2)
    worker.role.abandon_rollouts()
    worker.call(1, "begin_rollouts", "empty", Batch((), {}))
    worker.call(1, "begin_rollouts", "key", batch=prompts("a"), n=2)
    worker.call(1, "advance_rollouts", 60)
    assert worker.role.unfinished_rollouts() == {"empty": 0, "key": 0}
    assert not len(worker.call(1, "collect_rollouts", "empty"))
    assert [ids.tolist() for ids in worker.call(1, "collect_rollouts", "key")["completion_ids"]] == [[7] * 6] * 2
