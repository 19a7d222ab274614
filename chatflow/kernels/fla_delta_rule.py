"""The gated delta rule by the Triton kernels of the package `fla`, where they are installed and pass a self-check.

The calls follow the source of fla-core 0.6.
"""

import importlib.util
import logging
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chatflow import kernels
from chatflow.kernels import delta_rule
from chatflow.kernels.delta_rule import DeltaInputs, Segments
from chatflow.kernels.self_check import passes_self_check

log = logging.getLogger("chatflow")

# Segments of several chunks, of less than one and of one token, in a tree of three levels.
_CHECKED_LENGTHS, _CHECKED_PARENTS = (70, 1, 130, 5, 64, 9), (None, 0, 0, 2, None, 4)


class Rules(NamedTuple):
    """One implementation of the three functions that `delta_rule` describes."""

    chunked: Callable[[DeltaInputs, Segments], Tensor]
    continued: Callable[[DeltaInputs, Segments, Tensor], tuple[Tensor, Tensor]]
    step: Callable[[DeltaInputs, Tensor], Tensor]


def rules_for(inputs: DeltaInputs) -> Rules:
    """fla's kernels if they are right for a layer like this one, which is checked once in a process, or else torch's.

    They round the operands of their products, so a model in float32 does without them.
    """
    key, value = inputs.key, inputs.value
    suited = key.device.type in kernels.TRITON_DEVICES and key.dtype != torch.float32
    return _FLA if suited and _check(key.device, key.dtype, key.shape[1:], value.shape[1:]) else _TORCH


def _operations() -> Any:
    return importlib.import_module("fla.ops.gated_delta_rule")  # which imports Triton


def _call(kernel: Any, inputs: list[Tensor], states: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
    named = dict(zip(("q", "k", "v", "g", "beta"), inputs, strict=True))
    output, last = kernel(
        **named, initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True, **options
    )
    return output, last


class _Level(NamedTuple):
    """The segments at one depth of the tree, which one call takes."""

    tokens: int
    bounds: dict[str, Tensor]
    sources: Tensor | None
    """Each one's parent, as an index into the level before."""


@lru_cache(maxsize=1)  # all layers of a pass have the same segments
def _levels(segments: Segments) -> tuple[list[_Level], Tensor, Tensor]:
    """The levels, the places of their tokens, and the permutation that undoes that order."""
    levels, places = [], []
    members, sources = segments.roots, None
    while members:
        bounds = np.append(0, segments.lengths[members].cumsum())
        on_both = {"cu_seqlens": segments.upload(bounds), "cu_seqlens_cpu": torch.from_numpy(bounds)}
        levels.append(_Level(int(bounds[-1]), on_both, sources))
        places += [segments.starts[index] + np.arange(segments.lengths[index]) for index in members]
        sources = segments.upload([at for at, index in enumerate(members) for _ in segments.children[index]])
        members = [child for index in members for child in segments.children[index]]
    order = np.concatenate(places)
    return levels, segments.upload(order), segments.upload(order.argsort())


def _chunked(inputs: DeltaInputs, segments: Segments) -> Tensor:
    levels, order, back = _levels(segments)
    by_level = (x.index_select(0, order)[None].split([level.tokens for level in levels], 1) for x in inputs)
    outputs, last = [], torch.empty(0)
    for level, *parts in zip(levels, *by_level, strict=True):
        states = None if level.sources is None else last.index_select(0, level.sources)
        output, last = _call(_operations().chunk_gated_delta_rule, parts, states, **level.bounds)
        outputs.append(output[0])
    return torch.cat(outputs).index_select(0, back)


def _continued(inputs: DeltaInputs, segments: Segments, states: Tensor) -> tuple[Tensor, Tensor]:
    bounds = _levels(segments)[0][0].bounds
    output, last = _call(_operations().chunk_gated_delta_rule, [x[None] for x in inputs], states, **bounds)
    return output[0], last


def _step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    output, last = _call(_operations().fused_recurrent_gated_delta_rule, [x[:, None] for x in inputs], states)
    states.copy_(last)
    return output[:, 0]


_FLA = Rules(_chunked, _continued, _step)
_TORCH = Rules(delta_rule.chunked_rule, delta_rule.continued_rule, delta_rule.step_rule)


@cache
def _check(device: torch.device, dtype: torch.dtype, key_shape: torch.Size, value_shape: torch.Size) -> bool:
    if importlib.util.find_spec("fla") is None:
        log.warning("Gated DeltaNet layers run in plain torch, which is slower on a GPU: pip install fla-core")
        return False

    def results(rules: Rules) -> list[Tensor]:
        numbers, tokens, count = np.random.default_rng(0), sum(_CHECKED_LENGTHS), len(_CHECKED_LENGTHS)

        def noise(*shape: int) -> Tensor:
            return torch.from_numpy(numbers.standard_normal(shape, np.float32)).to(device)

        query, key, value = (noise(tokens, *shape).to(dtype) for shape in (key_shape, key_shape, value_shape))
        # A slow decay, so that a wrong first state shows in the outputs.
        decay, beta = noise(tokens, value_shape[0]).abs() / -50, noise(tokens, value_shape[0]).sigmoid().to(dtype)
        inputs = DeltaInputs(*(x.requires_grad_() for x in (query, key, value, decay, beta)))
        output = rules.chunked(inputs, Segments(_CHECKED_LENGTHS, _CHECKED_PARENTS, device))
        gradients = torch.autograd.grad(output, inputs, noise(*output.shape).to(dtype))
        with torch.no_grad():
            states = noise(count, value_shape[0], key_shape[1], value_shape[1])
            continued = rules.continued(inputs, Segments(_CHECKED_LENGTHS, [None] * count, device), states)
            stepped = rules.step(DeltaInputs(*(x[:count] for x in inputs)), states)
        return [output, *gradients, *continued, stepped, states]

    # The first call may come from sampling, or from a layer whose saved tensors activation checkpointing counts.
    own_tensors = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), own_tensors:
        return passes_self_check("fla's gated delta rule", lambda: results(_FLA), lambda: results(_TORCH), 5e-2)
