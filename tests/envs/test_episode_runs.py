"""Whole runs on episodes."""

import random
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

import chatflow as cf
from chatflow import losses, ops
from scripts.harness.runs import assert_same_update, samples, weights, write_rows
from scripts.harness.tiny import save_tiny_lm
from tests import plain
from tests.engines import Echo


class Cue(cf.Env):
    """After the first turn a coin says whether the second must be a letter. Unread, it allows a reward of 0.5."""

    def start(self, row):
        self.letter, self.told = random.Random(self.seed).random() < 0.5, False

    def step(self, text):
        if self.told:
            return None, (text.isascii() and text.strip().isalpha()) == self.letter
        self.told = True
        return "y" if self.letter else "n", 0.0


def grpo(models, batch, *, env):
    seqs = models.actor.generate(batch, n=8, env=env)
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
    return {"reward": seqs.env_reward}


def learn_the_cue(folder, seed):
    actor = {"role": "policy", "path": save_tiny_lm(folder / "lm"), "optimizer": {"lr": 0.005}}
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "go"}] * 100)
    config = {
        "steps": 30,
        "seed": seed,
        "output_dir": str(folder / "run"),
        "data": {"train": rows, "eval": rows, "prompts_per_step": 8},
        "sampling": {"max_new_tokens": 1},
        "eval": {"every": 30},
        "checkpoint": {"every": None},
        "models": {"actor": actor},
    }
    return cf.run(config, lambda models, batch: grpo(models, batch, env=Cue), local=True)


def test_a_tiny_model_learns_to_read_an_observation(tmp_path):
    rows = learn_the_cue(tmp_path, seed=1)
    assert rows[0]["eval/reward"] < 0.6 and rows[-1]["eval/reward"] > 0.9
    assert max(row["logprob_gap"] for row in rows[1:]) < 1e-4


class Flaky(Echo):
    def start(self, row):
        self.turns = 1 + row["sample_index"]
        assert row["prompt_index"] or row["sample_index"]


def ppo(models, batch):
    seqs = models.actor.generate(batch, n=3, env=Flaky)
    values = models.critic.values(seqs)
    rewards = ops.kl_penalty(seqs.env_reward, seqs.logprobs, models.ref.logprobs(seqs), coef=0.1)
    advantages, returns = ops.gae(rewards, values, gamma=0.9, lam=0.8)
    models.critic.train(losses.value, seqs, returns=returns, old=values)
    models.actor.train(losses.clip, seqs, advantages=ops.whiten(advantages), old=seqs.logprobs)
    return {"reward": seqs.env_reward}


def test_ppo_skips_observations_as_a_plain_masked_reference_does(shelf, tmp_path):
    """One episode fails before its first token."""
    torch.manual_seed(0)
    critic = AutoModelForTokenClassification.from_pretrained(shelf.lm, num_labels=1).eval()
    critic.score = torch.nn.Linear(32, 1, bias=False)
    critic.config.architectures = ["LlamaForSequenceClassification"]
    path = save_tiny_lm(tmp_path / "critic")
    critic.save_pretrained(path)
    changes = {"compute_flow": None, "steps": 1, "data": {"prompts_per_step": 3, "shuffle": False}}
    config = shelf.ppo(tmp_path / "run", **changes, models={"reward": None, "critic": {"path": path}})
    (metrics,) = cf.run(config, ppo, local=True)
    failed, *rows = samples(tmp_path / "run")
    assert (failed["finish_reason"], failed["reward"], failed["completion_ids"]) == ("error", None, [])

    actor, (ids, attention, mask) = plain.load_lm(shelf.lm), plain.pad(rows)
    mask[mask.bool()] = torch.tensor([flag for row in rows for flag in row["completion_mask"]]).float()
    logprobs = plain.logprobs(actor, ids, attention, 0.8)
    values = critic(ids, attention).logits[:, :-1, 0]
    kl = (logprobs - plain.logprobs(plain.load_lm(shelf.other_lm), ids, attention, 0.8)).detach()
    advantages = torch.zeros_like(mask)
    for i, row in enumerate(rows):
        score, later, next_value = row["env_reward"], 0.0, 0.0
        for t in reversed(mask[i].nonzero()[:, 0].tolist()):
            later = score - 0.1 * kl[i, t] + 0.9 * next_value - values[i, t].item() + 0.9 * 0.8 * later
            advantages[i, t], score, next_value = later, 0.0, values[i, t].item()
    seen = advantages[mask.bool()]
    value_loss = plain.masked_mean((values - (advantages + values).detach()) ** 2 / 2, mask)
    plain.sgd(critic.parameters(), value_loss, 0.05)
    plain.sgd(actor.parameters(), -plain.masked_mean((advantages - seen.mean()) / seen.std() * logprobs, mask), 0.05)

    for name, start, model in (("actor", shelf.lm, actor), ("critic", path, critic)):
        assert_same_update(weights(start), weights(tmp_path / "run/export" / name), plain.named_weights(model))
    assert metrics["kl"] == pytest.approx(float((kl * mask).sum()) / 9, rel=1e-4)
    assert metrics["completion_tokens"] == mask.sum() < sum(len(row["completion_ids"]) for row in rows)
    assert metrics["reward"] == pytest.approx(fmean(0.5 * (1 + row["sample_index"]) for row in rows))


REWARD = """
def turns(completions, env_transcript, env_reward, finish_reason):
    assert all(isinstance(text, str) or text == whole for text, whole in zip(completions, env_transcript))
    return [len(whole) + reward for whole, reward in zip(env_transcript, env_reward)]
"""


@pytest.mark.parametrize("prompt", ["go", [{"role": "user", "content": "go"}]], ids=["text", "chat"])
def test_a_classifier_and_a_function_see_the_whole_episode(shelf, tmp_path, prompt):
    (tmp_path / "reward.py").write_text(REWARD)
    data = {"train": write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}]), "prompts_per_step": 1}
    config = shelf.ppo(tmp_path / "run", compute_flow=None, steps=1, data=data)
    config["models"]["reward"]["functions"] = [f"{tmp_path}/reward.py:turns"]
    cf.run(config, lambda models, batch: models.reward.score(models.actor.generate(batch, n=2, env=Echo)), local=True)

    model = AutoModelForSequenceClassification.from_pretrained(shelf.classifier)
    tokenizer = AutoTokenizer.from_pretrained(shelf.classifier)
    for row in samples(tmp_path / "run"):
        text = ("" if prompt == "go" else "\n").join(["go", *(turn["content"] for turn in row["env_transcript"])])
        expected = model(torch.tensor([tokenizer.encode(text)])).logits.softmax(-1)[0, 1].item()
        assert row["reward_parts"] == {"classifier": pytest.approx(expected, abs=1e-5), "turns": 5 + 1.5}


class Undescribed(cf.Env):
    tools = (lambda x: x,)


@pytest.mark.parametrize(
    ("env", "message"),
    [(Cue(), "an environment of its own"), (dict, "subclass of cf.Env"), (Undescribed, "<lambda> cannot be described")],
)
def test_a_wrong_environment_is_refused_before_any_work(shelf, tmp_path, env, message):
    config = shelf.grpo(tmp_path, compute_flow=None, params=None)
    with pytest.raises(cf.Refused, match=message):
        cf.run(config, lambda models, batch: grpo(models, batch, env=env), local=True)
