"""`cf.Policy`, `cf.Critic` and `cf.Reward` are public: a subclass loses nothing that the built-in role has."""

import json

import pytest
import torch
from safetensors.torch import load_file

import chatflow as cf
from chatflow import losses, ops
from scripts.harness.runs import assert_identical_run, merge, metrics, read_rows

UNCHANGED = """
import chatflow as cf

class Policy(cf.Policy): pass
class Critic(cf.Critic): pass
class Reward(cf.Reward): pass
"""
PASSING_ON = """
import chatflow as cf

class Policy(cf.Policy):
    def setup(self): super().setup()
    def generate(self, *args, **kwargs): return super().generate(*args, **kwargs)
    def logprobs(self, seqs): return super().logprobs(seqs)
    def train(self, *args, **kwargs): super().train(*args, **kwargs)

class Critic(cf.Critic):
    def values(self, seqs): return super().values(seqs)
    def train(self, objective, rows, *, unused=None, **inputs): super().train(objective, rows, **inputs)

class Reward(cf.Reward):
    def score(self, seqs): return super().score(seqs)
"""
ADAMW = {"optimizer": {"name": "adamw", "lr": 0.01}}


def subclassed(config, folder, code):
    (folder / "roles.py").write_text(code)
    roles = {name: {"role": f"{folder}/roles.py:{each['role'].title()}"} for name, each in config["models"].items()}
    return merge(config, {"output_dir": str(folder / "subclassed"), "models": roles})


def assert_indistinguishable(run, other):
    def numbers(folder):
        return [
            {key: row[key] for key in row if "second" not in key and not key.startswith("time/")}
            for row in metrics(folder)
        ]

    def tasks(folder):
        rows = read_rows(folder / "tasks.jsonl")
        return {
            (row["step"], row["name"], *row["devices"]) for row in rows if row["on_device"] and row["kind"] != "onload"
        }

    assert_identical_run(run, other)
    assert numbers(run) == numbers(other) and {"reward", "kl"} <= numbers(run)[-1].keys()
    assert tasks(run) == tasks(other)
    stored = sorted((other / "checkpoints").glob("*/*/*"))
    assert stored
    for path in stored:
        ours = run / path.relative_to(other)
        if path.suffix == ".json":
            assert json.loads(ours.read_text()) == json.loads(path.read_text())
        else:
            torch.testing.assert_close(load_file(ours), load_file(path), rtol=0, atol=0)


@pytest.mark.parametrize("code", [UNCHANGED, PASSING_ON], ids=["unchanged", "passing-on"])
def test_a_subclass_gives_the_same_samples_metrics_and_checkpoints(shelf, tmp_path, code):
    models = {"actor": ADAMW, "critic": ADAMW, "reward": {"functions": [shelf.letters]}}
    params = {"mini_batches": 2, "kl_target": 0.5, "normalize_values": True}
    config = shelf.ppo(tmp_path / "built-in", models=models, params=params, data={"eval": shelf.prompts})
    cf.run(config, local=True)
    cf.run(subclassed(config, tmp_path, code), local=True)
    assert_indistinguishable(tmp_path / "subclassed", tmp_path / "built-in")


def test_an_override_that_changes_the_mini_batches_is_not_silently_ignored(shelf, tmp_path):
    code = UNCHANGED + "class Policy(cf.Policy):\n"
    code += "    def train(self, *args, **kwargs): super().train(*args, **kwargs | {'mini_batches': 3})"
    with pytest.raises(cf.RunFailed, match="mini_batches=3, and the flow's call has 1"):
        cf.run(subclassed(shelf.grpo(tmp_path), tmp_path, code), local=True)


@pytest.mark.needs("peft")
def test_a_subclass_has_adapters_and_stands_in_for_its_reference(shelf, tmp_path):
    config = shelf.grpo(tmp_path / "built-in", models={"actor": {"lora": {"rank": 2}}, "ref": {"path": shelf.lm}})
    cf.run(config, local=True)
    cf.run(subclassed(config, tmp_path, UNCHANGED), local=True)
    assert_indistinguishable(tmp_path / "subclassed", tmp_path / "built-in")


def test_a_subclass_has_every_layout(shelf, tmp_path, shared_ray):
    actor = {"parallel": {"tp": 2}, "calls": {"generate": {"parallel": {"pp": 2}}}}
    models = {"actor": actor, "critic": {"parallel": {"zero": 3}}, "ref": {"devices": [0, 1]}}
    models["reward"] = {"devices": [1, 2]}
    config = shelf.ppo(tmp_path / "built-in", pools={"main": {"devices": 2}}, models=models)
    cf.run(config)
    cf.run(subclassed(config, tmp_path, UNCHANGED))
    assert_indistinguishable(tmp_path / "subclassed", tmp_path / "built-in")


@pytest.mark.parametrize(("target", "factor"), [(1e-6, 1.1), (1e6, 0.9)])
def test_a_policy_adapts_the_kl_coefficient_without_a_critic_and_across_a_resume(shelf, tmp_path, target, factor):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        ref = models.ref.logprobs(seqs)
        coef = models.actor.adapt_kl(seqs.logprobs, ref, initial=0.05, target=target, rate=0.5)
        advantages = ops.group_advantages(models.reward.score(seqs))
        models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs, ref=ref, kl_coef=coef)

    for steps in (2, 3):
        rows = cf.run(shelf.grpo(tmp_path, params=None, steps=steps), flow, local=True)
    # The error is clipped to a fifth, as in Ziegler et al. (2019), and the rate is a half.
    assert [row["actor/kl_coef"] for row in rows] == pytest.approx([0.05 * factor**step for step in range(3)])
