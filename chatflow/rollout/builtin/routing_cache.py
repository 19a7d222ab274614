"""Records the built-in engine's choice of experts, for `routing_replay`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from chatflow.models.routers import Routers, observing_choice
from chatflow.rollout.builtin.layout import PassInputs, PassLayout, Span, upload
from chatflow.rollout.builtin.scheduler import Scheduled
from chatflow.rollout.engine import Rollout
from chatflow.rollout.routing import choice_dtype


class RoutingCache:
    """Each cached token's choice, in the blocks of its keys. A row that shares blocks so gets their choice too."""

    def __init__(self, routers: Routers, block_size: int, device: torch.device) -> None:
        self._routers, self._block_size = routers, block_size
        shape = 0, block_size, routers.depth, routers.top_k
        self._blocks = torch.zeros(shape, dtype=choice_dtype(routers.experts), device=device)

    def grow(self, blocks: int) -> None:
        more = self._blocks.new_zeros(blocks - len(self._blocks), *self._blocks.shape[1:])
        self._blocks = torch.cat([self._blocks, more])

    def storing(self, inputs: PassInputs) -> AbstractContextManager[None]:
        """Surrounds a pass. It only writes on the device, so a CUDA graph can hold it."""

        def store(layer: int, choice: Tensor) -> None:
            self._blocks[inputs.write_blocks, inputs.write_offsets, layer] = choice.to(self._blocks.dtype)

        return _observing(self._routers, store)

    def hand_out(self, step: Scheduled) -> None:
        """Gives each row of a step that has run all the positions that it lacks."""
        ends = {row: Span([], len(row.prompt), len(row.prompt), prompt.blocks) for row, prompt in step.fresh.items()}
        latest = step.decode | step.extend | ends
        layout = PassLayout(list(latest.values()), self._block_size)
        lacking = [np.arange(row.routing.length, end) for row, end in zip(latest, layout.lengths, strict=True)]
        counts = [len(positions) for positions in lacking]
        places = layout.places(np.repeat(np.arange(len(counts)), counts), np.concatenate(lacking))
        blocks, offsets = upload(places, self._blocks.device)
        found = self._blocks[blocks, offsets].cpu().numpy()
        for row, choice in zip(latest, np.split(found, np.cumsum(counts)[:-1]), strict=True):
            row.routing.add(choice)


@contextmanager
def recording_batch(routers: Routers, places: Mapping[Rollout, int], shape: torch.Size) -> Iterator[None]:
    """Surrounds a pass over the last positions of sequences of this `shape`, where the rows have their `places`."""
    seen: dict[int, Tensor] = {}
    with _observing(routers, seen.__setitem__):
        yield
    tokens = len(next(iter(seen.values())))
    choice = torch.zeros(tokens, routers.depth, routers.top_k, dtype=choice_dtype(routers.experts), device="cpu")
    for layer, own in seen.items():
        choice[:, layer] = own
    by_sequence = choice.unflatten(0, (shape[0], -1)).numpy()
    start = shape[1] - by_sequence.shape[1]
    for row, place in places.items():
        row.routing.add(by_sequence[place, row.routing.length - start :])


@contextmanager
def _observing(routers: Routers, observe: Callable[[int, Tensor], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in routers.layers:
            stack.enter_context(observing_choice(layer.experts, partial(observe, layer.number)))
        yield
