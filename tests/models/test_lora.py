"""LoRA in whole runs and on several ranks, against plain peft."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.config.schema import LoraConfig
from chatflow.flow.call import Call, running
from chatflow.flow.role import RankContext
from chatflow.models.language import LanguageModel
from chatflow.models.lora import adapters_off, add_adapters, merged
from chatflow.records.errors import Refused
from chatflow.roles.policy import Policy
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.request import SamplingParams
from scripts.harness.ranks import as_if_large, run_ranks
from scripts.harness.runs import assert_identical_run, assert_same_update, merge, metrics, samples, weights
from scripts.harness.tiny import save_tiny_lm
from tests import plain
from tests.engines import requests
from tests.models.reference import CPU, assert_close, mixed_rows, plain_lm, plain_scores, row
from tests.training.passes import update

peft = pytest.importorskip("peft")

LORA = {"rank": 4, "alpha": 12.0}
IDS = torch.arange(5, 25)[None]


def adapted(path, seed=0, **settings):
    """A model whose adapters already change it."""
    module = LanguageModel.load(path, **CPU)
    add_adapters(module.model, LoraConfig(**LORA, **settings), seed, "models.actor")
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            weight.detach().normal_(0, 0.1, generator=generator)
    return module


def adapter_weights(model):
    return {name.removeprefix("base_model.model."): w.detach().clone() for name, w in model.named_parameters()}


def with_peft(path, seed=0):
    """Plain peft, from the adapters that a run with this seed starts from."""
    ours = plain_lm(path)
    add_adapters(ours, LoraConfig(**LORA), seed, "")
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    theirs = peft.get_peft_model(plain_lm(path), settings).eval()
    theirs.base_model.model.load_state_dict(ours.state_dict())
    return theirs


@pytest.mark.parametrize("arch", ["llama", "gpt2", "bloom"])
def test_scoring_sampling_and_a_sync_see_the_adapters(tmp_path, arch):
    path = save_tiny_lm(tmp_path, arch)
    module, copy = adapted(path), plain_lm(path)
    before = {name: weight.clone() for name, weight in module.model.named_parameters()}
    for _ in range(100):
        stream = dict(merged(module.model, module.model.named_parameters()))
    assert stream.keys() == dict(copy.named_parameters()).keys()
    copy.load_state_dict(stream, strict=False)  # the tied head is not in the stream

    with torch.no_grad():
        torch.testing.assert_close(copy(IDS).logits, module.model(IDS).logits, rtol=0, atol=1e-4)
        assert (copy(IDS).logits - plain_lm(path)(IDS).logits).abs().max() > 0.1
        assert_close(module(mixed_rows(), 0.7)[0], plain_scores(copy, mixed_rows(), 0.7)[0])
        with adapters_off(module.model):
            assert_close(module(mixed_rows(), 0.7)[0], plain_scores(plain_lm(path), mixed_rows(), 0.7)[0])
        asked = requests((9, 4))
        done = BuiltinEngine(module, 512, 512).sample(asked, SamplingParams(6, 1.0))
        rows = [row(request.prompt, one.tokens) for request, one in zip(asked, done, strict=True)]
        assert_close(np.concatenate([one.logprobs for one in done]), plain_scores(copy, rows)[0])
    torch.testing.assert_close(dict(module.model.named_parameters()), before, rtol=0, atol=0)


def test_adapters_depend_on_the_seed_and_the_layer_alone(shelf):
    name = "model.model.layers.1.self_attn.v_proj.lora_A.default.weight"
    every, some = adapted(shelf.lm), adapted(shelf.lm, targets=("v_proj", "0.mlp.up_proj"))
    assert torch.equal(every.get_parameter(name), some.get_parameter(name))
    assert not torch.equal(every.get_parameter(name), adapted(shelf.lm, seed=1).get_parameter(name))
    assert not torch.equal(every.get_parameter(name), every.get_parameter(name.replace("v_proj", "k_proj")))
    assert [sum(weight.requires_grad for weight in model.parameters()) for model in (every, some)] == [28, 6]


def test_a_run_matches_plain_peft_and_exports_both_forms(shelf, tmp_path):
    """Two steps, because in the first only one of an adapter's two matrices has a gradient."""
    models = {"actor": {"lora": LORA, "activation_checkpointing": True}, "ref": {"path": shelf.lm}}
    cf.run(shelf.grpo(tmp_path, models=models, params={"kl_coef": 0.5}), local=True)

    model, reference = with_peft(shelf.lm), plain.load_lm(shelf.lm)
    before = adapter_weights(model)
    for step in (1, 2):
        rows = samples(tmp_path, step)
        ids, attention, mask = plain.pad(rows)
        scores = torch.tensor([one["reward"] for one in rows], dtype=torch.float64).view(-1, 3)
        advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        logprobs = plain.logprobs(model, ids, attention, 0.8)
        away = plain.logprobs(reference, ids, attention, 0.8).detach() - logprobs
        loss = plain.masked_mean(-advantages * logprobs + 0.5 * (away.exp() - away - 1), mask)
        plain.sgd([weight for weight in model.parameters() if weight.requires_grad], loss, 0.05)

    export = tmp_path / "export/actor"
    loaded = peft.PeftModel.from_pretrained(plain_lm(shelf.lm), export / "adapter")
    assert_same_update(before, adapter_weights(loaded), adapter_weights(model))
    whole = AutoModelForCausalLM.from_pretrained(export)
    assert weights(export).keys() == weights(shelf.lm).keys()
    assert whole.lm_head.weight is whole.model.embed_tokens.weight and not hasattr(whole, "peft_config")
    torch.testing.assert_close(whole(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)
    first, second = metrics(tmp_path)
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"]) and second["logprob_gap"] < 1e-4


def test_a_resumed_run_is_the_straight_one_and_its_checkpoint_holds_no_base_weights(shelf, tmp_path):
    trained = {"lora": LORA, "optimizer": {"name": "adamw", "lr": 0.01}}
    config = shelf.ppo(tmp_path / "straight", steps=3, models={"actor": trained, "critic": trained})
    cf.run(config, local=True)
    for steps in (2, 3):
        cf.run(config | {"output_dir": str(tmp_path / "resumed"), "steps": steps}, local=True, allow_changes=True)

    assert_identical_run(tmp_path / "resumed", tmp_path / "straight")
    saved = [name for path in tmp_path.glob("resumed/checkpoints/step-3/**/*.safetensors") for name in load_file(path)]
    assert any("lora_A" in name for name in saved) and not any("base_layer" in name for name in saved)
    assert_both_forms_agree(shelf.lm, tmp_path / "resumed/export/critic", num_labels=1)


def assert_both_forms_agree(base, export, **options):
    whole = AutoModelForSequenceClassification.from_pretrained(export)
    start = AutoModelForSequenceClassification.from_pretrained(base, **options).eval()
    untrained = start(IDS).logits
    loaded = peft.PeftModel.from_pretrained(start, Path(export, "adapter"))
    torch.testing.assert_close(loaded(input_ids=IDS).logits, whole(IDS).logits, rtol=0, atol=1e-5)
    assert (whole(IDS).logits - untrained).abs().max() > 1e-3


def test_a_classifier_trains_its_adapters_and_its_whole_head(shelf, tmp_path):
    @cf.loss(per="row")
    def lower(scores):
        return scores

    def flow(models, batch):
        models.reward.train(lower, models.reward.encode(batch, "prompt"))

    reward = shelf.policy(lr=0.5, path=shelf.classifier, lora=LORA) | {"role": "reward", "label": "POSITIVE"}
    cf.run(shelf.grpo(tmp_path, params=None) | {"models": {"reward": reward}}, flow, local=True)

    assert_both_forms_agree(shelf.classifier, tmp_path / "export/reward")
    before, after = weights(shelf.classifier), weights(tmp_path / "export/reward")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"classifier.bias", "pre_classifier.weight", "distilbert.transformer.layer.0.ffn.lin1.weight"} <= changed
    assert not any("embeddings" in name or "norm" in name for name in changed)


def train_at_every_stage(mesh, config):
    as_if_large()
    torch.manual_seed(mesh.rank)
    rows, results = mixed_rows(), []
    for zero in range(4):
        run = load_config(merge(config, {"models": {"actor": {"parallel": {"zero": zero}}}}))
        policy = Policy(RankContext("actor", run, mesh))
        own = rows[mesh.rank :: 2]

        def logprobs(model):
            return torch.cat(model.infer(rows, [one.mask.sum() for one in rows], lambda output: output[0], 1.0))

        with running(Call("train", 1)):
            policy.setup()
            for _ in range(2):
                update(policy.model.backend, [own[:2], own[2:4]], lambda out: -out[0].sum() / 50, own[:1], 0.05, 1.0)
                with adapters_off(policy.model.network.model):
                    base = logprobs(policy.model)
            stream = {name: weight.clone() for name, weight in policy.named_weights()}
            results.append((stream, base, logprobs(policy.model)))
    return results


def test_every_zero_stage_matches_plain_peft(shelf, tmp_path):
    config = shelf.grpo(tmp_path, models={"actor": {"lora": LORA}}, sampling={"temperature": 1.0})
    model, rows = with_peft(shelf.lm), mixed_rows()
    for _ in range(2):
        loss = -plain_scores(model, rows)[0].sum() / 50
        plain.sgd([weight for weight in model.parameters() if weight.requires_grad], loss, 0.05)
    with torch.no_grad():
        trained, untrained = plain_scores(model, rows)[0], plain_scores(plain_lm(shelf.lm), rows)[0]
    expected = adapter_weights(model.merge_and_unload())

    for stages in run_ranks(train_at_every_stage, 2, config):
        for stream, base, logprobs in stages:
            assert_same_update(weights(shelf.lm), stream, expected)
            assert_close(base, untrained)
            assert_close(logprobs, trained)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"ref": {"lora": LORA}}, "models.ref.lora: only a model with a path and an optimizer"),
        ({"actor": {"lora": LORA, "parallel": {"pp": 2}}}, "models.actor.parallel.pp: .* zero: 3"),
        ({"actor": {"lora": {"targets": ["qproj"]}}}, 'models.actor.lora.targets: .* did you mean "q_proj"'),
        ({"actor": {"lora": {"targets": ["lm_head"]}}}, 'no linear layer "lm_head" below its head'),
        ({"actor": {"lora": {"targets": []}}}, "no layer would be adapted"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_loading(shelf, tmp_path, models, message):
    with pytest.raises(Refused, match=message):
        preflight(load_config(shelf.grpo(tmp_path, models=models)))
