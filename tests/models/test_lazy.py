"""A model that is loaded weight by weight is the one that transformers loads whole."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from chatflow.models.language import LanguageModel
from scripts.harness.tiny import save_tiny_lm

FP32, BF16 = torch.float32, torch.bfloat16
SETTINGS = {
    "llama": {},
    "gemma2": {},  # a constant in a buffer, which bfloat16 would round
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},  # weights kept in float32
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},  # weights that are joined as they load
    "deepseek_v3": {"first_k_dense_replace": 1, "num_key_value_heads": 4, "moe_intermediate_size": 8},  # stored buffers
}


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("arch", SETTINGS)
@pytest.mark.parametrize(("matrices", "vectors", "dtype"), [(BF16, BF16, FP32), (BF16, FP32, FP32), (FP32, FP32, BF16)])
def test_weights_and_buffers_equal_those_of_transformers_to_the_bit(tmp_path, arch, matrices, vectors, dtype):
    path, file = save_tiny_lm(tmp_path, arch, **SETTINGS[arch]), tmp_path / "model.safetensors"
    stored = {
        name: value.to(matrices if value.ndim > 1 else vectors, copy=True) for name, value in load_file(file).items()
    }
    save_file(stored, file, metadata={"format": "pt"})
    ours = LanguageModel.load(path, device=torch.device("cpu"), dtype=dtype).model
    theirs = AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=0, atol=0)  # dtypes too
    assert ours.config.dtype == theirs.config.dtype
