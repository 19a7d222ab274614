"""Whole steps against padded, plain-transformers implementations of the papers' formulas."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import chatflow as cf
from scripts.harness.runs import assert_same_update, metrics, samples, weights
from scripts.harness.tiny import save_tiny_lm
from tests import plain

TEMPERATURE, LR = 0.8, 0.05


def clipped(new, old, advantages):
    ratio = (new - old).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_grpo_steps_match_the_reference(shelf, tmp_path, arch):
    path, run = save_tiny_lm(tmp_path / "lm", arch), tmp_path / "run"
    cf.run(shelf.grpo(run, models={"actor": {"path": path}}), local=True)

    actor, ref = plain.load_lm(path), plain.load_lm(shelf.other_lm)
    for step in (1, 2):
        rows = samples(run, step)
        ids, attention, mask = plain.pad(rows)
        rewards = torch.tensor([row["reward"] for row in rows], dtype=torch.float64).view(4, 3)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        new = plain.logprobs(actor, ids, attention, TEMPERATURE)
        gap = plain.logprobs(ref, ids, attention, TEMPERATURE).detach() - new
        loss = clipped(new, new.detach(), advantages.float().view(-1, 1)) + 0.04 * (gap.exp() - gap - 1).clamp(max=10)
        plain.sgd(actor.parameters(), plain.masked_mean(loss, mask), LR)

        logged = metrics(run)[step - 1]
        assert logged["kl"] == pytest.approx(-(gap * mask).sum(1).mean().item(), abs=1e-3)
        assert logged["reward"] == pytest.approx(rewards.mean().item())
        assert logged["completion_tokens"] == mask.sum()
        assert logged["logprob_gap"] < 1e-5
    assert_same_update(weights(path), weights(run / "export/actor"), plain.named_weights(actor))


def classify(path, text):
    model = AutoModelForSequenceClassification.from_pretrained(path)
    return model(AutoTokenizer.from_pretrained(path)(text, return_tensors="pt").input_ids).logits.softmax(-1)[0, 1]


def gae(rewards, values, mask, lam):
    values, advantages = values * mask, torch.zeros_like(rewards)
    for t in reversed(range(rewards.shape[1])):
        last = t + 1 == rewards.shape[1]
        delta = rewards[:, t] + (0 if last else values[:, t + 1]) - values[:, t]
        advantages[:, t] = mask[:, t] * (delta + (0 if last else lam * advantages[:, t + 1]))
    return advantages, advantages + values


@pytest.mark.parametrize(("mini_batches", "epochs"), [(1, 1), (2, 2)])
def test_ppo_steps_match_the_reference(shelf, tmp_path, mini_batches, epochs):
    params = {"mini_batches": mini_batches, "epochs": epochs}
    cf.run(shelf.ppo(tmp_path, params=params), local=True)

    actor, ref = plain.load_lm(shelf.lm), plain.load_lm(shelf.other_lm)
    trunk, head = plain.load_lm(shelf.lm).model, torch.nn.Linear(32, 1, bias=False)
    torch.nn.init.zeros_(head.weight)

    def value_of(ids, attention):
        return head(trunk(input_ids=ids, attention_mask=attention).last_hidden_state)[:, :-1, 0]

    for step in (1, 2):
        rows = samples(tmp_path, step)
        ids, attention, mask = plain.pad(rows)
        with torch.no_grad():
            old, old_values = plain.logprobs(actor, ids, attention, TEMPERATURE), value_of(ids, attention)
            rewards = -0.05 * (old - plain.logprobs(ref, ids, attention, TEMPERATURE)) * mask
            for index, row in enumerate(rows):
                score = classify(shelf.classifier, row["prompt"] + row["completion"])
                assert row["reward"] == pytest.approx(score.item(), abs=1e-5)
                rewards[index, attention[index].sum() - 2] += score
        advantages, returns = gae(rewards, old_values, mask, 0.95)
        chosen = advantages[mask.bool()]
        advantages = (advantages - chosen.mean()) / (chosen.var() + 1e-8).sqrt()

        for part in ([slice(0, 5)] if mini_batches == 1 else [slice(0, 2), slice(2, 5)]) * epochs:
            values = value_of(ids[part], attention[part])
            held = torch.max(torch.min(values, old_values[part] + 0.2), old_values[part] - 0.2)
            error = 0.5 * torch.max((values - returns[part]) ** 2, (held - returns[part]) ** 2)
            plain.sgd([*trunk.parameters(), *head.parameters()], plain.masked_mean(error, mask[part]), LR)
            new = plain.logprobs(actor, ids[part], attention[part], TEMPERATURE)
            loss = clipped(new, old[part], advantages[part])
            plain.sgd(actor.parameters(), plain.masked_mean(loss, mask[part]), LR)

    start = weights(shelf.lm)
    assert_same_update(start, weights(tmp_path / "export/actor"), plain.named_weights(actor))
    critic = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export/critic")
    expected = {f"model.{name}": value for name, value in plain.named_weights(trunk).items()}
    expected |= {f"score.{name}": value for name, value in plain.named_weights(head).items()}
    assert_same_update(start, plain.named_weights(critic), expected)
