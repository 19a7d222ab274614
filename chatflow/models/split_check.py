"""Compares a model that has just been split over ranks with the same model before, on a few of its layers.

The weights are still in their files, and a layer has memory only while it runs. So no rank holds the whole model.
"""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from chatflow.models.body import Body
from chatflow.models.info import is_known_by_name
from chatflow.models.lazy import streamed
from chatflow.models.probe import agree, is_device_failure, probe_rows
from chatflow.models.splitting import obstacles_of
from chatflow.parallel.decoder import Decoder, beside_decoder, find_decoder
from chatflow.parallel.forwards import Replacer, replaced_forwards
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.pipeline import Stage
from chatflow.records.errors import Refused


@contextmanager
def checked_split(model: Any, packed: bool, mesh: Mesh, stage: Stage) -> Iterator[None]:
    """Surrounds the splitting of a transformers model, and refuses a split that changes its output. A collective."""
    try:
        decoder = _splittable_decoder(model, mesh)
        body = Body(decoder.module if model.base_model is model else model.base_model, packed)
        trial = _Trial(model, decoder, body, stage, mesh.device)
        expected = _from_first_rank(trial, mesh)
        yield
        states = trial.states(whole=False)
        if not stage.last:
            stage.send_forward(states)
        differs = expected is not None and not agree(states, expected, trial.dtype)
        if mesh.model_cpu.broadcast(torch.tensor(int(differs), device="cpu")):
            raise Refused("its first layers then give other outputs than they do on one rank")
    except Refused as reason:
        degrees = {name: size for name, size in (("tp", mesh.tp_size), ("pp", mesh.pp_size)) if size > 1}
        raise Refused(
            f"{model.name_or_path} cannot be split with {' and '.join(f'{k}: {n}' for k, n in degrees.items())}, "
            f"because {reason}; set {' and '.join(f'parallel.{name}' for name in degrees)} to 1, and shard a trained "
            "model with zero: 3"
        ) from reason.__cause__


def _from_first_rank(trial: "_Trial", mesh: Mesh) -> Tensor | None:
    """The whole model's states, which only the first rank computes. If it refuses the model, all ranks do."""
    expected, reasons = None, [""]
    if mesh.model.index == 0:
        try:
            expected = trial.states(whole=True)
            if mesh.pp_size > 1 and not trial.ran_layers_in_order:
                raise Refused("it does not run each of its layers once, in their order")
        except Refused as reason:
            reasons = [str(reason)]
    dist.broadcast_object_list(reasons, mesh.model_cpu.ranks[0], mesh.model_cpu.group, torch.device("cpu"))
    if reasons[0]:
        raise Refused(reasons[0])
    return expected


def _splittable_decoder(model: Any, mesh: Mesh) -> Decoder:
    obstacles = obstacles_of(model.config)
    if reason := (mesh.tp_size > 1 and obstacles.tp) or (mesh.pp_size > 1 and obstacles.pp):
        raise Refused(reason)
    if (decoder := find_decoder(model)) is None:
        raise Refused("it has no list of layers beside its embedding")
    return decoder


class _Trial:
    """A pass through the first layer of each kind, in the whole model and again in a pipeline's last stage."""

    def __init__(self, model: Any, decoder: Decoder, body: Body, stage: Stage, device: torch.device) -> None:
        self._model, self._decoder, self._body, self._stage, self._device = model, decoder, body, stage, device
        layers = decoder.layers
        types = getattr(decoder.config, "layer_types", None) or ()
        firsts: dict[Hashable, int] = {}
        for i, layer in enumerate(layers):
            firsts.setdefault((_kind(layer), *types[i : i + 1], stage.holder(i, len(layers)) == 0), i)
        self._skipped = [layer for i, layer in enumerate(layers) if i not in firsts.values()]
        # A family that is known by name is spared a float32 copy of its embedding.
        as_stored = is_known_by_name(model.config) and decoder.embedding.weight.dtype == torch.bfloat16
        self.dtype = torch.bfloat16 if as_stored else torch.float32
        self._latest_output: Any = None
        self._ran: list[nn.Module] = []

    @property
    def ran_layers_in_order(self) -> bool:
        return self._ran == self._decoder.layers

    def states(self, whole: bool) -> Tensor:
        model, layers, rows = self._model, self._decoder.layers, probe_rows(self._model)
        body = replace(self._body, sends_forward=not whole and not self._stage.last)
        unused = [*self._skipped, *map(model.get_submodule, beside_decoder(model, self._decoder))]
        with ExitStack() as stack:
            stack.enter_context(streamed(model, layers, self._device, self.dtype, unused))
            stack.enter_context(replaced_forwards(dict.fromkeys(self._skipped, self._skip), Replacer.PROBE))
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(self._note_call))
            try:
                return body.states(rows, [np.arange(len(row.tokens)) for row in rows])
            except Exception as error:  # the model's own code, which may fail in any way on a part of its weights
                if is_device_failure(error):
                    raise
                what = "its first layers cannot run without the others" if whole else "its own code then fails"
                raise Refused(f"{what} ({type(error).__name__}: {str(error).partition(chr(10))[0]})") from error

    def _note_call(self, layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._ran.append(layer)
        self._latest_output = output

    def _skip(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        """Some families' layers give a tuple."""
        return (hidden_states, *self._latest_output[1:]) if isinstance(self._latest_output, tuple) else hidden_states


def _kind(layer: nn.Module) -> Hashable:
    """Layers are of one kind if they have the same classes, switches and shapes."""
    switches = [
        (type(part), *(value for value in vars(part).values() if isinstance(value, bool))) for part in layer.modules()
    ]
    return *switches, *(parameter.shape for parameter in layer.parameters())
