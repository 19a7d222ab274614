"""What a model's config says about whether its rows can be packed. It imports no torch.

The checks before a run and the probe at load both ask here. The probe then also looks at the modules, and runs them.
"""

from typing import Any

_CONVOLUTIONS = ("conv_kernel", "mamba_d_conv", "conv_L_cache", "conv1d_width")
"""The keys by which configs give the length of a convolution over tokens."""


def why_padded(config: Any) -> str | None:
    """Why the model must take the padded path, or None if its config shows no reason. It can follow "because"."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    text = config.get_text_config()
    kinds = layer_types(text)
    # Mamba's layers are called linear attention too. A hybrid's packed pass has no mask for a sliding window.
    has_delta_nets = "linear_attention" in kinds and hasattr(text, "linear_num_value_heads")
    if others := kinds - {"full_attention", "linear_attention" if has_delta_nets else "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"
    if not kinds and any(getattr(text, name, None) for name in _CONVOLUTIONS):
        return "it has convolutional layers"
    is_encoder = text.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False)
    if is_encoder or text.is_encoder_decoder or not getattr(text, "is_causal", True):
        return "its tokens attend to later ones"
    if rope_switch(text) is not None:
        return "its LongRoPE depends on the length of the batch"
    if getattr(text, "attn_temperature_tuning", False):
        return "its attention depends on the length of the batch"
    return None


def layer_types(config: Any) -> set[str]:
    """The kinds of layer that the config lists. Most families whose layers are all alike list none."""
    return set(getattr(config.get_text_config(), "layer_types", None) or ())


def rope_switch(config: Any) -> int | None:
    """The length above which LongRoPE gives all of a batch's positions other frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):  # a family may have settings for each kind of layer
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return int(settings["original_max_position_embeddings"])
    return None
