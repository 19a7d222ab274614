"""Agents under `verify`, on Ray and with vLLM."""

import os

import pytest

import chatflow as cf
from scripts.harness.runs import assert_same_run, assert_same_update, samples, weights
from tests.agents.clients import agent_config, training
from tests.agents.test_invariant import Wanderer, plain_update
from tests.engines import needs_vllm, save_lm
from tests.verify.verdicts import assert_agrees, verify, with_flow

FLOW = """
import asyncio
import aiohttp

async def agent(row, endpoint):
    async def ask(chat):
        url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {endpoint.api_key}"}
        async with aiohttp.request("POST", url, json={"model": "any", "messages": chat}, headers=headers) as answer:
            return [*chat, (await answer.json())["choices"][0]["message"]]

    chat = await ask([{"role": "user", "content": row["prompt"]}])
    ends = await asyncio.gather(*(ask([*chat, {"role": "user", "content": each}]) for each in "aab"))
    return sum(len(end[-1]["content"] or "") for end in ends)

def compute_flow(models, batch):
    seqs = models.actor.generate(batch, n=2, agent=agent)
    advantages, ref = ops.group_advantages(seqs.env_reward), models.ref.logprobs(seqs)
    models.actor.train(losses.clip_sequence, seqs, advantages=advantages, old=seqs.logprobs, ref=ref, kl_coef=0.1)
    return {"reward": seqs.env_reward}
"""


def forking(shelf, folder, name, **changes):
    return with_flow(shelf.grpo(folder / name, **changes), folder, FLOW)


@pytest.mark.parametrize("budget", [4096, 70], ids=["whole", "in several passes"])
def test_verify_agrees_on_branches(shelf, tmp_path, budget):
    config = forking(shelf, tmp_path, "run", models={"actor": {"micro_batch_tokens": budget}})
    assert_agrees(verify(config, tmp_path))


def test_two_replicas_of_another_layout_on_ray_give_the_local_run(shelf, tmp_path, shared_ray):
    actor = {"parallel": {"tp": 2}, "calls": {"generate": {"parallel": {"tp": 1}}}}
    placed = {"pools": {"main": {"devices": 2}}, "models": {"actor": actor, "ref": {"devices": [0, 1]}}}
    cf.run(forking(shelf, tmp_path, "local"), local=True)
    cf.run(forking(shelf, tmp_path, "ray", schedule={"chunks": 2}, episodes={"max_live": 2}, **placed))
    assert_same_run(tmp_path / "ray", tmp_path / "local", shelf.lm)


PROGRAM = """
import json, os, sys, urllib.request

body = {"model": "any", "messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
print(sum((json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"] or "").encode()))
"""
COMMAND_AND_ENV = """
class Twice(cf.Env):
    def start(self, row):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return ("Again.", 0) if self.turns < 2 else (None, sum(text.encode()))

def compute_flow(models, batch):
    by_command = models.actor.generate(batch, n=2, agent=cf.Command(["python", "program.py"]))
    by_env = models.actor.generate(batch, n=2, env=Twice)
    for seqs in (by_command, by_env):
        models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
    return {"reward": by_command.env_reward, "by_env": by_env.env_reward}
"""


def test_a_command_and_an_environment_on_ray_give_the_local_run(shelf, tmp_path, shared_ray):
    (tmp_path / "program.py").write_text(PROGRAM)
    for name in ("local", "ray"):
        config = shelf.grpo(tmp_path / name, steps=1, models={"ref": None, "reward": None})
        cf.run(with_flow(config, tmp_path, COMMAND_AND_ENV), local=name == "local")
    assert not any(row["env_error"] for row in samples(tmp_path / "ray"))
    assert_same_run(tmp_path / "ray", tmp_path / "local", shelf.lm)


@needs_vllm
def test_vllm_samples_each_branch_from_its_own_context(shelf, tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "lm", save_lm(tmp_path / "lm"))
    env = {"CHATFLOW_VLLM_PYTHON": os.environ["CHATFLOW_VLLM_PYTHON"]}
    actor = {"calls": {"generate": {"engine": "vllm"}}, "env": env}
    cf.run(agent_config(shelf, tmp_path / "run", models={"actor": actor}), training(Wanderer()), local=True)
    assert not any(row["env_error"] for row in samples(tmp_path / "run"))
    trained = weights(tmp_path / "run/export/actor")
    assert_same_update(weights(shelf.lm), trained, plain_update(shelf, tmp_path / "run"))
