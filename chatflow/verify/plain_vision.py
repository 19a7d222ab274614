"""The reference's images: one row at a time through transformers' whole multimodal model."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from chatflow.data.image_processor import ImageProcessor
from chatflow.models.rows import TokenRow
from chatflow.models.vision.families import VISION_FAMILIES, VisionSettings, masked_ids
from chatflow.storage.processor_files import image_processor_folder


class PlainVision:
    """The vision side of a `PlainNetwork`. transformers itself places the image features, positions and masks."""

    def __init__(self, model: Any, path: str, folder: str, config: Any, settings: VisionSettings) -> None:
        """A `model` of a text-only class gains its tower. `config` is the whole one of `folder`.

        That has the weights of the model at `path`, whose image processor is read only if a row has images.
        """
        from transformers import AutoModel

        self.base, self._family = model.base_model, VISION_FAMILIES[config.model_type]
        if model.config.model_type != config.model_type:
            self.base = AutoModel.from_pretrained(folder, config=config, dtype=model.dtype).eval()
            self.base.language_model, model.base_model.visual = model.base_model, self.base.visual
        self.masked_ids, self._image_id = list(masked_ids(config)), config.image_token_id
        self._processor = cache(partial(ImageProcessor.load, image_processor_folder(path), settings.processor_kwargs))

    def states(self, row: TokenRow, ids: Tensor) -> Tensor:
        """[1, tokens, width]: the last hidden states of a row with images."""
        each, along = [self._processor().inputs(placed.image) for placed in row.images], self._family.batch_dimension
        names = [name for name in each[0] if name.startswith(("pixel_", "image_grid"))]
        inputs = {name: torch.cat([one[name] for one in each], along).to(ids.device) for name in names}
        if self._family.grid_positions or self._family.attends_both_ways:
            kinds = "mm_token_type_ids" if self._family.grid_positions else "token_type_ids"
            inputs[kinds] = (ids == self._image_id).long()
        states: Tensor = self.base(input_ids=ids, use_cache=False, **inputs).last_hidden_state
        return states


def tower_prefixes(model: Any, config: Any) -> tuple[str, ...]:
    """How the names of a tower's weights begin, in a family that reads images."""
    family = VISION_FAMILIES.get(config.model_type)
    return tuple(f"{model.base_model_prefix}.{name}." for name in family.tower) if family else ()
