"""The base class of the networks that roles run, which wraps a transformers model and exports it."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from chatflow.models import weight_files
from chatflow.models.adapter_export import save_adapter
from chatflow.models.body import Body
from chatflow.models.export_format import ExportFormat, Pairs
from chatflow.models.file_maps import note_mapped
from chatflow.models.info import context_length
from chatflow.models.lora import merged
from chatflow.models.quiet import quietly
from chatflow.models.routers import Routers
from chatflow.models.rows import Reads, TokenRow
from chatflow.models.source import Source
from chatflow.models.split_check import checked_split
from chatflow.models.vision.families import NoVision
from chatflow.models.vision.loading import names_set_aside, put_tower_back
from chatflow.models.vision.tower import FrozenTower
from chatflow.models.vision.vision import Vision
from chatflow.parallel.context import ReadShare
from chatflow.parallel.experts import ExpertParallel
from chatflow.parallel.forwards import Replacer, replace_forward
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.pipeline import Stage
from chatflow.storage.adapter_folder import AdapterFolder


def _is_lookup_table(embedding: nn.Module) -> bool:
    return isinstance(embedding, nn.Embedding) and len(list(embedding.parameters())) == 1


class Pretrained(nn.Module):
    """A network: a transformers model with the path that its rows take. It never uses dropout, and can be exported."""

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
        """Call it once the model is cut to this rank's part. A stage before the last has no head to run."""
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
