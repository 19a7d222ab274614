"""Budgets that a config leaves at `auto`. The GPUs are made up: only their size is read."""

import json
from types import SimpleNamespace

import pytest
import torch
import yaml

import chatflow as cf
from chatflow.cli.main import main
from chatflow.compiler.preflight import preflight
from chatflow.config.load import dump_config, load_config
from chatflow.roles.policy import Policy
from chatflow.rollout.vllm.arguments import vllm_arguments
from scripts.harness.runs import merge
from tests.plans import llama_config, planning, saved

H100 = 85 * 10**9
VLLM = {"calls": {"generate": {"engine": "vllm"}}}


def budgets(model):
    return model.micro_batch_tokens, model.kv_cache_tokens


def chosen(config, gpu_bytes=H100, devices=None):
    from chatflow.job.budgets import with_budgets

    return with_budgets(preflight(load_config(config)), gpu_bytes, devices)


@pytest.fixture
def h100(monkeypatch):
    """torch tells its size, and the models still run on the CPU."""
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=H100))


def test_roles_get_budgets_for_the_gpu_unless_the_config_has_its_own(shelf, tmp_path, monkeypatch, h100, capsys):
    seen, setup = {}, Policy.setup
    monkeypatch.setattr(Policy, "setup", lambda self: (seen.update({self.name: budgets(self.config)}), setup(self)))
    cf.run(shelf.grpo(tmp_path / "gpu", steps=1, models={"ref": {"micro_batch_tokens": 1024}}), local=True)
    assert seen == {"actor": (16384, 32768), "ref": (1024, 32768)}
    assert "On GPUs of 85.0 GB, actor has micro_batch_tokens 16384, kv_cache_tokens 32768." in capsys.readouterr().out
    stored = yaml.safe_load((tmp_path / "gpu/config.yaml").read_text())["models"]
    assert [stored[name]["micro_batch_tokens"] for name in ("actor", "ref")] == ["auto", 1024]
    cf.run(shelf.grpo(tmp_path / "cpu", steps=1, device="cpu"), local=True)
    assert seen == {"actor": (1024, 32768), "ref": (1024, 32768)}


def test_auto_survives_every_copy_of_a_config(shelf, tmp_path):
    config = load_config(shelf.grpo(tmp_path, models={"actor": {"kv_cache_tokens": 32768}}))
    (tmp_path / "again.yaml").write_text(dump_config(config))
    for copy in (config, load_config(config), load_config(tmp_path / "again.yaml")):
        actor = copy.models["actor"]
        assert budgets(actor) == (1024, 32768)
        assert actor.is_auto("micro_batch_tokens") and not actor.is_auto("kv_cache_tokens")
    assert load_config(config, ["models.actor.kv_cache_tokens=auto"]).models["actor"].is_auto("kv_cache_tokens")


def test_check_and_plan_show_the_budgets_that_a_run_chooses(tmp_path, monkeypatch, h100, capsys, large_disk):
    config = llama_config(tmp_path, "1b")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert main(["check", saved(tmp_path, config), "--json"]) == 0
    checked = json.loads(capsys.readouterr().out)
    of_a_run = chosen(config, devices=2).models
    assert tuple(checked["budgets"]["models"]["actor"].values()) == budgets(of_a_run["actor"])
    assert checked["budgets"]["models"]["critic"] == {"micro_batch_tokens": of_a_run["critic"].micro_batch_tokens}
    assert not checked["warnings"]
    planned = planning(config, 2).as_is().at.budgets
    for name, model in chosen(config, 80 * 10**9, 2).models.items():
        assert planned[name][:2] == budgets(model)


@pytest.mark.parametrize(
    ("size", "flow", "devices", "changes"),
    [
        ("1b", "grpo", 1, {}),
        ("1b", "ppo", 1, {}),
        ("1b", "grpo", 1, {"schedule": {"max_staleness": 2}, "sampling": {"max_new_tokens": 4096}}),
        ("8b", "grpo", 1, {"models": {"actor": {"lora": {}}}}),
        ("8b", "grpo", 8, {"models": {"actor": {"parallel": {"zero": 3}} | VLLM}}),
    ],
)
def test_a_config_without_budgets_gets_large_ones_that_leave_a_margin(tmp_path, size, flow, devices, changes):
    own = planning(llama_config(tmp_path, size, flow, **changes), devices).as_is()
    tokens, cached, _ = own.at.budgets["actor"]
    assert tokens >= 2048 and cached >= 32768
    assert max(load.peak for load in own.loads) < 0.9 * 80e9


def test_budgets_follow_what_else_is_on_the_gpu_and_not_its_last_megabytes(tmp_path):
    def actor(gpu_bytes=H100, **models):
        config = llama_config(tmp_path, "1b", models=models, sampling={"max_new_tokens": 7000})
        return budgets(chosen(config, gpu_bytes).models["actor"])

    crowded, alone = actor(), actor(**{name: {"offload": True} for name in ("critic", "ref", "reward")})
    light = actor(critic={"optimizer": {"name": "sgd"}})
    assert crowded[0] < alone[0] and crowded[1] < alone[1]
    assert crowded[1] < light[1] <= alone[1]
    assert actor(H100 + 900 * 2**20) == crowded < actor(150 * 10**9)


def test_vllms_cache_takes_the_gpu_unless_its_arguments_size_it(tmp_path):
    changes = {"sampling": {"max_new_tokens": 4096}, "models": {"actor": {"lora": {}} | VLLM}}
    config = llama_config(tmp_path, "8b", "grpo", **changes)
    run = chosen(config)
    size = vllm_arguments(run, run.models["actor"], "cuda", 1)["kv_cache_memory_bytes"]
    assert 25e9 < size < H100 - 2 * 16e9 - 10e9, "it holds its cache while the trainer sends it weights"
    share = {"models": {"actor": {"calls": {"generate": {"engine_args": {"gpu_memory_utilization": 0.3}}}}}}
    assert chosen(merge(config, share)).models["actor"].kv_cache_tokens == 32768


@pytest.mark.parametrize("actor", [{}, VLLM | {"kv_cache_tokens": 1000}], ids=["builtin", "vllm"])
def test_a_calls_own_limit_takes_the_memory_that_the_runs_would(tmp_path, actor):
    from chatflow.job.budgets import with_budgets
    from chatflow.planner.from_job import memory_estimate

    def sizes(run, call):
        def flow(models, batch):
            models.ref.logprobs(models.actor.generate(batch, n=8, max_new_tokens=call))

        changes = {"device": "cuda", "sampling": {"max_new_tokens": run}, "models": {"actor": actor}}
        job = preflight(load_config(llama_config(tmp_path, "1b", "grpo", **changes)), flow)
        return budgets(with_budgets(job, H100).models["actor"]), [load.peak for load in memory_estimate(job).loads]

    assert sizes(16, 4096) == sizes(4096, None) != sizes(16, None)


def test_a_pipeline_keeps_several_micro_batches_for_each_stage(tmp_path):
    config = llama_config(tmp_path, "1b", "grpo", models={"actor": {"parallel": {"pp": 8}}})
    tokens = 64 * (256 + 8 * 255)  # of a step, in which 8 samples share each prompt
    assert tokens / 64 < chosen(config, devices=8).models["actor"].micro_batch_tokens <= tokens / 32
