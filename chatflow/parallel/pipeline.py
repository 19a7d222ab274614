"""One stage of a pipeline: a run of a decoder's layers, and the states that it receives and sends."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from chatflow.parallel.decoder import Decoder, beside_decoder
from chatflow.parallel.mesh import Axis
from chatflow.records.errors import Refused


class Stage:
    """This rank's stage of a pipeline, which sends states forward and gradients backward.

    Every stage has the rows and packs them itself, so it knows the shape of what it will receive."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self.count = axis.size
        self.index = axis.size - 1 - axis.index
        self.first, self.last = self.index == 0, axis.index == 0
        self.received: Tensor | None = None
        """The input of the latest forward pass, which collects the gradient to hand back."""

    def holder(self, layer: int, layers: int) -> int:
        """The index on the pipeline's axis of a layer's stage. The last, with the head, gets the fewest."""
        return next(i for i in range(self.count) if layers - 1 - layer < self._axis.share(layers, i).stop)

    def keep_own_modules(self, model: Any, decoder: Decoder) -> dict[nn.Parameter, int]:
        """Puts stubs for other stages' modules into a transformers model, whose own code then runs.

        It gives the `holder` of each weight of the embedding and the layers. The last stage has the others.
        """
        if len(decoder.stacks) > 1:
            raise Refused("it has several lists of layers")
        layers, final = decoder.module.get_submodule(decoder.stacks[0]), _final_modules(decoder)
        holders = dict.fromkeys(decoder.embedding.parameters(), self.count - 1)
        for i, layer in enumerate(layers):
            for parameter in layer.parameters():
                if holders.setdefault(parameter, holder := self.holder(i, len(layers))) != holder:
                    raise Refused("layers of different stages share weights")
        own = [i for i in range(len(layers)) if self.holder(i, len(layers)) == self._axis.index]
        for i, layer in enumerate(layers):
            if i not in own:
                layers[i] = _MissingLayer(layer, self.receive if i == own[0] - 1 else None)
        if not self.first:
            blank = _MissingEmbedding(decoder.embedding.weight.shape[1], next(layers[own[0]].parameters()))
            setattr(decoder.module, decoder.embedding_name, blank)
        if not self.last:
            for owner, names in ((decoder.module, final), (model, beside_decoder(model, decoder))):
                for name in names:
                    owner.set_submodule(name, _MissingLayer(owner.get_submodule(name)))
        return holders

    def receive(self, like: Tensor) -> Tensor:
        buffer = like.new_empty(like.shape)
        dist.recv(buffer, self._axis.ranks[self._axis.index + 1], self._axis.group)
        self.received = buffer.requires_grad_() if torch.is_grad_enabled() else None
        return buffer

    def send_forward(self, states: Tensor) -> None:
        dist.send(states.detach().contiguous(), self._axis.ranks[self._axis.index - 1], self._axis.group)

    def receive_gradient(self, states: Tensor) -> Tensor:
        gradient = states.new_empty(states.shape)
        dist.recv(gradient, self._axis.ranks[self._axis.index - 1], self._axis.group)
        return gradient

    def send_backward(self, received: Tensor) -> None:
        gradient = torch.zeros_like(received) if received.grad is None else received.grad.contiguous()
        dist.send(gradient, self._axis.ranks[self._axis.index + 1], self._axis.group)


def _final_modules(decoder: Decoder) -> list[str]:
    """The names of what follows the layers, which only the last stage runs. Without a plan, that is the norm."""
    children = dict(decoder.module.named_children())
    order = list(getattr(decoder.config, "base_model_pp_plan", None) or ())
    later = order[order.index(decoder.stacks[0]) + 1 :] if decoder.stacks[0] in order else []
    final = [name for name in later if name in children] or [name for name in children if "norm" in name][-1:]
    for name, _ in decoder.module.named_parameters():
        if name.partition(".")[0] not in (decoder.embedding_name, decoder.stacks[0], *final):
            raise Refused(f"its weight {name} belongs to no stage")
    return final


class _MissingLayer(nn.Module):
    """A stub for another stage's module. The one just before this stage's layers receives their input."""

    def __init__(self, module: nn.Module, receive: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        # The model's code may ask a layer for its kind.
        vars(self).update({name: value for name, value in vars(module).items() if isinstance(value, str | int)})
        self._receive = receive

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._receive(hidden_states) if self._receive else hidden_states


class _MissingEmbedding(nn.Module):
    """A stub that gives states of the right shape, from which the model's code prepares masks and positions."""

    def __init__(self, width: int, neighbour: nn.Parameter) -> None:
        super().__init__()
        self._width = width
        self._zeros = neighbour.new_zeros  # follows that weight's device and dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self._zeros(*ids.shape, self._width)
