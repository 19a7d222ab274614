"""Makes a model folder with random weights, which behave like a real model's where that matters to the trial."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.gpu_trial.device import describe_device
from scripts.gpu_trial.tokenizer import END_ID, make_tokenizer
from scripts.gpu_trial.workloads import Workload

_KEY_BIAS, _QUERY_BIAS = 170.0, 30.0


def save_model(workload: Workload, device: str, folder: Path) -> None:
    describe_device(device)
    make_model(workload, device).save_pretrained(folder, max_shard_size="4GB")
    make_tokenizer(workload.shape["vocab_size"]).save_pretrained(folder)
    torch.cuda.empty_cache()  # another process runs the model next. Without a GPU this does nothing


@torch.no_grad()
def make_model(workload: Workload, device: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**workload.shape, bos_token_id=None, eos_token_id=END_ID)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for weight in _output_projections(model):
        # As in GPT-2's initialisation. A deep random model otherwise magnifies rounding more than a trained one.
        weight /= math.sqrt(2 * config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # by default a recurrent state is forgotten at once, which would hide a wrong one
            weight.uniform_(0.02, 0.3).log_()
    if config.model_type == "qwen2":
        _add_large_biases(model.model.layers[0].self_attn)
        model.model.norm.weight *= 2  # logits as wide as the Llama model's. Narrow ones would hide a wrong state
    _set_end_probability(model, 1 / workload.completion_tokens)
    return model


def _output_projections(model: Any) -> list[torch.Tensor]:
    """The weights by which layers write to the states. Those of experts are stacked."""
    names = ("o_proj", "out_proj", "down_proj")
    return [weight for name, weight in model.named_parameters() if name.removesuffix(".weight").endswith(names)]


def _add_large_biases(attention: Any) -> None:
    """Gives attention scores in the thousands, as Qwen2.5 has, which a sampler spoils if it rounds them to bfloat16.

    The biases are in each head's slowest-rotating pair of channels, where they add nearly the same to every score.
    Those channels have no weights. bfloat16 rounds 170 to a whole number, so with weights even plain transformers
    would be far from float32, and a comparison with float32 could tell nothing.
    """
    for linear, bias in ((attention.k_proj, _KEY_BIAS), (attention.q_proj, _QUERY_BIAS)):
        # The other channels make scores differ by about 2, so that it matters if the differences are lost.
        linear.weight.normal_(std=1.5 / math.sqrt(linear.in_features))
        half = attention.head_dim // 2  # channels i and half + i rotate together
        linear.bias[half - 1 :: half] = bias
        linear.weight[half - 1 :: half] = 0


def _set_end_probability(model: Any, probability: float) -> None:
    """Makes the end token about that likely at each position, so that completions have a long-tailed spread.

    The head has no bias, so the first channel of the states stands in for one: every embedding has the same value
    there, no layer writes to it, and the end token's row of the head reads nothing else.
    """
    config, head = model.config, model.lm_head.weight
    model.get_input_embeddings().weight[:, 0] = config.initializer_range * math.sqrt(config.hidden_size)
    for weight in _output_projections(model):
        weight[..., 0, :] = 0
    tokens = torch.randint(END_ID + 1, config.vocab_size, (1, 256), device=head.device)
    states = model.model(input_ids=tokens, use_cache=False).last_hidden_state[0, 64:]
    others = (states @ head[END_ID + 1 :].T).float().logsumexp(-1).mean()
    head[END_ID] = 0
    head[END_ID, 0] = (others + math.log(probability / (1 - probability))) / states[:, 0].float().mean()
