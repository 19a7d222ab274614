"""Megatron's tensor parallelism for a Llama-like decoder: heads, MLP columns and the vocabulary are cut.

Weights stay plain tensors, so that ZeRO can shard them again and the packed path runs as it is.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from chatflow.kernels import cpu_matmul
from chatflow.parallel.forwards import Replacer, replace_forward
from chatflow.parallel.mesh import Axis

_BY_OUTPUT = frozenset({"embed_tokens", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"})
_BY_INPUT = frozenset({"o_proj", "down_proj"})


def shard_dimension(name: str) -> int | None:
    """Along which dimension a weight is divided, or None if every rank has all of it."""
    *_, layer, kind = name.split(".")
    if layer in _BY_OUTPUT:
        return 0
    return 1 if layer in _BY_INPUT and kind == "weight" else None


def add_collectives(decoder: Any, axis: Axis) -> None:
    """Adds the collectives that make a decoder whose weights are cut compute what the whole one does."""
    embedding = decoder.embed_tokens
    if isinstance(embedding, nn.Embedding):  # only a pipeline's first stage has it
        replace_forward(embedding, partial(_embed, embedding, axis), Replacer.TENSOR_PARALLEL)
    for name, block in decoder.named_modules():
        if not name.endswith((".self_attn", ".mlp")):
            continue
        replace_forward(block, partial(_run_block, block, axis), Replacer.TENSOR_PARALLEL)
        for part, parameter in block.named_parameters():
            if shard_dimension(part) is None:
                # Such as a norm over each head: a rank's gradient comes from its own heads only.
                parameter.register_hook(partial(_summed, axis=axis))
                if (layer := part.partition(".")[0]) in _BY_INPUT:
                    linear = block.get_submodule(layer)
                    replace_forward(linear, partial(_add_bias_once, linear, axis), Replacer.TENSOR_PARALLEL)


def copy_to_ranks(states: Tensor, axis: Axis) -> Tensor:
    """Marks states that each rank uses with its own weights, so that their gradients are summed."""
    if axis.size == 1 or not states.requires_grad:
        return states
    states = states.view_as(states)
    states.register_hook(partial(_summed, axis=axis))
    return states


def _reduce_from_ranks(part: Tensor, axis: Axis) -> Tensor:
    """The sum over ranks. Its gradient is each part's gradient, so autograd need not know of it."""
    part = part.clone() if part.requires_grad else part
    axis.all_reduce(part.detach())
    return part


def _summed(gradient: Tensor, axis: Axis) -> Tensor:
    return axis.all_reduce(gradient.clone(memory_format=torch.contiguous_format))


def _run_block(block: Any, axis: Axis, hidden_states: Tensor, **arguments: Any) -> Any:
    output = type(block).forward(block, copy_to_ranks(hidden_states, axis), **arguments)
    if isinstance(output, tuple):
        return _reduce_from_ranks(output[0], axis), *output[1:]
    return _reduce_from_ranks(output, axis)


def _embed(embedding: nn.Embedding, axis: Axis, ids: Tensor) -> Tensor:
    share, padding = axis.share(embedding.num_embeddings), embedding.padding_idx
    nearest = ids.clamp(share.start, share.stop - 1)
    own_padding = padding - share.start if padding is not None and share.start <= padding < share.stop else None
    states = functional.embedding(nearest - share.start, embedding.weight, own_padding)
    return _reduce_from_ranks(states.masked_fill((nearest != ids)[..., None], 0), axis)


def _add_bias_once(linear: nn.Linear, axis: Axis, inputs: Tensor) -> Tensor:
    return cpu_matmul.linear(inputs, linear.weight, linear.bias * (axis.index == 0))
