"""Planted faults, each of which must be laid at the right node."""

import sys
from types import SimpleNamespace

import pytest
import torch

from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.models.packed import attention, packing
from chatflow.models.top_tokens import TopTokens
from chatflow.rollout.builtin import eager_attention
from chatflow.training.deepspeed.backend import DeepSpeedBackend
from chatflow.training.weights import Weights
from chatflow.verify.run import verify_job
from scripts.harness.runs import merge
from scripts.harness.tiny import save_biased_qwen2
from tests.verify.verdicts import row, verify, with_flow

FLOW = """
def compute_flow(models, batch):
    seqs = models.actor.generate(batch, n=4)
    advantages = {advantages}(models.reward.score(seqs))
    models.actor.train({loss}, seqs, advantages=advantages, old=seqs.logprobs)
"""


def with_code(shelf, folder, code, advantages="ops.group_advantages", loss="losses.clip", **changes):
    config = shelf.grpo(folder / "run", **changes)
    return with_flow(config, folder, code + FLOW.format(advantages=advantages, loss=loss))


def test_a_sampler_that_rounds_its_attention_scores(shelf, tmp_path, monkeypatch):
    monkeypatch.setattr(eager_attention, "float32_product", lambda left, right: torch.matmul(left, right).float())
    model = {"path": save_biased_qwen2(tmp_path / "qwen2"), "dtype": "bfloat16"}
    verdict = verify(shelf.grpo(tmp_path / "run", models={"actor": model, "ref": model}), tmp_path)
    assert verdict["first_difference"] == "actor.generate"
    assert row(verdict, "ref.logprobs")["status"] == "agrees"


@pytest.mark.parametrize("fault", ["misses a block", "names other ids"])
def test_likeliest_tokens_that_are_wrong(shelf, tmp_path, monkeypatch, fault):
    def add(self, logits, start, real=TopTokens.add):
        real(self, logits[:, :150] if fault == "misses a block" else logits.flip(1), start)

    monkeypatch.setattr(TopTokens, "add", add)
    models = {"teacher": shelf.policy(path=shelf.other_lm)}
    config = shelf.grpo(tmp_path / "run", compute_flow="distill_top_k", models=models)
    assert verify(config, tmp_path)["first_difference"] == "teacher.top_logprobs"


CENTRING = """
@cf.loss
def centring(logprobs, advantages, old):
    return -(advantages - advantages.mean()) * (logprobs - old).exp()
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 4096], ids=["a row at a time", "all rows at once"])
def test_a_loss_that_centres_within_its_micro_batch(shelf, tmp_path, tokens, dtype):
    changes = {"models": {"actor": {"micro_batch_tokens": tokens, "dtype": dtype}}, "sampling": {"stop_ids": []}}
    verdict = verify(with_code(shelf, tmp_path, CENTRING, loss="centring", **changes), tmp_path)
    assert verdict["first_difference"] == "actor.train"
    assert "share a micro-batch" in verdict["likely_causes"]


def test_a_loss_that_declares_the_group_that_it_centres_in_agrees(shelf, tmp_path):
    code = """
@cf.loss(scope="group", per="row")
def centring(logprobs, advantages, old, rows):
    means = (rows.group_sum(advantages) / 4).repeat_interleave(4)
    return -(advantages - means) * rows.sum(logprobs)
"""
    config = with_code(shelf, tmp_path, code, advantages="", loss="centring")
    assert verify(config, tmp_path)["first_difference"] is None


STATEFUL = {
    "row, with a running mean": """
seen = []

@cf.op(scope="row")
def shaped(score):
    seen.append(score)
    return score - sum(seen) / len(seen)
""",
    "row, with the row before": """
class Last:
    score = 0.0

@cf.op(scope="row")
def shaped(score):
    before, Last.score = Last.score, score
    return score - before
""",
    "group, that needs the batch": """
groups = []

@cf.op(scope="group")
def shaped(score):
    groups.append(score)
    return (score - score.mean()) / (torch.cat(groups).std() + 1e-6)
""",
}


@pytest.mark.parametrize("case", STATEFUL)
def test_an_op_whose_scope_is_too_narrow(shelf, tmp_path, case):
    verdict = verify(with_code(shelf, tmp_path, STATEFUL[case], advantages="shaped"), tmp_path)
    assert verdict["first_difference"] == "shaped"
    assert row(verdict, "actor.train")["status"] == "agrees"  # it gets the recorded advantages on both sides


def test_a_method_and_a_reward_function_that_need_the_batch(shelf, tmp_path):
    code = """
class Centre(cf.Role):
    @cf.method
    def centre(self, score):
        return score - score.mean()

def ranked(completions):
    return [len(text) / max(1, sum(map(len, completions))) for text in completions]
"""
    models = {
        "centre": {"role": f"{tmp_path}/flow.py:Centre"},
        "reward": {"functions": [f"{tmp_path}/flow.py:ranked"]},
    }
    verdict = verify(with_code(shelf, tmp_path, code, advantages="models.centre.centre", models=models), tmp_path)
    assert verdict["first_difference"] == "reward.score"
    assert row(verdict, "centre.centre")["status"] == "differs"


def test_a_judge_that_gives_two_results_is_not_repeatable_and_no_difference(shelf, tmp_path):
    code = """
import random

async def judge(completions):
    return [random.SystemRandom().random() for _ in completions]
"""
    models = {"reward": {"functions": [f"{tmp_path}/flow.py:judge"]}}
    verdict = verify(with_code(shelf, tmp_path, code, models=models), tmp_path)
    assert verdict["first_difference"] is None
    assert row(verdict, "reward.score")["status"] == "not repeatable"


UNREDUCED = """
from chatflow.training.deepspeed.backend import DeepSpeedBackend

step = DeepSpeedBackend._step_replicated

def step_with_own_gradient(engine):
    reduce = engine._deepspeed.buffered_allreduce_fallback

    def reduce_and_forget(**options):
        own = [parameter.grad.clone() for parameter in engine._trained]
        reduce(**options)
        if engine._mesh.rank == 1:
            for parameter, gradient in zip(engine._trained, own):
                parameter.grad.copy_(gradient)

    engine._deepspeed.buffered_allreduce_fallback = reduce_and_forget
    return step(engine)

import ray
if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
    DeepSpeedBackend._step_replicated = step_with_own_gradient
"""


def test_a_gradient_that_one_rank_fails_to_reduce(shelf, tmp_path, shared_ray):
    verdict = verify(with_code(shelf, tmp_path, UNREDUCED, pools={"main": {"devices": 2}}), tmp_path, local=False)
    assert verdict["first_difference"] == "actor.train"
    assert "on rank 1" in verdict["likely_causes"]


@pytest.mark.parametrize("rewards", ["differ", "are equal"])
def test_a_wrong_scale_that_adam_and_clipping_would_hide(shelf, tmp_path, monkeypatch, rewards):
    update = DeepSpeedBackend._step_replicated

    def doubled(engine):
        for parameter in engine._trained:
            parameter.grad *= 2
        return update(engine)

    monkeypatch.setattr(DeepSpeedBackend, "_step_replicated", doubled)
    models = {"actor": {"optimizer": {"name": "adamw", "max_grad_norm": 1e-9}}}
    code = f'@cf.op(scope="row")\ndef scaled(score):\n    return score * {rewards == "differ"}\n'
    verdict = verify(with_code(shelf, tmp_path, code, advantages="scaled", models=models), tmp_path)
    assert verdict["first_difference"] == "actor.train"
    assert row(verdict, "actor.train")["difference"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weight_that_a_sync_misses(shelf, tmp_path, monkeypatch, dtype):
    """The rate is so low that the update leaves the weight as it was."""
    load = Weights.load_weights

    def all_but_one(weights, pairs, mix=1.0):
        load(weights, (pair for pair in pairs if not pair[0].endswith("model.norm.weight")), mix)

    monkeypatch.setattr(Weights, "load_weights", all_but_one)
    actor = {"dtype": dtype, "optimizer": {"lr": 1e-9}, "calls": {"generate": {"devices": [0, 1]}}}
    config = shelf.grpo(tmp_path / "run", models={"actor": actor})
    verdict = verify(config, tmp_path)
    assert verdict["first_difference"] == "actor.generate"
    assert "model.norm.weight" in verdict["likely_causes"]

    flow = FLOW.format(advantages="", loss="losses.clip") + "    cf.sync(models.actor, models.ref)\n"
    config = with_flow(merge(config, {"models": {"actor": {"calls": None}}}), tmp_path, flow)
    assert verify(config, tmp_path)["first_difference"] == "ref.sync"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_leak_into_each_other_in_a_pack(shelf, tmp_path, monkeypatch, dtype):
    """The rows lie end to end, and each sees those before it."""
    start = attention.PackedAttention.__init__

    def leaking(self, packed, *options):
        whole = packing.Span(range(len(packed.tokens)))
        start(self, packing.Packing(packed.tokens, packed.positions, (whole,), packed.reads), *options)

    # Loading probes the packed path, and would fall back to padding if it leaked there too.
    monkeypatch.setattr("chatflow.models.probe.agree", lambda *_: True)
    monkeypatch.setattr(attention.PackedAttention, "__init__", leaking)
    config = shelf.grpo(tmp_path / "run", models={"actor": {"dtype": dtype}, "ref": {"dtype": dtype}})
    verdict = verify(config, tmp_path)
    assert verdict["first_difference"] == "ref.logprobs"
    assert [row(verdict, name)["status"] for name in ("actor.generate", "actor.train")] == ["agrees", "differs"]


def test_a_ray_that_was_started_earlier_counts_as_a_cluster(shelf, tmp_path, monkeypatch):
    """Its other nodes would not see this machine's folder for temporary files."""

    def stop_at(job, scratch, given):
        raise LookupError(scratch)

    job = preflight(load_config(shelf.grpo(tmp_path / "run")))
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True))
    monkeypatch.setattr("chatflow.verify.run.shortened", stop_at)
    with pytest.raises(LookupError) as stopped:
        verify_job(job, local=False)
    assert stopped.value.args[0].parent == tmp_path.resolve()
