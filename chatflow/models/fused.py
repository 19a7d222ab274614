"""Stand-ins for modules that transformers spells out as many small operations."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from chatflow import kernels
from chatflow.kernels import cpu_matmul
from chatflow.models.gated_mlp import gated_forward
from chatflow.parallel.forwards import Forward, Forwards, replaced_by


def fused_forwards(root: nn.Module) -> Forwards:
    """The same functions in fewer passes over memory, for the modules under `root` that have one."""
    forwards: dict[nn.Module, Forward] = {}
    for module in root.modules():
        if type(module) is NewGELUActivation:
            forwards[module] = partial(functional.gelu, approximate="tanh")
        elif _is_llama_norm(type(module)):
            forwards[module] = partial(rms_norm, module)
        elif is_cpu_linear(module) and replaced_by(module) is None:
            forwards[module] = partial(_linear, module)
        elif _is_gpu_swiglu(module):
            forwards[module] = gated_forward(module)
    return forwards


def is_cpu_linear(module: Any) -> bool:
    """Whether this is a linear layer with an ordinary float32 weight on the CPU."""
    if type(module) not in (nn.Linear, Conv1D):
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


def _linear(module: Any, inputs: Tensor) -> Tensor:
    return cpu_matmul.linear(inputs, module.weight, module.bias, transposed=type(module) is Conv1D)


def _is_llama_norm(kind: Any) -> bool:
    """Many architectures copy Llama's norm, and others give a different one a like name: compare the code."""
    return kind.__name__.endswith("RMSNorm") and _same_forward(kind, LlamaRMSNorm)


def _is_gpu_swiglu(module: nn.Module) -> bool:
    """Tensor parallelism has its own `forward` for an MLP, which must stay."""
    return (
        type(module).__name__.endswith("MLP")
        and type(getattr(module, "act_fn", None)) in (SiLUActivation, nn.SiLU)
        and any(weight.device.type in kernels.TRITON_DEVICES for weight in module.parameters())
        and replaced_by(module) is None
        and _same_forward(type(module), LlamaMLP)
    )


def _same_forward(kind: Any, original: Any) -> bool:
    ours, llamas = (inspect.unwrap(each.forward).__code__ for each in (kind, original))
    return all(getattr(ours, part) == getattr(llamas, part) for part in ("co_code", "co_names", "co_consts"))


def rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight, epsilon = module.weight, module.variance_epsilon
    if weight.dtype != hidden_states.dtype:
        return LlamaRMSNorm.forward(module, hidden_states)  # type: ignore[no-any-return]
    if not hidden_states.is_cpu or hidden_states.dtype != torch.float32:
        return functional.rms_norm(hidden_states, weight.shape, weight, epsilon)
    if not torch.is_grad_enabled():
        return (hidden_states * _inverse_rms(hidden_states, epsilon)).mul_(weight)
    output: Tensor = _RMSNorm.apply(hidden_states, weight, epsilon)  # type: ignore[no-untyped-call]
    return output


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, epsilon).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """The CPU has no kernel for this norm, but has one for the backward pass of a layer norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(x, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        upstream, wanted = upstream.contiguous(), [True, ctx.needs_input_grad[1], False]
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # Given a mean of 0, a layer norm differs only in centring the gradient. Undo that.
        return of_x.add_((upstream @ weight)[..., None] * scale / len(weight)), of_weight, None
