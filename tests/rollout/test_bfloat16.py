"""In bfloat16 the sampler and the trainer agree, also where scores or logits are far from zero."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen2 import modeling_qwen2

from chatflow.models.body import Body
from chatflow.models.language import LanguageModel
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.builtin.padded import cache_is_exact
from chatflow.rollout.request import SampleRequest, SamplingParams
from scripts.harness.tiny import save_biased_qwen2
from tests.models.architectures import PACKED, PADDED, save
from tests.models.reference import mixed_rows, plain_lm, plain_scores, row

BFLOAT16 = {"device": torch.device("cpu"), "dtype": torch.bfloat16}


def sample(model):
    """Sampled rows, and the sampler's log-probs of their tokens."""
    prompts = [np.random.default_rng(i).integers(3, 300, 9 + i) for i in range(4)]
    requests = [SampleRequest(prompt, (i, k)) for i, prompt in enumerate(prompts) for k in range(4)]
    completions = BuiltinEngine(model, 4096, 512).sample(requests, SamplingParams(24, 1.0, None, 1.0, ()))
    rows = [row(request.prompt, done.tokens) for request, done in zip(requests, completions, strict=True)]
    return rows, torch.from_numpy(np.concatenate([done.logprobs for done in completions]))


@torch.no_grad()
def logprob_gap(model):
    rows, sampled = sample(model)
    return (model(rows, 1.0)[0] - sampled).abs().mean()


def test_large_attention_scores_leave_the_sampler_and_the_trainer_in_agreement(tmp_path):
    model = LanguageModel.load(save_biased_qwen2(tmp_path), **BFLOAT16)
    assert model.packed
    assert logprob_gap(model) < 0.02


@pytest.mark.parametrize("name", [name for name in PACKED | PADDED if name != "longrope"])  # whose gap is its own
def test_every_kind_of_model_samples_and_trains(tmp_path, name):
    model = LanguageModel.load(save(tmp_path, name), **BFLOAT16)
    assert logprob_gap(model) < 0.02
    model(mixed_rows(), 1.0).sum().backward()
    assert model.model.get_input_embeddings().weight.grad.isfinite().all()


def test_large_attention_scores_keep_their_precision_in_eager_attention(tmp_path):
    packed = LanguageModel.load(save_biased_qwen2(tmp_path), **BFLOAT16)
    eager = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager", dtype=torch.bfloat16)
    original = modeling_qwen2.eager_attention_forward
    plain = LanguageModel(eager, Body(eager.base_model, packed=False), packed.head)
    rows, sampled = sample(plain)
    with torch.no_grad():
        expected = packed(rows, 1.0)[0]
        assert (sampled - expected).abs().mean() < 0.02 and (plain(rows, 1.0)[0] - expected).abs().mean() < 0.02
    assert modeling_qwen2.eager_attention_forward is original


def save_with_low_logits(folder, name):
    """Saves a model whose logits are near -100, as GPT-2's are. bfloat16 rounds those to the nearest half."""
    model = plain_lm(save(folder, name))
    model.get_output_embeddings().bias.detach().fill_(-100)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", ["phi", "roberta"])  # the packed and the padded path
def test_logits_near_minus_100_keep_their_precision(tmp_path, name):
    path = save_with_low_logits(tmp_path, name)
    model = LanguageModel.load(path, **BFLOAT16)
    rows, sampled = sample(model)
    with torch.no_grad():
        expected = plain_scores(plain_lm(path), rows)[0]
    assert (sampled - expected).abs().mean() < 0.02
    assert (model(rows, 1.0)[0] - expected).abs().mean() < 0.02


def test_low_logits_do_not_hide_a_wrong_cache(tmp_path):
    """RoBERTa counts positions around the pad id in a whole pass, and not with its cache."""
    model = LanguageModel.load(save_with_low_logits(tmp_path, "roberta"), **BFLOAT16)
    with torch.no_grad():
        assert not cache_is_exact(model.model)
