"""Reads and writes Hugging Face model folders."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig
from transformers.utils import logging as transformers_logging

from chatflow.distributed.mesh import Mesh
from chatflow.models.body import Body, Reads, layers
from chatflow.models.facts import context_length, why_uncuttable
from chatflow.models.rows import TokenRow
from chatflow.models.stage import Stage
from chatflow.models.weight_files import stored_dtype, write_weights
from chatflow.records.errors import Refused


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' progress bars, load reports and advice."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)


def read_config(path: str) -> Any:
    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refused(f"{path}: cannot read the model's config: {error}") from error


def stays_in_files(config: Any, lazily: bool) -> bool:
    """Whether `read_model` leaves the weights unread, so that nothing may run the model yet."""
    return lazily and not why_uncuttable(config)


def read_model(
    model_class: Any,
    path: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    checkpointing: bool,
    lazily: bool = False,
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint lacks or has in another shape.

    With `lazily` the weights stay on the host, for the rank to take its part. Those of a model that
    `stays_in_files` are maps of the files, in the files' dtype, and take no memory.
    """
    try:
        if stays_in_files(config, lazily):
            dtype = stored_dtype(path) or dtype
        model, report = model_class.from_pretrained(
            path, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, ValueError) as error:
        raise Refused(f"{path}: cannot load the model: {str(error).splitlines()[0]}") from error
    if checkpointing and not layers(model):
        raise Refused(f"{path}: this architecture has no activation checkpointing; turn that setting off")
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for buffer in model.buffers() if stays_in_files(config, lazily) else ():
        buffer.data = buffer.data.to(device)
    return (model if lazily else model.to(device)).eval(), sorted(absent)


def refuse_absent(path: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        raise Refused(
            f"{path}: the checkpoint has no weights of the right shape for {listed}; "
            "choose a whole checkpoint of this kind of model"
        )


class Pretrained(nn.Module):
    """A transformers model that never uses dropout, and that can be written back."""

    one_pass = True
    """Whether a call runs the model equally often, whatever its rows."""

    def __init__(self, model: Any, body: Body) -> None:
        super().__init__()
        self.model, self.body, self.tuned = model, body, body.tuned
        self.context = context_length(model.config)
        self.mesh = Mesh(model.device)
        self.stage = Stage(self.mesh.pipeline)

    def take_part(self, mesh: Mesh, stage: Stage) -> None:
        """Follows the cutting of the transformers model. A stage before the last has no head to run."""
        self.mesh, self.stage = mesh, stage
        if not stage.last:
            self.body = replace(self.body, hands_on=True)
            vars(self)["forward"] = self.states

    def states(self, rows: Sequence[TokenRow]) -> Tensor:
        """What the head reads."""
        return self.body.states(rows, self._reads(rows))

    def _reads(self, rows: Sequence[TokenRow]) -> Reads:
        return [row.predictors for row in rows]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.model.eval()
        return self

    def export(self, folder: Path, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Writes a folder that transformers loads, from the whole model's `named_parameters`."""
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            raise RuntimeError("only rank 0 can export, because transformers writes nothing on other ranks")
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        adapted = hasattr(self.model, "peft_config")
        adapters = {}

        def stream() -> Iterator[tuple[str, Tensor]]:
            for key, weight in weights.items() if isinstance(weights, Mapping) else weights:
                name, config.dtype = key.removeprefix("model."), weight.dtype
                if adapted and name in trained:
                    adapters[name] = weight
                yield name, weight

        from chatflow.models.lora import merged, save_adapter  # it imports this module

        # transformers loads sampling defaults that it refuses to save, such as top_k without do_sample.
        defaults = getattr(self.model, "generation_config", None)
        with quietly():
            if why_uncuttable(config):
                self._save(folder, dict(merged(self.model, self._state(dict(stream())))), defaults)
            else:
                write_weights(folder, merged(self.model, stream()))
            save_adapter(self.model, adapters, folder)
            config.save_pretrained(folder)
            if defaults is not None and self.model.can_generate():
                defaults.to_json_file(folder / "generation_config.json")

    def _state(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Going by identity gives a tied weight under each of its names, and keeps the buffers."""
        given = {id(parameter): weights[name] for name, parameter in self.model.named_parameters()}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            yield name, given[id(tensor)] if id(tensor) in given else tensor.detach().cpu()

    def _save(self, folder: Path, state: dict[str, Tensor], defaults: Any) -> None:
        """By transformers, which knows how each architecture's files differ from its modules."""
        try:
            if defaults is not None:
                self.model.generation_config = GenerationConfig()
            self.model.save_pretrained(folder, state_dict=state)
        finally:
            if defaults is not None:
                self.model.generation_config = defaults
