"""What the images of sequences add to a pass over the paged KV cache: features, positions and attention."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from chatflow.data.image_tokens import PlacedImage
from chatflow.data.images import ImageRef
from chatflow.models.hooks import AttentionOptions, PassImages
from chatflow.models.vision.attention import attend_within_image, image_blocks
from chatflow.models.vision.feature_cache import FeatureCache
from chatflow.models.vision.vision import ImagePart, Vision
from chatflow.rollout.builtin.kv_cache import CachedAttend
from chatflow.rollout.builtin.layout import PassLayout, Span, upload


class SpanImages:
    """The source of a pass's image features, RoPE positions and attention. It is reset with the KV cache."""

    def __init__(self, vision: Vision, tower_changes: bool) -> None:
        """A frozen tower keeps its features itself. Those of one that changes are kept here."""
        self._vision, self._features = vision, FeatureCache() if tower_changes else None
        self._shifts: WeakKeyDictionary[PlacedImage, int] = WeakKeyDictionary()

    def shifted(self, span: Span) -> Span:
        """A span that follows all of its sequence's images, with the shift that they give its positions."""
        if not (span.images and self._vision.has_grid_positions):
            return span
        return span._replace(shift=sum(map(self._shift, span.images)))

    def _shift(self, placed: PlacedImage) -> int:
        if placed not in self._shifts:
            self._shifts[placed] = self._vision.position_shift([placed])
        return self._shifts[placed]

    def indivisible(self, span: Span) -> list[range]:
        """The runs of positions whose tokens see the later ones of their run, so that no pass can end inside one."""
        return [
            range(placed.places[block.start], placed.places[block.stop - 1] + 1)
            for placed in (span.images if self._vision.attends_both_ways else ())
            for block in image_blocks(placed.places)
        ]

    def positions(self, spans: Sequence[Span], device: torch.device) -> Tensor:
        """What RoPE takes for the tokens of any spans."""
        each = [self._vision.positions(span.stop, span.images)[..., span.start :] for span in spans]
        return upload(np.concatenate(each, -1), device)

    def features(self, spans: Sequence[Span]) -> PassImages | None:
        """Those of the image tokens among the spans, if there are any."""
        parts, offset = [], 0
        for span in spans:
            for placed in span.images:
                if len(indices := np.arange(*placed.places.searchsorted([span.start, span.stop]))):
                    places = placed.places[indices] - span.start + offset
                    parts.append(ImagePart(placed.image, places, indices, len(placed.places)))
            offset += len(span.tokens)
        return self._vision.pass_images(parts, self._encode) if parts else None

    def _encode(self, images: Sequence[ImageRef], device: torch.device) -> list[Tensor]:
        """Each alone, so that a row's samples do not depend on the images beside it."""
        tower = self._vision.tower
        if self._features is None:
            return tower.features(images, device)
        encoded = []
        for image in images:
            if (features := self._features.get(image.digest)) is None:
                (features,) = tower.features([image], device)
                self._features.add(image.digest, features)
            encoded.append(features.to(device))
        return encoded

    def attention(
        self, causal: CachedAttend, spans: Sequence[Span], layout: PassLayout, device: torch.device
    ) -> CachedAttend:
        """`causal`, with the outputs of the `indivisible` tokens computed anew.

        A span may begin inside a run, whose first tokens it then shares with a sequence that had the whole image.
        """
        runs, offset = [], 0
        for index, span in enumerate(spans):
            for run in self.indivisible(span):
                if span.start < run.stop <= span.stop:
                    own = slice(offset + max(run.start - span.start, 0), offset + run.stop - span.start)
                    runs.append((own, upload(layout.places(index, np.arange(run.stop)), device)))
            offset += len(span.tokens)

        def attend(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
            output = causal(query, keys, values, options)
            for own, places in runs:
                first = 0 if options.window is None else -(own.stop - own.start + options.window - 1)
                blocks, offsets = places[:, first:]
                key, value = (cached[blocks, :, offsets].transpose(0, 1)[None] for cached in (keys, values))
                output[:, own] = attend_within_image(query[:, :, own], key, value, options)
            return output

        return attend if runs else causal
