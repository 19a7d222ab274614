"""Each family that reads images, on one rank, against plain transformers."""

import numpy as np
import pytest
import torch

from chatflow.models.info import read_model_info
from chatflow.models.language import LanguageModel
from chatflow.models.scoring import ValueModel
from chatflow.models.vision.families import VisionSettings
from chatflow.parallel.rendezvous import local_mesh
from scripts.harness.families import load_plain
from scripts.harness.vision import VISION_FAMILIES, plain_inputs
from tests.models.vision.image_rows import assert_matches_plain, mixed_rows, score_update_and_export, trainable

CPU = torch.device("cpu")
pytestmark = pytest.mark.parametrize("name", VISION_FAMILIES)


@pytest.mark.parametrize("train_vision", [False, True])
def test_log_probs_the_update_and_the_export_match_transformers(vision_model, tmp_path, name, train_vision):
    settings = {"train_vision": train_vision, "activation_checkpointing": train_vision}
    logprobs = score_update_and_export(local_mesh(CPU), vision_model(name), tmp_path, **settings)
    assert_matches_plain(vision_model(name), tmp_path, logprobs, train_vision)


@torch.no_grad()
def test_a_critic_reads_the_states_of_transformers(vision_model, name):
    path = vision_model(name)
    critic, plain = ValueModel.load(path, device=CPU, dtype=torch.float32, vision=VisionSettings()), load_plain(path)
    rows, head = mixed_rows(path), critic.model.score.weight.copy_(torch.linspace(-1, 1, 32))[0]
    states = [plain.model(**plain_inputs(plain, row.tokens, row.images)).last_hidden_state[0] for row in rows]
    expected = torch.cat([each[row.predictors] for each, row in zip(states, rows, strict=True)]) @ head
    torch.testing.assert_close(critic(rows), expected, atol=1e-4, rtol=0)


def test_a_critic_with_a_trained_tower_loads_from_its_export(vision_model, tmp_path, name):
    critic = trainable(vision_model(name), local_mesh(CPU), read=ValueModel.load, train_vision=True)
    rows = mixed_rows(vision_model(name))
    with torch.no_grad():
        for weight in critic.network.parameters():
            weight.add_(0.01 * torch.linspace(-1, 1, weight.numel()).view_as(weight))
        critic.export(tmp_path)
        exported = ValueModel.load(str(tmp_path), device=CPU, dtype=torch.float32, vision=VisionSettings())
        torch.testing.assert_close(exported(rows), critic.network(rows))


@torch.no_grad()
def test_a_run_on_text_has_no_tower_and_masks_nothing(vision_model, name):
    path = vision_model(name)
    model, plain, row = (
        LanguageModel.load(path, device=CPU, dtype=torch.float32),
        load_plain(path),
        mixed_rows(path)[-1],
    )
    expected = plain(**plain_inputs(plain, row.tokens)).logits[0].log_softmax(-1)[row.predictors, row.tokens[row.mask]]
    torch.testing.assert_close(model([row], 1.0)[0], expected, atol=1e-4, rtol=0)
    tower = plain.num_parameters() - model.model.num_parameters()
    assert not [key for key, _ in model.named_parameters() if "vis" in key]
    assert np.isclose(read_model_info(path, "it").tower.parameters, tower, rtol=0.5)
