"""Stage 2: `chatflow verify` on rows with images, for a policy whose tower is trained and a reference's frozen one."""

import json
from pathlib import Path

from scripts.gpu_trial.configs import run_folder
from scripts.gpu_trial.trial import Trial, write_json
from scripts.gpu_trial.verify import verify_config
from scripts.harness.vision import picture, save_vision_model

FAMILY = "qwen3_vl"  # with positions in three dimensions, and features for several layers


def images(trial: Trial) -> str:
    model = {"role": "policy", "path": save_vision_model(trial.folder / "model", FAMILY), "dtype": "bfloat16"}
    config = {
        "compute_flow": "grpo",
        "params": {"samples_per_prompt": 4, "kl_coef": 0.001},
        "steps": 2,
        "output_dir": str(run_folder(trial)),
        "data": {"train": str(_write_rows(trial.folder)), "prompts_per_step": 4},
        "sampling": {"max_new_tokens": 16},
        "device": trial.device,
        "pools": {"main": {"devices": 1}},
        "models": {
            "actor": model | {"optimizer": {"lr": 1e-5}, "train_vision": True},
            "ref": model,
            "reward": {"role": "reward", "functions": [f"{Path(__file__).with_name('reward.py')}:odd_share"]},
        },
    }
    write_json(path := trial.folder / "config.yaml", config)
    return verify_config(trial, path, "grpo", f"tiny-{FAMILY}")


def _write_rows(folder: Path) -> Path:
    """One question with one picture, with another, with two and with none."""
    for seed, width in enumerate((24, 24, 40)):
        (folder / f"{seed}.png").write_bytes(picture(seed, width).read())
    prompt = [{"role": "user", "content": "What is this?"}]
    rows = [{"prompt": prompt, "images": [f"{seed}.png" for seed in seeds]} for seeds in ([0], [1], [0, 2], [])]
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
