"""Chooses the transformers class that runs an architecture as a language model or as a classifier."""

from typing import Any

TEXT_WRAPPERS = ("mistral3", "idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl")
"""Multimodal model types that run as causal language models on text, though transformers does not list them so."""


def causal_class_name(model_type: str) -> str | None:
    """The name of the class that runs a model type as a causal language model. It imports no model."""
    from transformers.models.auto import modeling_auto as auto

    wrapper = model_type in TEXT_WRAPPERS
    names = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if wrapper else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    name: str | None = names.get(model_type)
    return name


def causal_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if config.model_type in TEXT_WRAPPERS else AutoModelForCausalLM


def classifier_class(config: Any) -> Any:
    """transformers' classifier for this architecture, or for a decoder without one, its generic one."""
    import transformers
    from transformers.conversion_mapping import (
        get_checkpoint_conversion_mapping,
        register_checkpoint_conversion_mapping,
    )
    from transformers.modeling_layers import GenericForSequenceClassification

    causal_name = causal_class_name(config.model_type)
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or not causal_name:
        return transformers.AutoModelForSequenceClassification
    causal = getattr(transformers, causal_name)
    family = next(parent for parent in causal.__mro__ if parent.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    if stored_layout := get_checkpoint_conversion_mapping(causal_name):  # transformers finds it by the class's name
        register_checkpoint_conversion_mapping(name, stored_layout, overwrite=True)
    members = {"base_model_prefix": causal.base_model_prefix, "__module__": family.__module__}
    return type(name, (GenericForSequenceClassification, family), members)
