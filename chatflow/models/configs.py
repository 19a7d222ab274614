"""Reads the config that is stored with a model, and says why if it cannot be used."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from chatflow.records.errors import Refused
from chatflow.storage.adapter_folder import model_file

NO_CUSTOM_CODE = "chatflow runs no code from a model's folder or repository"


def stored_config(path: str, revision: str | None = None) -> Any:
    """transformers' config from the `config.json` at `path`."""
    from transformers import AutoConfig

    if Path(path).is_dir() and not Path(path, "config.json").is_file():
        raise Refused(f"{path} has no config.json; name the folder that save_pretrained wrote")
    try:
        return AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds, for names, networks and files alike
        raise Refused(_why_unreadable(path, revision, error)) from None


def custom_class(config: Any) -> str | None:
    """The class that a checkpoint was saved from, if its code comes with the model and is not in transformers."""
    import transformers

    saved = (config.architectures or [None])[0]
    return saved if saved and getattr(config, "auto_map", None) and not hasattr(transformers, saved) else None


def _why_unreadable(path: str, revision: str | None, error: Exception) -> str:
    import transformers

    settings = None
    if file := model_file(path, "config.json", revision):
        with suppress(ValueError):
            settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
    cannot = f'cannot load "{path}": {" ".join(line.strip() for line in str(error).splitlines()[: 2 if file else 1])}'
    if not file:
        return f"{cannot}\nGive a folder or a name on the Hugging Face hub, and set HF_TOKEN for a private model."
    if not isinstance(settings, dict) or str(kind := settings.get("model_type")) in transformers.CONFIG_MAPPING:
        return f"{cannot}\nCorrect its config.json."
    if settings.get("auto_map"):
        return (
            f"{path} needs custom code (trust_remote_code) for its model type {kind}, and {NO_CUSTOM_CODE}; "
            "choose a checkpoint of an architecture that transformers has"
        )
    if not kind:
        return f"the config.json of {path} names no model_type; name a folder that transformers wrote"
    return f"transformers {transformers.__version__} does not know the model type {kind} of {path}; upgrade it"
