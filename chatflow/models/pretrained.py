"""Reads and writes Hugging Face model folders."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from chatflow.models import weight_files
from chatflow.models.adapter_export import save_adapter
from chatflow.models.body import Body, layers
from chatflow.models.export_format import ExportFormat, Pairs
from chatflow.models.file_maps import is_borrowed, note_mapped
from chatflow.models.info import context_length, is_known_by_name, read_config
from chatflow.models.lazy import keep_dtypes, map_weights, materialize_as_planned
from chatflow.models.lora import merged
from chatflow.models.merging import plain_folder
from chatflow.models.probe import find_obstacle, probing
from chatflow.models.quantization import dequantizing, quantization_settings
from chatflow.models.quiet import quietly
from chatflow.models.routers import Routers
from chatflow.models.rows import Reads, TokenRow
from chatflow.models.source import Source
from chatflow.models.split_check import checked_split
from chatflow.models.vision.families import NoVision, VisionSettings, why_no_images
from chatflow.models.vision.loading import names_set_aside, put_tower_back, read_vision, set_tower_aside
from chatflow.models.vision.tower import FrozenTower
from chatflow.models.vision.vision import Vision
from chatflow.parallel.context import ReadShare
from chatflow.parallel.experts import ExpertParallel
from chatflow.parallel.forwards import Replacer, replace_forward
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.pipeline import Stage
from chatflow.records.errors import Refused
from chatflow.storage.adapter_folder import AdapterFolder

__all__ = ["Pretrained", "finish_loading", "quietly", "read_config", "read_model", "refuse_absent"]

P = TypeVar("P", bound="Pretrained")
_VISION = "chatflow_vision"  # where `read_model` leaves it for `finish_loading`


def read_model(
    model_class: Any,
    path: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    checkpointing: bool,
    merge_adapter: bool = True,
    vision: VisionSettings | None = None,
    compute_dtype: torch.dtype | None = None,
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint lacks or has in another shape.

    Its buffers are on the device, and its weights still in the files: it cannot run until they are materialized.
    Without `merge_adapter`, transformers attaches an adapter that lies beside the weights. A vision tower is set
    aside. With `vision`, a model that can read images is made ready to, in `compute_dtype`.
    """
    with plain_folder(path) if merge_adapter else nullcontext(path) as folder:
        stored = config
        if folder != path:
            config = _as_merged(config, stored := read_config(folder))
        options = {"config": dequantizing(config), "ignore_mismatched_sizes": True}
        try:
            if quantization_settings(config):  # the quantizer chooses each weight's dtype
                model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
                if quantization_settings(model.config):
                    keep_dtypes(model)
            else:
                model, report = map_weights(model_class, folder, dtype, **options)
        except (OSError, ValueError, ImportError) as error:
            raise Refused(f"{path}: cannot load the model: {str(error).strip().splitlines()[0]}") from error
        has_own_tower = not why_no_images(stored) and not getattr(model, "_hf_peft_config_loaded", False)
        trains_tower = has_own_tower and vision is not None and vision.trained
        (source := Source(model, folder, stored, as_loaded=not trains_tower)).note_on(model)
        source.keep_processor(path)
        if has_own_tower:
            set_tower_aside(model)
        if has_own_tower and vision:
            vars(model)[_VISION] = read_vision(model, path, folder, stored, compute_dtype or dtype, vision)
    for part in model.modules() if folder != path else ():
        if getattr(part, "name_or_path", None) == folder:  # messages name the user's folder
            part.name_or_path = part.config.name_or_path = path
    if checkpointing and not layers(model):
        raise Refused(f"{path}: this architecture has no activation checkpointing; turn that setting off")
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device, copy=is_borrowed(buffer))
    note_mapped(model.parameters())
    return model.eval(), sorted(absent)


def _as_merged(config: Any, merged_config: Any) -> Any:
    """The merged model's config, with the labels that the caller chose. A merge may untie the embeddings."""
    if merged_config.model_type != config.model_type:  # the adapter is of a multimodal model's text-only class
        merged_config = merged_config.get_text_config()
    for name in ("id2label", "label2id", "problem_type"):
        setattr(merged_config, name, getattr(config, name))
    return merged_config


def finish_loading(
    model: Any,
    wrap: Callable[[], P],
    device: torch.device,
    dtype: torch.dtype,
    compute_dtype: torch.dtype | None,
    lazily: bool,
) -> P:
    """What `wrap` makes of a model from `read_model`. It may run the model, to choose a path.

    A model that trains in bfloat16 is built in float32, and names bfloat16 as its `compute_dtype`. The probe in
    float32 finds the smallest difference in structure, and the one in bfloat16 runs the kernels that training will.
    With `lazily` the weights stay in the files, for the rank to take its part.
    """
    compute_dtype = compute_dtype or dtype
    with probing(model, device, compute_dtype if is_known_by_name(model.config) else dtype):
        wrapped, probed_in = wrap(), model.dtype
    if wrapped.packed and probed_in != compute_dtype:
        with probing(model, device, compute_dtype):
            wrapped = wrap() if find_obstacle(wrapped.body) else wrapped
    if vision := vars(model).pop(_VISION, None):
        wrapped.add_vision(vision)
    if not lazily:
        materialize_as_planned(model.parameters(), device, compute_dtype)
    return wrapped


def refuse_absent(path: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        raise Refused(
            f"{path}: the checkpoint has no weights of the right shape for {listed}; "
            "choose a whole checkpoint of this kind of model"
        )


def _is_lookup_table(embedding: nn.Module) -> bool:
    return isinstance(embedding, nn.Embedding) and len(list(embedding.parameters())) == 1


class Pretrained(nn.Module):
    """A transformers model that never uses dropout, and that can be written back."""

    one_pass = True
    """Whether a call runs the model equally often, whatever its rows."""

    def __init__(self, model: Any, body: Body) -> None:
        super().__init__()
        self.routers = Routers.of(model)
        self.model, self.body, self.packed = model, replace(body, routers=self.routers), body.packed
        self.context = context_length(model.config)
        self.splits_vocabulary = body.packed and _is_lookup_table(model.get_input_embeddings())
        """Whether tensor parallelism cuts the embedding and the head. The padded path needs the model's own logits."""
        self.mesh = Mesh(model.device)
        self.stage = Stage(self.mesh.pipeline)
        self.expert_parallel: ExpertParallel | None = None

    @property
    def vision(self) -> Vision | None:
        """None unless the model runs with vision."""
        return self.body.vision

    @property
    def holds_tower(self) -> bool:
        """Whether the vision tower is among the network's weights, as it is where it changes."""
        return self.vision is not None and not isinstance(self.vision.tower, FrozenTower)

    @property
    def set_aside(self) -> tuple[str, ...]:
        """How the names of a frozen tower's weights would begin. Earlier releases saved those too."""
        return tuple(f"model.{name}" for name in names_set_aside(self.model))

    def add_vision(self, vision: Vision) -> None:
        if not self.packed:
            raise NoVision(
                f"{self.model.name_or_path}: images need packed rows, and this model failed its probe for the reason "
                "logged above; choose another model"
            )
        self.body = replace(self.body, vision=vision)
        if not self.holds_tower:
            return
        if not names_set_aside(self.model):
            names = vision.tower.family.tower
            Source.of(self.model).expect_beside(tuple(f"{self.model.base_model_prefix}.{name}." for name in names))
        put_tower_back(self.model, vision.tower)
        for buffer in vision.tower.encoder.buffers():
            buffer.data = buffer.data.to(self.mesh.device)
        note_mapped(vision.tower.encoder.parameters())

    def checked_split(self, mesh: Mesh, stage: Stage) -> AbstractContextManager[None]:
        """Surrounds the cutting of the transformers model, and refuses one that changes its output."""
        return checked_split(self.model, self.packed, mesh, stage)

    def set_parallelism(self, mesh: Mesh, stage: Stage) -> None:
        """Follows the cutting of the transformers model. A stage before the last has no head to run."""
        self.mesh, self.stage, self.body = mesh, stage, replace(self.body, context=mesh.context)
        if self.routers:
            self.routers.keep_own_layers(self.model)
        if self.vision:
            self.vision.keep_own_depths(stage)
        if not stage.last:
            self.body = replace(self.body, sends_forward=True)
            replace_forward(self, self.states, Replacer.PIPELINE_STAGE)

    def states(self, rows: Sequence[TokenRow], *_head_options: Any) -> Tensor:
        """What the head reads. It is the whole `forward` of a pipeline's stage before the last."""
        return self.body.states(rows, self.reads(rows))

    def read_share(self, rows: Sequence[TokenRow]) -> ReadShare:
        """Which of the head's inputs `states` gives on this rank, and how its outputs are joined."""
        return self.body.read_share(rows, self.reads(rows))

    def reads(self, rows: Sequence[TokenRow]) -> Reads:
        """The positions of each row at which the head runs."""
        return [row.predictors for row in rows]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.model.eval()
        return self

    def export(
        self,
        folder: Path,
        weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        start: AdapterFolder | None = None,
        form: ExportFormat | None = None,
    ) -> None:
        """Writes a folder that transformers loads, from the whole model's `named_parameters`.

        `start` is the adapter that was merged into the model as it loaded. Without a `form`, the weights keep
        their dtype. The files are laid out as those that the model was loaded from, and have their untrained weights.
        """
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            raise RuntimeError("only rank 0 can export, or the ranks would write the same files")
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        adapted = hasattr(self.model, "peft_config")
        adapters = {}

        def stream() -> Iterator[tuple[str, Tensor]]:
            for key, weight in weights.items() if isinstance(weights, Mapping) else weights:
                name, config.dtype = key.removeprefix("model."), weight.dtype
                if adapted and (name in trained or ".lora_" in name):
                    adapters[name] = weight
                yield name, weight

        defaults = getattr(self.model, "generation_config", None)
        with quietly():
            self._write(folder, merged(self.model, stream()), form)
            if form:
                config.dtype = form.dtype
            if not any(".modules_to_save." in name for name in trained):  # only an attached adapter has those
                save_adapter(self.model, adapters, folder, start)
            source = Source.of(self.model)
            source.write_processor(folder)
            source.config(config).save_pretrained(folder)
            if defaults is not None and self.model.can_generate():
                # Not `save_pretrained`, which refuses some that transformers loads, such as top_k without do_sample.
                defaults.to_json_file(folder / "generation_config.json")

    def _write(self, folder: Path, weights: Pairs, form: ExportFormat | None) -> None:
        """Holds one layer and one file at a time."""
        model, source = self.model, Source.of(self.model)
        own = itertools.chain(form.cast(model, weights) if form else weights, source.buffers())
        form = form or ExportFormat(torch.float32, weight_files.FILE_BYTES)
        stored = itertools.chain(source.as_stored(model, own), form.cast(model, source.untrained()))
        weight_files.write_weights(folder, stored, form.file_bytes)
