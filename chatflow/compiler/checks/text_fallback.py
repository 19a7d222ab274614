"""Finds the multimodal models that must play their episodes on text, since they could not be shown an image."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from chatflow.compiler.flows import calls, origin, plays_episodes
from chatflow.config.schema import Config, DataConfig
from chatflow.flow.graph import READING_TOKENS, Graph
from chatflow.models.info import ModelInfo
from chatflow.models.stored_names import stored_names
from chatflow.models.vision.families import VISION_FAMILIES
from chatflow.records.errors import Refused
from chatflow.storage.hub import model_folder
from chatflow.storage.processor_files import processor_template
from chatflow.tokenization.template import ANSWER, CALLING, IMAGE, QUESTION, RESULT, TOOL
from chatflow.tokenization.tokenizer import Tokenizer

_CHATS = (
    ([QUESTION, ANSWER, QUESTION], None),
    ([{"role": "system", "content": "TOLD"}, QUESTION], None),
    ([QUESTION], [TOOL]),
    ([QUESTION, CALLING, RESULT], [TOOL]),
)
# These families are often used as text models, with a template of the user's own in the tokenizer.
_KEEP_THEIR_TEMPLATE = ("gemma3", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


def kept_on_text(config: Config, graph: Graph, model_info: Mapping[str, ModelInfo]) -> dict[str, str]:
    """Those of these policies and critics that cannot run with vision, each with a reason that can follow "because".

    A policy and the models that read its episodes run alike, so that all of them mask the same logits or none.
    """
    of_files = cache(lambda path, model_type: _fault_in_files(path, model_type, config.data))
    own = {}
    for name, info in model_info.items():
        model, why = config.models[name], info.why_no_images
        if not why and not config.data.image_processor_kwargs:  # with which a user asks for images
            why = _missing_tower(str(model.path), info) or of_files(model_folder(model), info.model_type)
        if why:
            own[name] = why
    sources = ((origin(graph, node), node) for node in calls(graph, *READING_TOKENS))
    pairs = [{source.owner, node.owner} for source, node in sources if source and plays_episodes(source)]
    reasons = dict(own)
    for name, why in own.items():
        group = {name}
        while reached := {each for pair in pairs if pair & group for each in pair if each in model_info} - group:
            group |= reached
        reasons = dict.fromkeys(group, f"it shares episodes with models.{name}, which reads none: {why}") | reasons
    return reasons


def _missing_tower(path: str, info: ModelInfo) -> str | None:
    """A folder's text-only class runs without one. A hub model's weights are not here yet."""
    if (family := VISION_FAMILIES.get(info.model_type)) and family.text_class and Path(path).is_dir():
        with suppress(Exception):  # the load names a damaged file
            if (names := stored_names(path)) and not any("visual." in name for name in names):
                return "its checkpoint has no vision tower"
    return None


def _fault_in_files(path: str, model_type: str, data: DataConfig) -> str | None:
    try:
        seeing = Tokenizer.load(path, data, with_vision=True)
        assert seeing.image_layout
        seeing.image_layout.check_processor()
    except Refused as error:
        return " ".join(str(error).split()).rstrip(".")
    if not seeing.template.probe([{"role": "user", "content": [IMAGE]}], add_generation_prompt=True):
        return "it has no chat template that writes an image"
    own = (
        _rendered(Tokenizer.load(path, data)) if model_type in _KEEP_THEIR_TEMPLATE and processor_template(path) else []
    )
    if any(own) and own != _rendered(seeing):
        return (
            "its processor has another chat template than its tokenizer; to show it images, remove the one that "
            "you do not want from its folder"
        )
    return None


def _rendered(tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.template.probe(chat, tools, add_generation_prompt=True) for chat, tools in _CHATS]
