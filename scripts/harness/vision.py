"""A tiny random model of each family that reads images, with its processor, and transformers' own results for it.

path = save_vision_model(tmp_path, "qwen3_vl")
logits = plain_logits(load_plain(path), tokens, placed_images)
"""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from chatflow.data.image_files import inline_image
from scripts.harness.families import FAMILIES, IMAGE_TOWER, QWEN_TOWER, TEXT, TOWER, randomize
from scripts.harness.tiny import VOCABULARY, tiny_tokenizer

VISION_VOCABULARY = 320
IMAGE_ID = VOCABULARY
"""The placeholder, which is the first of each family's added tokens."""
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}IMAGE{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class VisionFamily:
    """What a family's tiny model and its processor are made from."""

    config: dict
    tokens: list
    mark: str
    """What the chat template writes for an image."""
    image_processor: dict
    processor: dict
    named_tokens: dict = field(default_factory=dict)


def _smol(text_type, name):
    """An image becomes up to 2 × 2 tiles and an overview, of 4 tokens each."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return VisionFamily(
        {
            "text_config": {"model_type": text_type},
            "vision_config": IMAGE_TOWER,
            "scale_factor": 2,
            "image_token_id": IMAGE_ID,
            "pad_token_id": TEXT["pad_token_id"],
        },
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
        "<image>",
        {
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"processor_class": f"{name}Processor", "image_seq_len": 4},
    )


def _qwen(text, tower, processor):
    """An image becomes 2 to 16 tokens, each of 8 × 8 pixels."""
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    return VisionFamily(
        {"text_config": text, "vision_config": tower} | {name: IMAGE_ID + i for i, name in enumerate(names)},
        ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "merge_size": 2,
            "temporal_patch_size": 2,
            "size": {"shortest_edge": 2 * 64, "longest_edge": 16 * 64},
        },
        {"processor_class": processor},
    )


def _rope(**settings):
    return {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **settings}}


_GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_QWEN2_5_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
VISION_FAMILIES = {
    "idefics3": _smol("llama", "Idefics3"),
    "smolvlm": _smol("llama", "SmolVLM"),
    "qwen2_5_vl": _qwen(
        {"rope_parameters": _rope(mrope_section=[2, 1, 1])["rope_parameters"]},
        _QWEN2_5_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _qwen(
        _rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
        QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
        "Qwen3VLProcessor",
    ),
    "qwen3_5": _qwen(
        FAMILIES["qwen3_5"].text | _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
        QWEN_TOWER,
        "Qwen3VLProcessor",
    ),
    "gemma3": VisionFamily(
        {
            "text_config": FAMILIES["gemma3"].text,
            "vision_config": IMAGE_TOWER | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_ID,
            "boi_token_index": IMAGE_ID + 1,
            "eoi_token_index": IMAGE_ID + 2,
        },
        list(_GEMMA_TOKENS.values()),
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        _GEMMA_TOKENS,
    ),
}
VISION_VARIANTS = {
    "qwen3_5_moe": _qwen(
        FAMILIES["qwen3_5_moe"].text | VISION_FAMILIES["qwen3_5"].config["text_config"], QWEN_TOWER, "Qwen3VLProcessor"
    ),
}


def save_vision_model(folder, name, seed=0, dtype=torch.float32, **changes):
    """Saves a tiny model with its tokenizer, chat template and processor. `changes` go to its text model."""
    family = (VISION_FAMILIES | VISION_VARIANTS)[name]
    settings = copy.deepcopy(family.config)
    settings["text_config"] = TEXT | {"vocab_size": VISION_VOCABULARY} | settings["text_config"] | changes
    config = AutoConfig.for_model(name, **settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config)
        for key, weight in model.state_dict().items():
            randomize(key, weight)
    model.to(dtype).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(family.tokens, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", family.mark)
    tokenizer.save_pretrained(folder)
    files = {
        "tokenizer_config.json": json.loads(Path(folder, "tokenizer_config.json").read_text()) | family.named_tokens,
        "preprocessor_config.json": family.image_processor | {"processor_class": family.processor["processor_class"]},
        "processor_config.json": family.processor,
    }
    for file, content in files.items():
        Path(folder, file).write_text(json.dumps(content))
    return str(folder)


def picture(seed, width=24, height=16):
    """The `ImageRef` of seeded noise."""
    return inline_image(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)))


def plain_pixels(path, images, **options):
    """What transformers' image processor makes of one row's `ImageRef`s."""
    kind = json.loads(Path(path, "preprocessor_config.json").read_text())["image_processor_type"]
    processor = getattr(transformers, f"{kind}Pil").from_pretrained(path, **options)
    inputs = processor([[image.open() for image in images]], return_tensors="pt")
    return {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_grid"))}


def plain_inputs(model, tokens, images=(), **options):
    """The arguments of transformers' whole model for one row with these `PlacedImage`s."""
    ids = torch.as_tensor(np.asarray(tokens))[None]
    inputs = {"input_ids": ids, "use_cache": False}
    if images:
        inputs |= plain_pixels(model.name_or_path, [placed.image for placed in images], **options)
        kinds = (ids == model.config.image_token_id).long()
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = kinds
        elif model.config.model_type == "gemma3":
            inputs["token_type_ids"] = kinds
    return inputs


def plain_logits(model, tokens, images=(), **options):
    """[tokens, vocabulary] for one row, with the placeholders of images and videos masked."""
    logits = model(**plain_inputs(model, tokens, images, **options)).logits[0]
    masked = [getattr(model.config, name, None) for name in ("image_token_id", "video_token_id")]
    return logits.index_fill(1, torch.tensor([each for each in masked if each is not None]), -torch.inf)
