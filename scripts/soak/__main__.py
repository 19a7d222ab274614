"""Runs 10,000 steps on Ray with a mishap every few hundred, and checks that nothing is lost and nothing grows.

    python -m scripts.soak [--steps 10000] [--parts stand-ins,real]

It starts its own Ray and S3 server on the loopback, and needs SeaweedFS's `weed` and tensorboard. It exits with 1 if a
check fails. docs/performance.md has the method.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from chatflow.storage.append_log import AppendLog
from chatflow.storage.folder import Folder
from chatflow.storage.jsonl import decode_rows
from scripts.harness.faults import running_nodes
from scripts.harness.runs import PROMPTS, Shelf, write_rows
from scripts.harness.s3 import made_up_keys, options_for, running_s3
from scripts.soak.job import Job
from scripts.soak.mishaps import LOGGED, MISHAPS
from scripts.soak.relay import Relay
from scripts.soak.turns import Turns

TASK = Path(__file__).with_name("task.py")
MOST_CHANGE, MOST_SLOWDOWN = 0.1, 2.0
# Three in each tenth and twelve kinds, so that the second and the last tenth have the same ones.
MISHAPS_AT = (0.13, 0.46, 0.79)
ROUNDS = 3


class Soak:
    def __init__(self, folder, nodes, store_port):
        self.folder, self.nodes, self.store_port, self.shelf = folder, nodes, store_port, Shelf(folder)
        self.failures = []

    def check(self, holds, line):
        print(f"{line}{'' if holds else '   FAILED'}", flush=True)
        self.failures += [] if holds else [line]

    def stand_ins(self, name, steps):
        data = {
            key: write_rows(
                self.folder / f"{key}.jsonl", [{"prompt": text, "held_out": key == "eval"} for text in PROMPTS]
            )
            for key in ("train", "eval")
        }
        (switches := self.folder / f"{name}-switches").mkdir()
        params, relay = {"switches": str(switches)}, Relay(self.store_port)
        policy = {"role": f"{TASK}:CountingPolicy", "path": self.shelf.lm, "params": params}
        config = {
            "compute_flow": f"{TASK}:compute_flow",
            "steps": steps,
            "output_dir": f"s3://runs/{name}?{options_for(relay.port)}",
            "data": data | {"prompts_per_step": 2},
            "sampling": {"max_new_tokens": 4},
            "eval": {"every": 20, "max_prompts": 4},
            "checkpoint": {"every": 20},
            "pools": {"main": {"devices": 2}},
            "models": {
                "actor": policy | {"optimizer": {"lr": 1.0}},
                "ref": policy | {"devices": [1, 2]},
                "reward": {"role": "reward", "functions": [{"function": f"{TASK}:judge", "params": params}]},
            },
            "tracking": {"trackers": ["tensorboard"], "folder": str(self.folder / f"{name}-tracker")},
            "faults": {"hang_seconds": 10},
        }
        return Job(self.nodes, config, self.folder / name, relay)

    def run(self, job, mishaps=(), turns=None):
        began, steps = time.monotonic(), job.config["steps"]
        run_log = AppendLog(Folder(job.config["output_dir"]), "run.log")
        job.start()
        for (tenth, part), mishap in zip(itertools.product(range(10), MISHAPS_AT), mishaps, strict=False):
            (turns or job).wait_for(round((tenth + part) * steps / 10))
            job.disturbed_in, logged, struck = job.step, run_log.size(), time.monotonic()
            mishap(job, self.folder / f"{job.file.stem}-switches")
            job.wait_for(job.disturbed_in + 25)
            gained = b"".join(line for _, line in run_log.lines(logged)).decode()
            line = f"step {job.disturbed_in}: {mishap.__name__.replace('_', ' ')}, {time.monotonic() - struck:.0f} s"
            self.check(LOGGED[mishap] in gained, line)
        if turns:
            turns.wait_for(steps)
            turns.close()
        job.expect(job.wait_for(None) == 0, "it failed")
        print(f"{job.file.stem}: {steps:,} steps in {time.monotonic() - began:.0f} s", flush=True)
        return job

    def compare_tenths(self, job):
        """Times are shown and not judged, since the machine drifts."""
        steps = job.config["steps"]
        print(f"{job.file.stem:24}{'2nd tenth':>10}{'last':>10}{'ratio':>7}   every tenth's ratio")
        for figure, readings in job.readings.items():
            tenths = [[value for step, value in readings if (step - 1) * 10 // steps == tenth] for tenth in range(10)]
            # A median hides the machine's hiccups. A mean must show a write that is rare and large.
            means = [(fmean if "bytes" in figure else median)(values or [float("nan")]) for values in tenths]
            ratios = [mean / means[1] for mean in means]
            line = f"{figure:24}{means[1]:10.1f}{means[9]:10.1f}{ratios[9]:7.2f}   "
            line += " ".join(f"{ratio:.2f}" for ratio in ratios)
            self.check(abs(ratios[9] - 1) <= MOST_CHANGE or figure.startswith("ms "), line)

    def compare_results(self, job, straight):
        def result(run):
            folder = Folder(run.config["output_dir"])
            rows = decode_rows(folder.read("metrics.jsonl"))
            untimed = [{key: row[key] for key in row if not key.startswith(("time/", "step_seconds"))} for row in rows]
            return folder.read("export/actor/model.safetensors"), untimed, (folder / "samples").names()

        kinds = ("weights", "metrics of every step", "files of samples")
        for kind, ours, theirs in zip(kinds, result(job), result(straight), strict=True):
            self.check(ours == theirs, f"the {kind} are the undisturbed run's")

    def compare_commands(self, short, long):
        """Resumes each run for one more step and reports on it, in turns."""
        seconds = {(what, job): [] for what in ("resume", "its first step", "report") for job in (short, long)}
        for more, job in itertools.product(range(1, ROUNDS + 1), (short, long)):
            began = time.monotonic()
            job.start(f"steps={job.config['steps'] + more}")
            job.expect(job.wait_for(None) == 0, "it did not resume")
            seconds["resume", job].append((resumed := time.monotonic()) - began)
            seconds["its first step", job].append(job.first_step_seconds)
            report = ["report", job.config["output_dir"], "-o", self.folder / "report.html"]
            subprocess.run([sys.executable, "-m", "chatflow", *report], check=True, capture_output=True)
            seconds["report", job].append(time.monotonic() - resumed)
        for what in dict.fromkeys(what for what, _ in seconds):
            early, late = median(seconds[what, short]), median(seconds[what, long])
            at = f"{early:.1f} s at step {short.config['steps']:,}, and {late:.1f} s at {long.config['steps']:,}"
            self.check(late <= MOST_SLOWDOWN * early, f"{what}: {at}: {late / early:.2f} times")

    def measured_run(self, name, steps, mishaps=()):
        job = self.stand_ins(name, steps)
        turns = Turns(job, self.stand_ins(f"{name}-twin", steps))
        self.compare_tenths(self.run(job, mishaps, turns))
        early, late, ratio = turns.ms_a_step()
        line = f"{'ms a step, in turns':24}{early:10.1f}{late:10.1f}{ratio:7.2f}   of {len(turns.seconds)} turns"
        self.check(abs(ratio - 1) <= MOST_CHANGE, line)
        return job

    def with_stand_ins(self, steps):
        # Mishaps replace processes, which would hide a leak. So the undisturbed run is measured too.
        straight = self.measured_run("undisturbed", steps)
        disturbed = self.measured_run("disturbed", steps, itertools.cycle(MISHAPS))
        self.compare_results(disturbed, straight)
        self.compare_commands(self.run(self.stand_ins("short", steps // 10)), disturbed)

    def with_real_models(self, steps):
        """Tiny PPO, for its memory."""
        adamw = {"optimizer": {"name": "adamw", "lr": 1e-4, "max_grad_norm": 1.0}}
        config = self.shelf.ppo(
            self.folder / "real",
            steps=steps,
            models={"actor": adamw, "critic": adamw},
            data={"eval": self.shelf.prompts},
            eval={"every": 20},
        )
        self.compare_tenths(self.run(Job(self.nodes, config, self.folder / "real")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000, help="with stand-ins; real models run a tenth as many")
    parser.add_argument("--parts", default="stand-ins,real")
    args = parser.parse_args()
    if args.steps < 4000 and "stand-ins" in args.parts:
        parser.error("--steps: the mishaps need at least 4000 steps to lie apart")
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    if not shutil.which("weed"):
        parser.error("SeaweedFS's `weed` is not on PATH; conda-forge has it, as seaweedfs")
    folder = Path(tempfile.mkdtemp(prefix="chatflow-soak-"))
    print(f"Runs and logs are in {folder}, which stays if anything fails.", flush=True)
    (folder / "store").mkdir()
    with made_up_keys(), running_s3(folder / "store") as port, running_nodes(0) as nodes:
        nodes.add(num_cpus=4)  # for a run and its twin
        soak = Soak(folder, nodes, port)
        if "stand-ins" in args.parts:
            soak.with_stand_ins(args.steps)
        if "real" in args.parts:
            soak.with_real_models(args.steps // 10)
    if soak.failures:
        sys.exit(f"{len(soak.failures)} checks failed.")
    shutil.rmtree(folder)
    print("All checks hold.")


if __name__ == "__main__":
    main()
