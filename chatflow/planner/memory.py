"""Bytes on a device: what a network holds between calls, and what a call adds."""

import math
from typing import NamedTuple

from chatflow.kernels.delta_rule import CHUNK
from chatflow.models.head import Head
from chatflow.planner.allocations import Budgets
from chatflow.planner.devices import GB
from chatflow.planner.network import NetworkShare
from chatflow.planner.workload import RowShape
from chatflow.rollout.builtin.scheduler import LEAST_FORECAST, MOST_ROWS
from chatflow.training.deepspeed.startup import BUCKET_ELEMENTS

_STATE_COPIES = 4  # of one layer's recurrent states, which a pass makes


class ModelState(NamedTuple):
    """The bytes that a model keeps on one rank between calls."""

    weights: float
    gradients: float
    optimizer: float  # with the master weights


def model_state(parameters: float, ranks: float, stage: int, each: ModelState) -> ModelState:
    """ZeRO's accounting, from the bytes of `each` parameter: stages 1, 2 and 3 each shard one more part."""
    return ModelState(
        *(size * parameters / (ranks if stage >= least else 1) for size, least in zip(each, (3, 2, 1), strict=True))
    )


def process_bytes(on_gpu: bool) -> float:
    """A worker without its model: the libraries in host memory, or a CUDA context with NCCL's buffers."""
    return 1.0 * GB if on_gpu else 0.45 * GB


def held_bytes(network: NetworkShare) -> float:
    """What a rank holds between calls. At stage 0, gradients exist only during an update."""
    state = _state(network)
    weights = state.weights + network.itemsize * network.frozen_tower
    return weights + (state.gradients if network.zero_stage else 0) + state.optimizer


def zero_offloaded_bytes(network: NetworkShare) -> float:
    """What ZeRO's own offloading keeps in host memory, for a model on GPUs."""
    whole = _whole_state(network)
    optimizer = whole.gradients + whole.optimizer if network.zero_offloads("optimizer") else 0
    return optimizer + (whole.weights if network.zero_offloads("param") else 0)


def _whole_state(network: NetworkShare) -> ModelState:
    master = 4 if network.zero_stage else 0
    each = ModelState(network.itemsize, 4, 4 * network.moments + master)  # gradients add up in float32
    # Fewer ranks share the state of an expert than that of another weight.
    ranks = network.copies * (network.trained / network.trained_in_stage if network.divided else 1)
    trained = model_state(network.trained, ranks, network.zero_stage, each)
    return trained._replace(weights=model_state(network.weights, ranks, network.zero_stage, each).weights)


def _state(network: NetworkShare) -> ModelState:
    """The part of a model's state that is on the device."""
    state = _whole_state(network)
    if network.zero_offloads("optimizer"):
        # In bfloat16, stage 2 adds up its share of the float32 gradients on the GPU before it hands them over.
        on_device = network.zero_stage < 2 or (network.zero_stage == 2 and network.itemsize == 2)
        state = ModelState(state.weights, state.gradients if on_device else 0, 0)
    return state._replace(weights=0) if network.zero_offloads("param") else state


def pass_bytes(
    network: NetworkShare, rows: RowShape, count: int, together: int, budgets: Budgets, trains: bool
) -> float:
    """What scoring or training adds, for `count` rows of the greatest length, of which `together` stay in one pass."""
    shape, size = network.model_info.shape, network.itemsize
    passes, tokens = network.passes(rows, count, budgets.micro_batch_tokens, together, most=True)
    tokens /= passes * network.cp
    logits = min(tokens, math.ceil(count / passes) * rows.completions.most / network.cp) * network.head / shape.width
    head = (Head().for_gpu() if network.on_gpu else Head()).for_share_of_tokens(network.cp)
    total = 12 * min(logits, head.block_logits)
    if network.zero_stage == 3:  # the largest weight, and a layer with the one that is fetched ahead
        total += size * (network.table + 2 * network.layer_weights(shape.experts))
    total += tokens * _exchanged_bytes(network)
    prompt_tokens = min(tokens * network.cp, math.ceil(count / passes / rows.siblings) * rows.prompts.most)
    total += _tower_bytes(network, rows, prompt_tokens, trains, budgets.activation_checkpointing)
    if not trains:
        return total + tokens * _layer_bytes(network)
    kept = size * shape.width if budgets.activation_checkpointing else _kept_bytes(network) + _exchanged_bytes(network)
    total += tokens * (min(passes, network.pp) * network.layers * kept + _layer_bytes(network))
    total += 4 * min(logits, head.kept_logits)
    if not network.settings.lora:  # the embedding's gradient, before it joins the sum
        total += size * network.table * (passes > 1 or (shape.tied and network.head > 0))
    if network.zero_stage == 0 or (network.zero_stage == 1 and size == 2):  # autograd's own gradients
        total += size * network.trained
    if network.copies > 1:
        total += 4 * min(network.trained, BUCKET_ELEMENTS)
    return total


def sampling_bytes(network: NetworkShare, rows: RowShape, count: int, budgets: Budgets) -> float:
    prompt, completion = rows.prompts.most, rows.completions.most
    prompt_tokens = math.ceil(count / rows.siblings) * prompt
    wanted = math.inf if network.own_engine else prompt_tokens + count * completion  # vLLM takes all of its budget
    cached = max(min(wanted, budgets.kv_cache_tokens), prompt + completion)
    prefill = max(min(prompt_tokens, budgets.micro_batch_tokens), prompt) * _layer_bytes(network)
    prefill += _tower_bytes(network, rows, max(min(prompt_tokens, budgets.micro_batch_tokens), prompt), False, False)
    at_once = cached / completion if network.own_engine else min(LEAST_FORECAST * cached / completion, MOST_ROWS)
    states = 0.0
    if network.state_tokens:
        at_once = min(at_once, max(budgets.kv_cache_tokens / network.state_tokens, 1))
        # The built-in engine's two pools never shrink, and each may be at its largest at another time.
        slots = min(count + math.ceil(count / rows.siblings), max(budgets.kv_cache_tokens / network.state_tokens, 2))
        states = 0 if network.own_engine else slots * network.state_bytes * (1 + _STATE_COPIES / network.layers)
    per_logit = 32 if network.on_gpu and not network.own_engine else 12  # bytes, with top-p's histograms on a GPU
    logits = per_logit * min(count, at_once) * network.model_info.shape.vocabulary
    copies = (network.zero_stage == 3) + network.repacks
    return cached * network.cache_bytes + states + prefill + logits + copies * network.itemsize * network.weights


def _tower_bytes(network: NetworkShare, rows: RowShape, prompt_tokens: float, trains: bool, recomputes: bool) -> float:
    """The activations of a pass's images. A frozen tower runs one image at a time, and keeps none."""
    if (tower := network.model_info.tower) is None:
        return 0
    layer = network.itemsize * (8 * tower.width + tower.inner_width)
    if not network.trained_tower:
        return network.patches(rows.prompts.most) * layer
    kept = trains * (network.itemsize * tower.width if recomputes else layer)
    return network.patches(prompt_tokens) * (tower.layers * kept + layer)


def _kept_bytes(network: NetworkShare) -> float:
    """What a layer keeps of one token for the backward pass.

    A CPU's fused SwiGLU keeps two wide tensors fewer. A GPU's is not counted on, since it may fail its self-check.
    """
    shape = network.model_info.shape
    bare = network.zero_stage < 3 and not network.settings.lora
    fused = shape.gated and shape.experts == 1 and bare and not network.on_gpu and network.itemsize == 4
    return _layer_bytes(network) - fused * 2 * shape.mlp_width * network.itemsize / network.tp


def _layer_bytes(network: NetworkShare) -> float:
    """The activations of one token in a layer, at their peak."""
    shape = network.model_info.shape
    inner = 2 * shape.query_width + (4 if shape.gated else 2) * shape.inner_width(shape.active_experts)
    routed = 2 * shape.width * shape.active_experts * shape.expert_layer_share  # each expert's input and output
    total = network.itemsize * (
        4 * shape.width + inner / network.tp + 2 * network.key_width + routed * (shape.experts > 1)
    )
    return total + _hybrid_bytes(network) if shape.linear_layers else total


def _hybrid_bytes(network: NetworkShare) -> float:
    """What an average layer of a hybrid keeps beyond plain attention's share.

    fla's kernels keep less for the delta rule, but are not counted on, since they may fail their self-check.
    """
    shape, size = network.model_info.shape, network.itemsize
    plain = size * (2 * shape.query_width / network.tp + 2 * network.key_width)
    gated = plain + size * (4 * shape.query_width / network.tp + network.key_width)
    around_rule = size * (4 * shape.linear_key_width + 7 * shape.linear_value_width)
    # In float32: keys and queries for each value head, the errors, and each chunk's state and triangular matrix.
    rule = 4 * shape.linear_value_width * (3 + shape.linear_head_width / CHUNK + CHUNK / shape.linear_head_width)
    return shape.attention_share * gated + (1 - shape.attention_share) * (around_rule + rule) / network.tp - plain


def _exchanged_bytes(network: NetworkShare) -> float:
    """What cp adds to a layer for each of a rank's tokens: attention's output again, and repeated key-value heads."""
    if network.cp == 1:
        return 0
    repeated = network.context_key_width - network.key_width
    return network.itemsize * (network.model_info.shape.query_width / network.tp + 2 * repeated)
