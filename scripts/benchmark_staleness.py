"""Measures what staleness gains and costs.

python scripts/benchmark_staleness.py stand-ins     # roles that sleep for long-tailed times
python scripts/benchmark_staleness.py slow-reward   # distilgpt2, and a reward as long as the rest of the step
python scripts/benchmark_staleness.py quality       # grpo-sentiment at staleness 0 and 2, over 3 seeds, in-process
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import tempfile
from pathlib import Path
from statistics import fmean

import torch

import chatflow as cf
from chatflow.config.load import load_config
from chatflow.runtime.cores import usable_cores
from chatflow.runtime.ray.embedded import embedded
from chatflow.storage.jsonl import decode_rows

STAND_INS = Path(__file__).with_name("stand_ins.py").absolute()
RECIPE = Path(__file__).parent.parent / "configs/grpo-sentiment.yaml"


def run(config, *overrides, local=False):
    """The rows of metrics, the tasks, and completion tokens a second from the first task to the last update."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rows = cf.run(config, overrides=[f"output_dir={folder}", "checkpoint.every=null", *overrides], local=local)
        tasks = decode_rows(Path(folder, "tasks.jsonl").read_bytes())
    seconds = max(task["end"] for task in tasks if task["name"] == "actor.train") - min(task["start"] for task in tasks)
    samples = config["data"]["prompts_per_step"] * config["params"]["samples_per_prompt"]
    return rows, tasks, samples * sum(row.get("actor/completion_length", 0) for row in rows) / seconds


def stand_in_config(steps, staleness, **placement):
    return {
        "compute_flow": "grpo",
        "params": {"samples_per_prompt": 4, "kl_coef": 0},
        "steps": steps,
        "data": {"train": str(RECIPE.parent / "sentiment/train.jsonl"), "prompts_per_step": 16},
        "sampling": {"max_new_tokens": 400},
        "pools": {"main": {"devices": 4}},
        "models": {
            "actor": {"role": f"{STAND_INS}:SleepingPolicy", "pool": "main", "optimizer": {"lr": 0}, **placement},
            "reward": {"role": "reward", "functions": [f"{STAND_INS}:long_tailed_reward"]},
        },
        "schedule": {"max_staleness": staleness, "op_workers": 2},
    }


@embedded(num_cpus=4, num_gpus=0)
def stand_ins():
    apart = {"devices": [0, 1], "calls": {"generate": {"devices": [1, 4]}}}
    together, split = run(stand_in_config(6, 0))[2], run(stand_in_config(6, 0, **apart))[2]
    _, tasks, stale = run(stand_in_config(36, 8, **apart))
    print("Stand-ins that sleep, on 4 devices. Tokens a second:")
    print(f"synchronous: {together:.0f} colocated, {split:.0f} with 1 trainer and 3 samplers")
    print(f"staleness 8: {stale:.0f}, or {stale / max(together, split):.2f} times the better of those")
    for first, part in ((1, "from its first update on"), (10, "once the queue has filled, from step 10 on")):
        updates = [task for task in tasks if task["name"] == "actor.train" and task["step"] >= first]
        busy = sum(task["busy"] for task in updates) / (updates[-1]["end"] - updates[0]["start"])
        print(f"the trainer, which is the slowest stage, is busy {busy:.1%} of the time {part}")


@embedded(num_cpus=usable_cores())
def slow_reward():
    config = load_config(RECIPE, ["data.eval=null"]).model_dump()
    rest = fmean(row["step_seconds"] for row in run(config, "steps=4")[0][1:])
    slow = {"function": f"{STAND_INS}:slow_reward", "params": {"seconds": rest}}
    config["models"]["reward"]["functions"] = [slow]
    plain, stale = run(config, "steps=5")[2], run(config, "steps=16", "schedule.max_staleness=2")[2]
    print(f"distilgpt2 on one device, with a reward that sleeps as long as the rest of a step ({rest:.1f} s):")
    print(f"{plain:.1f} tokens a second synchronous, {stale:.1f} at staleness 2, ratio {stale / plain:.2f}")


def train(staleness, seed):
    torch.set_num_threads(1)
    settings = f"seed={seed}", f"schedule.max_staleness={staleness}", "eval.every=1000"
    *rows, last = run(load_config(RECIPE).model_dump(), *settings, local=True)[0]
    age = fmean(row.get("actor/staleness", 0) for row in [*rows[1:], last])
    figures = f"held-out reward {last['eval/reward']:.3f}, KL {last['eval/kl']:.1f}"
    print(f"seed {seed}, staleness {staleness} (mean {age:.2f}): {figures}", flush=True)
    return last["eval/reward"]


def quality():
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        rewards = pool.starmap(train, itertools.product((2, 0), range(3)), chunksize=1)
    print(f"means: {fmean(rewards[3:]):.3f} synchronous, {fmean(rewards[:3]):.3f} at staleness 2")


if __name__ == "__main__":
    benchmarks = {"stand-ins": stand_ins, "slow-reward": slow_reward, "quality": quality}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()
