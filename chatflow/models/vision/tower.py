"""A vision tower with its projection, which turns images into the features that stand for their placeholders."""

import copy
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

from chatflow.data.image_processor import ImageProcessor
from chatflow.data.images import ImageRef
from chatflow.flow.call import show_progress
from chatflow.models.fused import fused, tanh_gelu
from chatflow.models.lazy import materialize_as_planned
from chatflow.models.vision.families import TOWER_INPUTS, VISION_FAMILIES
from chatflow.models.vision.feature_cache import FeatureCache
from chatflow.parallel.forwards import Replacer, replaced_forwards


class Tower:
    """A tower whose weights are among the network's, and may change. Each call encodes all its images at once.

    An image's features are [tokens, depth, width]. Depth 0 replaces the embedding, and depth `i` is added to the output
    of the decoder's layer `i - 1`, which only Qwen3-VL has.
    """

    def __init__(self, encoder: Any, path: str, processor_kwargs: dict[str, Any]) -> None:
        """`encoder` is transformers' base model without its decoder, and `path` has its image processor."""
        self.encoder, self.family = encoder, VISION_FAMILIES[encoder.config.model_type]
        self._load_processor = partial(ImageProcessor.load, path, processor_kwargs)

    @cached_property
    def processor(self) -> ImageProcessor:
        return self._load_processor()

    def features(self, images: Sequence[ImageRef], device: torch.device) -> list[Tensor]:
        inputs = [self.processor.inputs(image) for image in images]
        along = self.family.batch_dimension
        joined = {name: torch.cat([each[name] for each in inputs], along) for name in TOWER_INPUTS if name in inputs[0]}
        features = self._encode(joined, device)
        # Every tile, or every patch, gives equally many features.
        sizes = [each["pixel_values"].shape[along] for each in inputs]
        return list(features.split([size * len(features) // sum(sizes) for size in sizes]))

    def dummy_features(self, device: torch.device) -> Tensor | None:
        """A blank image's features, if a pass without images must run the tower to stay in step with other ranks."""
        if torch.is_grad_enabled() or hasattr(next(self.encoder.parameters()), "ds_id"):  # the mark of ZeRO-3
            return self._encode(_smallest_inputs(self.encoder.config), device)
        return None

    def offload(self) -> None:
        """The backend moves these weights with the others."""

    def _encode(self, inputs: dict[str, Tensor], device: torch.device) -> Tensor:
        inputs = {name: value.to(device) for name, value in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.encoder.dtype)
        output = self.encoder.get_image_features(**inputs, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        show_progress()
        # A depth is one tensor, or one for each image, depending on the family and on the release of transformers.
        in_parts = [[each] if isinstance(each, Tensor) else each for each in depths]
        return torch.stack([torch.cat([part.flatten(0, -2) for part in parts]) for parts in in_parts], 1)


class FrozenTower(Tower):
    """A tower that is no part of the network. It is whole on each rank, and takes memory from its first image on.

    It encodes each image alone, so that the features depend on no other image, and keeps them.
    """

    def __init__(self, encoder: Any, path: str, processor_kwargs: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__(encoder.requires_grad_(False), path, processor_kwargs)
        self._dtype, self._cache = dtype, FeatureCache()
        self._device: torch.device | None = None

    def shared(self, identity: Hashable) -> "FrozenTower":
        """The process's one tower of this `identity`, so that a policy and its reference encode an image once."""
        return _SHARED.setdefault((identity, self._dtype), self)

    def features(self, images: Sequence[ImageRef], device: torch.device) -> list[Tensor]:
        return [self._of(image, device) for image in images]

    def dummy_features(self, device: torch.device) -> None:
        return None

    def offload(self) -> None:
        """Moves the weights to host memory, until the next image that is not in the cache."""
        if self._device is not None:
            self._move(torch.device("cpu"))

    def _of(self, image: ImageRef, device: torch.device) -> Tensor:
        if (kept := self._cache.get(image.digest)) is not None:
            return kept.to(device)
        activations = {module: tanh_gelu for module in self.encoder.modules() if type(module) is GELUTanh}
        # The sampler's inference tensors could not enter a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            self._move(device)
            with fused(self.encoder), replaced_forwards(activations, Replacer.FUSED_KERNEL):
                (features,) = super().features([image], device)
            self._cache.add(image.digest, features)
        return features

    def _move(self, device: torch.device) -> None:
        if self._device != device:
            materialize_as_planned(self.encoder.parameters(), device, self._dtype)
            for buffer in self.encoder.buffers():
                buffer.data = buffer.data.to(device)
            self._device = device


_SHARED: WeakValueDictionary[Hashable, FrozenTower] = WeakValueDictionary()


def encoder_of(base_model: Any) -> Any:
    """A copy of a multimodal base model that has the same tower, and no decoder."""
    encoder = copy.copy(base_model)
    names = VISION_FAMILIES[base_model.config.model_type].tower
    own = vars(nn.Module()) | {"_modules": {name: getattr(base_model, name) for name in names}, "training": False}
    vars(encoder).update(own)
    return encoder


def _smallest_inputs(config: Any) -> dict[str, Tensor]:
    family = VISION_FAMILIES[config.model_type]
    inputs = {"pixel_values": torch.ones(family.smallest_pixels(config))}
    if family.grid_positions:
        side = config.vision_config.spatial_merge_size
        inputs["image_grid_thw"] = torch.tensor([[1, side, side]])
    return inputs
