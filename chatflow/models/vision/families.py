"""The families whose images chatflow can read, and what a config says of them. It imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from chatflow.models.packed.support import why_padded
from chatflow.records.errors import Refused

TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
"""Those of an image processor's outputs that a tower reads."""


class NoVision(Refused):
    """A model turns out, as it loads, to be fit only for text."""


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


@dataclass(frozen=True)
class VisionFamily(ABC):
    """How the models of one family take images. A subclass is a design of tower, and `config` is a whole model's.

    A new family needs an entry in `VISION_FAMILIES`, and one in `tokenization.image_layouts.LAYOUTS` for its tokens.
    """

    name: str
    """As messages call it."""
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
    mlp_matrices: int = 2
    """In each layer of the tower. A gated MLP has three."""

    @abstractmethod
    def patches_per_token(self, config: Any) -> float:
        """How many of the tower's patches make one token of the language model."""

    @abstractmethod
    def projection_parameters(self, config: Any) -> int:
        """The weights that turn the tower's output into the language model's features."""

    @abstractmethod
    def smallest_pixels(self, config: Any) -> tuple[int, ...]:
        """The shape of the `pixel_values` of the smallest image that the tower takes."""


class _PixelShuffle(VisionFamily):
    """A tower that encodes tiles, and joins each square of patches into a token by one linear layer."""

    def patches_per_token(self, config: Any) -> int:
        return int(config.scale_factor**2)

    def projection_parameters(self, config: Any) -> int:
        return int(self.patches_per_token(config) * config.vision_config.hidden_size * _text_width(config))

    def smallest_pixels(self, config: Any) -> tuple[int, ...]:
        side = config.vision_config.patch_size * config.scale_factor
        return 1, 1, config.vision_config.num_channels, side, side


class _PatchMerger(VisionFamily):
    """A tower that takes a grid of patches of any size, and joins each square of them into a token by an MLP."""

    def patches_per_token(self, config: Any) -> int:
        return int(config.vision_config.spatial_merge_size**2)

    def projection_parameters(self, config: Any) -> int:
        joined = self.patches_per_token(config) * config.vision_config.hidden_size
        return int(feature_depths(config) * joined * (joined + _text_width(config)))

    def smallest_pixels(self, config: Any) -> tuple[int, ...]:
        tower = config.vision_config
        return self.patches_per_token(config), tower.in_channels * tower.temporal_patch_size * tower.patch_size**2


class _AveragePooling(VisionFamily):
    """A tower that takes images of one size, and averages the patches of each token."""

    def patches_per_token(self, config: Any) -> float:
        tower = config.vision_config
        return float((tower.image_size // tower.patch_size) ** 2 / config.mm_tokens_per_image)

    def projection_parameters(self, config: Any) -> int:
        return int(config.vision_config.hidden_size * _text_width(config))

    def smallest_pixels(self, config: Any) -> tuple[int, ...]:
        tower = config.vision_config
        return 1, tower.num_channels, tower.image_size, tower.image_size


_SMOLVLM = _PixelShuffle("SmolVLM", ("vision_model", "connector"), batch_dimension=1)
_QWEN3_5 = _PatchMerger("Qwen3.5", ("visual",), grid_positions=True, text_class=True)
VISION_FAMILIES: Mapping[str, VisionFamily] = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen2_5_vl": _PatchMerger("Qwen2.5-VL", ("visual",), grid_positions=True, mlp_matrices=3),
    "qwen3_vl": _PatchMerger("Qwen3-VL", ("visual",), grid_positions=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "gemma3": _AveragePooling("Gemma 3", ("vision_tower", "multi_modal_projector"), attends_both_ways=True),
}
"""By model type."""


def why_no_images(config: Any) -> str | None:
    """Why a model cannot read images, or None if it can. The reason can follow "because"."""
    if config.model_type in VISION_FAMILIES:
        reason = why_padded(config)  # a SmolVLM may have any language model
        return reason and f"its language model takes the padded path ({reason}), and images need packed rows"
    if getattr(config, "vision_config", None) is None:
        return f"it is a text model, of the type {config.model_type}"
    *others, last = dict.fromkeys(family.name for family in VISION_FAMILIES.values())
    return f"its type is {config.model_type}, and images need {', '.join(others)} or {last}"


def feature_depths(config: Any) -> int:
    """How many features an image token has: its embedding, and in Qwen3-VL one more for each of the first layers."""
    return 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))


def masked_ids(config: Any) -> tuple[int, ...]:
    """The placeholders of images and videos, which a model that runs with vision never predicts."""
    ids = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
    return tuple(sorted({each for each in ids if each is not None and each < config.get_text_config().vocab_size}))


def tower_shape(config: Any) -> TowerShape:
    """Of a model that can read images. Biases, norms and the embedding of patches are left out."""
    family, tower = VISION_FAMILIES[config.model_type], config.vision_config
    width, layers = tower.hidden_size, getattr(tower, "depth", None) or tower.num_hidden_layers
    inner = family.mlp_matrices * tower.intermediate_size
    parameters = layers * width * (4 * width + inner) + family.projection_parameters(config)
    return TowerShape(layers, width, inner, parameters, family.patches_per_token(config))


def _text_width(config: Any) -> int:
    return int(config.get_text_config().hidden_size)
