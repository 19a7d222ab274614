"""Multimodal, quantized and custom-code checkpoints work, or are refused or warned of with the true cause."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from scripts.harness.runs import assert_same_update, weights, write_rows
from scripts.harness.tiny import EOS, SIZES, VOCABULARY, save_tiny_lm, tiny_tokenizer

TEXT = SIZES | {"vocab_size": VOCABULARY, "eos_token_id": EOS, "pad_token_id": EOS, "head_dim": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return str(folder)


def save_config(folder, kind, architecture, **settings):
    AutoConfig.for_model(kind, architectures=[architecture], **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def checked(shelf, tmp_path):
    def warnings(**paths):
        models = {name: {"path": path} for name, path in paths.items()}
        config = shelf.ppo(tmp_path / "run", models=models, data={"max_prompt_tokens": 64})
        return "\n".join(preflight(load_config(config)).warnings)

    return warnings


def assert_trains_as(model, path, shelf, tmp_path):
    """One step of SGD on the folder, against plain autograd on `model`. Returns the export."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "one two three"}])
    config = {"compute_flow": "sft", "steps": 1, "output_dir": str(tmp_path / "run")}
    config |= {"data": {"train": rows, "prompts_per_step": 1}, "models": {"actor": shelf.policy(0.1, path)}}
    cf.run(config, local=True)

    ids = torch.tensor([[*tiny_tokenizer()("one two three")["input_ids"], EOS]])
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    model.eval()(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    trained = type(model).from_pretrained(export := tmp_path / "run/export/actor")
    assert_same_update(before, dict(trained.named_parameters()), dict(model.named_parameters()))
    return export


def test_mistral3_trains_as_a_policy_and_a_critic_and_its_export_is_whole(shelf, tmp_path, checked):
    vision = VISION | {"model_type": "pixtral", "head_dim": 8}
    config = AutoConfig.for_model("mistral3", text_config=TEXT | {"model_type": "mistral"}, vision_config=vision)
    model, path = AutoModelForImageTextToText.from_config(config), str(tmp_path / "model")
    model.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    Path(path, "preprocessor_config.json").write_text("{}")

    export = assert_trains_as(model, path, shelf, tmp_path)
    assert weights(export).keys() == weights(path).keys() and (export / "preprocessor_config.json").exists()
    assert not checked(actor=path, ref=path)
    models = {"actor": {"path": path, "lora": {"rank": 2}}, "ref": {"path": path}, "critic": {"path": path}}
    last = cf.run(shelf.ppo(tmp_path / "ppo", steps=1, models=models), local=True)[-1]
    assert last["actor/logprob_gap"] < 1e-4


def test_fp8_weights_are_trained_and_exported_as_plain_ones(shelf, tmp_path):
    path = save_tiny_lm(tmp_path / "model")
    stored, plain = weights(path), AutoModelForCausalLM.from_pretrained(path)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = (stored[name] * 4).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([size // 16 for size in stored[name].shape], 0.25)
        plain.get_parameter(name).data = stored[name].float() / 4
    save_file(stored, Path(path, "model.safetensors"), metadata={"format": "pt"})
    edit_config(path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})

    export = assert_trains_as(plain, path, shelf, tmp_path)
    assert "quantization_config" not in json.loads((export / "config.json").read_text())


@pytest.mark.parametrize(
    ("model", "method", "cause"),
    [
        ("actor", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "cannot be trained"),
        ("critic", {"quant_method": "gptq", "bits": 4}, "cannot be trained"),
        ("ref", {"quant_method": "novel"}, "does not know that method"),
        pytest.param(
            "ref",
            {"quant_method": "bitsandbytes", "load_in_8bit": True},
            "pip install.*bitsandbytes",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("bitsandbytes")), reason="it is installed"),
        ),
    ],
)
def test_other_quantized_weights_are_refused_with_the_cause(tmp_path, checked, model, method, cause):
    path = edit_config(save_tiny_lm(tmp_path / "model"), quantization_config=method)
    with pytest.raises(cf.Refused, match=f"models.{model}.path: .* quantized with {method['quant_method']}.*{cause}"):
        checked(**{model: path})


def test_weights_that_name_no_method_are_not_taken_for_those_of_bitsandbytes(tmp_path, checked):
    path = edit_config(save_tiny_lm(tmp_path / "model"), quantization_config={"group_size": 64, "bits": 4})
    with pytest.raises(cf.Refused, match="quantized with an unnamed method"):
        checked(ref=path)


@pytest.mark.needs("peft")
def test_a_qlora_adapter_is_refused_with_the_key_that_names_its_base(tmp_path, checked):
    from tests.models.adapters import save_adapter

    save_adapter(base := save_tiny_lm(tmp_path / "model"), path := str(tmp_path / "adapter"))
    edit_config(base, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(cf.Refused, match="quantized with bitsandbytes; set base_model_name_or_path"):
        checked(actor=path)


def test_a_tokenizer_in_custom_code_is_named_as_the_cause(tmp_path, checked):
    path = save_tiny_lm(tmp_path / "model")
    edit_config(path, model_type="llama")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    Path(path, "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(cf.Refused, match=r"tokenizer .* needs custom code .* chatflow does not run"):
        checked(actor=path)


def test_custom_code_is_named_as_the_cause(tmp_path, checked):
    path, code = save_tiny_lm(tmp_path / "model"), {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    assert not checked(actor=edit_config(path, auto_map=code))  # transformers has this class itself
    assert "custom class OwnModel" in checked(actor=edit_config(path, architectures=["OwnModel"]))
    with pytest.raises(cf.Refused, match=r"models\.reward\.path: the head of .* is in custom code"):
        checked(reward=path)
    with pytest.raises(cf.Refused, match="needs custom code") as refusal:
        checked(actor=edit_config(path, model_type="own"))
    assert "HF_TOKEN" not in str(refusal.value)
    with pytest.raises(cf.Refused, match="does not know the model type own"):
        checked(actor=edit_config(path, auto_map=None))


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, None),
        ("jetmoe", {"output_router_logits": True}, "aux_loss_coef"),
        ("deepseek_v2", {"aux_loss_alpha": 0.001}, "aux_loss_alpha"),
        ("qwen3_5_moe", {"text_config": {"output_router_logits": True}}, None),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.0}, None),
        ("mixtral", {}, None),
    ],
)
def test_a_router_loss_that_training_leaves_out_is_warned_of(tmp_path, checked, kind, settings, named):
    path = save_config(tmp_path / "model", kind, "AnyForCausalLM", **settings)
    found = [line for line in checked(actor=path, ref=path, critic=path).splitlines() if "routers" in line]
    assert [line.split(":")[0] for line in found] == (["models.actor.path", "models.critic.path"] if named else [])
    assert all(named in line for line in found)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_an_export_as_another_class_is_warned_of(tmp_path, checked, kind):
    path = save_config(tmp_path / "model", kind, f"{kind.capitalize()}ForConditionalGeneration")
    (critic,) = checked(actor=path, ref=path, critic=path).splitlines()
    assert critic.startswith("models.critic.path") and "vision" in critic


def test_a_multimodal_model_that_cannot_run_on_text_is_refused_as_such(tmp_path, checked):
    with pytest.raises(cf.Refused, match="qwen2_vl is a multimodal model"):
        checked(actor=save_config(tmp_path / "model", "qwen2_vl", "Qwen2VLForConditionalGeneration"))
