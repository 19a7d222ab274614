"""Layers for passes of a few rows on a CPU, where reading weights and calling operations is the cost."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from chatflow.models.fused import rms_norm
from chatflow.models.hooks import Attend, AttentionOptions, CausalMask
from chatflow.models.language import LanguageModel
from chatflow.parallel.forwards import Forward, Forwards, Replacer, replaced_by
from chatflow.rollout.builtin.prepacked import prepacked_linear

# Packing holds a second copy of the weights while sampling lasts.
_MAX_PREPACKED_BYTES = 8 * 2**30
_LLAMA_LAYERS = frozenset(
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}DecoderLayer"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
)


def small_batch_forwards(network: LanguageModel, rows: int) -> Forwards:
    """Stand-ins that hold copies of today's weights, laid out for products with about `rows` rows."""
    model, tower = network.model, network.vision.tower_modules if network.vision else []
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return {}
    if sum(parameter.nbytes for parameter in model.parameters()) > _MAX_PREPACKED_BYTES:
        return {}
    forwards: dict[nn.Module, Forward] = {}
    pending = [model]
    while pending:
        module = pending.pop()
        if _is_plain_linear(module):
            forwards[module] = prepacked_linear([module], rows)
        elif _is_llama_layer(module):
            forwards[module] = _LlamaLayer(module, rows)
        elif module not in tower:  # whose products have many rows
            pending += module.children()
    return forwards


def _is_plain_linear(module: Any) -> bool:
    """False for a layer that anything but LoRA has wrapped, patched or sharded."""
    linear = getattr(module, "base_layer", module)
    return (
        type(linear) in (nn.Linear, Conv1D)
        and type(linear.weight) is nn.Parameter
        and replaced_by(module) in (None, Replacer.FUSED_KERNEL)
        and replaced_by(linear) in (None, Replacer.FUSED_KERNEL)
    )


def _is_llama_layer(module: Any) -> bool:
    if f"{type(module).__module__}.{type(module).__name__}" not in _LLAMA_LAYERS:
        return False
    if replaced_by(module.self_attn) is not None or module.self_attn._forward_hooks or module.mlp._forward_hooks:
        return False  # `_LlamaLayer` would skip those, such as tensor parallelism's all-reduce
    return all(_is_plain_linear(part) for name, part in module.named_modules() if name.endswith("_proj"))


class _LlamaLayer:
    """A decoder layer of the Llama family in four products rather than seven."""

    def __init__(self, layer: Any, rows: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._qkv = prepacked_linear([attention.q_proj, attention.k_proj, attention.v_proj], rows)
        self._out = prepacked_linear([attention.o_proj], rows)
        self._gate_up = prepacked_linear([mlp.gate_proj, mlp.up_proj], rows)
        self._down = prepacked_linear([mlp.down_proj], rows)
        self._activation = functional.silu if mlp.config.hidden_act == "silu" else mlp.act_fn
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._width, self._scale = attention.head_dim, attention.scaling
        self._heads = [len(linear.weight) // self._width for linear in (attention.q_proj, attention.k_proj)]
        self._signs = torch.tensor([-1.0, 1.0]).repeat_interleave(self._width // 2)

    def __call__(
        self,
        states: Tensor,
        attention_mask: CausalMask,
        position_embeddings: tuple[Tensor, Tensor],
        chatflow_attend: Attend,
        **_: Any,
    ) -> Tensor:
        x, (cos, sin), heads = states[0], position_embeddings, self._heads
        qkv = self._qkv(rms_norm(self._norms[0], x)).view(1, x.shape[0], -1, self._width).transpose(1, 2)
        turning, value = qkv.split_with_sizes([sum(heads), heads[1]], 1)
        if self._head_norms:
            turning = torch.cat(list(map(rms_norm, self._head_norms, turning.split_with_sizes(heads, 1))), 1)
        turned = (turning * cos).addcmul_(turning.roll(self._width // 2, -1), sin * self._signs)
        query, key = turned.split_with_sizes(heads, 1)
        mixed = chatflow_attend(query, key, value, AttentionOptions(self._scale, attention_mask.window))
        x = self._out(mixed.reshape(x.shape[0], -1)).add_(x)
        gate, up = self._gate_up(rms_norm(self._norms[1], x)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(x)[None]
