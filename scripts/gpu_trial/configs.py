"""Writes the config of a run, with its prompts and its model."""

import json
import random
import shutil
import string
import time
from pathlib import Path
from typing import Any

from scripts.gpu_trial.trial import Trial, write_json
from scripts.gpu_trial.workloads import Workload

_PROMPTS = 256


def write_config(trial: Trial, workload: Workload, flow: str, steps: int, checkpoint_every: int | None = None) -> Path:
    """The run goes to `run_folder(trial)`. Its memory budgets are left to chatflow's defaults."""
    frozen = {"path": str(model_folder(trial, workload)), "dtype": "bfloat16"}
    trained: dict[str, Any] = frozen | {"optimizer": {"lr": workload.lr}}
    if workload.lora_rank:
        trained["lora"] = {"rank": workload.lora_rank, "alpha": 2.0 * workload.lora_rank}
    models = {
        "actor": {"role": "policy", **trained},
        "ref": {"role": "policy", **frozen},
        "reward": {"role": "reward", "functions": [f"{Path(__file__).with_name('reward.py')}:odd_share"]},
    }
    config = {
        "compute_flow": flow,
        "params": {"samples_per_prompt": workload.samples_per_prompt, "kl_coef": 0.001},
        "steps": steps,
        "output_dir": str(run_folder(trial)),
        "data": {"train": str(_write_prompts(trial, workload)), "prompts_per_step": workload.prompts_per_step},
        "sampling": {"max_new_tokens": workload.max_new_tokens},
        "device": trial.device,
        "pools": {"main": {"devices": 1}},
        "models": models | ({"critic": {"role": "critic", **trained}} if flow == "ppo" else {}),
        "checkpoint": {"every": checkpoint_every},
    }
    write_json(path := trial.folder / "config.yaml", config)
    return path


def run_folder(trial: Trial) -> Path:
    return trial.folder / "run"


def model_folder(trial: Trial, workload: Workload) -> Path:
    """The first stage that needs a model makes it."""
    folder = trial.models / workload.name
    if not folder.exists():
        print(f"Making {workload.name} with random weights.")
        from scripts.gpu_trial.weights import save_model  # seconds, which the later stages need not spend

        began, draft = time.monotonic(), folder.with_name(f"{folder.name}.part")
        shutil.rmtree(draft, ignore_errors=True)  # what a stage left when it was ended
        save_model(workload, trial.device, draft)
        draft.rename(folder)
        trial.record(model_made_in_seconds=round(time.monotonic() - began, 1))
    return folder


def _write_prompts(trial: Trial, workload: Workload) -> Path:
    """Random letters, each of which is a token, in log-normal numbers."""
    draws, median = random.Random(0), workload.prompt_tokens
    lengths = [min(max(round(median * draws.lognormvariate(0, 0.6)), 2), 4 * median) for _ in range(_PROMPTS)]
    rows = [{"prompt": "".join(draws.choices(string.ascii_letters, k=length))} for length in lengths]
    (path := trial.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
