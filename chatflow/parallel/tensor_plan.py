"""Turns the tensor-parallel plan that transformers declares for a family into the cuts of one model's weights.

transformers gives each linear layer a style. Here the styles of a module's children are read together, as one block
in Megatron's sense: its first layers are cut by their outputs and its last by its inputs, so that the ranks' outputs
add up to the whole block's. A module that is no such block stays whole on every rank. Nothing is changed here.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from chatflow.parallel.cuts import Cut, Section
from chatflow.parallel.decoder import Decoder
from chatflow.parallel.mesh import Axis
from chatflow.records.errors import Refused

_GATHERED, _SLICED = "colwise_gather_output", "rowwise_split_input"
_COLUMNS = frozenset({"colwise", "unit_colwise", "packed_colwise", _GATHERED})
_ROWS = frozenset({"rowwise", "packed_rowwise", _SLICED})
_LLAMA_ATTENTION = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
_LLAMA_MLP = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
_DELTA_NET_INPUTS = frozenset({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba"})
_DELTA_NET_OTHERS = frozenset({"conv1d", "dt_bias", "A_log", "norm", "out_proj"})
_DELTA_NET_SIZES = ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
_EXPERT_COLUMNS = 8  # grouped matrix products need rows of a multiple of 16 bytes


@dataclass
class Block:
    """A module that each rank runs with its shards. The sum of the ranks' outputs is the whole module's output."""

    module: Any
    cuts: dict[nn.Parameter, Cut] = field(default_factory=dict)
    """Every rank has the module's other weights whole."""
    sizes: list[tuple[Any, str, Any]] = field(default_factory=list)
    """The attributes that must describe a rank's share: the owner, the name and the new value."""
    added_once: list[tuple[nn.Module, str]] = field(default_factory=list)
    """The biases of the last layer, by their owner and name."""
    gathered_outputs: dict[nn.Module, Cut] = field(default_factory=dict)
    sliced_inputs: dict[nn.Module, Cut] = field(default_factory=dict)
    whole_norms: dict[nn.Module, Cut] = field(default_factory=dict)
    """Norms over all heads at once, which need the other ranks' heads too."""
    is_experts: bool = False

    def cut_outputs(self, layer: Any, cut: Cut) -> None:
        """Cuts a linear layer or a depthwise convolution, with its adapters."""
        for part in (_base(layer), *getattr(layer, "lora_B", {}).values()):
            self.cuts |= dict.fromkeys(part.parameters(), cut)

    def cut_inputs(self, layer: Any, cut: Cut) -> None:
        for part in (_base(layer), *getattr(layer, "lora_A", {}).values()):
            self.cuts[part.weight] = replace(cut, dimension=1)
        if _base(layer).bias is not None:
            self.added_once.append((_base(layer), "bias"))

    def divide(self, owner: Any, names: tuple[str, ...], parts: int) -> None:
        counts = {name: getattr(owner, name, None) for name in names}
        self.sizes += [(owner, name, max(n // parts, 1)) for name, n in counts.items() if isinstance(n, int)]


def plan_blocks(decoder: Decoder, axis: Axis) -> list[Block]:
    """The blocks of all the decoder's layers."""
    plan = getattr(decoder.config, "base_model_tp_plan", None)
    if not plan:
        return []
    return [block for name in decoder.stacks for block in _blocks(decoder.module.get_submodule(name), name, plan, axis)]


def _blocks(module: Any, path: str, plan: Mapping[str, str], axis: Axis) -> Iterator[Block]:
    parts = _parts_with_weights(module)
    pattern = re.sub(r"\.\d+(?=\.|$)", ".*", path)
    declared = {name: plan[key] for name in parts if (key := f"{pattern}.{name}") in plan}
    if getattr(module, "activation_sparsity", 0):  # such an MLP compares each activation with all the others
        return
    if hasattr(module, "is_concatenated"):  # transformers' mark of experts whose weights are stacked
        yield from _experts(module, axis)
    elif _is_delta_net(module, parts):
        yield from _delta_net(module, parts, axis)
    elif _forms_block(styles := declared or _usual_styles(parts)):
        yield _declared_block(module, path, {name: (parts[name], style) for name, style in styles.items()}, axis)
    else:
        for name, child in module.named_children():
            yield from _blocks(child, f"{path}.{name}", plan, axis)


def _parts_with_weights(module: nn.Module) -> dict[str, Any]:
    children = {name: child for name, child in module.named_children() if any(True for _ in child.parameters())}
    return children | dict(module.named_parameters(recurse=False))


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _usual_styles(parts: Mapping[str, Any]) -> dict[str, str]:
    """Llama's styles, for a module that the plan leaves out and that has just the parts of Llama's."""
    if parts.keys() - {"q_norm", "k_norm", "sinks"} == _LLAMA_ATTENTION.keys():
        styles = _LLAMA_ATTENTION
    else:
        styles = _LLAMA_MLP if parts.keys() == _LLAMA_MLP.keys() else {}
    return styles if all(type(_base(parts[name])) is nn.Linear for name in styles) else {}


def _forms_block(styles: Mapping[str, str]) -> bool:
    """Gathering a layer's output, or slicing its input, alone would cost a collective and save no computation later."""
    used = set(styles.values())
    return bool((used & _COLUMNS and used & _ROWS) or used & (_COLUMNS | _ROWS) - {_GATHERED, _SLICED})


def _declared_block(module: Any, path: str, styled: Mapping[str, tuple[Any, str]], axis: Axis) -> Block:
    block = Block(module)
    layers = {name: part for name, (part, _) in styled.items() if isinstance(_base(part), nn.Linear)}
    sections = _attention_sections(block, path, layers, axis)
    if "gate_up_proj" in layers:
        half = _base(layers["gate_up_proj"]).out_features // 2
        sections["gate_up_proj"] = (Section(half, half),) * 2
    # transformers gathers a fused layer's output because it cannot cut by sections. Where those are known, we can.
    gathers = any(style == _GATHERED and name not in sections for name, (_, style) in styled.items())
    for name, (part, style) in styled.items():
        if style not in _COLUMNS | _ROWS:
            continue
        weight = _base(part).weight if name in layers else part
        if not isinstance(weight, nn.Parameter):
            raise Refused(f"its plan cuts {path}.{name}, which is no linear layer")
        dimension = max(weight.ndim - (2 if style in _COLUMNS else 1), 0)
        count = 2 if style.startswith("packed") else 1
        length = weight.shape[dimension] // count
        cut = Cut(dimension, sections.get(name, (Section(length, length),) * count), axis)
        if name not in layers:
            block.cuts[weight] = cut
        elif style in _COLUMNS:
            block.cut_outputs(part, cut)
        else:
            block.cut_inputs(part, cut)
        if gathers and style in (_GATHERED, _SLICED):
            (block.gathered_outputs if style == _GATHERED else block.sliced_inputs)[part] = cut
    if gathers:  # each rank computes all heads
        block.sizes.clear()
    else:
        block.divide(module, ("num_heads", "num_attention_heads", "num_key_value_heads"), axis.size)
        _cut_weights_of_heads(block, sections, axis)
    block.is_experts = not layers
    return block


def _attention_sections(
    block: Block, path: str, layers: Mapping[str, Any], axis: Axis
) -> dict[str, tuple[Section, ...]]:
    """The heads in each of an attention block's projections, where its key-value heads can be told."""
    module = block.module
    width, group = getattr(module, "head_dim", None), getattr(module, "num_key_value_groups", None)
    outputs = {name: _base(layer).out_features for name, layer in layers.items()}
    if not width or not group or not outputs.keys() & {"k_proj", "qkv_proj"}:
        return {}
    key_heads = outputs["k_proj"] // width if "k_proj" in outputs else outputs["qkv_proj"] // width // (group + 2)
    heads = key_heads * group
    if heads % axis.size or (key_heads % axis.size and axis.size % key_heads):
        raise Refused(
            f"{axis.size} ranks cannot evenly share the {heads} attention heads and {key_heads} key-value heads "
            f"of {path}"
        )
    if "k_proj" in outputs:
        block.sizes.append((module, "num_key_value_groups", min(group, heads // axis.size)))
        counts = {"q_proj": heads, "k_proj": key_heads, "v_proj": key_heads}
        return {name: (Section(outputs[name], count),) for name, count in counts.items() if name in outputs}
    if key_heads % axis.size:  # the gradient's norm cannot count a weight of which only a part is repeated
        return {}
    counts = {"num_attention_heads": heads // axis.size, "num_key_value_heads": key_heads // axis.size}
    block.sizes.append((module, "config", _ConfigOfShard(module.config, counts)))
    return {"qkv_proj": tuple(Section(count * width, count) for count in (heads, key_heads, key_heads))}


def _cut_weights_of_heads(block: Block, sections: Mapping[str, tuple[Section, ...]], axis: Axis) -> None:
    """Sinks, and the norms of queries and keys unless all heads share one."""
    for name, part in _parts_with_weights(block.module).items():
        if name == "sinks":
            block.cuts[part] = Cut.even(0, len(part), axis)
        elif "norm" in name and hasattr(part, "weight") and (projection := sections.get(f"{name[0]}_proj")):
            (length, heads), shape = projection[0], part.weight.shape
            if shape == (heads, length // heads):
                block.cuts |= dict.fromkeys(part.parameters(), Cut(0, (Section(heads, heads),), axis))
            elif shape == (length,) and heads > 1:
                block.whole_norms[part] = Cut(0, projection, axis)


class _ConfigOfShard:
    """A model's config with a rank's own numbers of heads. All else is read from the config as it is at the time."""

    def __init__(self, config: Any, counts: Mapping[str, int]) -> None:
        vars(self).update(counts, _whole=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_whole"), name)


def _experts(module: Any, axis: Axis) -> Iterator[Block]:
    """Cuts the width of each expert. The router is outside the block, so every rank computes all of it."""
    weights = dict(module.named_parameters())
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if weights.keys() - {f"{first}_bias", "down_proj_bias"} != {first, "down_proj"}:
        return
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    width = weights["down_proj"].shape[inputs]
    units = width // math.gcd(width, _EXPERT_COLUMNS)
    if units < axis.size or getattr(module, "has_post_expert_norm", False):
        return
    count = 2 if module.has_gate and module.is_concatenated else 1
    sections = (Section(weights[first].shape[outputs] // count, units),) * count
    block = Block(module, is_experts=True)
    block.cuts[weights[first]] = Cut(outputs, sections, axis)
    block.cuts[weights["down_proj"]] = Cut(inputs, (Section(width, units),), axis)
    if f"{first}_bias" in weights:
        block.cuts[weights[f"{first}_bias"]] = Cut(1, sections, axis)
    if "down_proj_bias" in weights:
        block.added_once.append((module, "down_proj_bias"))
    yield block


def _is_delta_net(module: Any, parts: Mapping[str, Any]) -> bool:
    return parts.keys() - _DELTA_NET_INPUTS == _DELTA_NET_OTHERS and all(hasattr(module, n) for n in _DELTA_NET_SIZES)


def _delta_net(module: Any, parts: Mapping[str, Any], axis: Axis) -> Iterator[Block]:
    """Cuts a Gated DeltaNet by its key heads, each with its value heads. transformers' plan gathers every layer."""
    heads = module.num_k_heads
    if heads % axis.size:
        return

    def by_heads(*lengths: int) -> Cut:
        return Cut(0, tuple(Section(length, heads) for length in lengths), axis)

    block, fused = Block(module), by_heads(module.key_dim, module.key_dim, module.value_dim)
    for name in parts.keys() & _DELTA_NET_INPUTS:  # Qwen3-Next's fused layers are ordered by key head
        block.cut_outputs(parts[name], fused if name == "in_proj_qkv" else by_heads(_base(parts[name]).out_features))
    block.cut_outputs(module.conv1d, fused)
    block.cuts |= dict.fromkeys((module.dt_bias, module.A_log), by_heads(module.num_v_heads))
    block.cut_inputs(module.out_proj, by_heads(module.value_dim))
    block.divide(module, _DELTA_NET_SIZES, axis.size)
    block.divide(module.conv1d, ("in_channels", "out_channels", "groups"), axis.size)
    yield block
