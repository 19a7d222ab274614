"""Shows on a CPU that two thresholds of the GPU trial lie between a sound run and a faulty one.

    python -m scripts.trial_thresholds

Each fault is put into a real run in this process.
"""

import io
import tempfile
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import chatflow as cf
from chatflow.models.precision import float32_product
from chatflow.rollout.builtin import eager_attention
from scripts.gpu_trial.configs import run_folder, write_config
from scripts.gpu_trial.resume import CHECKPOINT_EVERY, LARGEST_DIFFERENCE, REPEATED, logprob_difference
from scripts.gpu_trial.run_records import samples
from scripts.gpu_trial.speed import LARGEST_GAP
from scripts.gpu_trial.trial import Trial
from scripts.gpu_trial.workloads import LEARNER, QWEN, sized

# All of the trial's layers, with a vocabulary and rows that a CPU gets through in bfloat16.
DEEP_QWEN = replace(sized(QWEN, small=True), name="deep", shape=QWEN.shape | {"vocab_size": 4096}, prompts_per_step=2)
GRADIENT_NOISE = 0.03


def rounded_scores():
    """A decode step rounds its attention scores to bfloat16."""
    return patch.object(eager_attention, "float32_product", lambda *sides: float32_product(*sides).bfloat16().float())


def noisy_gradients():
    """Stands for a GPU's order of summation, which is not fixed."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(optimizer, *_):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            weight.grad *= 1 + GRADIENT_NOISE * torch.randn(weight.shape, generator=generator)

    return register_optimizer_step_pre_hook(add_noise)


@contextmanager
def lost_optimizer_state():
    """The next update begins with no moments."""

    def forget(optimizer, *_):
        if not forgotten:
            optimizer.state.clear()
            forgotten.append(optimizer)

    forgotten = []
    with register_optimizer_step_pre_hook(forget):
        yield


def new_trial(folder):
    return Trial(Path(tempfile.mkdtemp(dir=folder)), small=True)


def logprob_gaps(folder, workload):
    """Of a sound run's first step, and of one with the fault."""

    def gap(fault):
        config = write_config(new_trial(folder), workload, "grpo", steps=1)
        with fault():
            return cf.run(config, local=True)[0]["logprob_gap"]

    return gap(nullcontext), gap(rounded_scores)


def resume_differences(folder):
    """How far the second step after a resume is from an undisturbed run's, with noise and with the fault."""
    last = CHECKPOINT_EVERY + REPEATED

    def resumed(fault):
        config = write_config(trial := new_trial(folder), LEARNER, "grpo", CHECKPOINT_EVERY, CHECKPOINT_EVERY)
        cf.run(config, local=True)
        with fault():
            cf.run(config, overrides=[f"steps={last}"], local=True)
        return samples(run_folder(trial), last)

    undisturbed = resumed(nullcontext)
    return tuple(logprob_difference(undisturbed, resumed(fault)) for fault in (noisy_gradients, lost_optimizer_state))


def main():
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        rows = {
            "logprob_gap": (LARGEST_GAP, *logprob_gaps(folder, DEEP_QWEN)),
            "The second step after a resume": (LARGEST_DIFFERENCE, *resume_differences(folder)),
        }
    print("Check | Threshold | Without the fault | With the fault")
    for name, figures in rows.items():
        print(name, *(f"{figure:.2g}" for figure in figures), sep=" | ")


if __name__ == "__main__":
    main()
