"""Writes the images of samples as references, and makes the thumbnails that the report shows."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from numbers import Real
from typing import Any

from chatflow.data.image_sources import ImageFile
from chatflow.data.images import ImageRef, images_within
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import RunFailed
from chatflow.report.images import MOST_IMAGES

MOST_THUMBNAILS = 128  # beside one file of samples
THUMBNAIL_SIDE = 160  # pixels
_KEPT = 2048  # that a worker remembers, since each evaluation and each epoch has the same images
_WITH_IMAGES = ("prompt", "env_transcript")

_made: dict[str, str] = {}  # by digest, since a cache keyed by `ImageRef` would keep the images' files in memory


def with_image_descriptions(sample: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """`sample` with a digest, size and path in place of each image in its conversation and in the columns `names`."""
    columns = (name for name in (*_WITH_IMAGES, *names) if name in sample)
    return {**sample, **{name: replace_leaves(sample[name], ImageRef, _description) for name in columns}}


def thumbnails(samples: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """JPEG files in base64, by digest. The samples with the lowest and the highest rewards come first."""
    ranked = sorted(samples, key=_rank)
    from_the_ends = islice(chain.from_iterable(zip(ranked, reversed(ranked), strict=True)), len(ranked))
    found: dict[str, str] = {}
    for sample in from_the_ends:
        for image in images_within([sample.get(name) for name in _WITH_IMAGES])[:MOST_IMAGES]:
            if len(found) == MOST_THUMBNAILS:
                return found
            with suppress(RunFailed):  # whether a lost image ends the run is for the models that read it to find
                found[image.digest] = _thumbnail(image)
    return found


def _rank(sample: Mapping[str, Any]) -> float:
    reward = sample["reward"]
    return float(reward) if isinstance(reward, Real) and reward == reward else float("-inf")


def _description(image: ImageRef) -> dict[str, Any]:
    path = {"path": image.source.path} if isinstance(image.source, ImageFile) else {}
    return {"digest": image.digest, "width": image.width, "height": image.height, **path}


def _thumbnail(image: ImageRef) -> str:
    from chatflow.data.image_decoding import decode  # with Pillow, which a run on text need not load

    if image.digest not in _made:
        small = decode(image.read(), at_least=THUMBNAIL_SIDE)
        small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        small.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
        if len(_made) == _KEPT:
            del _made[next(iter(_made))]
        _made[image.digest] = base64.b64encode(file.getvalue()).decode()
    return _made[image.digest]
