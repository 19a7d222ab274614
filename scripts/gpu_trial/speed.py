"""Stage 4: the speed of a real GRPO run beside plain transformers on its rows, and its memory beside the planner's."""

import io
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from chatflow.cli.main import main as chatflow_command
from scripts.gpu_trial.baseline import Baseline
from scripts.gpu_trial.configs import model_folder, run_folder, write_config
from scripts.gpu_trial.device import peak_rate, timed
from scripts.gpu_trial.flops import training_flops
from scripts.gpu_trial.run_records import Rows, busy_seconds, metrics, samples
from scripts.gpu_trial.supervisor import describe_exit
from scripts.gpu_trial.trial import Trial, require
from scripts.gpu_trial.workloads import LLAMA, QWEN, Workload, sized

_WARM_UP, _TIMED = 1, (2, 3)  # steps
LARGEST_GAP = 0.05  # the logprob_gap above which any run warns


def qwen(trial: Trial) -> str:
    summary = _measure(trial, sized(QWEN, trial.small))
    return summary if trial.small else f"{summary}\ngoals for an H100: sampling at 25,000 tokens/s, and 35% of the peak"


def llama(trial: Trial) -> str:
    return _measure(trial, sized(LLAMA, trial.small))


def _measure(trial: Trial, workload: Workload) -> str:
    config, run = write_config(trial, workload, "grpo", steps=1000), run_folder(trial)
    trial.record(model=workload.name, memory={"predicted_bytes": _predicted_bytes(config)})
    _run_chatflow(trial, config)
    steps, logged = [samples(run, step) for step in _TIMED], metrics(run)[: _TIMED[-1]]
    tokens = [sum(len(row["completion_ids"]) for row in rows) for rows in steps]
    ours = {
        name: {"chatflow": _speed(tokens, [busy_seconds(run, node, step) for step in _TIMED])}
        for name, node in (("sampling", "actor.generate"), ("training", "actor.train"))
    }
    trial.record(
        rows=_describe_rows(steps), logprob_gaps=[row["logprob_gap"] for row in logged], metrics=logged, **ours
    )

    print("Timing transformers on the same rows.")
    first, time = samples(run, _WARM_UP), partial(timed, trial.device)
    baseline = Baseline(workload, model_folder(trial, workload), trial.device)
    baseline.generate(first, most_tokens=16)
    theirs = _speed(tokens, [time(partial(baseline.generate, rows)) for rows in steps])
    trial.record(sampling=_compare(ours["sampling"]["chatflow"], theirs))
    baseline.begin_training()
    baseline.train(first)
    theirs = _speed(tokens, [time(partial(baseline.train, rows)) for rows in steps])

    training, peak = _compare(ours["training"]["chatflow"], theirs), peak_rate(trial.device)
    flops = sum(training_flops(workload, rows) for rows in steps)
    for side in (training["chatflow"], training["transformers"]):
        side["share_of_peak"] = flops / sum(side["seconds"]) / (peak["tflops"] * 1e12)
    trial.record(training=training, peak=peak)

    summary, gap = _summarise(trial.figures), max(trial.figures["logprob_gaps"])
    require(gap <= LARGEST_GAP, f"the sampler and the trainer disagree: logprob_gap is over {LARGEST_GAP}\n{summary}")
    require(all(row["actor/grad_norm"] for row in logged), f"an update was skipped, or had no gradient\n{summary}")
    return summary


def _predicted_bytes(config: Path) -> int:
    with redirect_stdout(io.StringIO()) as printed:
        code = chatflow_command(["check", str(config), "--json"])
    require(code == 0, "chatflow check refused the config")
    return int(max(row["peak_bytes"] for row in json.loads(printed.getvalue())["memory"]))


def _run_chatflow(trial: Trial, config: Path) -> None:
    """In a process of its own, so that the peak is the run's alone and the baseline finds the device empty."""
    file = trial.folder / "memory.json"
    command = [sys.executable, "-m", "scripts.gpu_trial.timed_run", str(config), str(_TIMED[-1]), str(file)]
    code = subprocess.run(command).returncode
    require(code == 0, f"chatflow's run {describe_exit(code)}")
    noted = json.loads(file.read_text())
    memory = trial.figures["memory"] | noted["memory"]
    memory["ratio"] = memory["peak_bytes"] / memory["predicted_bytes"]
    trial.record(memory=memory, fallbacks=noted["fallbacks"])


def _speed(tokens: Sequence[int], seconds: Sequence[float]) -> dict[str, Any]:
    return {"seconds": seconds, "tokens_per_second": sum(tokens) / sum(seconds)}


def _compare(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {"chatflow": ours, "transformers": theirs, "ratio": ours["tokens_per_second"] / theirs["tokens_per_second"]}


def _describe_rows(steps: Sequence[Rows]) -> dict[str, Any]:
    described: dict[str, Any] = {"per_step": len(steps[0])}
    for part in ("prompt", "completion"):
        lengths = [len(row[f"{part}_ids"]) for rows in steps for row in rows]
        described[f"{part}_tokens"] = {"min": min(lengths), "median": statistics.median(lengths), "max": max(lengths)}
    return described


def _summarise(figures: dict[str, Any]) -> str:
    def speeds(name: str) -> str:
        ours, theirs = (figures[name][side]["tokens_per_second"] for side in ("chatflow", "transformers"))
        return f"{name}: {ours:,.0f} tokens/s, {figures[name]['ratio']:.2f} times transformers' {theirs:,.0f}"

    rows, memory, peak = figures["rows"], figures["memory"], figures["peak"]
    shares = [figures["training"][side]["share_of_peak"] for side in ("chatflow", "transformers")]
    lengths = ["{min} to {max}".format(**rows[f"{part}_tokens"]) for part in ("prompt", "completion")]
    lines = [
        f"{figures['model']}: {rows['per_step']} rows a step, prompts of {lengths[0]}, completions of {lengths[1]}",
        speeds("sampling"),
        speeds("training"),
        f"share of peak: {shares[0]:.1%}, and transformers {shares[1]:.1%}",
        f"peak: {peak['tflops']:.3g} TFLOP/s, from {peak['source']}",
        f"memory: {memory['peak_bytes'] / 1e9:.1f} GB, {memory['ratio']:.2f} times the planner's "
        f"{memory['predicted_bytes'] / 1e9:.1f} GB",
        f"logprob_gap: {max(figures['logprob_gaps']):.2g}",
        *(f"slowed: {warning}" for warning in figures["fallbacks"]),
    ]
    return "\n".join(lines)
