"""What the runtime may ask of a role beyond `Role`. It asks by `isinstance`, and never by the role's name."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from chatflow.data.batch import Batch

NamedWeights = Iterable[tuple[str, Tensor]]
"""Whole tensors, one at a time, by transformers' names. Each is valid only until the next is read."""


@runtime_checkable
class WeightSync(Protocol):
    """A role that can send its weights to another worker group, and receive them. All ranks make each call."""

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights on the device, in the compute dtype, with any adapters merged."""

    def load_weights(self, weights: NamedWeights, mix: float = 1.0) -> None:
        """Takes all of a stream like `named_weights`, and keeps `(1 - mix) * own + mix * new`."""

    def sync_state(self) -> dict[str, Any]:
        """The small values that a copy of the model needs beside the weights, such as their version."""

    def load_sync_state(self, state: Mapping[str, Any]) -> None:
        """Takes over a sender's `sync_state`."""


@runtime_checkable
class Offloadable(Protocol):
    """A role that can leave its devices' memory to a colocated model."""

    def offload(self) -> None:
        """Moves weights and optimizer state to host memory, and frees any cache."""

    def onload(self) -> None:
        """Brings them back."""


@runtime_checkable
class Interruptible(Protocol):
    """A role whose `generate` also runs as partial rollouts, between which any other method may run."""

    def begin_rollouts(self, key: Hashable, /, *args: Any, **kwargs: Any) -> None:
        """Queues, under `key`, the rows that `generate` would sample for these arguments."""

    def advance_rollouts(self, seconds: float) -> None:
        """Samples the queued rows for about so long, or until none is left. All ranks make this call."""

    def unfinished_rollouts(self) -> dict[Any, int]:
        """For each key that was begun and not collected, how many of its rows have not finished."""

    def collect_rollouts(self, key: Hashable) -> Batch:
        """The result of `generate`, for a key whose rows have all finished."""

    def abandon_rollouts(self) -> None:
        """Drops all queued rows."""


def is_interruptible(role: type, method: str) -> bool:
    """Whether partial rollouts give what this method would. They do not once a subclass has overridden `generate`."""
    if not issubclass(role, Interruptible):
        return False
    implementer = next(each for each in role.__mro__ if Interruptible.begin_rollouts.__name__ in vars(each))
    return getattr(role, method) is getattr(implementer, "generate", None)


@runtime_checkable
class AdapterHost(Protocol):
    """A role with LoRA adapters, which can stand in for a frozen reference by switching them off."""

    def base_logprobs(self, seqs: Batch) -> list[Tensor]:
        """`logprobs` of the model that the adapters were added to."""
