"""A `forward` for the Gated DeltaNet layers of Qwen3.5 and Qwen3-Next, which keeps the rows of a packed pass apart.

transformers' own layer reads its input as one sequence, so each row would start from the state of the row before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from chatflow.kernels import cpu_fused
from chatflow.kernels.delta_rule import DeltaInputs
from chatflow.models.hooks import Recurrence, Unsupported
from chatflow.parallel.forwards import Forward, Forwards

_FAMILIES = ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")
_LAYERS, _NORMS, _GATED_NORMS = (
    frozenset(family + part for family in _FAMILIES) for part in ("GatedDeltaNet", "RMSNorm", "RMSNormGated")
)


def delta_nets(root: nn.Module) -> list[Any]:
    """The Gated DeltaNet layers under `root` that can run on packed rows."""
    return [module for module in root.modules() if type(module).__name__ in _LAYERS]


def delta_net_forwards(root: nn.Module) -> Forwards:
    """The replacement `forward`s of those layers, and of the norms of their families."""
    forwards: dict[nn.Module, Forward] = {}
    for module in root.modules():
        name = type(module).__name__
        if name in _LAYERS:
            forwards[module] = partial(_delta_net, module)
            convolution = module.get_submodule("conv1d")
            forwards[convolution] = partial(_convolution, convolution)
        elif name in _NORMS:
            forwards[module] = partial(_centred_norm, module)
        elif name in _GATED_NORMS:
            forwards[module] = partial(_gated_norm, module)
    return forwards


def _delta_net(layer: Any, hidden_states: Tensor, chatflow_recurrence: Recurrence | None = None, **_: Any) -> Tensor:
    """Calls the layer's own modules and reads the number of heads from its weights, so that LoRA and tp work."""
    if chatflow_recurrence is None:
        raise Unsupported("its layers do not pass their arguments on to Gated DeltaNet")
    tokens, heads = hidden_states.shape[1], len(layer.A_log)
    mixed, gate, beta, rate = _project(layer, hidden_states, heads)
    mixed = ACT2FN[layer.activation](layer.conv1d(mixed, chatflow_recurrence.convolve))
    key_width = (mixed.shape[1] - heads * layer.head_v_dim) // 2
    query, key, value = mixed.split([key_width, key_width, heads * layer.head_v_dim], 1)
    query, key = (x.view(tokens, -1, layer.head_k_dim) for x in (query, key))
    decay = -layer.A_log.float().exp() * functional.softplus(rate.float() + layer.dt_bias)
    read = chatflow_recurrence.delta_rule(DeltaInputs(query, key, value.view(tokens, heads, -1), decay, beta.sigmoid()))
    gated = layer.norm(read.reshape(tokens * heads, -1), gate.reshape(tokens * heads, -1))
    output: Tensor = layer.out_proj(gated.view(1, tokens, -1))
    return output


def _project(layer: Any, states: Tensor, heads: int) -> list[Tensor]:
    """For each token: its queries, keys and values side by side, the gate, and what becomes beta and the decay."""
    if hasattr(layer, "in_proj_qkv"):
        linears = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        return [linear(states).squeeze(0) for linear in linears]
    # Qwen3-Next has two projections, whose outputs are ordered by key head.
    wide, narrow, tokens = layer.in_proj_qkvz(states), layer.in_proj_ba(states), states.shape[1]
    key_heads = (wide.shape[2] // 2 - heads * layer.head_v_dim) // layer.head_k_dim
    widths = [layer.head_k_dim] * 2 + [heads // key_heads * layer.head_v_dim] * 2
    parts = *wide.view(tokens, key_heads, -1).split(widths, 2), *narrow.view(tokens, key_heads, -1).chunk(2, 2)
    query, key, value, gate, beta, rate = (part.flatten(1) for part in parts)
    return [torch.cat([query, key, value], 1), gate, beta, rate]


def _convolution(module: Any, x: Tensor, convolve: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The weight is copied, because a view that the backward pass saves would keep what ZeRO-3 has freed."""
    return convolve(x, module.weight[:, 0].to(x.dtype, copy=True))


def _centred_norm(module: Any, x: Tensor) -> Tensor:
    weight = 1 + module.weight.float()
    if x.is_cpu and x.dtype == torch.float32:
        return cpu_fused.rms_norm(x, weight, module.eps)
    return functional.rms_norm(x.float(), weight.shape, weight, module.eps).to(x.dtype)


def _gated_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == module.weight.dtype == torch.float32:
        return cpu_fused.rms_norm(x, module.weight, module.variance_epsilon) * functional.silu(gate)
    output: Tensor = type(module).forward(module, x, gate)
    return output
