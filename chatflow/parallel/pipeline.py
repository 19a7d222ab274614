"""One stage of a pipeline: a run of a decoder's layers, and the states that it receives and sends."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from chatflow.parallel.mesh import Axis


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

    def keep_own_layers(self, model: Any) -> None:
        """Puts stand-ins for other stages' modules into a transformers model, whose own code then runs."""
        decoder = model.base_model
        own = [i for i in range(len(decoder.layers)) if self.holder(i, len(decoder.layers)) == self._axis.index]
        for i in range(len(decoder.layers)):
            if i not in own:
                decoder.layers[i] = _MissingLayer()
        if not self.first:
            decoder.embed_tokens = _ReceiveStub(self, decoder.config.hidden_size, decoder.layers[own[0]].parameters())
        if not self.last:
            decoder.norm = _MissingLayer()
            for name, child in model.named_children():
                if child is not decoder:
                    setattr(model, name, _MissingLayer())

    def receive(self, buffer: Tensor) -> Tensor:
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


class _MissingLayer(nn.Module):
    def forward(self, states: Tensor, **_: Any) -> Tensor:
        return states


class _ReceiveStub(nn.Module):
    """In the embedding's place."""

    def __init__(self, stage: Stage, width: int, neighbours: Any) -> None:
        super().__init__()
        self._stage, self._width = stage, width
        self._empty = next(neighbours).new_empty  # follows that weight's device and dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self._stage.receive(self._empty(*ids.shape, self._width))
