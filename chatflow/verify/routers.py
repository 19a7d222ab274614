"""The routers of a reference network: the sampler's choice of experts, and transformers' own balancing loss."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.models.forced_choice import ForcedChoice
from chatflow.models.info import shape_of
from chatflow.models.mixture import MixtureLayer, balancing_weight, experts_per_token, mixture_layers
from chatflow.models.rows import TokenRow
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replaced_forwards


class PlainRouters:
    """The routers of a transformers model that runs rows padded on the right. A dense model has none."""

    def __init__(self, model: Any, device: torch.device) -> None:
        config = model.config.get_text_config()
        self._model, self._device, self._layers = model, device, mixture_layers(model)
        self._experts, self._top_k = shape_of(config).experts, experts_per_token(config) or 1
        self.loss_weight = balancing_weight(model)
        self.logits = torch.empty(0)
        """[counted tokens, layers, experts]: those of the latest pass, if the model has a balancing loss."""

    @contextmanager
    def passing(self, rows: Sequence[TokenRow]) -> Iterator[None]:
        seen: list[Tensor] = []

        def keep(layer: MixtureLayer, _module: Any, _inputs: Any, output: Any) -> None:
            seen.append((output[layer.logits_at] if isinstance(output, tuple) else output).flatten(0, -2))

        with ExitStack() as stack:
            if any(row.routing is not None for row in rows):
                choice, known = self._choice(rows)
                for at, layer in enumerate(self._layers):
                    forced = ForcedChoice(choice[:, at], known, self._experts)
                    forward = partial(_inside, forced, current_forward(layer.router))
                    stack.enter_context(replaced_forwards({layer.router: forward}, Replacer.ROUTING_REPLAY))
            for layer in self._layers if self.loss_weight else ():
                stack.enter_context(layer.scorer.register_forward_hook(partial(keep, layer)))
            yield
        if seen:
            self.logits = torch.stack(seen, 1)[self._counted(rows)].float()

    def loss_gradients(self, batches: Sequence[Sequence[TokenRow]], run: Callable[[Any], object]) -> list[Tensor]:
        """The gradient of the loss over all `batches` together, at the `logits` of each. `run` makes a pass."""
        leaves = []
        for rows in batches:
            with torch.no_grad():
                run(rows)
            leaves.append(self.logits.requires_grad_())
        replayed = [[each[self._counted(rows)] for each in self._choice(rows)] for rows in batches]
        choice, known = (torch.cat(each) for each in zip(*replayed, strict=True))
        loss_of = sys.modules[type(self._model).__module__].load_balancing_loss_func
        with ForcedChoice(choice.flatten(0, 1), known.repeat_interleave(len(self._layers), 0), self._experts):
            loss = loss_of((torch.cat(leaves).flatten(0, 1),), self._experts, self._top_k)
        return list(torch.autograd.grad(self.loss_weight * loss, leaves))

    def _counted(self, rows: Sequence[TokenRow]) -> Tensor:
        positions = np.arange(max(len(row.tokens) for row in rows))
        counted = np.concatenate([(row.uncounted <= positions) & (positions < len(row.tokens)) for row in rows])
        return torch.from_numpy(counted).to(self._device)

    def _choice(self, rows: Sequence[TokenRow]) -> tuple[Tensor, Tensor]:
        """[padded tokens, layers, k], and [padded tokens, 1]: where the sampler has made it."""
        shape = len(rows), max(len(row.tokens) for row in rows)
        choice, known = np.zeros((*shape, len(self._layers), self._top_k), np.int64), np.zeros((*shape, 1), np.bool_)
        for at, row in enumerate(rows):
            if row.routing is not None:
                choice[at, : len(row.routing)] = row.routing[:, [layer.number for layer in self._layers]]
                known[at, : len(row.routing)] = True
        return tuple(torch.from_numpy(each).flatten(0, 1).to(self._device) for each in (choice, known))  # type: ignore[return-value]


def _inside(forced: ForcedChoice, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    with forced:
        return forward(*args, **kwargs)
