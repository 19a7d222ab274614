"""A sync gives vLLM the tensors of the model's files, whatever transformers has made of them."""

import os
import subprocess
from contextlib import closing

import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.records.errors import RunFailed
from chatflow.rollout.request import SamplingParams
from chatflow.rollout.vllm.arguments import vllm_arguments
from chatflow.rollout.vllm.child import PYTHON, Peer
from chatflow.rollout.vllm.engine import VllmEngine
from chatflow.rollout.vllm.reads import parts_read
from chatflow.rollout.vllm.stored_layout import read_sync_names
from scripts.harness.families import save_family
from scripts.harness.runs import weights
from tests.engines import needs_vllm, requests, vllm_config
from tests.models.reference import CPU

WIDE = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 2}  # the least that vLLM's CPU kernels take
WIDE_HYBRID = WIDE | {
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}


def sent(path):
    return [(name, weight.detach()) for name, weight in LanguageModel.load(path, **CPU).model.named_parameters()]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "mistral3", "mixtral", "deepseek_v3", "gpt_oss"])
def test_vllm_is_given_what_the_files_hold_less_the_other_towers(tmp_path, family):
    path = save_family(tmp_path, family)
    given = dict(read_sync_names(path).apply(sent(path), "cpu"))
    towers = ("model.visual.", "vision_tower.", "multi_modal_projector.")
    expected = {name: each for name, each in weights(path).items() if not name.startswith(towers)}
    torch.testing.assert_close(given, expected, rtol=0, atol=0)
    config = vllm_config(path)
    is_multimodal = len(expected) < len(weights(path))
    assert vllm_arguments(config, config.models["actor"], "cpu", 1).get("language_model_only", False) == is_multimodal


def test_a_tensor_rank_still_needs_only_its_part_of_the_fused_experts(tmp_path):
    names = read_sync_names(path := save_family(tmp_path, "qwen3_moe", num_hidden_layers=1))
    shapes = {name: weight.shape for name, weight in sent(path) if "gate_up_proj" in name}

    def load_first_halves(given):
        for _, weight in names.apply(given, "cpu"):
            weight.chunk(2)[0].clone()

    ((_, shape), regions), *_ = parts_read(load_first_halves, shapes, torch.float32, torch.device("cpu")).items()
    assert sum(torch.Size(region.shape).numel() for region in regions) == shape.numel() // 2


@needs_vllm
@pytest.mark.parametrize(
    ("family", "sizes", "dtype"),
    [
        ("mixtral", WIDE | {"intermediate_size": 64}, "float32"),
        ("gemma3", WIDE | {"num_hidden_layers": 4}, "float32"),
        ("qwen3_5_moe", WIDE_HYBRID, "bfloat16"),  # its CPU kernels take no float32
    ],
)
def test_after_a_sync_in_many_buckets_vllm_samples_as_if_it_had_started_on_the_new_files(
    tmp_path, family, sizes, dtype
):
    if family != "mixtral" and subprocess.run([os.environ[PYTHON], "-c", "import torchvision"]).returncode:
        pytest.skip("vLLM's Gemma 3 and Qwen3.5 import torchvision")
    old, new = (save_family(tmp_path / str(seed), family, seed, torch.bfloat16, **sizes) for seed in range(2))

    def start(path):
        config = vllm_config(path, model={"dtype": dtype})
        arguments = vllm_arguments(config, config.models["actor"], "cpu", 1)
        return closing(VllmEngine(arguments, key="", peer=Peer(), env={}, on_progress=int, bucket_bytes=40_000))

    def sampled(engine):
        completions = engine.sample(requests((9, 4, 30)), SamplingParams(8, 5.0, logprob_temperature=5.0))
        return torch.cat([torch.tensor(done.logprobs) for done in completions])

    with start(new) as engine:
        expected = sampled(engine)
    with start(old) as engine:
        assert (sampled(engine) - expected).abs().mean() > 0.1
        engine.load_weights(sent(new))
        torch.testing.assert_close(sampled(engine), expected, rtol=0, atol=1e-5)


@needs_vllm
def test_a_sync_that_vllms_loader_would_drop_in_silence_stops_the_run(tmp_path):
    path = save_family(tmp_path, "gpt_oss", hidden_size=128, head_dim=32, intermediate_size=64)
    config = vllm_config(path)
    engine = VllmEngine(
        vllm_arguments(config, config.models["actor"], "cpu", 1), key="", peer=Peer(), env={}, on_progress=int
    )
    with pytest.raises(RunFailed, match=r"did not reach model\.layers\.0\.attn\.sinks; .* engine: builtin"):
        engine.load_weights(sent(path))
