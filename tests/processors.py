"""transformers' own processors for the tiny models that read images, and chats for them."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import transformers

from chatflow.data.images import ImageRef, images_in


def plain_processor(path, **options):
    """The family's processor class on the Pillow backend. `options` go to its image processor.

    Those of Qwen and SmolVLM2 insist on a video processor, which needs torchvision. They get a stand-in.
    """
    settings = json.loads(Path(path, "processor_config.json").read_text())
    kind = json.loads(Path(path, "preprocessor_config.json").read_text())["image_processor_type"]
    family, tokenizer = getattr(transformers, settings.pop("processor_class")), load_tokenizer(path)
    parts = {"image_processor": getattr(transformers, f"{kind}Pil").from_pretrained(path, **options)}
    if "video_processor" in family.get_attributes():
        parts["video_processor"] = SimpleNamespace(num_frames=None, fps=None, model_input_names=[])
    with (
        patch.object(family, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return family(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts, **settings)


def load_tokenizer(path):
    return transformers.AutoTokenizer.from_pretrained(path)


def plain_ids(processor, chat, **options):
    """What the processor makes of a chat with `ImageRef`s, from the decoded images. It has one start token."""

    def parts(content):
        given = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [{"type": "image"} if part["type"] == "image" else part for part in given]

    text = processor.apply_chat_template([m | {"content": parts(m["content"])} for m in chat], **options)
    images = [image.open() for image in images_in(chat)]
    start = not text.startswith(processor.tokenizer.bos_token)
    return list(processor(text=[text], images=[images] if images else None, add_special_tokens=start)["input_ids"][0])


def said(role, *parts, **fields):
    """A message of texts and `ImageRef`s."""
    if all(isinstance(part, str) for part in parts):
        return {"role": role, "content": "".join(parts), **fields}
    typed = [{"type": "image", "image": p} if isinstance(p, ImageRef) else {"type": "text", "text": p} for p in parts]
    return {"role": role, "content": typed, **fields}
