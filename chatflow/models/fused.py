"""Fused replacements for the `forward` of modules that transformers spells out as many small operations."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from chatflow import kernels
from chatflow.kernels import cpu_fused, cpu_matmul
from chatflow.models.gated_mlp import gated_forward
from chatflow.parallel.forwards import Forward, Forwards, Replacer, replaced_by, replaced_forwards


@contextmanager
def fused(root: nn.Module) -> Iterator[None]:
    """Inside, the modules under `root` compute the same functions by faster kernels, where there are any."""
    with ExitStack() as stack:
        stack.enter_context(replaced_forwards(fused_forwards(root), Replacer.FUSED_KERNEL))
        # The rotary embedding is no module: each architecture's file has a function of its own.
        for name in {type(module).__module__ for module in root.modules()}:
            source = sys.modules.get(name)
            if _has_llama_rotary(source):
                rotary = vars(source)["apply_rotary_pos_emb"]
                vars(source)["apply_rotary_pos_emb"] = partial(_rotary, rotary)
                stack.callback(setattr, source, "apply_rotary_pos_emb", rotary)
        yield


def fused_forwards(root: nn.Module) -> Forwards:
    """The replacement `forward`s of the modules under `root` that have one."""
    forwards: dict[nn.Module, Forward] = {}
    for module in root.modules():
        kind = type(module)
        if kind is NewGELUActivation:
            forwards[module] = tanh_gelu
        elif kind.__name__.endswith("RMSNorm") and _same_code(kind.forward, LlamaRMSNorm.forward):
            forwards[module] = partial(rms_norm, module)
        elif is_cpu_linear(module) and replaced_by(module) is None:
            forwards[module] = partial(_linear, module)
        elif _is_swiglu(module):
            if any(weight.device.type in kernels.TRITON_DEVICES for weight in module.parameters()):
                forwards[module] = gated_forward(module)
            elif _has_bare_cpu_parts(module):
                forwards[module] = partial(_swiglu, module)
    return forwards


def is_cpu_linear(module: Any) -> bool:
    """Whether this is a linear layer with an ordinary float32 weight on the CPU."""
    if type(module) not in (nn.Linear, Conv1D):
        return False
    return type(module.weight) is nn.Parameter and _is_cpu_float32(module.weight)


def _is_cpu_float32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


@cache
def _same_code(ours: Any, llamas: Any) -> bool:
    """Many architectures copy Llama's parts, and others give a different one a like name: compare the code."""
    ours, llamas = (getattr(inspect.unwrap(function), "__code__", None) for function in (ours, llamas))
    parts = "co_code", "co_names", "co_consts"
    return bool(ours and llamas) and all(getattr(ours, part) == getattr(llamas, part) for part in parts)


def _rotary_functions(source: object) -> list[Any]:
    rotary, half = (getattr(source, "__dict__", {}).get(name) for name in ("apply_rotary_pos_emb", "rotate_half"))
    kind: Any = type(rotary)
    return [_wrapped_function(kind) if isinstance(rotary, nn.Module) else rotary, half]


@cache
def _wrapped_function(kind: Any) -> Any:
    """Where the package `kernels` is installed, it turns the function into a module of a class of its own."""
    return inspect.getclosurevars(kind.forward).nonlocals.get("func")


_LLAMA_ROTARY = _rotary_functions(modeling_llama)


def _has_llama_rotary(source: object) -> bool:
    pairs = zip(_rotary_functions(source), _LLAMA_ROTARY, strict=True)
    return all(inspect.isfunction(ours) and _same_code(ours, llamas) for ours, llamas in pairs)


def _rotary(own: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    if not all(map(_is_cpu_float32, (q, k, cos))) or cos.requires_grad:
        return own(q, k, cos, sin, unsqueeze_dim)
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return cpu_fused.rotate(q, cos, sin), cpu_fused.rotate(k, cos, sin)


def _is_swiglu(module: Any) -> bool:
    """An MLP whose `forward` something else has replaced keeps that."""
    return (
        type(module).__name__.endswith("MLP")
        and type(getattr(module, "act_fn", None)) in (SiLUActivation, nn.SiLU)
        and replaced_by(module) is None
        and _same_code(type(module).forward, LlamaMLP.forward)
    )


def _has_bare_cpu_parts(mlp: Any) -> bool:
    """The CPU's fused MLP calls none of the MLP's parts, so nothing may have hooked, wrapped or sharded them."""
    if any(replaced_by(part) or part._forward_hooks or part._forward_pre_hooks for part in mlp.children()):
        return False
    return all(is_cpu_linear(linear) and linear.bias is None for linear in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))


def _swiglu(module: Any, x: Tensor) -> Tensor:
    return cpu_fused.swiglu_mlp(x, module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight)


def _linear(module: Any, inputs: Tensor) -> Tensor:
    return cpu_matmul.linear(inputs, module.weight, module.bias, transposed=type(module) is Conv1D)


def tanh_gelu(x: Tensor) -> Tensor:
    return cpu_fused.tanh_gelu(x) if _is_cpu_float32(x) else functional.gelu(x, approximate="tanh")


def rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight, epsilon = module.weight, module.variance_epsilon
    if weight.dtype != hidden_states.dtype:
        return LlamaRMSNorm.forward(module, hidden_states)  # type: ignore[no-any-return]
    if not _is_cpu_float32(hidden_states):
        return functional.rms_norm(hidden_states, weight.shape, weight, epsilon)
    return cpu_fused.rms_norm(hidden_states, weight, epsilon)
