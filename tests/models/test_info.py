"""What is read from a model's config alone."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, MambaConfig, MptConfig

from chatflow.models.info import read_model_info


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
