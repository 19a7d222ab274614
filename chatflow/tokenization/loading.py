"""Reads what a `Tokenizer` needs from a model's or an adapter's files."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from chatflow.config.schema import DataConfig
from chatflow.data.image_processor import ImageProcessor
from chatflow.records.errors import Refused
from chatflow.storage.adapter_folder import find_adapter, model_file
from chatflow.storage.hub import snapshot_in
from chatflow.storage.model_layout import json_object
from chatflow.storage.processor_files import image_processor_folder
from chatflow.tokenization.image_layouts import LAYOUTS, ImageLayout


def load_hf_tokenizer(path: str) -> tuple[Any, list[int]]:
    """The model's transformers tokenizer, and the end tokens that its configs name, with those of an adapter's base."""
    from transformers import AutoTokenizer

    adapter = find_adapter(path)
    source, revision = adapter.tokenizer_source() if adapter else (path, None)
    try:
        hf = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False, **_as_on_hub(source))
    except Exception as error:  # transformers raises many kinds, for names, networks and files alike
        custom = "it needs custom code (trust_remote_code), which chatflow does not run; choose another checkpoint"
        cause = custom if "trust_remote_code" in str(error) else error
        raise Refused(f"cannot load a tokenizer from {source}: {cause}") from None
    if len(hf) <= len(hf.all_special_ids) + 1:  # without files, transformers builds an empty one
        raise Refused(f"{path} has no tokenizer files; save the model's tokenizer into that folder")
    of_base = _configured_stop_ids(adapter.base, adapter.revision) if adapter else []
    return hf, [*of_base, *_configured_stop_ids(path)]


def load_image_layout(hf: Any, path: str, data: DataConfig | None) -> ImageLayout | None:
    """None unless the model is of a family that reads images."""
    from transformers import AutoConfig

    base, revision = (adapter.base, adapter.revision) if (adapter := find_adapter(path)) else (path, None)
    settings = json_object(Path(found)) if (found := model_file(base, "config.json", revision)) else {}
    if (family := LAYOUTS.get(str(settings.get("model_type")))) is None:
        return None
    config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    options = data.image_processor_kwargs if data else {}
    return family(hf, config, partial(ImageProcessor.load, image_processor_folder(path), options))


def _as_on_hub(folder: str) -> dict[str, Any]:
    """The option that tells transformers a snapshot's repository, by whose name it corrects some tokenizers."""
    from transformers import AutoConfig

    if (snapshot := snapshot_in(folder)) is None or "config.json" not in snapshot.files:
        return {}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = snapshot.repository
    return {"config": config}


def _configured_stop_ids(path: str, revision: str | None = None) -> list[int]:
    ids: list[int] = []
    for name in ("config.json", "generation_config.json"):
        if (found := model_file(path, name, revision)) is None:  # either file is optional
            continue
        try:
            with open(found, encoding="utf-8-sig") as file:
                settings = json.load(file)
        except ValueError as error:
            raise Refused(f"{found}: not valid JSON: {error}") from None
        for section in (settings, settings.get("text_config") or {}):
            value = section.get("eos_token_id")
            ids += [] if value is None else value if isinstance(value, list) else [value]
    return ids
