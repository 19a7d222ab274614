"""Which of the files in a Hugging Face folder or repository a load reads."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
GENERATION_CONFIG = "generation_config.json"
SETTINGS = ("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, "tokenizer_config.json", "special_tokens_map.json")
PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",  # where older processors keep a template of their own
)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*vocab*.json", "*vocab.txt", "merges.txt"),
    *("*.model", "tokenizer.model.v[0-9]", "*.spm", "*.tiktoken", "*.tokenizer", "tekken.json", "bpe.codes"),
    *("dict.txt", "byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
USUAL_FILES = (
    *(*SETTINGS, *_WEIGHTS, *ADAPTER_WEIGHTS, *PROCESSOR_FILES, "chat_template.jinja"),
    *("tokenizer.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "bpe.codes"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
"""What to ask for by name where a repository cannot be listed."""


def tokenizer_files(names: Collection[str]) -> list[str]:
    depth = {pattern: pattern.count("/") for pattern in _TOKENIZER}
    return [name for name in names if any(name.count("/") == depth[p] and fnmatchcase(name, p) for p in _TOKENIZER)]


def small_files(names: Collection[str]) -> list[str]:
    """The settings, the tokenizer and any adapter: all but the model's own weights."""
    adapter = [name for name in ADAPTER_WEIGHTS if name in names][:1]
    return list(dict.fromkeys([*(name for name in SETTINGS if name in names), *tokenizer_files(names), *adapter]))


def chosen_weights(names: Collection[str], place: Callable[[str], Path]) -> list[str]:
    """The weight files that transformers would choose among `names`. `place` says where a small file is."""
    named = json_object(place("config.json")).get("transformers_weights") if "config.json" in names else None
    chosen = next((name for name in (named, *_WEIGHTS) if isinstance(name, str) and name in names), None)
    if chosen is None:
        return []
    shards = json_object(place(chosen)).get("weight_map") if chosen.endswith(".json") else None
    return [chosen, *sorted(set(map(str, shards.values())) if isinstance(shards, dict) else ())]


def listing(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def json_object(file: Path) -> dict[str, Any]:
    """The JSON object in `file`. If it holds anything else, this is empty, and the file's loader reports the error."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(file.read_text(encoding="utf-8-sig")), dict):
            return value
    return {}
