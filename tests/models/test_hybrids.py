"""Gated DeltaNet hybrids on packed rows, against plain transformers on one row at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from chatflow.config.schema import LoraConfig
from chatflow.kernels import delta_rule
from chatflow.models.body import Body
from chatflow.models.language import LanguageModel
from chatflow.models.lora import add_adapters
from chatflow.models.probe import find_obstacle
from chatflow.models.scoring import Classifier, ValueModel
from scripts.harness.families import save_family
from tests.models.reference import (
    CPU,
    assert_close,
    assert_same_gradients,
    count_fed_tokens,
    distinct_prefixes,
    mixed_rows,
    plain_lm,
    plain_scores,
    share_every_prefix,
    tree_rows,
    weighted,
)

HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: save_family(tmp_path_factory.mktemp(name), name) for name in HYBRIDS}


@pytest.mark.parametrize(("name", "checkpointing"), [*zip(HYBRIDS, (True, False, True), strict=True)])
def test_a_tree_of_rows_gives_each_rows_own_logprobs_and_gradients(paths, monkeypatch, name, checkpointing):
    share_every_prefix(monkeypatch)
    monkeypatch.setattr(delta_rule, "CHUNK", 4)
    model = LanguageModel.load(paths[name], activation_checkpointing=checkpointing, **CPU)
    plain, rows = plain_lm(paths[name]), tree_rows(HYBRIDS.index(name)) + mixed_rows()
    fed = count_fed_tokens(model.model)
    ours, theirs = model(rows, 0.7)[0], plain_scores(plain, rows, 0.7)[0]
    assert fed == [distinct_prefixes(rows)]
    assert_close(ours, theirs)
    for logprobs in (ours, theirs):
        weighted(logprobs).backward()
    assert_same_gradients(model.model, plain)


@torch.no_grad()
def test_changing_one_row_changes_no_other(paths):
    model, rows = LanguageModel.load(paths["qwen3_5"], **CPU), mixed_rows()
    counts = [int(row.mask.sum()) for row in rows]
    before = model(rows, 1.0)[0].split(counts)
    for index in np.nonzero(counts)[0]:
        tokens = np.where(rows[index].mask, 299 - rows[index].tokens, rows[index].tokens)
        after = model([*rows[:index], replace(rows[index], tokens=tokens), *rows[index + 1 :]], 1.0)[0].split(counts)
        same = [torch.allclose(*pair, rtol=0, atol=2e-5) for pair in zip(before, after, strict=True)]
        assert same == [other != index for other in range(len(rows))]


def test_the_probe_finds_a_layer_that_runs_on_into_the_next_row(paths, monkeypatch):
    body = Body(plain_lm(paths["qwen3_next"]).model, packed=True)
    assert find_obstacle(body) is None
    monkeypatch.setattr("chatflow.models.body.delta_net_forwards", lambda _: {})
    assert find_obstacle(body) == "packed rows change its output"


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
@torch.no_grad()
def test_a_reward_model_and_a_critic_are_packed(paths, tmp_path, name):
    torch.manual_seed(0)
    plain = AutoModelForSequenceClassification.from_pretrained(paths[name], num_labels=1).eval()
    plain.score.weight.normal_(0, 0.2)  # like all other weights
    plain.save_pretrained(tmp_path)
    reward, critic = (kind.load(str(tmp_path), **CPU) for kind in (Classifier, ValueModel))
    assert reward.packed and critic.packed
    rows = mixed_rows()
    inputs = [torch.from_numpy(row.tokens)[None] for row in rows]
    assert_close(reward(rows), torch.cat([plain(ids).logits for ids in inputs]))
    values = [plain.score(plain.model(ids).last_hidden_state)[0, :, 0] for ids in inputs]
    assert_close(critic(rows), torch.cat([each[row.predictors] for each, row in zip(values, rows, strict=True)]))


def test_adapters_on_the_layers_projections_are_used_and_trained(paths):
    model, plain = LanguageModel.load(paths["qwen3_5"], **CPU), plain_lm(paths["qwen3_5"])
    for each in (model.model, plain):
        add_adapters(each, LoraConfig(rank=2), 0, "model")
        generator = torch.Generator().manual_seed(0)
        for name, parameter in each.named_parameters():
            if "lora_B" in name:
                parameter.detach().normal_(0, 0.05, generator=generator)
    ours, theirs = model(mixed_rows(), 1.0)[0], plain_scores(plain, mixed_rows())[0]
    assert_close(ours, theirs)
    for logprobs in (ours, theirs):
        weighted(logprobs).backward()
    assert plain.model.layers[0].linear_attn.in_proj_a.lora_A["default"].weight.grad.any()
    assert_same_gradients(model.model, plain)
