"""The families whose images chatflow can read, and what a config says of them. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from chatflow.records.errors import Refused

TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
"""Those of an image processor's outputs that a tower reads."""


class NoVision(Refused):
    """A model turns out, as it loads, to be fit only for text."""


@dataclass(frozen=True)
class VisionFamily:
    """How a model type takes images."""

    tower: tuple[str, ...]
    """The children of transformers' base model that turn pixels into features."""
    batch_dimension: int = 0
    """Along which the processor's tensors of several images are joined."""
    grid_positions: bool = False
    """Whether RoPE takes three positions for a token: time, height and width."""
    attends_both_ways: bool = False
    """Whether an image's tokens also see the later ones of that image."""
    text_class: bool = False
    """Whether a policy runs as the family's text-only class, so that its tower is loaded beside it."""


@dataclass(frozen=True)
class VisionSettings:
    """How a model that runs with vision is loaded."""

    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trained: bool = False
    """Whether the tower's weights change in the run, by training or by a weight sync."""


@dataclass(frozen=True)
class TowerShape:
    """A vision tower as a stack of transformer layers, which is what its time and memory are estimated from."""

    layers: int
    width: int
    inner_width: int
    """Of all matrices of an MLP together."""
    parameters: int
    """With the projection."""
    patches_per_token: float
    prompt_share: float = 0.0
    """The share of a job's prompt tokens that are taken to be of images."""


_SMOLVLM = VisionFamily(("vision_model", "connector"), batch_dimension=1)
_QWEN = VisionFamily(("visual",), grid_positions=True)
_QWEN3_5 = VisionFamily(("visual",), grid_positions=True, text_class=True)
VISION_FAMILIES = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "gemma3": VisionFamily(("vision_tower", "multi_modal_projector"), attends_both_ways=True),
}


def why_no_images(config: Any) -> str | None:
    """Why a model cannot read images, or None if it can. The reason can follow "because"."""
    if config.model_type in VISION_FAMILIES:
        obstacle = _obstacle_to_packing(config.get_text_config())
        return obstacle and f"its language model takes the padded path for {obstacle}, and images need packed rows"
    if getattr(config, "vision_config", None) is None:
        return f"it is a text model, of the type {config.model_type}"
    return f"its type is {config.model_type}, and images need SmolVLM, Qwen2.5-VL, Qwen3-VL, Qwen3.5 or Gemma 3"


def _obstacle_to_packing(text_config: Any) -> str | None:
    """One that a config shows. A SmolVLM may have any language model."""
    packed = {"full_attention", "sliding_attention", "linear_attention"}
    if kinds := set(getattr(text_config, "layer_types", None) or ()) - packed:
        return f"its layers of type {', '.join(sorted(kinds))}"
    rope = getattr(text_config, "rope_parameters", None) or {}
    return "its LongRoPE" if rope.get("rope_type") == "longrope" else None


def masked_ids(config: Any) -> tuple[int, ...]:
    """The placeholders of images and videos, which a model that runs with vision never predicts."""
    ids = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
    return tuple(sorted({each for each in ids if each is not None and each < config.get_text_config().vocab_size}))


def tower_shape(config: Any) -> TowerShape:
    """Of a model that can read images. Biases, norms and the embedding of patches are left out."""
    tower, text_width = config.vision_config, config.get_text_config().hidden_size
    width, layers = tower.hidden_size, getattr(tower, "depth", None) or tower.num_hidden_layers
    inner = (3 if config.model_type == "qwen2_5_vl" else 2) * tower.intermediate_size
    if VISION_FAMILIES[config.model_type].grid_positions:
        patches, mergers = tower.spatial_merge_size**2, 1 + len(getattr(tower, "deepstack_visual_indexes", ()))
        projection = mergers * patches * width * (patches * width + text_width)
    elif hasattr(config, "scale_factor"):
        patches = config.scale_factor**2
        projection = patches * width * text_width
    else:  # it averages a token's patches
        patches, projection = (
            (tower.image_size // tower.patch_size) ** 2 / config.mm_tokens_per_image,
            width * text_width,
        )
    return TowerShape(layers, width, inner, layers * width * (4 * width + inner) + projection, patches)
