"""Kills and hangs workers, nodes and the driver of a tiny PPO run, and compares it with an undisturbed one.

    python -m scripts.faults [--faults 50] [--seed 0]

It starts its own Ray nodes, on the loopback. The seed fixes the faults and the pauses between them.
"""

import argparse
import itertools
import random
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil
import torch

from scripts.harness.faults import Job, running_nodes
from scripts.harness.runs import Shelf, assert_identical_run, assert_same_samples, exported

STEPS = 200
TARGETS = ("actor", "critic", "ref", "reward", "ops-0", "node", "driver", "saving actor", "saving driver")


def config(shelf, run, steps=STEPS, ranks=2):
    adamw = {"optimizer": {"name": "adamw", "lr": 1e-4, "max_grad_norm": 1.0}}
    models = {
        "actor": adamw | {"parallel": {"zero": 2}},
        "critic": adamw | {"devices": [0, 1]},
        "ref": {"devices": [ranks - 1, ranks]},
        "reward": {"devices": [0, 1]},
    }
    return shelf.ppo(run, steps=steps, models=models, pools={"main": {"devices": ranks}}, checkpoint={"every": 3})


def store_bytes(nodes):
    from ray._private.internal_api import get_memory_info_reply

    return get_memory_info_reply(nodes.cluster.global_state).store_stats.object_store_bytes_used


def straight_run(nodes, shelf, run):
    job = Job(nodes, config(shelf, run))
    for step in (20, 100, STEPS - 5):
        job.wait_until(lambda step=step: job.step() >= step)
        driver, actor = (
            psutil.Process(pid).memory_info().rss / 2**20 for pid in (job.driver.pid, nodes.workers("actor")[0][0])
        )
        print(
            f"step {step}: driver {driver:.1f} MiB, actor {actor:.1f} MiB, "
            f"object store {store_bytes(nodes) / 2**20:.2f} MiB",
            flush=True,
        )
    job.finish()


def disturbed_runs(nodes, shelf, straight, count, rng):
    kinds = list(itertools.product(TARGETS, ("kill", "hang")))
    faults = [fault for _ in range(count) for fault in rng.sample(kinds, len(kinds))][:count]
    times = defaultdict(list)
    for number in itertools.count():
        job = Job(nodes, config(shelf, straight.with_name(f"disturbed-{number}")))
        job.wait_until(job.step)
        while faults and job.step() < STEPS - 12:
            time.sleep(rng.uniform(0, 0.3))
            if (seconds := job.strike(*faults[0], rng)) is None:
                break
            print(f"{faults[0][1]} {faults[0][0]}: recovered in {seconds:.1f} s, at step {job.step()}", flush=True)
            times[faults.pop(0)].append(seconds)
        job.finish()
        assert_identical_run(job.run, straight)
        print(f"run {number} has the straight run's samples and weights, bit for bit", flush=True)
        if not faults:
            break
    for (target, how), seconds in sorted(times.items()):
        print(
            f"{how:5}{target:14}{len(seconds):3} times, median {median(seconds):5.1f} s, longest {max(seconds):5.1f} s"
        )


def changed_ranks(nodes, shelf, folder):
    Job(nodes, config(shelf, folder / "short", steps=12)).finish()
    for ranks in (1, 3):
        # The short run as a kill after its checkpoint of step 9 would have left it.
        run = shutil.copytree(
            folder / "short", folder / f"on-{ranks}", ignore=shutil.ignore_patterns("step-12", "export")
        )
        (run / "run.json").write_text(
            (run / "run.json").read_text().replace('"finished_step": 12', '"finished_step": null')
        )
        Job(nodes, config(shelf, run, steps=12, ranks=ranks)).finish()
        assert_same_samples(run, folder / "short")
        ours, theirs = exported(run), exported(folder / "short")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
        error = max((ours[name] - theirs[name]).abs().max().item() for name in ours)
        print(f"from 2 ranks to {ranks}: the same samples, and weights within {error:.1e}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chatflow-faults-"))
    print(f"Runs and logs are in {folder}, which stays if anything fails.", flush=True)
    shelf = Shelf(folder)
    with running_nodes(3) as nodes:
        straight_run(nodes, shelf, folder / "straight")
        disturbed_runs(nodes, shelf, folder / "straight", args.faults, random.Random(args.seed))
        changed_ranks(nodes, shelf, folder)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
