"""Agents for tests, which speak to the endpoint without an SDK, and the flow that trains them."""

import aiohttp

from chatflow import losses, ops
from scripts.harness.runs import merge, samples


def user(text):
    return {"role": "user", "content": text}


async def post(endpoint, messages, **settings):
    """The status and body of a request for a chat completion."""
    headers, body = {"Authorization": f"Bearer {endpoint.api_key}"}, {"model": "any", "messages": messages, **settings}
    async with aiohttp.request("POST", f"{endpoint.base_url}/chat/completions", json=body, headers=headers) as answer:
        return answer.status, await answer.json()


async def ask(endpoint, messages, **settings):
    """The model's next message."""
    status, body = await post(endpoint, messages, **settings)
    assert status == 200, body
    return body["choices"][0]["message"]


def training(agent, n=2, loss=losses.clip):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=n, agent=agent)
        models.actor.train(loss, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
        return {"reward": seqs.env_reward}

    return flow


def agent_config(shelf, folder, **changes):
    config = shelf.grpo(folder, compute_flow=None, params=None, steps=1, models={"ref": None, "reward": None})
    return merge(merge(config, {"episodes": {"max_turns": 64}}), changes)


def episodes(run):
    """Each episode's rows, by its step, prompt and sample."""
    found = {}
    for row in samples(run):
        found.setdefault((row["step"], row["prompt_index"], row["sample_index"]), []).append(row)
    return found
