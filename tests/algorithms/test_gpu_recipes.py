"""The recipes for GPUs, through `check` and `plan`, on folders that hold the real models' shapes and no weights."""

import json

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from chatflow.cli.main import main
from chatflow.cli.recipes import write_recipe
from scripts.harness.runs import write_rows
from scripts.harness.tiny import tiny_tokenizer

KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# The type, the values of KEYS, the context, and the number of parameters.
MODELS = {
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", (896, 4864, 24, 14, 2, 151936), 32768, 494_032_768),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", (4096, 14336, 32, 32, 8, 128256), 131072, 8_030_261_248),
    "meta-llama/Llama-3.1-70B-Instruct": ("llama", (8192, 28672, 80, 64, 8, 128256), 131072, 70_553_706_496),
    "Qwen/Qwen3.5-9B": ("qwen3_5", (4096, 12288, 32, 16, 4, 248320), 262144, 8_953_803_264),  # less its vision tower
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936), 262144, 30_532_122_624),
}
OTHER_SIZES = {
    "qwen3_5": {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
    "qwen3_moe": {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


def save_shapes(folder, name):
    kind, values, context, parameters = MODELS[name]
    sizes = dict(zip(KEYS.split(), values, strict=True), max_position_embeddings=context, **OTHER_SIZES.get(kind, {}))
    sizes = {"text_config": sizes} if kind == "qwen3_5" else sizes
    config = AutoConfig.for_model(kind, **sizes, tie_word_embeddings=kind == "qwen2")
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() == parameters
    config.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"  # as Qwen3.5's has
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("size", ["0.5b", "8b", "9b-hybrid", "30b-moe", "70b"])
@pytest.mark.needs("math_verify")
def test_a_gpu_recipe_passes_check(tmp_path, capsys, size):
    path = write_recipe(f"gsm8k-{size}", tmp_path)
    models = yaml.safe_load(path.read_text())["models"]
    assert models["ref"]["path"] == models["actor"]["path"]
    model = save_shapes(tmp_path / "model", models["actor"]["path"])
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(200)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    fixtures = [f"models.actor.path={model}", f"models.ref.path={model}", f"data.train={data}", f"data.eval={data}"]

    assert main(["check", str(path), *fixtures, "--json"]) == 0
    printed = capsys.readouterr()
    assert [line for line in printed.err.splitlines() if "and its disk has" not in line] == []
    levels = json.loads(printed.out)["levels"]
    assert {"actor.generate", "ref.logprobs", "actor.train"} <= {name for level in levels for name in level}
    if "-" in size:
        assert (
            main(["plan", str(path), *fixtures, "--as-is", "--device", "h100-80gb", "--seconds", "0.1", "--json"]) == 0
        )
        plan = json.loads(capsys.readouterr().out)
        assert plan["fits"], plan["warnings"]
        assert "This recipe has not run" in path.read_text()
