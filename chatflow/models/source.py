"""What an export takes over from the checkpoint that a model began as: its class, and the weights that never train."""

import copy
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.models.export_format import Pairs, as_in_files
from chatflow.models.info import other_towers
from chatflow.models.quantization import quantization_settings
from chatflow.models.stored_names import destinations, stored_names, tower_weights
from chatflow.records.errors import RunFailed
from chatflow.storage.processor_files import processor_files

_SOURCE = "chatflow_source"
# Constants that old releases of transformers stored, and that a model computes.
_STALE = re.compile(r"(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias|position_ids)$")
_FP8_SCALES = "_scale_inv"


class Source:
    """The checkpoint that a transformers model was loaded from.

    Its untrained tensors are those that transformers does not load, such as heads that predict several tokens or the
    vision tower beside a text-only class, and those of a loaded tower. They stay in their files until an export.
    """

    def __init__(self, model: Any, path: str, config: Any, *, as_loaded: bool = True) -> None:
        """`model` is still whole, and `config` is that of `path`. Without `as_loaded`, its towers may change."""
        files = stored_names(path, getattr(config, "_commit_hash", None))
        places = destinations(model, files, getattr(model, "_weight_conversions", None) or ())
        self._names, self._quantization = set(files), quantization_settings(config)
        self._wrapper = copy.deepcopy(config) if _is_text_part(model, config) else None
        self.has_towers = bool(other_towers(self._wrapper or model.config))
        # A pipeline's stage will lack the other stages' buffers.
        state = model.state_dict(keep_vars=True)
        self._buffers = {name: each for name, each in state.items() if not isinstance(each, torch.nn.Parameter)}
        loaded = {place.name for place in places.values()}
        self._towers = tower_weights(model) & loaded if as_loaded else set()
        untrained = [name for name, place in places.items() if place.name in self._towers]
        if self._wrapper or (config.architectures or [type(model).__name__])[0] == type(model).__name__:
            untrained += [name for name in files if name not in places and not _STALE.search(name)]
        if self._quantization:  # the scales and blocks of loaded weights have no place under their own names
            owners = {name.rpartition(".")[0] for name in places} | dict(model.named_modules()).keys()
            untrained = [name for name in untrained if name in places or name.rpartition(".")[0] not in owners]
        # Attaching an adapter renames the weights, and replaces transformers' record of how it converted them.
        self._is_attached = getattr(model, "_hf_peft_config_loaded", False)
        if self._is_attached:
            untrained, self._wrapper = [], None
        by_file = defaultdict(list)
        for name in untrained:
            by_file[files[name]].append(name)
        self._untrained = [_OpenFile(file, names) for file, names in by_file.items()]
        self._beside: tuple[str, ...] = ()
        self._processor: dict[str, bytes] = {}

    def keep_processor(self, path: str) -> None:
        """Reads the files of a multimodal model's processor now, since `path` may be gone by the export."""
        self._processor = processor_files(path) if self.has_towers else {}

    def write_processor(self, folder: Path) -> None:
        for name, content in self._processor.items():
            (folder / name).write_bytes(content)

    def expect_beside(self, prefixes: tuple[str, ...]) -> None:
        """The model gains the stored tensors whose names begin so, under those names, and they may change."""
        self._beside = prefixes
        for file in self._untrained:
            file.names = [name for name in file.names if not name.startswith(prefixes)]
        self._untrained = [file for file in self._untrained if file.names]

    def note_on(self, model: Any) -> None:
        vars(model)[_SOURCE] = self

    @staticmethod
    def of(model: Any) -> "Source":
        source: Source = vars(model)[_SOURCE]
        return source

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Copies of the whole model's buffers that belong in its files, by the model's names."""
        return ((name, buffer.detach().to("cpu", copy=True)) for name, buffer in self._buffers.items())

    def as_stored(self, model: Any, weights: Pairs) -> Iterator[tuple[str, Tensor]]:
        """The model's `weights`, less the untrained ones, named and laid out as in the source's files."""
        if self._is_attached:
            yield from weights
            return
        own = (pair for pair in weights if pair[0] not in self._towers)
        for is_beside, pairs in groupby(own, lambda pair: pair[0].startswith(self._beside)):
            for name, weight in pairs if is_beside else as_in_files(model, pairs):
                inside = f"{model.base_model_prefix}.{name}"  # transformers drops that prefix of a wrapper as it loads
                yield inside if self._wrapper and inside in self._names else name, weight

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that `as_stored` does not give, read one at a time."""
        holders = {name: file for file in self._untrained for name in file.names}
        for file in self._untrained:
            for name, weight in file.read([name for name in file.names if not self._is_scales(name)]):
                if self._is_scales(key := name + _FP8_SCALES) and key in holders:
                    weight = self._dequantized(weight, dict(holders[key].read([key]))[key])
                show_progress()
                yield name, weight

    def config(self, own: Any) -> Any:
        """The config to store, of which `own` is the model's."""
        if self._wrapper is None:
            return own
        config, text = copy.deepcopy(self._wrapper), copy.deepcopy(own)
        text.architectures = None
        vars(config).pop("quantization_config", None)
        for name in config.sub_configs:
            if (part := getattr(config, name, None)) is config.get_text_config():
                setattr(config, name, text)
            elif part is not None:
                part.dtype = own.dtype
        config.dtype, config.tie_word_embeddings = own.dtype, getattr(own, "tie_word_embeddings", False)
        return config

    def _is_scales(self, name: str) -> bool:
        return bool(self._quantization) and name.endswith(_FP8_SCALES)

    def _dequantized(self, weight: Tensor, scales: Tensor) -> Tensor:
        """An FP8 weight has one scale, or one for each block of its last two dimensions."""
        if scales.numel() > 1:
            rows, columns = (self._quantization or {})["weight_block_size"]
            scales = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            scales = scales[..., : weight.shape[-2], : weight.shape[-1]]
        return weight.float() * scales.float()


class _OpenFile:
    """A file of weights that stays readable after it is moved or removed, as an adapter's merged model is."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.names, self._path = names, path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        if self._current_stamp() != self._stamp:
            raise RunFailed(
                f"{self._path} has been written to since the model was loaded, and the export needs its untrained "
                f'"{self.names[0]}"; put the file back, and run the command again'
            )
        path = f"/dev/fd/{self._descriptor}"
        if self._path.suffix == ".bin":
            weights: Mapping[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True)
            yield from ((name, weights[name].clone()) for name in names)
        else:
            for name in names:
                with safe_open(path, "pt") as opened:  # closing it lets go of the pages that were read
                    yield name, opened.get_tensor(name).clone()


def _is_text_part(model: Any, config: Any) -> bool:
    """Whether `model` is the language model alone of a multimodal checkpoint that generates."""
    import transformers

    saved = getattr(transformers, (config.architectures or [""])[0], model)
    return bool(model.config.model_type != config.model_type and model.can_generate() and saved.can_generate())
