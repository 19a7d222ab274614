"""When a tower runs, and what becomes of its weights under LoRA, in checkpoints and in syncs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from chatflow.config.schema import ModelConfig
from chatflow.data.image_tokens import PlacedImage
from chatflow.models.language import LanguageModel
from chatflow.models.packed.packing import pack
from chatflow.models.rows import pass_tokens
from chatflow.models.vision.families import VisionSettings
from chatflow.models.vision.feature_cache import FeatureCache
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused, RunFailed
from chatflow.verify.networks import NetworkKind
from chatflow.verify.observer import row_key
from chatflow.verify.plain import PlainNetwork
from scripts.harness.families import load_plain
from scripts.harness.vision import IMAGE_ID, save_vision_model
from tests.models.vision.image_rows import (
    PICTURES,
    TEMPERATURE,
    image_row,
    loaded,
    mixed_rows,
    plain_scores,
    trainable,
    update,
)

CPU = torch.device("cpu")


def logprobs(model, rows):
    return torch.cat(model.infer(rows, [3] * len(rows), lambda scores: scores[0], TEMPERATURE))


def plain_logprobs(model, rows):
    return torch.cat([plain_scores(model, row)[0].detach() for row in rows])


def encoded_tiles(model):
    """A list that gains the number of tiles in each call of a SmolVLM's tower."""
    calls = []
    model.network.vision.tower.encoder.connector.register_forward_hook(lambda _, __, out: calls.append(len(out)))
    return calls


def test_equal_text_with_other_images_shares_only_what_precedes_them(vision_model):
    first, again, other = (image_row(vision_model("gemma3"), [PICTURES[i]], [30]) for i in (0, 0, 1))
    assert np.array_equal(first.tokens, other.tokens)
    alone, before = len(first.tokens) - 1, first.images[0].places[0]
    for second, tokens, images in ((again, alone, 1), (other, 2 * alone - before, 2)):
        packing = pack([first, second], [first.predictors, second.predictors])
        assert len(packing.tokens) == pass_tokens([first, second]) == tokens and len(packing.images) == images
    assert row_key(first) == row_key(again) != row_key(other)


def test_a_frozen_tower_encodes_an_image_once_for_all_passes_of_a_policy_and_its_reference(tmp_path):
    path, mesh = save_vision_model(tmp_path, "idefics3"), local_mesh(CPU)
    policy, reference, rows = trainable(path, mesh, micro_batch_tokens=1), loaded(path, mesh), mixed_rows(path)
    calls = encoded_tiles(policy)
    with torch.inference_mode():  # as in sampling
        policy.network(rows[:1], 1.0)
    logprobs(reference, rows)
    update(policy, rows)
    assert reference.network.vision.tower is policy.network.vision.tower and len(calls) == len(PICTURES)


def test_a_trained_tower_encodes_an_image_once_in_a_pass(vision_model):
    path = vision_model("idefics3")
    policy = trainable(path, local_mesh(CPU), train_vision=True, micro_batch_tokens=1000)
    calls, rows = encoded_tiles(policy), mixed_rows(path)
    update(policy, rows)
    assert calls == [sum(len(placed.places) for row in rows[2:4] for placed in row.images) // 4]


def test_the_cache_forgets_what_was_used_longest_ago():
    cache = FeatureCache(most_bytes=32)
    for digest in "ab":
        cache.add(digest, torch.zeros(4))
    cache.get("a")
    cache.add("c", torch.ones(4))
    assert [cache.get(digest) is not None for digest in "abc"] == [True, False, True]


@pytest.mark.parametrize(("name", "train_vision"), [("qwen3_5", False), ("qwen2_5_vl", True), ("gemma3", False)])
def test_adapters_train_on_images_and_load_with_peft(vision_model, tmp_path, name, train_vision):
    import peft

    path = vision_model(name)
    policy, rows = trainable(path, local_mesh(CPU), lora={"rank": 2}, train_vision=train_vision), mixed_rows(path)
    before = logprobs(policy, rows)
    update(policy, rows)
    policy.export(tmp_path)
    after = logprobs(policy, rows)
    assert (after - before).abs().max() > 0.01
    assert any("vis" in key for key in policy.backend.trained_names()) == train_vision
    torch.testing.assert_close(plain_logprobs(load_plain(tmp_path), rows), after, atol=1e-4, rtol=0)
    if name != "qwen3_5":  # whose adapter is one of its text-only class
        adapted = peft.PeftModel.from_pretrained(load_plain(path), tmp_path / "adapter").merge_and_unload()
        torch.testing.assert_close(plain_logprobs(adapted, rows), after, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_trained_tower_is_in_checkpoints_and_syncs(vision_model, name):
    path, mesh = vision_model(name), local_mesh(CPU)
    policy, resumed = (trainable(path, mesh, "adamw", train_vision=True) for _ in range(2))
    copy, rows = loaded(path, mesh, train_vision=True), mixed_rows(path)
    logprobs(copy, rows)
    update(policy, rows)
    resumed.backend.load_state(state := dict(policy.state()))
    copy.load_weights(policy.named_weights())
    for other in (resumed, copy):
        torch.testing.assert_close(logprobs(other, rows), logprobs(policy, rows))
    with pytest.raises(Refused, match="has the unknown"):
        trainable(path, mesh, "adamw").backend.load_state(state)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_state_that_was_saved_on_text_resumes_with_vision(vision_model, name):
    path, mesh = vision_model(name), local_mesh(CPU)
    on_text, with_vision = trainable(path, mesh, "adamw", vision=False), trainable(path, mesh, "adamw")
    update(on_text, mixed_rows(path)[4:])
    state = dict(on_text.state())
    if name == "gemma3":  # the first release saved its tower too
        tower = "model.model.multi_modal_projector.mm_soft_emb_norm.weight"
        state |= {f"weights/{tower}": torch.zeros(16), f"optimizer/{tower}/exp_avg": torch.zeros(16)}
    with_vision.backend.load_state(state)
    torch.testing.assert_close(dict(with_vision.named_weights()), dict(on_text.named_weights()))


@torch.no_grad()
def test_no_image_token_is_among_the_likeliest_or_can_be_drawn(vision_model):
    path = vision_model("qwen3_vl")
    model = LanguageModel.load(path, device=CPU, dtype=torch.float32, vision=VisionSettings())
    top = model([replace(mixed_rows(path)[0], top=318)], 1.0)[2:]
    assert set(top[318:, 0].long().tolist()) == set(range(320)) - {IMAGE_ID, IMAGE_ID + 1}
    torch.testing.assert_close(top[:318].exp().sum(0), torch.ones(3))
    drawn = model.head.logits(model.model.lm_head, torch.ones(1, 32)).softmax(1)[0]
    assert (drawn == 0).nonzero()[:, 0].tolist() == [IMAGE_ID, IMAGE_ID + 1]


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_rows_that_do_not_fit_the_model_are_refused(vision_model, name):
    path, mesh = vision_model(name), local_mesh(CPU)
    row = mixed_rows(path)[0]
    with pytest.raises(Refused, match="a row has images, and this model reads only text"):
        logprobs(loaded(path, mesh, vision=False), [row])
    with pytest.raises(RunFailed, match="need the same image processor"):
        logprobs(loaded(path, mesh), [replace(row, images=(PlacedImage(PICTURES[0], row.images[0].places[1:]),))])


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("trained", [False, True])
def test_bfloat16_and_the_reference_of_verify_agree_with_transformers(vision_model, name, trained):
    path = vision_model(name)
    rows, settings = mixed_rows(path), ModelConfig(role="policy", path=path)
    expected = plain_logprobs(load_plain(path), rows)
    reference = PlainNetwork(NetworkKind.POLICY, settings, torch.float32, TEMPERATURE, CPU, VisionSettings({}, trained))
    outputs, gradients = reference.gradients(rows, [torch.ones(2, 3)] * len(rows), torch.float32, False)
    torch.testing.assert_close(torch.cat(outputs, 1)[0], expected, atol=1e-4, rtol=0)
    policy = trainable(path, local_mesh(CPU), dtype="bfloat16", train_vision=trained)
    assert {f"model.{key}" for key in gradients} == policy.backend.trained_names()
    assert (logprobs(policy, rows) - expected).abs().mean() < 0.1
    assert not update(policy, rows).skipped
