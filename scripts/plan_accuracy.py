"""Compares `chatflow plan --device local` with real runs on an embedded Ray, in several placements.

    python scripts/plan_accuracy.py {ppo,grpo} [--steps N] [--only PLACEMENT ...] [--keep DIR]

The machine is profiled before the runs, and again after them to show its drift. No run calibrates anything.
Keep the machine idle.
"""

import argparse
import io
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import ray._private.state
from grpo_workloads import WORKLOADS

import chatflow as cf
from chatflow.cli.main import main as chatflow
from chatflow.config.load import load_config
from chatflow.planner.calibration import measure_run
from chatflow.records.groups import GroupId
from chatflow.runtime.cores import usable_cores
from chatflow.runtime.ray.embedded import embedded
from chatflow.schedule.placement import place
from chatflow.storage.folder import Folder

ONE, TWO = "pools.main.devices=1", "pools.main.devices=2"


def apart(**devices):
    return [TWO, *(f"models.{name}.devices=[{device}, {device + 1}]" for name, device in devices.items())]


PLACEMENTS = {
    "ppo": {"one device": [ONE], "data-parallel": [TWO], "apart": apart(actor=0, reward=0, critic=1, ref=1)},
    "grpo": {
        "one device": [ONE],
        "data-parallel": [TWO],
        "pipeline": [TWO, "models.actor.parallel.pp=2", "models.ref.parallel.pp=2"],
        "sampler apart": [*apart(actor=0, ref=0), "models.actor.calls.generate.devices=[1, 2]"],
    },
}


def write_config(flow, steps, folder):
    """PPO on distilgpt2 with a classifier, or GRPO on SmolLM2-135M with a function."""
    if flow == "ppo":
        config = WORKLOADS["sentiment"].config(4 * steps, 0, folder)
        config["data"]["prompts_per_step"], config["params"] = 16, {}
        config["models"]["critic"] = config["models"]["actor"] | {"role": "critic"}
    else:
        config = WORKLOADS["chat"].config(steps, 0, folder)
        config["params"]["samples_per_prompt"] = 4
    changes = {"compute_flow": flow, "steps": steps, "sampling": {"max_new_tokens": 16}, "checkpoint": {"every": None}}
    (folder / "config.yaml").write_text(json.dumps(config | changes | {"output_dir": str(folder / "run")}))
    return folder / "config.yaml"


def plan(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        if status := chatflow(["plan", *map(str, arguments), "--device", "local", "--devices-per-node", "2", "--json"]):
            raise SystemExit(status)
    return json.loads(output.getvalue())


@contextmanager
def watching_memory(config):
    """Yields each device's peak, which is the PSS of the workers on it together."""
    peaks, stop = defaultdict(int), threading.Event()
    groups = [GroupId(name, method) for name, model in config.models.items() for method in ("", *model.calls)]
    devices = {str(group): spec.devices for group, spec in place(config, groups, 1).worker_groups.items() if spec.pool}

    def watch():
        while not stop.wait(5):  # reading PSS takes CPU time from the run, and a worker keeps what it frees
            now = defaultdict(int)
            for actor in ray._private.state.actors(actor_state_name="ALIVE").values():
                _, worker_group, rank, _ = actor["Name"].split("/")
                if worker_group in devices:
                    with suppress(psutil.Error):
                        now[devices[worker_group][int(rank)]] += psutil.Process(actor["Pid"]).memory_full_info().pss
            peaks.update({device: max(size, peaks[device]) for device, size in now.items()})

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        stop.set()
        thread.join()


def layout(prediction):
    keys = "name", "devices", "dp", "tp", "pp", "zero"
    return [[call[key] for key in keys] for call in prediction["calls"] if call["devices"]]


def compare(name, path, overrides, predicted, folder):
    run = folder / re.sub(r"\W", "-", name)
    overrides = [*overrides, f"output_dir={run}"]
    with watching_memory(load_config(path, overrides)) as peaks, redirect_stdout(io.StringIO()):
        cf.run(path, overrides=overrides)
    measured, peak = measure_run(Folder(run)), max(peaks.values())
    seconds, size = predicted["step_seconds"], predicted["peak_device_bytes"]
    print(
        f"| {name} | {seconds:.2f} | {measured.step_seconds:.2f} | {seconds / measured.step_seconds - 1:+.0%} "
        f"| {size / 1e9:.2f} | {peak / 1e9:.2f} | {size / peak - 1:+.0%} |"
    )
    calls = [call for call in predicted["calls"] if call["modelled"]]
    print("  ", ", ".join(f"{c['name']} {c['seconds']:.2f}/{measured.busy[c['name']]:.2f}" for c in calls), flush=True)
    return measured.step_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flow", choices=PLACEMENTS)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--only", nargs="+", metavar="PLACEMENT", help='such as "one device"')
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the configs and runs")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch, embedded(num_cpus=max(usable_cores(), 2)):
        (folder := (args.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        path = write_config(args.flow, args.steps, folder)
        chosen = plan(path, "--profile", "-o", folder / "planned.yaml")
        print("Planned:", layout(chosen))
        runs = {
            name: (path, overrides, plan(path, *overrides, "--as-is", "--seconds", 0.01))
            for name, overrides in PLACEMENTS[args.flow].items()
            if name in (args.only or [name])
        }
        # A plan that is one of the placements, down to its budgets, is not run twice.
        planned = next((name for name, run in runs.items() if run[2]["calls"] == chosen["calls"]), "planned")
        runs.setdefault(planned, (folder / "planned.yaml", [], chosen))
        print("| Placement | Predicted s | Measured s | Error | Predicted GB | Measured GB | Error |")
        seconds = {name: compare(name, *run, folder) for name, run in runs.items()}
        print(f"The plan ({planned}) takes {seconds[planned] / min(seconds.values()):.2f} times the fastest's time.")
        plan(path, "--profile", "--seconds", 0.01)
        for name, (config, overrides, _) in runs.items():
            later = plan(config, *overrides, "--as-is", "--seconds", 0.01)["step_seconds"]
            print(f"By a profile from after the runs, {name}: {later:.2f} s, {later / seconds[name] - 1:+.0%}")


if __name__ == "__main__":
    main()
