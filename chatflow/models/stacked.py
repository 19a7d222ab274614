"""Keeps transformers from stacking all experts in memory as it loads a checkpoint that stores them one by one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.models.file_maps import note_mapped, replace_data
from chatflow.parallel.deferred import deferred_stack, values_of
from chatflow.parallel.experts import is_experts
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replaced_forwards


@contextmanager
def deferring_stacks() -> Iterator[None]:
    """Inside, `from_pretrained` gives a `deferred_stack` for each weight that it would stack from experts."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    convert = WeightConverter.convert

    def convert_later(converter: Any, name: str, model: Any = None, **options: Any) -> Any:
        first, *others = converter.operations
        stacks = type(first) is MergeModulelist and first.dim == 0 and len(converter.target_patterns) == 1
        keeps_experts_apart = all(type(each) is Concatenate and each.dim > 0 for each in others)
        if not (stacks and keeps_experts_apart and is_experts(model.get_submodule(name.rpartition(".")[0]))):
            return convert(converter, name, model, **options)
        sources = converter.materialize_tensors()
        counts = {len(tensors) for tensors in sources.values()}
        if len(counts) > 1 or any(len({tensor.shape for tensor in tensors}) > 1 for tensors in sources.values()):
            converter.collected_tensors.update(sources)
            return convert(converter, name, model, **options)  # which reports the fault
        note_mapped(tensor for tensors in sources.values() for tensor in tensors)

        def read(expert: int) -> Tensor:
            converter.collected_tensors.update({pattern: [each[expert]] for pattern, each in sources.items()})
            stack: Tensor = convert(converter, name)[name]
            for tensors in sources.values():
                replace_data(tensors[expert], tensors[expert].data)  # which drops the pages that were read
            return stack[0]

        return {name: deferred_stack(counts.pop(), read)}

    # transformers has no public way to load a part of a stack, other than into a DTensor.
    WeightConverter.convert = convert_later
    try:
        yield
    finally:
        WeightConverter.convert = convert


@contextmanager
def first_expert_only(model: nn.Module) -> Iterator[None]:
    """Inside, each layer's first expert stands for all, so that a probe reads no others. Routers run as they are."""
    layers: list[Any] = [module for module in model.modules() if is_experts(module)]
    with ExitStack() as stack:
        for experts in layers:
            own = dict(experts.named_parameters(recurse=False))
            if {len(parameter) for parameter in own.values()} != {experts.num_experts}:
                continue
            for name, value in (own | {"num_experts": experts.num_experts}).items():
                stack.callback(setattr, experts, name, value)
            for name, parameter in own.items():
                setattr(experts, name, nn.Parameter(values_of(parameter, slice(1))))
            experts.num_experts = 1
            forward = partial(_run_first, current_forward(experts))
            stack.enter_context(replaced_forwards({experts: forward}, Replacer.PROBE))
        yield


def _run_first(forward: Forward, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    return forward(hidden_states, torch.zeros_like(top_k_index), top_k_weights)
