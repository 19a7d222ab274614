"""Stage 2: tiny hybrids and mixtures agree with plain transformers in float32, on one GPU and split over two."""

from dataclasses import asdict

import torch

from scripts.family_table import render, run_cells
from scripts.gpu_trial.device import describe_device
from scripts.gpu_trial.trial import Trial, require
from scripts.harness.family_cells import LAYOUTS

NAMES = ("qwen3_5_moe", "qwen3_moe", "gpt_oss")  # linear attention, experts, and attention sinks


def families(trial: Trial, names: tuple[str, ...] = NAMES) -> str:
    describe_device(trial.device)
    can_split = trial.small or torch.cuda.device_count() > 1
    layouts = [layout for layout, degrees in LAYOUTS.items() if can_split or not degrees]
    columns = run_cells(names, layouts, trial.folder, trial.device)
    trial.record(
        cells={layout: {name: asdict(cell) for name, cell in column.items()} for layout, column in columns.items()}
    )
    print(render(columns))
    cells = {f"{name}, {layout}": cell for layout, column in columns.items() for name, cell in column.items()}
    for place, cell in cells.items():
        require(not cell.fault, f"{place}: {cell.fault}")
    agreeing = sum(cell.error is not None for cell in cells.values())
    return f"{agreeing} cells agree" + ("" if can_split else ". tp, pp, cp and ep did not run, since they need 2 GPUs")
