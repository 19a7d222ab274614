"""The table of families: a few of its cells, the faults that it must catch, and its place in the docs."""

from dataclasses import replace

import torch

from scripts.family_table import PAGE, TABLE
from scripts.gpu_trial.families import families
from scripts.gpu_trial.trial import Trial
from scripts.harness import family_cells
from scripts.harness.families import FAMILIES, save_family
from scripts.harness.family_cells import plain_step, run_layout


def test_a_hybrid_mixture_agrees_with_transformers_in_each_layout_or_is_refused(tmp_path):
    trial = Trial(tmp_path, small=True)
    families(trial, ("qwen3_5_moe",))
    cells = {layout: column["qwen3_5_moe"] for layout, column in trial.figures["cells"].items()}
    assert "parallel.cp" in cells.pop("cp")["refusal"]
    assert list(cells) == ["tuned path", "tp", "pp", "ep"] and all(cell["error"] < 1e-4 for cell in cells.values())


def test_a_cell_fails_on_another_update_on_other_samples_and_on_a_crash(tmp_path, monkeypatch):
    right = plain_step(path := save_family(tmp_path / "source", "llama", num_hidden_layers=1))
    row, (tokens, logprobs) = next(iter(right.samples.items()))
    references = {
        "update": replace(right, after={k: torch.lerp(right.before[k], w, 1.001) for k, w in right.after.items()}),
        "crash": right,
        "samples": replace(right, samples=right.samples | {row: (tokens + 1, logprobs)}),
        "log-probs": replace(right, samples=right.samples | {row: (tokens, logprobs + 1e-3)}),
        "right": right,
    }
    monkeypatch.setattr(family_cells, "_refusal", lambda *_: None)
    cells = run_layout("tuned path", dict.fromkeys(references, path) | {"crash": 7}, references, tmp_path / "cells")
    assert cells.pop("right").error < 1e-4
    words = "of the update", "raised", "should be", "log-probs of row"
    assert all(word in cell.fault for word, cell in zip(words, cells.values(), strict=True))


def test_the_docs_have_a_row_for_each_family():
    rows = [
        line.split("|")[1].strip() for line in TABLE.search(PAGE.read_text())[0].splitlines() if line.startswith("| ")
    ]
    assert rows[1:] == [family.title for family in FAMILIES.values()]
