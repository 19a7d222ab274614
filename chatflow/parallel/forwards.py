"""The one place that replaces the `forward` of a module instance.

chatflow runs transformers' models unmodified, and changes what single modules compute from outside. Replacing `forward`
keeps a module's class, the names of its weights and its hooks, so checkpoints and ZeRO-3's gathers work as before.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

from torch import nn

Forward = Callable[..., Any]
Forwards = Mapping[nn.Module, Forward]


class Replacer(Enum):
    """What has replaced a module's `forward`."""

    # These last as long as the module.
    TENSOR_PARALLEL = auto()  # adds the collectives around sharded weights
    EXPERT_PARALLEL = auto()  # exchanges tokens with the ranks that hold other experts
    PIPELINE_STAGE = auto()  # a stage before the last runs no head
    SHARDED_LINEAR = auto()  # does not keep a gathered weight for the backward pass
    # These last for one call.
    ACTIVATION_CHECKPOINTING = auto()
    FUSED_KERNEL = auto()
    PACKED_RECURRENCE = auto()  # keeps the rows of a pass apart in a Gated DeltaNet layer
    FLOAT32_OUTPUT = auto()
    BLOCKWISE_HEAD = auto()  # gives log-probs without holding all logits
    FIRST_TOKEN_ONLY = auto()
    ADAPTERS_OFF = auto()
    SMALL_BATCH_GEMM = auto()
    ROUTING_REPLAY = auto()
    PROBE = auto()
    OTHER_CODE = auto()
    """Another library, or the user, assigned it without this module."""


class _Replacement(partial[Any]):
    """A `forward` that knows who installed it. As a `partial`, it adds no Python frame to a call."""

    by: Replacer


def replace_forward(module: nn.Module, forward: Forward, by: Replacer) -> None:
    """From now on, calling `module` runs its hooks around `forward`, which is not given the module itself."""
    replacement = _Replacement(forward)
    replacement.by = by
    vars(module)["forward"] = replacement


@contextmanager
def replaced_forwards(forwards: Forwards, by: Replacer) -> Iterator[None]:
    """Replaces each module's `forward` inside the block, and then restores what it had, even another replacement."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        replace_forward(module, forward, by)
    try:
        yield
    finally:
        for module, restored in earlier.items():
            if restored is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = restored


def replaced_by(module: nn.Module) -> Replacer | None:
    """What last replaced the module's `forward`, or None if it runs that of its class."""
    forward = vars(module).get("forward")
    if forward is None:
        return None
    return forward.by if isinstance(forward, _Replacement) else Replacer.OTHER_CODE


def current_forward(module: nn.Module) -> Forward:
    """What the module runs now, without its hooks. A replacement that wraps this can call it without recursing."""
    return module.forward
