"""Measures what training through the endpoint costs, in this process and on a real model.

    python -m scripts.benchmark_agents [--model PATH] [overhead] [crowd] [branches]

overhead: a step of an agent on OpenAI's client, against a step of a `cf.Env` that holds the same conversation.
crowd: 512 live episodes whose tools are slow, against the same episodes with tools that take no time.
branches: training on 8 branches that share 80% of their tokens, against the same rows with each computed whole.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import chatflow as cf
from chatflow import losses, ops
from chatflow.rollout.builtin.paged import PagedDecoder
from chatflow.storage.jsonl import decode_rows
from scripts.harness.runs import samples, write_rows

TURNS = 3
OBSERVATION = "The tool has looked that up, and found nothing of note. Go on."
NEVER_SAMPLED = 3  # as the only stop id, so that every turn has its full length


class Talk(cf.Env):
    def start(self, row):
        self.turns, self.reward = 0, row["sample_index"]

    def step(self, text):
        self.turns += 1
        return (OBSERVATION, 0) if self.turns < TURNS else (None, self.reward)


def client_of(endpoint):
    import openai

    return openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)


async def reply(client, chat, **settings):
    answer = await client.chat.completions.create(model="policy", messages=chat, **settings)
    return {"role": "assistant", "content": answer.choices[0].message.content}


def talker(tool_seconds=0.0):
    async def agent(row, endpoint):
        chat, pauses = list(row["prompt"]), random.Random(f"{row['prompt_index']} {row['sample_index']}")
        async with client_of(endpoint) as client:
            for turn in range(TURNS):
                await asyncio.sleep(pauses.uniform(0, 2 * tool_seconds) if turn else 0)
                chat += [await reply(client, chat), {"role": "user", "content": OBSERVATION}]
        return row["sample_index"]

    return agent


async def forker(row, endpoint):
    async with client_of(endpoint) as client:
        chat = [{"role": "user", "content": f"{row['sample_index']}. {OBSERVATION * 13}"}]
        chat.append(await reply(client, chat))
        ends = [[*chat, {"role": "user", "content": f"{name}: {OBSERVATION * 3}"}] for name in "ABCDEFGH"]
        await asyncio.gather(*(reply(client, end) for end in ends))
    return row["sample_index"]


def run(folder, model, prompts, n, new_tokens, steps=1, train=True, actor=(), **played):
    """Each step's metrics, and the run's folder."""

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=n, **played)
        if train:
            models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
        return {"reward": seqs.env_reward}

    folder = Path(tempfile.mkdtemp(dir=folder))
    rows = [{"prompt": [{"role": "user", "content": f"Tell me of the number {at}."}]} for at in range(prompts * steps)]
    optimizer = {"optimizer": {"name": "sgd", "lr": 1e-6}} if train else {}
    config = {
        "steps": steps,
        "output_dir": str(folder / "run"),
        "data": {"train": write_rows(folder / "rows.jsonl", rows), "prompts_per_step": prompts},
        "sampling": {"max_new_tokens": new_tokens, "stop_ids": [NEVER_SAMPLED]},
        "episodes": {"max_turns": 9},
        "checkpoint": {"every": None},
        "models": {"actor": {"role": "policy", "path": model, **optimizer, **dict(actor)}},
    }
    return cf.run(config, flow, local=True), folder / "run"


def last_seconds(run_folder, name):
    """What the last step's task of this name took."""
    tasks = [task for task in decode_rows((run_folder / "tasks.jsonl").read_bytes()) if task["name"] == name]
    return tasks[-1]["end"] - tasks[-1]["start"]


def overhead(folder, model, rounds):
    steps, sampling = [], []
    for _ in range(rounds):
        ways = [run(folder, model, 2, 8, 32, steps=2, **way) for way in ({"env": Talk}, {"agent": talker()})]
        assert len({rows[-1]["completion_tokens"] for rows, _ in ways}) == 1
        (env, agent), (by_env, by_agent) = (
            [rows[-1]["step_seconds"] for rows, _ in ways],
            [last_seconds(run_folder, "actor.generate") for _, run_folder in ways],
        )
        steps.append(agent / env)
        sampling.append(by_agent / by_env)
        yield f"A step takes {env:.1f} s with an environment and {agent:.1f} s with an agent."
        yield f"Of that, sampling takes {by_env:.1f} s and {by_agent:.1f} s."
    yield f"The agent takes {median(steps):.2f} times as long for a step, and {median(sampling):.2f} for its sampling."


def crowd(folder, model, rounds):
    step, sizes, busy = PagedDecoder.step, [], []

    def watched(decoder, in_flight):
        start = time.monotonic()
        if result := step(decoder, in_flight):
            sizes.append(len(result[0]))
            busy.append((start, time.monotonic()))
        return result

    for seconds in (0, 5):
        sizes.clear()
        busy.clear()
        with mock.patch.object(PagedDecoder, "step", watched):
            actor = {"kv_cache_tokens": 131_072}
            _, run_folder = run(folder, model, 64, 8, 8, train=False, actor=actor, agent=talker(seconds))
        assert not any(row["env_error"] for row in samples(run_folder))
        whole = last_seconds(run_folder, "actor.generate")
        pauses = [start - end for (_, end), (start, _) in itertools.pairwise(busy)]
        yield (
            f"With tools that take {seconds} s on average, 512 episodes take {whole:.1f} s. A step has "
            f"{fmean(sizes):.0f} rows on average, and the longest pause between two is {max(pauses):.2f} s."
        )


def branches(folder, model, rounds):
    ratios = []
    for _ in range(rounds):
        _, shared = run(folder, model, 1, 2, 8, steps=2, agent=forker)
        with mock.patch("chatflow.models.rows.common_prefix", return_value=0):
            _, separate = run(folder, model, 1, 2, 8, steps=2, agent=forker, actor={"micro_batch_tokens": 4096})
        together, apart = last_seconds(shared, "actor.train"), last_seconds(separate, "actor.train")
        ratios.append(apart / together)
        yield f"Training takes {together:.2f} s on the branches, and {apart:.2f} s on separate rows."
    rows = [row["prompt_ids"] + row["completion_ids"] for row in samples(shared, step=2) if row["sample_index"] == 0]
    common = next(at for at, tokens in enumerate(zip(*rows, strict=False)) if len(set(tokens)) > 1)
    share = common / fmean(map(len, rows))
    yield f"{len(rows)} branches that share {share:.0%} of their tokens train {median(ratios):.2f} times as fast."


PARTS = {"overhead": overhead, "crowd": crowd, "branches": branches}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="how many pairs of runs are timed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lines = [line for part in options.parts or PARTS for line in PARTS[part](folder, options.model, options.rounds)]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
