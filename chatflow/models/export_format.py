"""Turns a stream of a model's weights into those of its files, in a chosen dtype, without holding the model."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from chatflow.records.errors import RunFailed

Pairs = Iterable[tuple[str, Tensor]]
_LAYER = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class ExportFormat:
    """The dtype of an export's weights, and the most bytes in one of its files."""

    dtype: torch.dtype
    file_bytes: int

    def cast(self, model: Any, pairs: Pairs) -> Iterator[tuple[str, Tensor]]:
        """The weights that transformers would load in float32 under `dtype` stay so."""
        from transformers.core_model_loading import build_glob_alternation

        kept = list(model._get_dtype_plan(self.dtype))
        is_kept = build_glob_alternation(kept)[0].search
        for name, weight in pairs:
            if not weight.is_floating_point() or (kept and is_kept(name)):
                yield name, weight
                continue
            rounded = weight.to(self.dtype)
            if self.dtype == torch.float16 and rounded.isinf().sum() > weight.isinf().sum():
                raise RunFailed(f'"{name}" has values beyond the range of float16; export it in bfloat16 or float32')
            yield name, rounded


def as_in_files(model: Any, pairs: Pairs) -> Iterator[tuple[str, Tensor]]:
    """Undoes what transformers renamed, fused or split as it loaded. That may join weights, but only of one layer."""
    from transformers.core_model_loading import revert_weight_conversion

    def layer(pair: tuple[str, Tensor]) -> str:
        return found[0] if (found := _LAYER.match(pair[0])) else pair[0].rsplit(".", 2)[0]

    tied, ignored = getattr(model, "all_tied_weights_keys", {}), model._keys_to_ignore_on_save or ()
    for _, members in groupby(pairs, layer):
        weights = {tied.get(name, name): weight for name, weight in members if name not in ignored}
        for name, weight in revert_weight_conversion(model, weights).items():
            is_part = weight.nbytes < weight.untyped_storage().nbytes()  # safetensors refuses shared memory
            yield name, weight.clone() if is_part else weight
