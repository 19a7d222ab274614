"""Runs two features together on a tiny model, and compares the run with one that has no placement and no break.

A pair works, or is refused before the run. Anything else raises.
"""

import itertools
import json
from contextlib import nullcontext
from pathlib import Path

import aiohttp
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.cli.main import main as chatflow
from chatflow.runtime.ray.embedded import embedded
from scripts.harness.families import save_family
from scripts.harness.runs import PROMPTS, STOP_IDS, merge, metrics, samples, write_rows
from scripts.harness.vision import picture, save_vision_model


def _actor(**settings):
    return {"models": {"actor": settings}}


RESULT = {
    "agents": {"params": {"with_agent": True}},
    "images": {},
    "lora": _actor(lora={"rank": 4}),
    "experts": _actor(routing_replay=True),
    "staleness": {"schedule": {"max_staleness": 1}},
    "vllm": _actor(calls={"generate": {"engine": "vllm"}}),
}
"""What each feature changes in the config that may change the result. Some also choose the model or the data."""
PLACEMENT = {
    "chunks": {"schedule": {"chunks": 2}},
    **{axis: _actor(parallel={axis: 2}) for axis in ("tp", "pp", "cp")},
    "experts": _actor(parallel={"ep": 2}),
}
FEATURES = list(dict.fromkeys([*RESULT, *PLACEMENT, "elastic", "fork", "resume"]))
PAIRS = list(itertools.combinations(FEATURES, 2))
STEPS = 3


async def agent(row, endpoint):
    """Forks once."""

    async def ask(chat):
        url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {endpoint.api_key}"}
        async with aiohttp.request("POST", url, json={"model": "any", "messages": chat}, headers=headers) as answer:
            answer.raise_for_status()
            return [*chat, (await answer.json())["choices"][0]["message"]]

    chat = await ask(row["prompt"])
    ends = [await ask([*chat, {"role": "user", "content": each}]) for each in "ab"]
    return sum(len(end[-1]["content"] or "") for end in ends)


@cf.op(scope="row")
def token_sum(tokens):
    return float(tokens.sum() % 7)


def compute_flow(models, batch, with_agent=False):
    seqs = models.actor.generate(batch, n=3, **{"agent": agent} if with_agent else {})
    reward = seqs.env_reward if with_agent else token_sum(seqs.tokens)
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(reward), old=seqs.logprobs)
    return {"reward": reward}


def run_pair(pair, folder):
    """None if the pair works, or else the reason with which it was refused."""
    folder = Path(folder)
    plain = _config(pair, folder)
    placed = _placed(plain, pair) | {"output_dir": str(folder / "pair")}
    try:
        run = _run(placed, pair, folder)
    except cf.Refused as refusal:
        assert not (folder / "pair").exists(), f"it is refused only after `check`: {refusal}"
        return str(refusal)
    rows = metrics(run)
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert not any(row.get("env_error") for row in samples(run))
    assert rows[0]["actor/logprob_gap"] < 1e-3
    if not {"staleness", "vllm"} & set(pair):  # whose samples may depend on timing, or on how rows are batched
        cf.run(plain, local=True)
        for step in range(2 if "fork" in pair else 1, STEPS + 1):  # a fork leaves earlier samples with its parent
            ours, theirs = (
                [row["completion_ids"] for row in samples(each, step)] for each in (run, plain["output_dir"])
            )
            assert ours and ours == theirs, f"the samples of step {step} differ"
        for ours, theirs in zip(rows, metrics(plain["output_dir"]), strict=True):
            assert abs(ours["actor/grad_norm"] / theirs["actor/grad_norm"] - 1) < 1e-3
    return None


def needs_ray(pair):
    return _devices(pair) > 1 or "elastic" in pair


def _config(pair, folder):
    wide = {"head_dim": 32} if "vllm" in pair else {}  # vLLM has no kernel for narrower heads
    if wide and "experts" in pair:  # and on a CPU it pads narrower experts, which it then cannot load again
        wide["moe_intermediate_size"] = 32
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in PROMPTS]
    if "images" in pair:
        path = save_vision_model(folder / "model", "qwen3_5_moe" if "experts" in pair else "idefics3", **wide)
        for at, row in enumerate(rows):
            row["images"] = [f"{at}-{each}.png" for each in range(at % 3)]
            for each, name in enumerate(row["images"]):
                picture(3 * at + each).open().save(folder / name)
    else:
        path = save_family(folder / "model", "qwen3_moe" if "experts" in pair else "llama", **wide)
    config = {
        "compute_flow": f"{__file__}:compute_flow",
        "steps": STEPS,
        "output_dir": str(folder / "plain"),
        "data": {"train": write_rows(folder / "rows.jsonl", rows), "prompts_per_step": 4},
        "sampling": {"max_new_tokens": 6, "stop_ids": STOP_IDS},
        "checkpoint": {"every": 1, "keep": STEPS},
        "faults": {"max_restarts": 0},
        "models": {"actor": {"role": "policy", "path": path, "optimizer": {"name": "sgd", "lr": 0.05}}},
    }
    for name in pair:
        config = merge(config, RESULT.get(name, {}))
    if "vllm" in pair and not torch.cuda.is_available():  # its CPU build cannot report the choice of experts
        config = merge(config, _actor(routing_replay=None))
    return config


def _placed(config, pair):
    for name in pair:
        config = merge(config, PLACEMENT.get(name, {}))
    devices = _devices(pair)
    if "elastic" in pair:  # the cluster has half of what the pool asks for
        pool = {"devices": 2 * devices, "min_devices": devices}
        return merge(config, {"pools": {"main": pool}, "faults": {"placement_seconds": 2}})
    return merge(config, {"pools": {"main": {"devices": devices}}})


def _devices(pair):
    return 2 ** len({"tp", "pp", "cp", "experts"} & set(pair))


def _run(config, pair, folder):
    """The folder of the finished run."""
    local = not needs_ray(pair)
    with embedded(num_cpus=_devices(pair), num_gpus=0) if "elastic" in pair else nullcontext():
        if {"fork", "resume"} & set(pair):
            cf.run(config | {"steps": 1}, local=local)
        if "fork" in pair:
            parent, config = config["output_dir"], config | {"output_dir": str(folder / "fork")}
            changes = [f"output_dir={json.dumps(config['output_dir'])}", f"steps={2 if 'resume' in pair else STEPS}"]
            assert chatflow(["fork", parent, "--step", "1", *changes, *["--local"] * local]) == 0
        if "fork" not in pair or "resume" in pair:
            cf.run(config, local=local)
    return config["output_dir"]
