"""Times GRPO in chatflow, on Ray, and in TRL's GRPOTrainer, in turn. Run it on an otherwise idle machine.

pip install -c constraints.txt ".[benchmark]" && python scripts/benchmark.py
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from grpo_workloads import SAMPLES, WORKLOADS
from measure import Result, launch, run_chatflow

from chatflow.storage.jsonl import decode_rows


def run_trl(name, steps, seed, micro_batch, folder):
    command = [
        sys.executable,
        Path(__file__).with_name("run_trl.py"),
        name,
        *map(str, (steps, seed, micro_batch, folder)),
    ]
    return measure_trl(command, folder)


def measure_trl(command, folder):
    launched, memory, _ = launch(command, folder / "log")
    first, *timed = json.loads((folder / "steps.json").read_text())
    seconds = (timed[-1]["end"] - first["end"]) / len(timed)
    generate, reward, rollout = (
        fmean(step["phases"][key] for step in timed) for key in ("generate", "reward", "rollout")
    )
    phases = {
        "actor.generate": generate,
        "ref.logprobs": rollout - generate - reward,
        "reward.score": reward,
        "actor.train": seconds - rollout,
    }
    return Result(seconds, fmean(step["tokens"] for step in timed), phases, first["begin"] - launched, memory)


def matrix_weights(path):
    """The elements of a model's layers' matrices, and of its vocabulary head."""
    import torch
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(path))
    layers = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
    body = sum(p.numel() for module in layers for p in module.parameters(recurse=False) if p.ndim == 2)
    return body, model.get_input_embeddings().weight.numel()


def needed_flops(workload, samples):
    """Weight products of one step, with each prefix of the prompts once. Attention, a few percent, is left out."""
    body, head = matrix_weights(workload.model)
    completions = sum(len(row["completion_ids"]) for row in samples)
    prompts = len({tuple(row["prompt_ids"][: i + 1]) for row in samples for i in range(len(row["prompt_ids"]))})
    forward = 2 * (body * (prompts + completions - len(samples)) + head * completions)
    flops = 5 * forward  # sampling, the reference, and training at three times a forward pass
    if workload.classifier:
        flops += (
            2 * matrix_weights(workload.classifier)[0] * (completions + sum(len(row["prompt_ids"]) for row in samples))
        )
    return flops


def compare(name, ours, theirs):
    def line(label, read, digits=1):
        a, b = median(map(read, ours)), median(map(read, theirs))
        print(f"{label:28}{a:10.{digits}f}{b:10.{digits}f}{a / b:10.2f}")

    print(f"\n{name + f', medians of {len(ours)}':28}{'chatflow':>10}{'TRL':>10}{'ratio':>10}")
    line("completion tokens a second", lambda result: result.speed)
    line("completion tokens a step", lambda result: result.tokens, 0)
    line("seconds a step", lambda result: result.seconds)
    for phase in theirs[0].phases:
        line(f"  {phase}", lambda result, phase=phase: result.phases[phase], 3)
    line("seconds to the first step", lambda result: result.startup)
    line("peak PSS, GiB", lambda result: result.memory / 2**30, 2)
    ratios = ", ".join(f"{a.speed / b.speed:.2f}" for a, b in zip(ours, theirs, strict=True))
    print(f"speed ratio by round: {ratios}")


def report(name, ours, theirs, flops, peak):
    compare(name, ours, theirs)
    share = median(each / result.seconds for each, result in zip(flops, ours, strict=True)) / peak
    print(f"no worker computes for {median(result.idle for result in ours):.1%} of chatflow's step")
    print(
        f"the step needs {median(flops) / 1e12:.2f} TFLOP, run at {share:.0%} of the peak of {peak / 1e9:,.0f} GFLOP/s",
        flush=True,
    )


def report_limits(name):
    """Prints the machine's limits, and the workload's decode step beside them. Gives the peak in FLOP/s."""
    import hardware_limits as limits

    workload, rates, bandwidth = WORKLOADS[name], limits.matrix_rates(), limits.read_bandwidth()
    rows, weights = workload.prompts_per_step * SAMPLES, sum(matrix_weights(workload.model))
    peak, size = max(rates.values()), weights * limits.DTYPE.itemsize
    print(f"\n{limits.describe(rates)}")
    print(f"{name}: a decode step of {rows} rows takes {1e3 * limits.decode_seconds(workload):.1f} ms")
    print(f"  memory limit     {1e3 * size / bandwidth:7.1f} ms: {size / 1e6:,.0f} MB at {bandwidth / 1e9:,.1f} GB/s")
    flops = 2 * rows * weights
    print(f"  arithmetic limit {1e3 * flops / peak:7.1f} ms: {flops / 1e9:.1f} GFLOP at {peak / 1e9:,.0f} GFLOP/s")
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="in a round; the first is not timed")
    parser.add_argument("--trl-micro-batch", type=int, help="rows; default: the fastest on 2 cores")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    runs = {}
    for name in args.workload or WORKLOADS:
        workload, ours, theirs, samples = WORKLOADS[name], [], [], []
        for seed in range(args.rounds):
            print(f"{name}, round {seed + 1} of {args.rounds}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                ours.append(run_chatflow(workload.config(args.steps, seed, folder), folder))
                written = sorted((folder / "run/samples").iterdir())[1:]
                samples.append([decode_rows(path.read_bytes()) for path in written])
                theirs.append(run_trl(name, args.steps, seed, args.trl_micro_batch or workload.trl_micro_batch, folder))
        runs[name] = ours, theirs, samples
    # Only now, since importing torch here would lower the measured processes' share of its pages.
    for name, (ours, theirs, samples) in runs.items():
        flops = [fmean(needed_flops(WORKLOADS[name], step) for step in steps) for steps in samples]
        report(name, ours, theirs, flops, report_limits(name))


if __name__ == "__main__":
    main()
