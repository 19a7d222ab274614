import json
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.gpu_trial.__main__ import run_stages
from scripts.gpu_trial.baseline import Baseline
from scripts.gpu_trial.flops import training_flops
from scripts.gpu_trial.gpu_tests import gpu_tests
from scripts.gpu_trial.resume import LARGEST_DIFFERENCE, logprob_difference
from scripts.gpu_trial.stages import STAGES, Stage
from scripts.gpu_trial.trial import RESULT, Failed, Skipped, Trial
from scripts.gpu_trial.weights import make_model, save_model
from scripts.gpu_trial.workloads import LLAMA, QWEN, sized
from scripts.trial_thresholds import logprob_gaps, resume_differences

ROOT = Path(__file__).parent.parent
FAULTY_STAGES = """
import os, subprocess, sys, time

def crashes(trial):
    trial.record(measured=1)
    os.abort()

def hangs(trial):
    trial.record(child=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)

def raises(trial):
    raise MemoryError("no room")

def passes(trial):
    return (trial.folder.parent / "trial.json").read_text()
"""
# These stages import the libraries both in their own process and in one that they start, so here they share this one.
IN_THIS_PROCESS = ("verify-images", "verify-lora", "verify-hybrid", "speed-qwen", "speed-llama")


@pytest.fixture
def run_here(tmp_path, monkeypatch):
    """Runs a stage of the small trial in this process, and gives its figures. A stage that fails raises."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(name):
        (stage,) = (stage for stage in STAGES if stage.name == name)
        (folder := tmp_path / name).mkdir()
        assert pkgutil.resolve_name(stage.function)(Trial(folder, small=True))
        return json.loads((folder / RESULT).read_text())["figures"]

    return run


def test_the_small_trial_runs_its_stages(tmp_path):
    """`verify-grpo` is `verify-ppo` with another flow, and `families` has a test of its own."""
    names = [stage.name for stage in STAGES if stage.name not in ("verify-grpo", "families", *IN_THIS_PROCESS)]
    save_model(qwen := sized(QWEN, small=True), "cpu", tmp_path / "models" / qwen.name)  # `resume` makes its own
    command = [sys.executable, "-m", "scripts.gpu_trial", "--small", "--limit", "900", "-o", tmp_path / "trial.json"]
    subprocess.run([*command, "--work", tmp_path, "--stages", *names], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "trial.json").read_text())
    stages = {stage["name"]: stage for stage in report["stages"]}
    expected = dict.fromkeys(names, "passed") | {"gpu-tests": "skipped"}
    assert report["passed"] and {name: stage["status"] for name, stage in stages.items()} == expected
    assert "critic.train" in [node["name"] for node in stages["verify-ppo"]["figures"]["verify"]["nodes"]]
    resume = stages["resume"]["figures"]
    assert resume["checkpoint_step"] < resume["killed_after_step"] and resume["logprob_differences"] == [0, 0]


@pytest.mark.parametrize("name", [name for name in IN_THIS_PROCESS if name.startswith("verify")])
def test_a_small_verify_stage_passes(run_here, name):
    assert "actor.train" in [node["name"] for node in run_here(name)["verify"]["nodes"]]


@pytest.mark.parametrize("name", [name for name in IN_THIS_PROCESS if name.startswith("speed")])
def test_a_small_speed_stage_times_both_sides_on_the_same_tokens(run_here, name):
    figures = run_here(name)
    for lengths in (figures["rows"]["prompt_tokens"], figures["rows"]["completion_tokens"]):
        assert lengths["min"] < lengths["median"] < lengths["max"]
    sampled = sum(row["completion_tokens"] for row in figures["metrics"][1:])
    for side in (figures[work][who] for work in ("sampling", "training") for who in ("chatflow", "transformers")):
        assert side["tokens_per_second"] * sum(side["seconds"]) == pytest.approx(sampled)


def test_a_crash_a_hang_or_an_error_ends_only_its_stage(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    limits = {"crashes": 300, "hangs": 4, "raises": 300, "passes": 300}
    stages = [Stage(1, name, f"faulty:{name}", limit) for name, limit in limits.items()]
    assert run_stages(stages, tmp_path, tmp_path / "trial.json", small=True, limit=None) == 1

    report = json.loads((tmp_path / "trial.json").read_text())
    crash, hang, error, last = report["stages"]
    assert not report["passed"] and [stage["status"] for stage in report["stages"]] == [*["failed"] * 3, "passed"]
    assert "signal 6" in crash["summary"] and crash["figures"] == {"measured": 1}
    assert "past its limit" in hang["summary"] and any("in hangs" in line for line in hang["output"])
    assert hang["output"][-1] == '  File "<string>", line 1 in <module>'  # the child's stack, after its parent's
    assert error["summary"] == "MemoryError: no room"
    # The last stage returned the file as it found it.
    assert json.loads(last["summary"])["stages"] == [
        crash,
        hang,
        error,
        {"stage": 1, "name": "passes", "status": "not run"},
    ]
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(hang["figures"]["child"]).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("pytest.skip('too few')", r"all 1 were skipped \(too few\)"),
        ("assert False", r"1 failed and 0 passed. The first is \S*test_it.test_it"),
    ],
)
def test_gpu_tests_that_fail_or_are_all_skipped_fail_the_stage(tmp_path, monkeypatch, body, words):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # as where pytest-xdist is absent
    (tmp_path / "test_it.py").write_text(f"import pytest\n@pytest.mark.gpu\ndef test_it(): {body}\n")
    with pytest.raises(Failed, match=words):
        gpu_tests(Trial(tmp_path, small=False), tmp_path)


def test_the_gpu_tests_can_train_their_references_on_the_cpu_where_deepspeed_would_take_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")  # what it finds by itself on such a machine
    test = "tests/roles/test_layouts.py::test_whole_weights_are_streamed_without_a_copy[llama]"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", test]
    subprocess.run(command, cwd=ROOT, check=True)


def test_without_pytest_the_stage_says_that_no_test_ran(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    with pytest.raises(Skipped, match="pytest is not installed"):
        gpu_tests(Trial(tmp_path, small=False))


@pytest.mark.parametrize(("workload", "weights"), [(QWEN, 494_032_768), (LLAMA, 8_030_261_248)])
def test_the_shapes_have_as_many_weights_as_the_released_models(workload, weights):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(AutoConfig.for_model(**workload.shape)).num_parameters() == weights


@torch.no_grad()
def test_the_random_qwen_has_large_keys_and_ends_at_the_asked_rate():
    model = make_model(replace(sized(QWEN, small=True), completion_tokens=100), "cpu")
    output = model(torch.randint(1, 512, (4, 200), generator=torch.Generator().manual_seed(0)))
    assert output.past_key_values.layers[0].keys.max() == 170
    assert output.logits.float().softmax(-1)[:, 20:, 0].mean() == pytest.approx(0.01, rel=0.2)


def test_the_baseline_trains_on_each_completion_token_and_on_no_other(tmp_path):
    workload = sized(LLAMA, small=True)
    save_model(workload, "cpu", tmp_path)
    baseline = Baseline(workload, tmp_path, "cpu")
    model = baseline.model.float()
    rows = [{"prompt_ids": [5, 6, 7], "completion_ids": [8, 9, 0]}, {"prompt_ids": [4], "completion_ids": [3]}]
    for row, padded in zip(rows, baseline.logprobs(rows), strict=True):
        tokens, start = torch.tensor(row["prompt_ids"] + row["completion_ids"]), len(row["prompt_ids"])
        alone = model(tokens[None]).logits[0].log_softmax(-1)[start - 1 : -1].gather(1, tokens[start:, None])
        torch.testing.assert_close(padded[padded != 0], alone[:, 0])


@pytest.mark.parametrize("lora_rank", [None, 16])
def test_the_operations_are_those_that_torch_counts(lora_rank):
    workload = replace(sized(LLAMA, small=True), lora_rank=lora_rank)
    model = make_model(workload, "cpu").float().requires_grad_(lora_rank is None)
    states = torch.randn(1, 30, 128, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(inputs_embeds=states, logits_to_keep=20).logits.sum().backward()
    masked = 3 * 2 * 4 * 128 * (30 * 29 // 2)  # torch also counts the pairs that the causal mask hides, in both layers
    row = {"prompt_ids": [1] * 10, "completion_ids": [2] * 20}
    assert training_flops(workload, [row]) == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
    other = row | {"prompt_ids": [3] * 10}
    assert training_flops(workload, [row, row]) < training_flops(workload, [row, other])


def test_repeated_samples_are_compared_for_as_long_as_they_agree():
    def rows(tokens, logprobs, prompt=1):
        return [{"prompt_ids": [prompt], "completion_ids": tokens, "logprobs": logprobs}]

    first = rows([1, 2, 3, 4], [-1, -2, -3, -4])
    assert logprob_difference(first, rows([1, 2, 9, 4], [-1.5, -1, -9, -9])) == 0.75
    for other, words in ((rows([9], [-1]), "another token"), (rows([1], [-1], prompt=2), "prompts differ")):
        with pytest.raises(Failed, match=words):
            logprob_difference(first, other)


def test_a_sampler_that_rounds_its_scores_shows_in_the_gap_of_the_qwen_model(tmp_path):
    sound, faulty = logprob_gaps(tmp_path, sized(QWEN, small=True))
    assert 0 < 10 * sound < faulty


def test_the_threshold_of_a_resume_allows_noise_and_catches_a_lost_optimizer_state(tmp_path):
    noisy, faulty = resume_differences(tmp_path)
    assert 0 < noisy < LARGEST_DIFFERENCE < faulty


def test_a_checkout_that_was_never_installed_has_its_version_and_recipes(tmp_path):
    for folder in ("chatflow", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shown = subprocess.check_output(
        [sys.executable, "-S", "-E", "-m", "chatflow", "--version"], cwd=tmp_path, text=True
    )
    assert shown.split() == ["chatflow", tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]]
    subprocess.run([sys.executable, "-S", "-E", "-m", "chatflow", "init", "duel", "project"], cwd=tmp_path, check=True)
    assert (tmp_path / "project/config.yaml").exists()
