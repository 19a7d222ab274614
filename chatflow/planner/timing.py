"""Estimates the seconds that a call takes. Within a call, only a pipeline's stages are taken to overlap."""

import math
from dataclasses import replace

from chatflow.config.degrees import device_unit, replica_size
from chatflow.kernels.delta_rule import CHUNK
from chatflow.parallel.buckets import BUCKET_BYTES
from chatflow.planner.allocations import Allocation, Budgets
from chatflow.planner.devices import Cluster, Pace, Speeds
from chatflow.planner.network import NetworkShare
from chatflow.planner.workload import RowShape

_FLOAT32_ON_GPUS = 15  # times slower than bfloat16, since it has no tensor cores
_GRAPHED = 0.05  # what CUDA graphs leave of a layer's overhead
_STATE_TRAFFIC = 4  # how often a decode step reads or writes a recurrent state
_TURN_SECONDS = 1e-3  # assumed: two processes on one GPU take turns at a shared buffer


class CostModel:
    """The seconds that a network's passes, sampling and syncs take on a cluster."""

    def __init__(self, cluster: Cluster, speeds: Speeds) -> None:
        self._cluster, self._speeds = cluster, speeds

    def scoring(self, network: NetworkShare, rows: RowShape, count: int, budgets: Budgets) -> float:
        passes, tokens = network.passes(rows, count, budgets.micro_batch_tokens, 1)
        gather = self._among_copies(network, network.itemsize * network.weights) if network.zero_stage == 3 else 0
        images = self._tower(network, self._speeds.forward, rows, count) if network.trained_tower else 0
        return self._pipeline(network, self._speeds.forward, rows, count, passes, tokens, 1) + passes * gather + images

    def update(self, network: NetworkShare, rows: RowShape, count: int, together: int, budgets: Budgets) -> float:
        """One optimizer step."""
        speeds, stage = self._speeds, network.zero_stage
        passes, tokens = network.passes(rows, count, budgets.micro_batch_tokens, together)
        # Of a pass's three products a weight, LoRA skips the weight's gradient and checkpointing repeats one.
        share = (3 - bool(network.settings.lora) + budgets.activation_checkpointing) / 3
        pace = Pace(share * speeds.train.layer, share * speeds.train.weight, share * speeds.train.product)
        seconds = self._pipeline(network, pace, rows, count, passes, tokens, 2 + budgets.activation_checkpointing)
        seconds += self._tower(network, pace, rows, count) if network.trained_tower else 0
        if network.model_info.router_loss:  # a pass without gradients first finds the experts' load in the update
            seconds += self._pipeline(network, speeds.forward, rows, count, passes, tokens, 1)

        gradients, weights = 4 * network.trained, network.itemsize * network.weights
        reductions = passes if stage >= 2 else 1
        sent = reductions * (1 if stage == 3 else 2) * gradients
        sent += 2 * passes * weights if stage == 3 else network.itemsize * network.trained * (stage > 0)
        of_experts = sent * network.divided / network.trained if network.divided else 0
        among_experts = self._among_copies(network, of_experts, network.ep) if of_experts else 0
        seconds += self._among_copies(network, sent - of_experts) + among_experts
        share_of_state = network.trained_in_stage / network.copies / max(network.trained, 1) if stage else 1
        # In units of the gradients: summing micro-batches, filling and emptying buckets, the norm, and the step.
        step = 4 + 2 * network.moments + (8 if stage else 0)
        traffic = 3 * (passes - 1) + 6 * reductions * (network.copies > 1) + step * share_of_state
        if network.zero_offloads("optimizer"):
            seconds += (gradients + weights) * share_of_state / speeds.host
        return seconds + traffic * gradients / speeds.memory

    def sampling(self, network: NetworkShare, rows: RowShape, count: int, budgets: Budgets) -> float:
        speeds, shape, prompts = self._speeds, network.model_info.shape, math.ceil(count / rows.siblings)
        asked = RowShape(rows.prompts)
        prefill = network.passes(asked, prompts, budgets.micro_batch_tokens, 1)
        seconds = self._pipeline(network, speeds.forward, asked, 0, *prefill, 1, shares_tokens=False)
        seconds += self._tower(network, speeds.forward, rows, count)
        seconds += network.repacks * speeds.repack * network.weights
        if network.zero_stage == 3:
            seconds += self._among_copies(network, network.itemsize * network.weights)

        own, prompt = rows.completions.mean, rows.prompts.mean
        at_once = min(max(budgets.kv_cache_tokens // network.cached_row_tokens(rows), 1), count)
        fed = own - 1  # a row's first token comes with the prefill
        steps = max((math.ceil(count / at_once) - 1) * fed + rows.completions.longest_of(at_once) - 1, 1)
        decode_batches = min(network.pp, at_once)
        tokens = count * fed / steps / decode_batches
        pace = (
            speeds.decode if network.on_gpu or network.tp == 1 else replace(speeds.forward, layer=speeds.decode.layer)
        )
        if network.on_gpu and (network.own_engine or (device_unit(network) == 1 and not shape.linear_layers)):
            pace = replace(pace, layer=_GRAPHED * pace.layer)
        seen = own / 2 + (prompt if network.on_gpu or network.own_engine else prompt / rows.siblings)
        layer, head = self._layer_and_head(network, pace, tokens, tokens, prompt + own / 2, 1)
        traffic = seen * network.cache_bytes + _STATE_TRAFFIC * network.state_bytes
        layer += tokens * traffic / network.layers / speeds.memory
        head += self._collective(tokens * shape.vocabulary * network.itemsize, network.tp, speeds.link)
        head += speeds.latency * (replica_size(network) > 1)  # the drawn tokens go to every rank
        whole, slowest = self._stages(network, layer, head, tokens)
        return seconds + steps * max(whole, decode_batches * slowest)

    def sync(
        self, source: NetworkShare, sender: Allocation, target: NetworkShare | None, receiver: Allocation
    ) -> float:
        """Every sender gathers whole tensors, and every receiver gets its part. A role of the user's gets them all."""
        speeds, per_node, size = self._speeds, self._cluster.per_node, source.itemsize * source.parameters
        seconds = self._collective(size, source.tp, speeds.link)
        if source.pp > 1:
            seconds += size / self._between_stages(source)
        if source.ep > 1:
            seconds += self._collective(size / source.tp / source.pp, source.ep, self._among_experts(source))
        if source.zero_stage == 3:
            seconds += self._among_copies(source, size / source.tp)
        parts, part = (device_unit(target), source.itemsize * target.weights) if target else (1, size)
        # Filling buckets and loading. A part is also cut out, and put into a tensor of the whole shape.
        seconds += (2 * size + 2 * part + (size + 4 * part) * (parts > 1)) / speeds.memory
        if sender.start <= receiver.start and receiver.stop <= sender.stop:  # in and out of a shared buffer
            return seconds + 4 * part / speeds.memory + source.on_gpu * _TURN_SECONDS * part / BUCKET_BYTES
        first, last = sender.start // per_node, (sender.stop - 1) // per_node
        is_near = first <= receiver.start // per_node and (receiver.stop - 1) // per_node <= last
        in_turn = min(math.ceil(receiver.size / sender.size), parts)  # one broadcast serves all who need a part
        return seconds + in_turn * part / (speeds.link if is_near else speeds.network)

    def move(self, held: float) -> float:
        """An offload or an onload."""
        return held / self._speeds.host if self._cluster.on_gpu else 0.0

    def _tower(self, network: NetworkShare, pace: Pace, rows: RowShape, count: int) -> float:
        """Encoding each prompt's images once. A frozen tower's features are taken to be kept from sampling on."""
        tower, patches = network.model_info.tower, network.patches(math.ceil(count / rows.siblings) * rows.prompts.mean)
        return pace.seconds(tower.layers, tower.parameters, patches * tower.parameters) if tower and patches else 0

    def _pipeline(
        self,
        network: NetworkShare,
        pace: Pace,
        rows: RowShape,
        count: int,
        passes: int,
        tokens: float,
        directions: int,
        *,
        shares_tokens: bool = True,
    ) -> float:
        """The first micro-batch goes through all stages, and the others follow at the pace of the slowest.

        In sampling, `shares_tokens` is false: each context-parallel rank runs all tokens.
        """
        prompt, own = rows.prompts.mean, rows.completions.mean
        scored = min(count * own / tokens, 1) if tokens else 0
        context = prompt / 2 + scored * (prompt + own) / 2
        tokens /= passes * (network.cp if shares_tokens else 1)
        layer, head = self._layer_and_head(network, pace, tokens, scored * tokens, context, directions)
        layer += directions * self._context_exchange(network, tokens) if shares_tokens else 0
        whole, slowest = self._stages(network, layer, head, directions * tokens)
        return whole + (passes - 1) * slowest

    def _layer_and_head(
        self, network: NetworkShare, pace: Pace, tokens: float, scored: float, context: float, directions: int
    ) -> tuple[float, float]:
        """A token attends to `context` others. Tensor parallelism sums twice a layer in each direction."""
        shape, tp = network.model_info.shape, network.tp
        slower = _FLOAT32_ON_GPUS if network.on_gpu and network.itemsize == 4 else 1
        rule = shape.linear_value_width * (3 * shape.linear_head_width + 4 * CHUNK)  # whatever the context
        mixing = shape.attention_share * 2 * context * shape.query_width + (1 - shape.attention_share) * rule
        products = slower * tokens * (network.layer_weights(shape.active_experts) + mixing / tp)
        read = network.layer_weights(min(network.own_experts, math.ceil(tokens * shape.active_experts)))
        summed = self._collective(2 * tokens * shape.width * network.itemsize, tp, self._speeds.link)
        # With ep, a token goes to each of its experts and back. The load is taken to be even.
        routed = tokens * shape.active_experts * shape.width * network.itemsize
        routing = shape.expert_layer_share * self._collective(routed, network.ep, self._among_experts(network))
        layer = pace.seconds(1, read, products) + 2 * directions * (summed + routing)
        return layer, pace.seconds(0, network.head, slower * scored * network.head) if scored else 0.0

    def _context_exchange(self, network: NetworkShare, tokens: float) -> float:
        """The two all-to-alls around a layer's attention, for a rank's `tokens`."""
        queries, bandwidth = (
            network.model_info.shape.query_width / network.tp,
            self._within(network, network.tp * network.cp),
        )
        sizes = queries + 2 * network.context_key_width, queries
        return sum(self._collective(tokens * size * network.itemsize, network.cp, bandwidth) for size in sizes)

    def _stages(self, network: NetworkShare, layer: float, head: float, tokens: float) -> tuple[float, float]:
        """Seconds through all stages, and through the slowest. The last has the head and the fewest layers."""
        shape, pp = network.model_info.shape, network.pp
        hop = self._speeds.latency + tokens * shape.width * network.itemsize / self._between_stages(network)
        slowest = max(network.layers * layer, shape.layers // pp * layer + head) + hop * (pp > 1)
        return shape.layers * layer + head + (pp - 1) * hop, slowest

    def _between_stages(self, network: NetworkShare) -> float:
        return self._within(network, replica_size(network))

    def _among_experts(self, network: NetworkShare) -> float:
        return self._within(network, device_unit(network))

    def _within(self, network: NetworkShare, ranks: int) -> float:
        """The bandwidth within each run of so many adjacent ranks."""
        per_node = self._cluster.per_node
        inside = per_node % ranks == 0 or replica_size(network) * network.dp <= per_node
        return self._speeds.link if inside else self._speeds.network

    def _among_copies(self, network: NetworkShare, size: float, ep: int = 1) -> float:
        """The seconds of a collective among the ranks that hold the same weights, or with `ep` the same experts.

        A ring that leaves a node does so through the adapters of all its ranks there.
        """
        speeds, per_node, ranks = self._speeds, self._cluster.per_node, network.tp * network.pp * ep
        spans_nodes = replica_size(network) * network.dp > per_node
        outside = speeds.network * max(per_node // ranks, 1) if spans_nodes else math.inf
        return self._collective(size, network.copies // ep, min(speeds.link, outside))

    def _collective(self, size: float, ranks: int, bandwidth: float) -> float:
        """An all-gather that makes `size` bytes, or an all-to-all of so many. An all-reduce is twice the size."""
        return self._speeds.latency * math.log2(ranks) + size * (1 - 1 / ranks) / bandwidth
