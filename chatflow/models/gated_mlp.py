"""Llama's MLP on a GPU, with its activation and product in one kernel."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from chatflow.kernels.self_check import passes_self_check
from chatflow.parallel.forwards import Forward

Gating = Callable[[Tensor, Tensor], Tensor]


def gated_forward(mlp: Any) -> Forward:
    """A `forward` for an MLP that has Llama's code and SiLU.

    The kernel is checked here and not in the call, where activation checkpointing would record the check. Whatever
    the outcome, the same modules are called, because ZeRO-3 needs every rank to call them in one order.
    """
    weight = next(mlp.parameters())
    return partial(_forward, mlp, weight.dtype if _fused_swiglu_works(weight.device, weight.dtype) else None)


def _forward(mlp: Any, checked: torch.dtype | None, x: Tensor) -> Any:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(_fused(gate, up) if gate.dtype == up.dtype == checked else _eager(gate, up))


def _eager(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _fused(gate: Tensor, up: Tensor) -> Tensor:
    from chatflow.kernels.swiglu import swiglu  # Triton comes only with torch's builds for GPUs

    return swiglu(gate, up)


@cache
def _fused_swiglu_works(device: torch.device, dtype: torch.dtype) -> bool:
    def trial(gating: Gating) -> list[Tensor]:
        gate, up, upstream = torch.randn(3, 5, 272, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        inputs = gate.requires_grad_(), up.requires_grad_()
        output = gating(*inputs)
        return [output, *torch.autograd.grad(output, inputs, upstream)]

    with torch.inference_mode(False), torch.enable_grad():
        tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
        return passes_self_check("The fused SwiGLU", partial(trial, _fused), partial(trial, _eager), tolerance)
