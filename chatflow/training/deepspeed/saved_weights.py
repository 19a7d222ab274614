"""Lets ZeRO-3 free a layer's experts after their forward pass, although autograd saves views of their weights."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from chatflow.parallel.experts import is_experts
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replace_forward
from chatflow.parallel.parts import Region


class _View(NamedTuple):
    """A place in a weight, which ZeRO-3 gathers again before the backward pass reads it."""

    weight: nn.Parameter
    region: Region


def save_no_experts(module: nn.Module) -> None:
    """Has autograd save where an expert's weight lies, in place of a view that would keep it gathered.

    It is not for activation checkpointing, whose own saved-tensor hooks these would replace.
    """
    for experts in filter(is_experts, module.modules()):
        forward = partial(_saving_places, list(experts.parameters()), current_forward(experts))
        replace_forward(experts, forward, Replacer.SHARDED_LINEAR)


def _saving_places(weights: list[nn.Parameter], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(partial(_pack, weights), _unpack):
        return forward(*args, **kwargs)


def _pack(weights: list[nn.Parameter], saved: Tensor) -> Tensor | _View:
    for weight in weights:
        if 0 <= (start := saved.data_ptr() - weight.data_ptr()) < weight.nbytes:
            return _View(weight, Region(tuple(saved.shape), saved.stride(), start // weight.itemsize))
    return saved.detach()


def _unpack(packed: Tensor | _View) -> Tensor:
    return packed.region.within(packed.weight.data) if isinstance(packed, _View) else packed
