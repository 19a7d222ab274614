"""Rows with images, and an update on them by chatflow and by plain transformers."""

from types import SimpleNamespace

import numpy as np
import torch

from chatflow.config.schema import Config, VisionUse
from chatflow.data.image_tokens import PlacedImage
from chatflow.models.language import LanguageModel
from chatflow.models.rows import TokenRow
from chatflow.roles.loaded_model import DUMMY_ROWS, LoadedModel
from chatflow.training.accumulate import optimizer_step
from scripts.harness.families import load_plain
from scripts.harness.vision import IMAGE_ID, picture, plain_logits, plain_pixels

LR, TEMPERATURE, ENTROPY = 0.1, 0.8, 0.1
PICTURES = [picture(0, 24, 16), picture(1, 24, 16), picture(2, 16, 40)]


def image_row(path, pictures, answer):
    """The same text around each of the pictures, with another token between the tiles of SmolVLM."""
    tokens, images = [0, 17, 18], []
    for image in pictures:
        pixels, places = plain_pixels(path, [image]), []
        if "image_grid_thw" in pixels:
            blocks = [int(pixels["image_grid_thw"].prod()) // 4]
        else:
            blocks = [4] * pixels["pixel_values"].shape[-4]
        for length in blocks:
            places += range(len(tokens), len(tokens) + length)
            tokens += [IMAGE_ID] * length + [19]
        tokens += [20, 21]
        images.append(PlacedImage(image, np.array(places)))
    mask = np.arange(len(tokens) + len(answer)) >= len(tokens)
    return TokenRow(np.array(tokens + answer), mask, images=tuple(images))


def mixed_rows(path):
    """A group, its text with another picture, a row with the group's picture and one more, and then text alone."""
    first, second, tall = PICTURES
    kinds = [[first], [first], [second], [first, tall], [], []]
    return [image_row(path, pictures, [30 + i, 40 + i, 50]) for i, pictures in enumerate(kinds)]


def plain_scores(model, row):
    """[2, scored tokens]: log-probs and entropies."""
    logprobs = (plain_logits(model, row.tokens, row.images)[row.predictors] / TEMPERATURE).log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(row.tokens[row.mask])[:, None])[:, 0]
    return torch.stack([chosen, -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1)])


def loss_of(scores):
    return -(scores[0] + ENTROPY * scores[1]).sum() / 18


def loaded(path, mesh, read=LanguageModel.load, vision=True, **settings):
    model = {"role": "policy", "path": path, "dtype": "float32", "micro_batch_tokens": 40} | settings
    config = Config(output_dir="-", data={"train": "-"}, models={"it": model})
    return LoadedModel.load(read, config.with_vision_use(VisionUse(vision)), "it", mesh)


def trainable(path, mesh, optimizer="sgd", **settings):
    return loaded(path, mesh, optimizer={"name": optimizer, "lr": LR, "max_grad_norm": None}, **settings)


def update(model, rows):
    def batch(own):
        return SimpleNamespace(arguments=(own, TEMPERATURE, "grad"), loss=loss_of)

    batches = [batch([rows[at] for at in each]) for each in model.micro_batches(rows)]
    return optimizer_step(model.train_backend, batches, batch(DUMMY_ROWS), LR)


def score_update_and_export(mesh, path, folder, **settings):
    """Gives the log-probs of this replica's rows. Of two replicas, the second has no image."""
    model, rows = trainable(path, mesh, **settings), mixed_rows(path)
    own = rows if mesh.dp_size == 1 else [rows[:4], rows[4:]][mesh.dp_rank]
    logprobs = model.infer(own, [3] * len(own), lambda scores: scores[0], TEMPERATURE)
    update(model, own)
    model.export(None if mesh.rank else folder)
    return logprobs


def assert_matches_plain(path, folder, logprobs, train_vision=False):
    plain = load_plain(path)
    scores = torch.cat([plain_scores(plain, row) for row in mixed_rows(path)], 1)
    torch.testing.assert_close(torch.cat(logprobs), scores[0].detach(), atol=1e-4, rtol=0)
    loss_of(scores).backward()
    exported = load_plain(folder)
    assert type(exported) is type(plain) and (folder / "preprocessor_config.json").is_file()
    errors, updates = {False: [], True: []}, {False: [], True: []}
    for name, weight in plain.named_parameters():
        in_tower = any(part in name for part in ("vis", "connector", "projector"))
        step = -LR * weight.grad if train_vision or not in_tower else torch.zeros_like(weight)
        errors[in_tower].append((exported.get_parameter(name) - (weight + step)).flatten())
        updates[in_tower].append(step.flatten())
    for in_tower in (False, True):
        assert torch.cat(errors[in_tower]).norm() <= 1e-4 * torch.cat(updates[in_tower]).norm()
