"""What a sampling engine cannot do is refused before the run, as far as the configs and the data show it."""

import json
from pathlib import Path

import pytest
import torch

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from scripts.harness.families import save_family
from scripts.harness.runs import merge, write_rows
from scripts.harness.tiny import save_tiny_lm
from scripts.harness.vision import picture, save_vision_model

VLLM = {"calls": {"generate": {"engine": "vllm"}}}


def trains(models, batch):
    models.actor.train(cf.losses.nll, models.actor.generate(batch))


def only_samples(models, batch):
    models.actor.generate(batch)


def given(**engine_args):
    return {"calls": {"generate": {"engine_args": engine_args}}}


@pytest.fixture
def checked(shelf, tmp_path, monkeypatch):
    monkeypatch.setattr("chatflow.compiler.checks.engines.joins_cluster", lambda: False)

    def warnings(path, actor=None, flow=trains, to_run=False, trains=True, **changes):
        models = {"actor": merge(shelf.policy(0.05, path) | VLLM, actor or {})}
        config = shelf.grpo(tmp_path / "run", params=None, **changes) | {"models": models}
        return "\n".join(preflight(load_config(config), flow, to_run=to_run, trains=trains).warnings)

    return warnings


def test_gpt_oss_is_refused_only_if_vllm_would_be_sent_its_weights(checked, tmp_path):
    path = save_family(tmp_path / "model", "gpt_oss")
    with pytest.raises(cf.Refused, match=r"generate\.engine: vLLM drops the attention sinks .* engine: builtin"):
        checked(path, device="cuda")
    checked(path, flow=only_samples)
    checked(path, trains=False)  # as `chatflow eval` asks
    checked(path, {"calls": None})


def test_quantized_weights_are_refused_only_if_vllm_would_be_sent_plain_ones(checked, tmp_path):
    file = Path(path := save_tiny_lm(tmp_path / "model"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(cf.Refused, match=r"generate\.engine: .* quantized with fp8, so this engine"):
        checked(path)
    checked(path, flow=only_samples)


def test_routing_replay_is_refused_where_vllm_is_known_to_run_on_cpus(checked, tmp_path, monkeypatch):
    path, actor = save_family(tmp_path / "model", "qwen3_moe"), {"routing_replay": True}
    reason = "routing_replay needs vLLM's V2 model runner, which needs a GPU"
    assert not checked(path, actor, device="cuda")
    with pytest.raises(cf.Refused, match=reason):
        checked(path, actor, device="cpu")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert reason in checked(path, actor)
    with pytest.raises(cf.Refused, match=reason):
        checked(path, actor, to_run=True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert not checked(path, actor, to_run=True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("chatflow.compiler.checks.engines.joins_cluster", lambda: True)
    assert not checked(path, actor, to_run=True)

    with pytest.raises(cf.Refused, match="enable_prefix_caching: vLLM needs it"):
        checked(path, actor | given(enable_prefix_caching=False))
    with pytest.raises(cf.Refused, match="VLLM_USE_V2_MODEL_RUNNER: routing_replay needs"):
        checked(path, actor | {"env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}})


def test_images_that_vllm_would_not_take_are_refused(checked, tmp_path):
    path = save_vision_model(tmp_path / "model", "gemma3")
    picture(0).open().save(tmp_path / "a.png")
    rows = [{"prompt": "one", "images": ["a.png"] * count} for count in (1, 2, 0)]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows)}
    checked(path, given(limit_mm_per_prompt={"image": 2}), data=data, device="cuda")
    with pytest.raises(cf.Refused, match=r"a row has 2 image\(s\), and vLLM takes 1"):
        checked(path, given(limit_mm_per_prompt={"image": 1}), data=data, device="cuda")
    with pytest.raises(cf.Refused, match="vLLM takes 0; remove language_model_only"):
        checked(path, given(language_model_only=True), data=data, device="cuda")
    with pytest.raises(cf.Refused, match="attention on a CPU is causal"):
        checked(path, data=data, device="cpu")
    checked(path, device="cpu")
