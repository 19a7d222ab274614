"""The elementwise parts of a decoder layer in float32 on a CPU, in fewer passes over memory than autograd makes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from chatflow.kernels.cpu_matmul import add_matmul, matmul

# GELU's tanh form is x * sigmoid(x * (a + b x²)).
_GELU_A = torch.tensor(math.sqrt(8 / math.pi), dtype=torch.float32, device="cpu")
_GELU_B = 0.044715 * math.sqrt(8 / math.pi)


def tanh_gelu(x: Tensor) -> Tensor:
    """`functional.gelu(x, approximate="tanh")`, whose tanh takes four times as long as a sigmoid."""
    if not torch.is_grad_enabled():
        return _gelu_gate(x).mul_(x)
    output: Tensor = _TanhGELU.apply(x)  # type: ignore[no-untyped-call]
    return output


def rms_norm(hidden_states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`functional.rms_norm` over the last dimension."""
    if not torch.is_grad_enabled():
        return (hidden_states * _inverse_rms(hidden_states, epsilon)).mul_(weight)
    output: Tensor = _RMSNorm.apply(hidden_states, weight, epsilon)  # type: ignore[no-untyped-call]
    return output


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding that pairs each channel of the first half with one of the second. Angles get no gradient."""
    output: Tensor = _Rotation.apply(x, cos, sin)  # type: ignore[no-untyped-call]
    return output


def swiglu_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`down(silu(gate(x)) * up(x))`, given the three weights. It keeps two wide tensors, where autograd keeps four."""
    output: Tensor = _SwiGLU.apply(x.reshape(-1, x.shape[-1]), gate, up, down)  # type: ignore[no-untyped-call]
    return output.view(*x.shape[:-1], len(down))


def _gelu_gate(x: Tensor) -> Tensor:
    return torch.addcmul(_GELU_A, x, x, value=_GELU_B).mul_(x).sigmoid_()


class _TanhGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _gelu_gate(x).mul_(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate, slope = _gelu_gate(x), torch.addcmul(_GELU_A, x, x, value=3 * _GELU_B)
        torch.ops.aten.sigmoid_backward.grad_input(slope, gate, grad_input=slope)
        return gate.addcmul_(slope, x).mul_(upstream)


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
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # Given a mean of 0, a layer norm differs only in centring the gradient. Undo that.
        return grad_x.add_((upstream @ weight)[..., None] * scale / len(weight)), grad_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin.chunk(2, -1), 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(upstream, cos, sin.chunk(2, -1)[::-1], -1), None, None


def _rotated(x: Tensor, cos: Tensor, sin_halves: tuple[Tensor, ...], sign: int) -> Tensor:
    rotated = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), rotated.chunk(2, -1)
    new_first.addcmul_(second, sin_halves[0], value=-sign)
    new_second.addcmul_(first, sin_halves[1], value=sign)
    return rotated


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gates, values = matmul(x, gate.T), matmul(x, up.T)
        ctx.save_for_backward(x, gate, up, down, gates, values)
        return matmul(functional.silu(gates).mul_(values), down.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, up, down, gates, values), wanted = ctx.saved_tensors, ctx.needs_input_grad
        upstream, activated = upstream.contiguous(), functional.silu(gates)
        grad_down = matmul(upstream.T, activated * values) if wanted[3] else None
        grad_hidden = matmul(upstream, down)
        grad_values = activated.mul_(grad_hidden)
        grad_gates = torch.ops.aten.silu_backward.grad_input(grad_hidden.mul_(values), gates, grad_input=grad_hidden)
        grad_x = add_matmul(matmul(grad_gates, gate), grad_values, up) if wanted[0] else None
        grad_gate = matmul(grad_gates.T, x) if wanted[1] else None
        return grad_x, grad_gate, matmul(grad_values.T, x) if wanted[2] else None, grad_down
