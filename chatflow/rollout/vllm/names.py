"""Gives a sync's weights the names that vLLM expects. vLLM's process imports this, so it needs no other package."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class StoredTensor(NamedTuple):
    """A tensor of the model's files, as a view of one of transformers' weights."""

    name: str
    expert: int | None = None
    """Its index in a weight that stacks all experts."""
    part: int = 0
    parts: int = 1
    """Which of how many equal parts of that expert's rows it is, as where gate and up projections are fused."""


@dataclass(frozen=True)
class SyncNames:
    """How transformers' weights differ from the files, whose names and layout vLLM's loaders are written for."""

    stored: dict[str, list[StoredTensor]] = field(default_factory=dict)
    """A weight that is not listed is stored as it is. One with no tensors is not wanted."""
    constants: dict[str, Any] = field(default_factory=dict)
    """The values of what transformers holds as buffers, which no sync sends, and vLLM may hold as weights."""

    def apply(self, weights: Iterable[tuple[str, Any]], device: Any) -> Iterator[tuple[str, Any]]:
        """It takes only views, so a tensor rank still needs only the parts that vLLM's loaders read."""
        import torch

        for name, values in self.constants.items():
            yield name, torch.tensor(values, device=device)
        for name, weight in weights:
            for each in self.stored.get(name, [StoredTensor(name)]):
                yield each.name, weight if each.expert is None else weight[each.expert].chunk(each.parts)[each.part]
