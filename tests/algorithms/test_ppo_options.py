"""Adaptive KL, critic warm-up, reward clipping, value normalisation and the entropy bonus."""

import pytest
import torch

import chatflow as cf
from scripts.harness.runs import assert_identical_run, assert_same_update, metrics, samples, weights
from tests import plain

TEMPERATURE, LR, STEPS = 0.8, 0.05, 3
OPTIONS = {
    "kl_target": 5.0,
    "kl_rate": 1.0,
    "critic_warmup": 1,
    "reward_clip": 0.6,
    "normalize_values": True,
    "entropy_coef": 0.03,
}


def with_options(shelf, folder, **changes):
    small = {"micro_batch_tokens": 20}
    models = {
        "actor": small,
        "critic": small,
        "reward": {"path": None, "label": None, "functions": [shelf.letters]},
    }
    return shelf.ppo(folder, params=OPTIONS, models=models, schedule={"chunks": 2}, steps=STEPS) | changes


@pytest.fixture(scope="module")
def run(shelf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    cf.run(with_options(shelf, folder), local=True)
    return folder


def lambda_advantages(rewards, values, mask):
    """The sum of (0.95 ** l) * delta[t + l]."""
    values = values * mask
    deltas = (rewards + torch.nn.functional.pad(values[:, 1:], (0, 1)) - values) * mask
    ahead = torch.arange(mask.shape[1])[:, None] - torch.arange(mask.shape[1])
    return deltas @ torch.where(ahead >= 0, 0.95**ahead, 0)


def test_steps_with_every_option_match_the_reference(shelf, run):
    actor, ref, trunk = plain.load_lm(shelf.lm), plain.load_lm(shelf.other_lm), plain.load_lm(shelf.lm).model
    head = torch.nn.Linear(32, 1, bias=False)
    torch.nn.init.zeros_(head.weight)
    coef, mean, deviation, seen = 0.05, 0.0, 1.0, torch.zeros(0)

    for step, logged in enumerate(metrics(run), 1):
        rows = samples(run, step)
        ids, attention, mask = plain.pad(rows)
        whole = plain.distributions(actor, ids, attention, TEMPERATURE)
        new = whole.gather(-1, ids[:, 1:, None])[..., 0]
        outputs = head(trunk(input_ids=ids, attention_mask=attention).last_hidden_state)[:, :-1, 0]
        with torch.no_grad():
            kl = (new - plain.logprobs(ref, ids, attention, TEMPERATURE)) * mask
            rewards = -coef * kl
            rewards[range(len(rows)), attention.sum(1) - 2] += torch.tensor([min(row["reward"], 0.6) for row in rows])
            values = mean + deviation * outputs
            advantages = lambda_advantages(rewards, values, mask)
            returns = advantages + values

        assert logged["critic/kl_coef"] == pytest.approx(coef, rel=1e-4)
        coef *= 1 + min(max((kl.sum(1).mean().item() - 5.0) / 5.0, -0.2), 0.2)
        seen = torch.cat([seen, returns[mask.bool()]])
        mean, deviation = seen.mean(), seen.std(correction=0)
        loss = plain.masked_mean((outputs - (returns - mean) / deviation) ** 2 / 2, mask)
        plain.sgd([*trunk.parameters(), *head.parameters()], loss, LR)
        assert ("actor/loss" in logged) == (step > 1)
        if step > 1:
            real = advantages[mask.bool()]
            gain = (new - new.detach()).exp() * (advantages - real.mean()) / real.std()
            plain.sgd(actor.parameters(), -plain.masked_mean(gain - 0.03 * (whole.exp() * whole).sum(-1), mask), LR)

    assert any(0 < row["clip_reward/fraction"] < 1 for row in metrics(run))
    assert_same_update(weights(shelf.lm), weights(run / "export/actor"), plain.named_weights(actor))
    expected = {f"model.{name}": value for name, value in plain.named_weights(trunk).items()}
    expected |= {f"score.{name}": value for name, value in plain.named_weights(head).items()}
    assert_same_update(weights(shelf.lm), weights(run / "export/critic"), expected)


def test_the_kl_coefficient_and_the_moments_survive_a_resume_inside_the_warm_up(shelf, run, tmp_path):
    cf.run(with_options(shelf, tmp_path, steps=1), local=True)
    cf.run(with_options(shelf, tmp_path), local=True)
    assert_identical_run(tmp_path, run)


def test_a_kl_coefficient_of_zero_cannot_adapt(shelf, tmp_path):
    with pytest.raises(cf.Refused, match="could never adapt"):
        cf.run(shelf.ppo(tmp_path, params={"kl_coef": 0, "kl_target": 5}), local=True)
