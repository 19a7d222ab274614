import json
import re
import time

import pytest
import torch
import yaml

import chatflow as cf
from chatflow.cli.main import main
from chatflow.parallel.rendezvous import local_mesh
from chatflow.planner import benchmarks, local
from chatflow.planner.devices import DATA_SHEETS, Cluster
from scripts.harness.runs import assert_same_run, read_rows, samples, write_rows
from tests.plans import llama_config, saved

SPEEDS = DATA_SHEETS["a100-80gb"].speeds()


@pytest.fixture
def profiles(monkeypatch, tmp_path):
    """The device counts that were profiled, on a made-up machine whose CPUs wait for their kernels."""
    counts = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(local, "_benchmark", lambda count, *_: counts.append(count) or SPEEDS)
    return counts


def plan(capsys, *arguments):
    capsys.readouterr()
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_plan_shows_a_table_and_writes_a_config_and_a_trace(tmp_path, capsys, large_disk):
    config, out, trace = saved(tmp_path, llama_config(tmp_path, "1b")), tmp_path / "plan.yaml", tmp_path / "trace.json"
    cluster = ["--nodes", "2", "--devices-per-node", "2", "--device", "h200", "--seconds", "0.3"]
    assert main(["plan", config, *cluster, "-o", str(out), "--trace", str(trace)]) == 0
    shown = capsys.readouterr().out
    (letter,) = re.findall(r"(\w)  actor\.generate ", shown)
    assert all(part in shown for part in (4 * letter, "all-colocated", "has 256 tokens"))
    assert main(["check", str(out), "--json"]) == 0
    checked = json.loads(capsys.readouterr().out)
    predicted = plan(capsys, out, *cluster, "--as-is")
    assert predicted["fits"] and predicted["memory"] == checked["memory"] and not checked["warnings"]
    assert f"A step takes {predicted['step_seconds']:.3g} s" in shown
    assert predicted["peak_device_bytes"] == max(row["peak_bytes"] for row in checked["memory"])
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["args"]["device"] for span in spans} == {"main:0", "main:1", "main:2", "main:3", "ops-0"}
    assert not (tmp_path / "run").exists()


def test_check_and_as_is_warn_of_a_run_that_would_not_fit(tmp_path, capsys):
    config = saved(tmp_path, llama_config(tmp_path, "70b"))
    assert main(["check", config, "device=cpu"]) == 0
    printed = capsys.readouterr()
    assert "Memory of each device" in printed.out and "would not fit on this machine" in printed.err
    predicted = plan(capsys, config, "--device", "a100-80gb", "--as-is", "--seconds", 0.1)
    assert not predicted["fits"] and predicted["baseline_step_seconds"] is None
    assert "has 76.0 GB to use" in predicted["warnings"][0]


def test_a_device_file_stands_for_a_built_in_one(tmp_path, capsys):
    config, file = saved(tmp_path, llama_config(tmp_path, "1b", "grpo")), tmp_path / "gpu.yaml"
    file.write_text(yaml.dump(DATA_SHEETS["h200"].model_dump()).replace("\n", "\r\n"), "utf-16")
    own, built_in = (plan(capsys, config, "--as-is", "--seconds", 0.01, "--device", name) for name in (file, "h200"))
    assert own["calls"] == built_in["calls"]


@pytest.mark.parametrize(
    ("arguments", "sheet", "message"),
    [
        (["--device", "h100"], "", 'did you mean "h100-80gb"'),
        (
            ["--device", "gpu.yaml"],
            "memory_gb: 80\ntflop: 9\n",
            'gpu.yaml:2: tflop: unknown key; did you mean "tflops"',
        ),
        (["--device", "gpu.yaml"], "memory_gb: 80GB\n", "gpu.yaml:1: memory_gb: must be a valid number"),
        (["--device", "gpu.yaml"], "", "holds no keys"),
        (["--device", "h200", "device=cpu"], "", "the config has device: cpu"),
        (["--device", "h200", "-o", "absent/plan.yaml"], "", "cannot write"),
        (["--device", "h200", "--calibrate", "."], "", "has no tasks.jsonl"),
        (["--device", "h200", "--as-is", "--nodes", "1", "pools.main.devices=16"], "", "the cluster has 8"),
        (
            ["--device", "h200", "--as-is", "--nodes", "2", "--devices-per-node", "1", "models.ref.parallel.tp=2"],
            "",
            "span",
        ),
    ],
)
def test_bad_input_is_refused(shelf, tmp_path, capsys, monkeypatch, arguments, sheet, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpu.yaml").write_text(sheet)
    assert main(["plan", saved(tmp_path, shelf.grpo(tmp_path / "run")), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_local_profile_is_cached_until_it_is_asked_for_again_or_damaged(tmp_path, profiles):
    def speeds(count, again=False):
        return local.local_speeds(Cluster("local", False, 1e9, 1, count), 2, {}, again)

    assert speeds(1) == speeds(1) == speeds(2) == speeds(1, again=True) == SPEEDS
    for file in (tmp_path / "cache/chatflow").iterdir():
        file.write_text("{")
    assert speeds(2) == SPEEDS and profiles == [1, 2, 1, 2]


def test_the_benchmarks_recover_the_pace_of_a_made_up_device(monkeypatch):
    """Its clock moves by 1 ms a layer, and 10 ps for each weight and token."""
    clock, build = [0.0], benchmarks._model

    def advance(model, tokens, backward):
        weights = sum(weight.numel() for weight in model.parameters()) * (model.model.config.hidden_size > 64)
        clock[0] += (1e-3 * model.model.config.num_hidden_layers + 1e-11 * weights * tokens) * (3 if backward else 1)

    def now():
        clock[0] += 1e-9
        return clock[0]

    monkeypatch.setattr(benchmarks, "_model", lambda mesh, layers, width, _: build(mesh, layers, min(width, 128), 256))
    monkeypatch.setattr(benchmarks, "_pass", advance)
    monkeypatch.setattr(benchmarks, "_ROUNDS", 1)
    monkeypatch.setattr(benchmarks.time, "perf_counter", now)
    speeds = benchmarks.measure(local_mesh(torch.device("cpu")))
    assert (speeds.forward.layer, speeds.train.layer) == pytest.approx((1e-3, 3e-3), rel=1e-3)
    assert (speeds.forward.product, speeds.train.product) == pytest.approx((1e-11, 3e-11), rel=1e-3, abs=0)


def test_a_run_calibrates_a_slow_reward_function_and_the_lengths(shelf, tmp_path, capsys, profiles):
    config, run = saved(tmp_path, shelf.grpo(tmp_path / "run", steps=3)), tmp_path / "run"
    cf.run(config, local=True)
    # Its tasks again, one after another: 2 s for the reward function, 1 s for training, and the others' own time.
    tasks, now = read_rows(run / "tasks.jsonl"), time.time()
    for task in sorted(tasks, key=lambda task: (task["step"], task["start"])):
        busy = {"reward.score": 2.0, "actor.train": 1.0}.get(task["name"], 1e-3)
        task.update(start=now, end=(now := now + busy), busy=busy)
    write_rows(run / "tasks.jsonl", tasks)

    flags = [config, "--device", "local", "--as-is", "--calibrate", run]
    fitted = plan(capsys, *flags)
    report = fitted["calibration"]
    assert report["measured_step_seconds"] == pytest.approx(3, abs=0.01)
    assert report["uncalibrated_step_seconds"] < 0.1
    assert report["calibrated_step_seconds"] == fitted["step_seconds"] == pytest.approx(3, abs=0.05)
    doubled = {call["name"]: call["seconds"] for call in plan(capsys, *flags, "data.prompts_per_step=8")["calls"]}
    assert doubled["reward.score"] == pytest.approx(4, abs=0.01)
    lengths = [len(row["completion_ids"]) for row in samples(run) if row["step"] > 1]
    assert report["completion_tokens"] == pytest.approx(sum(lengths) / len(lengths)) != 8

    (run / "tasks.jsonl").write_text('{"step": 1}\n')
    assert main(["plan", *map(str, flags)]) == 2
    assert "tasks.jsonl, line 1: damaged" in capsys.readouterr().err


def test_offline_flows_take_their_lengths_from_the_data(shelf, tmp_path, capsys):
    def seconds(letters):
        rows = write_rows(
            tmp_path / "pairs.jsonl", [{"prompt": "1", "chosen": "2" * letters, "rejected": "3" * letters}]
        )
        config = llama_config(tmp_path, "1b", "dpo", data={"train": rows}, models={"reward": None})
        flags = ["--device", "h200", "--devices-per-node", 1, "--as-is", "models.ref.micro_batch_tokens=65536"]
        return next(
            c["seconds"] for c in plan(capsys, saved(tmp_path, config), *flags)["calls"] if c["name"] == "ref.logprobs"
        )

    assert seconds(400) == pytest.approx(2 * seconds(200), rel=0.1)


def test_a_role_of_the_users_keeps_its_ranks(shelf, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "import chatflow as cf\n"
        "class Judge(cf.Role):\n    @cf.method\n    def score(self, seqs):\n        return [0.0] * len(seqs)\n"
    )
    judge = {"role": f"{tmp_path}/own.py:Judge", "functions": None, "pool": "side"}
    pools = {"main": {"devices": 1}, "side": {"devices": 2}}
    config = saved(tmp_path, shelf.grpo(tmp_path / "run", models={"reward": judge}, pools=pools))
    planned = plan(
        capsys, config, "--device", "h200", "--devices-per-node", 4, "--seconds", 0.3, "-o", tmp_path / "p.yaml"
    )
    (call,) = [call for call in planned["calls"] if call["name"] == "reward.score"]
    assert call["dp"] == 2 and not call["modelled"] and planned["baseline_step_seconds"]
    assert main(["check", str(tmp_path / "p.yaml")]) == 0


@pytest.mark.ray
def test_a_local_plan_runs_and_gives_the_same_result(shelf, shared_ray, tmp_path, capsys, profiles):
    config = shelf.grpo(tmp_path / "own", params={"kl_coef": 0}, steps=1)
    plan(capsys, saved(tmp_path, config), "--device", "local", "--devices-per-node", 2, "-o", tmp_path / "plan.yaml")
    assert profiles == [1, 2]
    cf.run(config, local=True)
    cf.run(tmp_path / "plan.yaml", overrides=[f"output_dir={tmp_path / 'planned'}"])
    assert_same_run(tmp_path / "planned", tmp_path / "own", shelf.lm)


def test_a_placement_that_is_slower_than_the_baseline_is_not_called_as_fast(tmp_path, capsys):
    one = {name: {"devices": [0, 1]} for name in ("actor", "ref")}
    config = saved(tmp_path, llama_config(tmp_path, "1b", "grpo", models=one, pools={"main": {"devices": 4}}))
    flags = [config, "--device", "h200", "--as-is", "--seconds", "0.3"]
    figures = plan(capsys, *flags)
    ratio = figures["baseline_step_seconds"] / figures["step_seconds"]
    assert ratio < 0.99 and main(["plan", *flags]) == 0
    assert f"this one is {ratio:.2f} times as fast" in capsys.readouterr().out
