"""Finds the files with which a multimodal model reads images and audio. An adapter that has none uses its base's."""

from pathlib import Path
from typing import Any

from chatflow.storage.adapter_folder import find_adapter, model_file
from chatflow.storage.model_layout import PROCESSOR_FILES, json_object


def processor_files(path: str) -> dict[str, bytes]:
    """The content of each, by its name."""
    found = {name: _file(path, name) for name in PROCESSOR_FILES}
    return {name: file.read_bytes() for name, file in found.items() if file}


def image_processor_folder(path: str) -> str:
    """The folder from which transformers loads the model's image processor."""
    adapter = find_adapter(path)
    return path if adapter is None or _own_image_settings(path) else adapter.base


def image_processor_settings(path: str) -> dict[str, Any]:
    return _own_image_settings(image_processor_folder(path))


def processor_template(path: str) -> Any:
    """The chat template that a processor would prefer to chat_template.jinja, which is the tokenizer's."""
    files = filter(None, (_file(path, name) for name in ("processor_config.json", "chat_template.json")))
    return next(filter(None, (json_object(file).get("chat_template") for file in files)), None)


def _file(path: str, name: str) -> Path | None:
    adapter = find_adapter(path)
    found = model_file(path, name) or (adapter and model_file(adapter.base, name, adapter.revision))
    return Path(found) if found else None


def _own_image_settings(path: str) -> dict[str, Any]:
    """Newer processors keep them in their own file, and older ones in one beside it."""
    whole, apart = (model_file(path, name) for name in ("processor_config.json", "preprocessor_config.json"))
    nested = json_object(Path(whole)).get("image_processor") if whole else None
    return nested if isinstance(nested, dict) else json_object(Path(apart)) if apart else {}
