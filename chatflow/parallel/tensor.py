"""Megatron's tensor parallelism, as hooks on a transformers model whose weights have been cut.

Weights stay plain tensors, so that ZeRO can shard them again and the packed path runs as it is.

A block's output is the sum of the ranks' outputs. So whatever all ranks have in common inside a block, be it the input
or a whole weight, gets only a part of its gradient on each rank, and those parts are summed.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.kernels import cpu_matmul
from chatflow.parallel.cuts import Cut
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replace_forward
from chatflow.parallel.mesh import Axis
from chatflow.parallel.tensor_plan import Block
from chatflow.records.errors import Refused


def add_collectives(block: Block, axis: Axis) -> None:
    """Makes a block whose weights are cut compute what the whole one does, whatever `forward` it is given later."""
    for owner, name, value in block.sizes:
        setattr(owner, name, value)
    block.module.register_forward_pre_hook(partial(_enter, axis, block.is_experts), with_kwargs=True)
    block.module.register_forward_hook(partial(_leave, axis))
    for parameter in (parameter for parameter in block.module.parameters() if parameter.requires_grad):
        if (cut := block.cuts.get(parameter)) is None:
            parameter.register_hook(partial(_summed, axis=axis))
        elif cut.copies > 1:
            parameter.register_hook(partial(_summed_over_copies, cut=cut))
    for owner, name in block.added_once:
        if type(owner) is nn.Linear:
            forward = partial(_linear_with_bias_once, owner, axis)
        else:
            forward = partial(_with_bias_once, owner, name, current_forward(owner), axis)
        replace_forward(owner, forward, Replacer.TENSOR_PARALLEL)
    for module, cut in block.whole_norms.items():
        module.register_forward_pre_hook(lambda _, inputs, cut=cut: _gathered(inputs[0], cut))
        module.register_forward_hook(lambda _, __, output, cut=cut: _sliced(output, cut))
    for module, cut in block.gathered_outputs.items():
        module.register_forward_hook(lambda _, __, output, cut=cut: _gathered(output, cut))
    for module, cut in block.sliced_inputs.items():
        module.register_forward_pre_hook(lambda _, inputs, cut=cut: _sliced(inputs[0], cut))


def split_lookups(embedding: nn.Embedding, axis: Axis) -> None:
    """Has each rank look up the tokens in its share of the vocabulary. A subclass's own code, such as a scale, runs."""
    share, padding = axis.share(embedding.num_embeddings), embedding.padding_idx
    own_padding = padding is not None and share.start <= padding < share.stop
    embedding.padding_idx = padding - share.start if padding is not None and own_padding else None
    replace_forward(embedding, partial(_embed, current_forward(embedding), share, axis), Replacer.TENSOR_PARALLEL)


def copy_to_ranks(states: Tensor, axis: Axis) -> Tensor:
    """Marks states that each rank uses with its own weights, so that their gradients are summed."""
    if axis.size == 1 or not states.requires_grad:
        return states
    states = states.view_as(states)
    states.register_hook(partial(_summed, axis=axis))
    return states


def _reduce_from_ranks(part: Tensor, axis: Axis) -> Tensor:
    """The sum over ranks. Its gradient is each part's gradient, so autograd need not know of it."""
    part = part.clone(memory_format=torch.contiguous_format) if part.requires_grad else part.contiguous()
    axis.all_reduce(part.detach())
    return part


def _summed(gradient: Tensor, axis: Axis) -> Tensor:
    return axis.all_reduce(gradient.clone(memory_format=torch.contiguous_format))


def _summed_over_copies(gradient: Tensor, cut: Cut) -> Tensor:
    """For a repeated key-value head, of which each copy has served other query heads."""
    return cut.take(cut.axis.all_reduce(cut.place(gradient, cut.zeros(gradient, cut.length)))).clone()


def _enter(
    axis: Axis, is_experts: bool, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Has the gradients of a block's inputs summed over the ranks. Experts also take the router's weights."""
    if not torch.is_grad_enabled():
        return None
    given = [part for each in (*arguments, *keywords.values()) for part in (each if type(each) is tuple else (each,))]
    if not is_experts and any(isinstance(each, Tensor) and each.requires_grad for each in given[1:]):
        # There is no telling whether such an input is the same on all ranks, or holds the rank's own heads.
        raise Refused(
            f"{type(module).__name__} takes trained inputs besides its hidden states, so it cannot be trained with "
            "tensor parallelism; set parallel.tp to 1"
        )

    def copied(value: Any) -> Any:
        return copy_to_ranks(value, axis) if isinstance(value, Tensor) else value

    return tuple(map(copied, arguments)), {name: copied(value) for name, value in keywords.items()}


def _leave(axis: Axis, _module: nn.Module, _arguments: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _reduce_from_ranks(output[0], axis), *output[1:]
    return _reduce_from_ranks(output, axis)


def _embed(look_up: Forward, share: slice, axis: Axis, ids: Tensor) -> Tensor:
    nearest = ids.clamp(share.start, share.stop - 1)
    return _reduce_from_ranks(look_up(nearest - share.start).masked_fill((nearest != ids)[..., None], 0), axis)


def _linear_with_bias_once(linear: nn.Linear, axis: Axis, inputs: Tensor) -> Tensor:
    return cpu_matmul.linear(inputs, linear.weight, linear.bias * (axis.index == 0))


def _with_bias_once(owner: nn.Module, name: str, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
    vars(owner)[name] = getattr(owner, name) * (axis.index == 0)  # an attribute hides the parameter of its name
    try:
        return forward(*args, **kwargs)
    finally:
        del vars(owner)[name]


def _sliced(states: Tensor, cut: Cut) -> Tensor:
    return replace(cut, dimension=states.ndim - 1).take(states).contiguous()


def _gathered(states: Tensor, cut: Cut) -> Tensor:
    whole: Tensor = _Gather.apply(states, replace(cut, dimension=states.ndim - 1))  # type: ignore[no-untyped-call]
    return whole


class _Gather(torch.autograd.Function):
    """An all-gather inside a block. Of several copies of a shard, the first stands for all."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        return cut.join(shard).contiguous()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.cut.take(_summed(upstream, ctx.cut.axis)) * ctx.cut.is_first_copy, None
