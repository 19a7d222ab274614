"""Requests whose prompts have images, and plain transformers' log-probs of what was sampled for them."""

from contextlib import contextmanager

import numpy as np
import torch

from chatflow.data.image_tokens import ImageToken
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SampleRequest, SamplingParams
from scripts.harness.families import load_plain
from scripts.harness.vision import plain_logits, save_vision_model
from tests.models.vision.image_rows import PICTURES, image_row

FIVE = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
PARAMS = SamplingParams(5, 0.8, logprob_temperature=0.8)


def image_ids(path, pictures):
    """Text around the pictures, as a tokenizer gives it."""
    row = image_row(path, pictures, [])
    ids = row.tokens.tolist()
    for placed in row.images:
        for index, place in enumerate(placed.places):
            ids[place] = ImageToken(ids[place], placed.image, index)
    return ids


def image_requests(path, samples=2):
    """Groups: of a picture, of its text with another picture, of that picture and one more, and of text alone."""
    first, second, tall = PICTURES
    prompts = [image_ids(path, pictures) for pictures in ([first], [second], [first, tall], [])]
    return [SampleRequest(prompt, (7, i, k)) for i, prompt in enumerate(prompts) for k in range(samples)]


def wide_model(folder, name, seed):
    """vLLM has no attention kernel for heads narrower than 32."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4]}
    text = {
        "idefics3": {"head_dim": 32},
        "qwen2_5_vl": {"num_attention_heads": 1, "num_key_value_heads": 1, "rope_parameters": rope},
        "qwen3_vl": {"head_dim": 32, "rope_parameters": rope | {"mrope_interleaved": True}},
    }
    return save_vision_model(folder, name, seed, **text[name])


def decode(engine, rows, go_on=None):
    with engine.running():
        while any(row.remaining_tokens for row in rows):
            engine.decode([row for row in rows if not row.finished], go_on)


def two_turns(engine, path, go_on=None, between=lambda: None):
    """Half of the rows go on after an observation with a picture."""
    rows = [Rollout(request, PARAMS, engine) for request in image_requests(path)]
    for row in rows[::2]:
        row.in_episode = True
    decode(engine, rows, go_on)
    between()
    for row in rows[::2]:
        row.in_episode = False
        row.begin_turn(image_ids(path, PICTURES[2:]), 3)
    decode(engine, rows, go_on)
    return rows


@torch.no_grad()
def image_gap(path, rows, plain=None, **options):
    """The largest distance of the `Rollout`s' log-probs from plain transformers', with the placeholders masked."""
    plain, gaps = plain or load_plain(path), []
    for row in rows:
        tokens, sampled = row.whole(), len(row.prompt) + np.flatnonzero(row.sampled)
        logits = plain_logits(plain, tokens, row.images, **options) / row.params.logprob_temperature
        gaps.append(logits.log_softmax(-1)[sampled - 1, tokens[sampled]] - torch.tensor(row.logprobs))
    return float(torch.cat(gaps).abs().max())


@contextmanager
def counting_images(model):
    """A list with an entry for each run of the tower."""
    runs = []
    with model.vision.tower_modules[0].register_forward_pre_hook(lambda *_: runs.append(1)):
        yield runs
