"""The placements that a search may try: device ranges, the layouts on each, and the budgets that then fit."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations, product

from chatflow.config.degrees import degrees_of, device_unit
from chatflow.flow.graph import MethodKind
from chatflow.planner.allocations import Allocation, Allocations, Budgets, budgets_of, configured
from chatflow.planner.estimator import PASSES, Estimator
from chatflow.planner.memory import process_bytes
from chatflow.planner.network import NetworkShare
from chatflow.planner.workload import replica_rows
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import own_engine, pool_of

DeviceRange = tuple[int, int]
_MOST_CUTS = 16  # a larger cluster is divided at so many places, and the first part further by halves
_MICRO_BATCHES = (256, 1024, 2048, 4096, 8192, 16384)
_CACHES = tuple(2**power for power in range(12, 22))
_LEANEST = Budgets(_MICRO_BATCHES[0], _CACHES[0], True)
_TYPICAL = Budgets(1024, _CACHES[-1], False), Budgets(8192, _CACHES[-1], False)  # which layouts are ranked by
_WORTH_A_CHANGE = 1.02  # a budget stays as configured unless another is this much faster
_WORTH_OFFLOADING = 0.05  # of a device's memory
_LEAST_SHARE_OF_A_ROW = 2048  # tokens on a context-parallel rank


def device_ranges(nodes: int, per_node: int) -> list[DeviceRange]:
    """Aligned parts of a node, and runs of whole nodes."""
    grain = math.ceil(nodes / _MOST_CUTS)
    cuts = {*range(0, nodes, grain), nodes, *(2**power for power in range(grain.bit_length()))}
    whole = {(first * per_node, last * per_node) for first, last in combinations(sorted(cuts), 2)}
    parts = {
        (node * per_node + start, node * per_node + start + size)
        for node in cuts - {nodes}
        for size in _divisors(per_node)
        for start in range(0, per_node, size)
    }
    return sorted(whole | parts)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if not number % divisor]


class Space:
    """The search space: which worker groups there may be, and the devices, layouts and budgets that each may have."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._own = estimator, budgets_of(estimator.config)
        config, cluster, model_info = estimator.config, estimator.cluster, estimator.workload.model_info
        self.whole = (0, cluster.size)
        self.ranges = device_ranges(cluster.nodes, cluster.per_node)
        self.is_range = set(self.ranges).__contains__
        # With each model on a device of its own, none stands in for another.
        models = enumerate(config.models.items())
        apart = {GroupId(name): Allocation(i, i + 1) for i, (name, model) in models if pool_of(model)}
        self._routed = routed = estimator.routed(apart)
        self._calls = {group_id: names for group_id, names in routed.calls.items() if group_id in apart}
        self.required = list(self._calls)
        self.optional = []  # the rollout replicas that would serve one method of a model which has others
        for own in [group_id for group_id in self._calls if group_id.model in model_info]:
            nodes = [routed.graph.nodes[call] for call in self._calls[own]]
            for method in dict.fromkeys(n.method for n in nodes if estimator.is_costed(n) and not n.writes):
                group_id = GroupId(own.model, str(method))
                self._calls[group_id] = tuple(node.name for node in nodes if node.method == method)
                if own_engine(config, group_id):
                    self.required.append(group_id)
                elif len(self._calls[group_id]) < len(nodes):
                    self.optional.append(group_id)
        self.layouts, self._permits = cache(self._layouts), cache(self._permitted)
        self._figures = cache(self._peak_and_seconds)

    def _layouts(self, group_id: GroupId, size: int) -> list[Allocation]:
        """The layouts on `size` devices that a run accepts, that have rows for every replica, and that fit alone.

        The fastest comes first. On the whole cluster there is always one, so that a search can say what is short.
        """
        estimator, per_node, name = self._estimator, self._estimator.cluster.per_node, group_id.model
        if name not in estimator.workload.model_info:
            # Nothing is known of a user's role, so it keeps its number of ranks.
            model, pools = estimator.config.models[name], estimator.config.pools
            start, stop = model.devices or (0, pools[pool].devices if (pool := pool_of(model)) in pools else size)
            return [Allocation(0, min(stop - start, size))] if size == self.whole[1] else []
        shapes = [(tp, pp) for tp in _divisors(math.gcd(size, per_node)) for pp in _divisors(size // tp)]
        experts, most_cp = estimator.workload.model_info[name].shape.experts, self._most_cp(group_id)
        allocations = [
            Allocation(0, size, tp, pp, zero, cp=cp, ep=ep)
            for tp, pp in shapes
            for cp in _divisors(size // (tp * pp))
            if cp <= most_cp
            for ep in _divisors(math.gcd(size // (tp * pp * cp), experts))
            for zero in range(4)
        ]
        rated = {}
        for allocation in allocations:
            network = estimator.network(group_id, allocation)
            if (
                network
                and network.zero_stage == allocation.zero
                and self._permits(group_id, allocation._replace(stop=device_unit(allocation)))
            ):
                rated[allocation] = self._rate(group_id, allocation)
        good = [allocation for allocation in rated if not rated[allocation][0]]
        fed = [allocation for allocation in good if self._has_rows(group_id, allocation.replicas)]
        if size == self.whole[1]:
            fed = fed or good or [min(rated, key=rated.__getitem__)]
        return sorted(fed, key=rated.__getitem__)

    def _most_cp(self, group_id: GroupId) -> float:
        """cp is tried only where a group scores or trains rows so long that each rank keeps many of their tokens."""
        nodes, rows = self._routed.graph.nodes, self._estimator.rows
        passed = [rows[name] for name in self._calls[group_id] if nodes[name].method_kind in PASSES]
        return max([1, *((each.prompts.most + each.completions.most) / _LEAST_SHARE_OF_A_ROW for each in passed)])

    def _permitted(self, group_id: GroupId, allocation: Allocation) -> bool:
        allocations = {GroupId(group_id.model): Allocation(0, 1), group_id: allocation}
        return self._estimator.workload.permits(
            configured(self._estimator.config, allocations, {}, allocation.size), group_id
        )

    def _has_rows(self, group_id: GroupId, replicas: int) -> bool:
        """Whether some call has work for every replica."""
        for name in self._calls[group_id]:
            node, rows = self._routed.graph.nodes[name], self._estimator.rows[name]
            prompts = max(self._routed.tasks[name])
            if replica_rows(node, rows, prompts, 1) >= replicas * replica_rows(node, rows, prompts, 2**31):
                return True
        return replicas == 1

    def _rate(self, group_id: GroupId, allocation: Allocation) -> tuple[float, float]:
        """The bytes that it lacks alone on its devices, and its seconds. Calls that could leave it do not count."""
        estimator, nodes = self._estimator, self._routed.graph.nodes
        calls = tuple(name for name in self._calls[group_id] if nodes[name].writes) or self._calls[group_id]
        cluster, network = estimator.cluster, estimator.network(group_id, allocation)
        memory = cluster.usable if cluster.on_gpu else cluster.usable / min(allocation.size, cluster.per_node)
        room = memory - process_bytes(cluster.on_gpu) - estimator.held(group_id, allocation)
        if room < 0 or (room := room - self._figures(network, calls, _LEANEST)[0]) < 0:
            return -room, math.inf
        return 0, min(self._figures(network, calls, budgets)[1] for budgets in _TYPICAL)

    def _peak_and_seconds(
        self, network: NetworkShare | None, calls: tuple[str, ...], budgets: Budgets
    ) -> tuple[float, float]:
        estimator, routed = self._estimator, self._routed
        peak = max((estimator.call_bytes(routed, name, network, budgets) for name in calls), default=0)
        return peak, sum(estimator.call_seconds(routed, name, network, budgets) for name in calls)

    def options(self, group_id: GroupId, ranges: Sequence[DeviceRange]) -> Iterator[Allocation]:
        for start, stop in ranges:
            for layout in self.layouts(group_id, stop - start):
                allocation = layout._replace(start=start, stop=start + layout.size)
                yield allocation
                if self.may_offload(group_id, allocation):
                    yield allocation._replace(offload=True)

    def may_offload(self, group_id: GroupId, allocation: Allocation) -> bool:
        """Whether offloading is worth trying. A rollout replica has no choice: it offloads if its model does."""
        cluster = self._estimator.cluster
        return (
            cluster.on_gpu
            and not group_id.method
            and self._estimator.held(group_id, allocation) > _WORTH_OFFLOADING * cluster.memory
        )

    def normalized(self, allocations: Allocations) -> dict[GroupId, Allocation]:
        """The placement as a run would read it.

        A rollout replica with its model's own allocation is left out, and any other offloads if its model does.
        """
        normalized = {}
        for group_id in [*self.required, *self.optional]:
            if allocation := allocations.get(group_id):
                model, engine = allocations[GroupId(group_id.model)], own_engine(self._estimator.config, group_id)
                is_like_model = allocation[:2] == model[:2] and degrees_of(allocation) == degrees_of(model)
                if group_id in self.required or not is_like_model:
                    normalized[group_id] = allocation._replace(offload=model.offload or engine is not None)
        return normalized

    def budgets(self, allocations: Allocations) -> dict[str, Budgets]:
        """For each model, the fastest budgets that fit beside what the other worker groups hold."""
        estimator, cluster = self._estimator, self._estimator.cluster
        routed, loads, room = estimator.routed(allocations), estimator.loads(allocations, None), dict[GroupId, float]()
        ranks = sum(len(load.worker_groups) * (load.stop - load.start) for load in loads)
        for load in loads:
            for group_id in load.worker_groups:
                if cluster.on_gpu:
                    free = cluster.usable - estimator.resident(
                        load.worker_groups, allocations, estimator.working(group_id)
                    )
                else:
                    free = (1 - estimator.fullness(loads)) * cluster.usable * cluster.nodes / ranks
                room[group_id] = min(room.get(group_id, math.inf), free)
        worker_groups = defaultdict(list)
        for group_id in room:
            worker_groups[group_id.model].append(
                (estimator.network(group_id, allocations[group_id]), routed.calls[group_id], room[group_id])
            )
        model_info = estimator.workload.model_info
        return self._own | {
            name: self._tune(self._own[name], worker_groups[name]) for name in worker_groups if name in model_info
        }

    def _tune(
        self, own: Budgets, worker_groups: Sequence[tuple[NetworkShare | None, tuple[str, ...], float]]
    ) -> Budgets:
        """`worker_groups` are one model's, each with its calls and its free bytes. The cache is chosen first."""

        def best(configured: Budgets, others: Sequence[Budgets]) -> Budgets:
            def rate(budgets: Budgets) -> tuple[float, float]:
                short = total = 0.0
                for network, calls, room in worker_groups:
                    peak, seconds = self._figures(network, calls, budgets)
                    short, total = short + max(peak - room, 0), total + seconds
                return short, total / (_WORTH_A_CHANGE if budgets is configured else 1)

            return min([configured, *others], key=rate)

        methods = {self._routed.graph.nodes[name].method_kind for _, calls, _ in worker_groups for name in calls}
        cached = own.kv_cache_tokens
        if MethodKind.GENERATE in methods:
            tokens = min(own.micro_batch_tokens, _MICRO_BATCHES[1])
            cached = best(Budgets(tokens, cached, True), [Budgets(tokens, n, True) for n in _CACHES]).kv_cache_tokens
        recomputes = (False, True) if MethodKind.TRAIN in methods else (own.activation_checkpointing,)
        others = [Budgets(tokens, cached, flag) for flag, tokens in product(recomputes, _MICRO_BATCHES)]
        return best(own._replace(kv_cache_tokens=cached), others)

    def every(self, ranges: Sequence[DeviceRange], limit: float) -> Iterator[Mapping[GroupId, Allocation]] | None:
        """All placements on these ranges, or None if there are more than `limit`."""
        if len(ranges) ** len(self.required) > limit:
            return None
        options: dict[GroupId, list[Allocation | None]] = {
            group_id: [*self.options(group_id, ranges)] for group_id in self.required
        }
        options |= {group_id: [None, *self.options(group_id, ranges)] for group_id in self.optional}
        if math.prod(map(len, options.values())) > limit:
            return None
        return (
            {s: allocation for s, allocation in zip(options, each, strict=True) if allocation}
            for each in product(*options.values())
        )
