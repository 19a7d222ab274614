"""Random agents that branch, summarise, retry and run sub-agents at once, against plain transformers."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.data.branches import BRANCHES
from chatflow.models.rows import TokenRow
from chatflow.rollout.engine import Rollout
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.runs import assert_same_update, samples, weights
from tests import plain
from tests.agents.clients import agent_config, ask, episodes, training, user
from tests.engines import ALONE, INSTANT, drain, prompts
from tests.models.reference import assert_close, plain_lm, plain_scores


@dataclass
class Wanderer:
    """What it does follows from its row. `pauses` seeds only how long it waits before each request."""

    pauses: int = 0

    async def __call__(self, row, endpoint):
        seed = f"{row['prompt']} {row['sample_index']}"
        waits, lengths = random.Random(f"{seed} {self.pauses}"), []

        async def turn(chat, **settings):
            await asyncio.sleep(waits.choice([0, 0, 0.01, 0.03]))
            message = await ask(endpoint, chat, **settings)
            lengths.append(len(message["content"] or ""))
            return [*chat, message]

        async def wander(chat, name, steps):
            choices = random.Random(f"{seed} {name}")
            for step in range(steps):
                here = user(f"{name}{step}")
                match choices.choice(["go on", "cut", "stop", "fork", "summarise", "retry", "twins", "delegate"]):
                    case "go on":
                        chat = await turn([*chat, here])
                    case "cut":
                        chat = await turn([*chat, here], max_tokens=2)
                    case "stop":
                        chat = await turn([*chat, here], stop=["e", "t"])
                    case "fork":
                        chat = await turn([*chat[: 2 * choices.randrange(len(chat) // 2 + 1)], here])
                    case "summarise":
                        chat = await turn([user(f"{name}: {''.join(each['content'] or '' for each in chat)[-9:]}")])
                    case "retry":
                        await turn([*chat, here])
                        chat = await turn([*chat, here])
                    case "twins":
                        chats = await asyncio.gather(*(turn([*chat, here]) for _ in range(3)))
                        chat = max(chats, key=lambda each: each[-1]["content"] or "")
                    case "delegate" if steps > 1:
                        starts = {f"{name}{step}a": chat, f"{name}{step}b": chat, f"{name}{step}c": []}
                        await asyncio.gather(*(wander(start, sub, 1 + (steps > 2)) for sub, start in starts.items()))
            return chat

        await wander(await turn([user(row["prompt"])]), "", 4)
        return sum(lengths) % 7 + row["sample_index"] / 10


def trained_tokens(rows):
    """Each trained token with its context, and how often it is trained."""
    found = Counter()
    for row in rows:
        ids = row["prompt_ids"] + row["completion_ids"]
        for at, is_trained in enumerate(row["completion_mask"], len(row["prompt_ids"])):
            found[tuple(ids[: at + 1])] += is_trained
    return +found


def plain_update(shelf, run):
    """GRPO's step with one advantage for each episode, and a mean over all trained tokens."""
    by_prompt = {}
    for (_, prompt, _), rows in episodes(run).items():
        by_prompt.setdefault(prompt, []).append(rows[0]["reward"])
    rows = samples(run)
    groups = [torch.tensor(by_prompt[row["prompt_index"]]) for row in rows]
    advantages = torch.stack(
        [(row["reward"] - g.mean()) / (g.std() + 1e-6) for row, g in zip(rows, groups, strict=True)]
    )
    actor, (ids, attention, mask) = plain.load_lm(shelf.lm), plain.pad(rows)
    mask[mask.bool()] = torch.tensor([flag for row in rows for flag in row["completion_mask"]]).float()
    logprobs = plain.logprobs(actor, ids, attention, 0.8)
    sampled = torch.tensor([each for row in rows for each in row["logprobs"]])
    torch.testing.assert_close(logprobs[mask.bool()], sampled, atol=1e-4, rtol=0)
    plain.sgd(actor.parameters(), -plain.masked_mean(advantages[:, None] * logprobs, mask), 0.05)
    return plain.named_weights(actor)


@pytest.fixture
def drawn(monkeypatch):
    """Each token that the engine samples, with its context."""
    found, add = Counter(), Rollout.add

    def noting(row, token, logprob):
        found[(*row.whole().tolist(), token)] += 1
        add(row, token, logprob)

    monkeypatch.setattr(Rollout, "add", noting)
    return found


@pytest.mark.parametrize(("seed", "history"), [(0, "extend"), (1, "extend"), (2, "template")])
def test_each_sampled_token_is_trained_once_in_its_own_context(shelf, tmp_path, drawn, seed, history):
    config = agent_config(shelf, tmp_path, seed=seed, episodes={"history": history})
    (metrics,) = cf.run(config, training(Wanderer(), n=3), local=True)
    rows = samples(tmp_path)
    assert not any(row["env_error"] for row in rows) and len(rows) > 3 * len(episodes(tmp_path))
    assert trained_tokens(rows) == drawn
    assert metrics["completion_tokens"] == drawn.total() and metrics["logprob_gap"] < 1e-4
    assert metrics["reward"] == pytest.approx(np.mean([rows[0]["reward"] for rows in episodes(tmp_path).values()]))
    assert_same_update(weights(shelf.lm), weights(tmp_path / "export/actor"), plain_update(shelf, tmp_path))


def without_logprobs(run):
    return [{name: value for name, value in row.items() if name != "logprobs"} for row in samples(run)]


@pytest.fixture(scope="module")
def undisturbed(shelf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    cf.run(agent_config(shelf, folder, steps=2), training(Wanderer(), loss=losses.clip_sequence), local=True)
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"episodes": {"max_live": 1}},
        {"schedule": {"chunks": 2}},
        {"models": {"actor": {"kv_cache_tokens": 700, "micro_batch_tokens": 160}}},
    ],
    ids=["other pauses", "one at a time", "chunks", "preempted, and trained in several passes"],
)
def test_samples_depend_on_neither_arrival_nor_budgets(shelf, tmp_path, undisturbed, changes):
    """GSPO's ratio is that of a whole episode, so its branches' passes must meet in the loss."""
    cf.run(
        agent_config(shelf, tmp_path, steps=2, **changes), training(Wanderer(1), loss=losses.clip_sequence), local=True
    )
    assert without_logprobs(tmp_path) == without_logprobs(undisturbed)
    assert_same_update(weights(shelf.lm), weights(tmp_path / "export/actor"), weights(undisturbed / "export/actor"))


def test_a_resumed_run_has_the_straight_run_s_samples(shelf, tmp_path, undisturbed):
    for steps, max_live in ((1, None), (2, 3)):
        config = agent_config(shelf, tmp_path, steps=steps, episodes={"max_live": max_live})
        cf.run(config, training(Wanderer(), loss=losses.clip_sequence), local=True)
    assert without_logprobs(tmp_path) == without_logprobs(undisturbed)


def test_new_weights_during_a_turn_abort_nothing_and_each_token_has_those_that_sampled_it(shelf):
    async def agent(row, endpoint):
        chat = [user("go")]
        chat += [await ask(endpoint, chat), user("on")]
        await asyncio.gather(ask(endpoint, chat), ask(endpoint, chat))
        return 1

    worker = DrivenRole(ALONE, "policy", shelf.lm)
    worker.call(1, "begin_rollouts", "key", prompts("a"), agent=agent, max_new_tokens=4)
    (episode,) = worker.role.generator._begun["key"].rollouts
    while not (episode.branches and len(episode.branches[0].logprobs) == 2):
        worker.call(1, "advance_rollouts", INSTANT)
    assert episode.branches[0].remaining_tokens == 2
    worker.role.load_weights(plain.load_lm(shelf.other_lm).named_parameters())
    worker.role.counters.version = 1
    drain(worker)
    seqs = worker.call(1, "collect_rollouts", "key")

    assert seqs["env_reward"] == (1,) and seqs["token_versions"][0].tolist() == [0] * 2 + [1] * (seqs["length"][0] - 2)
    rows = [TokenRow(branch.tokens, branch.mask) for branch in seqs[BRANCHES][0].each]
    with torch.no_grad():
        old, new = (plain_scores(plain_lm(path), rows, 0.8)[0] for path in (shelf.lm, shelf.other_lm))
    assert_close(seqs["logprobs"][0], torch.cat([old[:2], new[2:]]))


def ppo(models, batch):
    seqs = models.actor.generate(batch, n=2, agent=Wanderer())
    values = models.critic.values(seqs)
    rewards = ops.kl_penalty(models.reward.score(seqs), seqs.logprobs, models.ref.logprobs(seqs), coef=0.1)
    advantages, returns = ops.gae(rewards, values, gamma=0.9, lam=0.8)
    models.critic.train(losses.value, seqs, returns=returns, old=values)
    models.actor.train(losses.clip, seqs, advantages=ops.whiten(advantages), old=seqs.logprobs)


def test_per_token_values_go_through_all_branches_in_ppo_with_evaluation_and_staleness(shelf, tmp_path):
    changes = {"episodes": {"max_turns": 64}, "schedule": {"max_staleness": 1}, "eval": {"max_prompts": 2}}
    config = shelf.ppo(tmp_path, compute_flow=None, data={"prompts_per_step": 2, "eval": shelf.prompts}, **changes)
    _, first, second = cf.run(config, ppo, local=True)
    assert "eval/reward" in second

    rows = samples(tmp_path, step=1)
    ids, attention, mask = plain.pad(rows)
    mask[mask.bool()] = torch.tensor([flag for row in rows for flag in row["completion_mask"]]).float()
    own, ref = (plain.logprobs(plain.load_lm(path), ids, attention, 0.8) for path in (shelf.lm, shelf.other_lm))
    assert first["kl"] == pytest.approx(((own - ref) * mask).sum().item() / 4, rel=1e-4)
