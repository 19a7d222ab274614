"""What is read from a model's config alone."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, MambaConfig, MptConfig

from chatflow.models.info import read_model_info, shape_of
from chatflow.models.splitting import obstacles_of
from chatflow.models.vision.families import why_no_images
from tests.models.architectures import LONGROPE


@pytest.mark.parametrize(
    ("config", "context"), [(GPT2Config(n_positions=48), 48), (MptConfig(max_seq_len=40), 40), (MambaConfig(), None)]
)
def test_the_context_is_found_under_any_of_its_names(config, context, tmp_path):
    config.save_pretrained(tmp_path)
    assert read_model_info(str(tmp_path), "path").context == context


@pytest.mark.parametrize("kind", ["gpt2", "gemma3", "qwen3_5", "mllama", "moshi", "cpmant"])
def test_the_vocabulary_is_the_rows_of_the_input_embedding(kind, tmp_path):
    config = AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        rows = len(AutoModelForCausalLM.from_config(config).get_input_embeddings().weight)
    assert read_model_info(str(tmp_path), "path").vocabulary == rows


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama", {}, None),
        ("granitemoehybrid", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, None),
        ("granitemoehybrid", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "linear_attention"),
        ("qwen3_next", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "sliding_attention"]}, "sliding"),
        ("llama", {"is_causal": False}, "attend to later ones"),
        ("llama", {"attn_temperature_tuning": True}, "length of the batch"),
        ("gemma3_text", {"rope_parameters": {"full_attention": LONGROPE}, "head_dim": 8}, "LongRoPE"),
    ],
)
def test_all_that_needs_packed_rows_is_ruled_out_for_the_same_reason(kind, settings, reason):
    text = AutoConfig.for_model(kind, **settings)
    text.base_model_pp_plan = {"layers": ([], [])}
    obstacles, with_tower = obstacles_of(text), AutoConfig.for_model("idefics3", text_config=text)
    for found in (obstacles.pp, obstacles.cp, why_no_images(with_tower)):
        assert found is None if reason is None else reason in found


def test_the_experts_of_a_token_are_found_under_any_of_their_names():
    assert shape_of(AutoConfig.for_model("gemma4_text", num_experts=8, top_k_experts=3)).active_experts == 3


def test_a_quantized_language_model_cannot_be_split_within_a_multimodal_one():
    config = AutoConfig.for_model("gemma3")
    assert obstacles_of(config).tp is None
    config.text_config.quantization_config = {"quant_method": "gptq", "bits": 4}
    assert obstacles_of(config).tp == "it is quantized"
