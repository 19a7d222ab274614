import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from chatflow.models.head import Head
from chatflow.models.language import LanguageModel
from chatflow.parallel.forwards import replaced_by
from chatflow.records.errors import Refused
from scripts.harness.tiny import save_tiny_lm
from tests.models.architectures import PACKED, PADDED, save
from tests.models.reference import (
    CPU,
    assert_close,
    assert_same_gradients,
    mixed_rows,
    plain_lm,
    plain_scores,
    row,
    weighted,
)


@pytest.mark.parametrize("name", [*PACKED, *PADDED])
def test_logprobs_entropy_and_gradients_match_plain_transformers(tmp_path, caplog, name):
    path = save(tmp_path, name)
    with caplog.at_level(logging.INFO, logger="chatflow"):
        model, plain = LanguageModel.load(path, **CPU), plain_lm(path)
    assert model.packed == (name in PACKED)
    assert len([record for record in caplog.records if record.name == "chatflow"]) == (name in PADDED)
    ours, theirs = model(mixed_rows(), 0.6, "grad"), plain_scores(plain, mixed_rows(), 0.6)
    for scores in (ours, theirs):
        weighted(torch.cat([*scores])).backward()
    assert_close(ours, torch.stack(theirs))
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("kept_logits", [0, 6000, 10**6])
@pytest.mark.parametrize(("name", "wanted"), [("gemma2", "grad"), ("gemma2", "none"), ("phi", "grad"), ("phi", "none")])
def test_head_blocks_change_nothing_whether_kept_or_recomputed(tmp_path, name, wanted, kept_logits):
    path = save(tmp_path, name)
    model, plain = LanguageModel.load(path, **CPU), plain_lm(path)
    model.head = replace(model.head, block_logits=1, kept_logits=kept_logits)
    (logprobs, entropy), theirs = model(mixed_rows(), 1.3, wanted), plain_scores(plain, mixed_rows(), 1.3)
    theirs = theirs[0], theirs[1] * (wanted == "grad")
    weighted(logprobs + entropy).backward()
    weighted(theirs[0] + theirs[1]).backward()
    assert_close(torch.cat([logprobs, entropy]), torch.cat(theirs))
    assert_same_gradients(model.model, plain)


def test_no_tensor_holds_the_logits_of_a_whole_micro_batch(tmp_path):
    model = LanguageModel.load(save_tiny_lm(tmp_path, vocab_size=4096), **CPU)
    model.head = replace(model.head, block_logits=2**14, kept_logits=2**15)
    with torch.profiler.profile(profile_memory=True) as profile:
        model([row([5, 6], range(200))], 1.0, "grad")[0].sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 200 * 4096 * 4 / 4


def test_a_long_rows_logits_are_not_all_kept_for_the_backward_pass():
    tokens, vocabulary = 960, 49152
    states, targets = torch.randn(tokens, 4, requires_grad=True), torch.zeros(tokens, dtype=torch.long)
    kept = Head().score(torch.nn.Linear(4, vocabulary), states, targets, 1.0, "none").grad_fn.kept
    assert 0 < sum(block.nbytes for block in kept.values()) <= 128 << 20 < 4 * tokens * vocabulary


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_dropout_is_off_while_checkpointing_recomputes_each_layer(tmp_path, name):
    rates = {"gpt2": ("attn_pdrop", "resid_pdrop", "embd_pdrop"), "bloom": ("hidden_dropout",)}[name]
    path = save_tiny_lm(tmp_path, name, **dict.fromkeys(rates, 0.5))
    model, plain = LanguageModel.load(path, **CPU, activation_checkpointing=True).train(), plain_lm(path)
    calls = []
    model.model.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    ours, theirs = model(mixed_rows(), 1.0)[0], plain_scores(plain, mixed_rows())[0]
    weighted(ours).backward()
    weighted(theirs).backward()
    assert len(calls) == 2
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("name", ["llama", "bloom", "longrope"])
def test_every_call_runs_the_same_modules_whatever_its_rows(tmp_path, name):
    model = LanguageModel.load(save(tmp_path, name), **CPU)
    calls = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: calls[-1].append(module))
    for rows in (mixed_rows(), [row([3], [4])], [row([3, 4], [])]):
        calls.append([])
        model.zero_grad()
        logprobs, _ = model(rows, 1.0)
        logprobs.sum().backward()
        assert len(logprobs) == sum(one.mask.sum() for one in rows)
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert calls[0] == calls[1] == calls[2]


def test_each_needed_token_is_computed_once(tmp_path):
    model = LanguageModel.load(save_tiny_lm(tmp_path), **CPU)
    fed = []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].tolist()))
    model([row([3, 4, 5], [6, 7, 8]), row([3, 4, 5], [9, 10]), row([11], [])], 1.0)
    assert fed == [[[3, 4, 5, 6, 7, 9]]]


def test_gradients_repeat_bit_for_bit(tmp_path):
    model = LanguageModel.load(save_tiny_lm(tmp_path), **CPU)
    rows = [row(range(3, 40), [5 + i % 3] * 60) for i in range(32)]
    runs = []
    for _ in range(3):
        model.zero_grad()
        weighted(model(rows, 1.0)[0]).backward()
        runs.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


def test_the_inner_model_stays_a_plain_transformers_model(tmp_path):
    path = save_tiny_lm(tmp_path, "gpt2")
    model = LanguageModel.load(path, **CPU, activation_checkpointing=True)
    model(mixed_rows(), 1.0)[0].sum().backward()
    assert not any(replaced_by(module) for module in model.modules())
    assert_close(plain_scores(model.model, mixed_rows())[0], plain_scores(plain_lm(path), mixed_rows())[0])


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "mixtral"])
def test_an_export_holds_the_given_weights_and_the_original_settings(tmp_path, capfd, name):
    path = save(tmp_path / "in", name)
    (tmp_path / "in/generation_config.json").write_text('{"top_k": 1, "eos_token_id": [1, 7]}')
    trained = plain_lm(path)
    for parameter in trained.parameters():
        parameter.detach().mul_(1.1)
    capfd.readouterr()
    model = LanguageModel.load(path, device=torch.device("cpu"), dtype=torch.bfloat16)
    model.export(tmp_path / "out", {f"model.{key}": p.detach() for key, p in trained.named_parameters()})
    assert capfd.readouterr() == ("", "")
    exported = plain_lm(tmp_path / "out")
    assert_close(plain_scores(exported, mixed_rows())[0], plain_scores(trained, mixed_rows())[0])
    assert exported.generation_config.eos_token_id == [1, 7]
    before, after = (json.loads((tmp_path / side / "config.json").read_text()) for side in ("in", "out"))
    assert after == before


def test_a_missing_weight_is_refused(tmp_path):
    path = save_tiny_lm(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(Refused, match=r"model\.norm\.weight"):
        LanguageModel.load(path, **CPU)


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(Refused, match="no causal language model"):
        LanguageModel.load(save_tiny_lm(tmp_path, "bert"), **CPU)


def test_a_row_beyond_the_context_is_refused(tmp_path):
    model = LanguageModel.load(save_tiny_lm(tmp_path, "gpt2", n_positions=16), **CPU)
    assert model.context == 16
    with pytest.raises(Refused, match="17 tokens"):
        model([row([3], range(16))], 1.0)


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_embedding_adds_only_its_tokens_rows_to_the_heads_gradient(tmp_path, tied):
    path = save_tiny_lm(tmp_path, tie_word_embeddings=tied)
    model, plain = LanguageModel.load(path, **CPU), plain_lm(path)
    with torch.profiler.profile() as profile:
        weighted(model(mixed_rows(), 1.0)[0]).backward()
    weighted(plain_scores(plain, mixed_rows(), 1.0)[0]).backward()
    assert ("aten::embedding_dense_backward" in {event.name for event in profile.events()}) != tied
    embedding = model.model.get_input_embeddings()
    assert not embedding.sparse and not embedding.weight.grad.is_sparse
    assert_same_gradients(model.model, plain)
