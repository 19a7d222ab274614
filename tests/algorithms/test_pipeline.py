"""scripts/pipeline.py, with one step a stage on tiny models."""

import json
import runpy
from pathlib import Path
from statistics import fmean

import pytest
import yaml

from scripts.harness.runs import read_rows, samples

SCRIPT = Path(__file__).parents[2] / "scripts" / "pipeline.py"


def test_each_stage_starts_from_earlier_exports_and_ppo_never_sees_the_classifier(shelf, tmp_path):
    main = runpy.run_path(str(SCRIPT))["main"]
    status = main([str(tmp_path), "--model", shelf.lm, "--classifier", shelf.classifier, "--scale", "0.01"])

    models = yaml.safe_load((tmp_path / "ppo/config.yaml").read_text())["models"]
    sft, reward = str(tmp_path / "sft/export/actor"), str(tmp_path / "reward_model/export/reward")
    paths = {name: model["path"] for name, model in models.items()}
    assert paths == {"actor": sft, "ref": sft, "critic": reward, "reward": reward}

    scores = {(row["prompt"], row["completion"]): row["reward"] for row in samples(tmp_path / "label")}
    pairs = read_rows(tmp_path / "model_labelled_pairs.jsonl")
    assert len(pairs) == 32
    assert all(scores[row["prompt"], row["chosen"]] > scores[row["prompt"], row["rejected"]] for row in pairs)

    before, after = samples(tmp_path / "held_out_sft"), samples(tmp_path / "held_out_ppo")
    seen = {row["prompt"] for stage in ("label", "ppo") for row in samples(tmp_path / stage)}
    assert seen.isdisjoint(row["prompt"] for row in after)
    result = json.loads((tmp_path / "result.json").read_text())
    gain = fmean(row["reward"] for row in after) - fmean(row["reward"] for row in before)
    assert result["gain"] == pytest.approx(gain)
    assert status == (0 if gain > 2 * result["standard_error"] else 1)
