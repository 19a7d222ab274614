"""Runs the manual's ablation as it is printed, with tiny models in place of those on the hub."""

import re

import torch

from chatflow.cli.main import main
from scripts.harness.runs import metrics, samples, weights
from tests.test_docs import commands, example

PAGE = "docs/evaluation.md#an-ablation-from-start-to-end"


def test_the_ablation_runs_from_start_to_end(shelf, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    init, *others = commands(PAGE)
    assert main(init) == 0
    (tmp_path / "ablation/gloomy.jsonl").write_text(example(PAGE, "prompt", "json"))
    config = example(PAGE, "compute_flow", "yaml").replace("distilbert/distilgpt2", shelf.lm)
    config = re.sub(r"distilbert/distilbert[\w-]+", shelf.classifier, config)
    # At the page's rate, a tiny model's steps would be equal in bfloat16.
    (tmp_path / "ablation/base.yaml").write_text(config.replace("2e-5", "1e-2"))
    printed = {}
    for arguments in others:
        assert main(arguments) == 0
        printed[arguments[0]] = capsys.readouterr().out
    assert list(printed) == ["run", "fork", "report", "export"]

    assert samples("runs/gspo", 5) == samples("runs/grpo", 5)
    assert samples("runs/gspo", 8) != samples("runs/grpo", 8)
    assert all(word in printed["report"] for word in ("plain", "gloomy", "step 8", "noise"))
    scores = {row["step"]: row["eval/gloomy/reward"] for row in metrics("runs/gspo") if row["step"] in (4, 8)}
    best = max(scores, key=scores.get)
    assert main(["export", "runs/gspo", "--step", str(best), "-o", "expected"]) == 0
    exec(example(PAGE, "from_pretrained"), names := {})
    expected = {name: weight.bfloat16() for name, weight in weights("expected/actor").items()}
    torch.testing.assert_close(dict(names["model"].named_parameters()), expected, rtol=0, atol=0)
    assert "The worst part was" in capsys.readouterr().out
