"""Puts a workload, a cluster and a placement together: each task's time, each device's memory, and a step's time."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from chatflow.config.keys import FROZEN
from chatflow.config.schema import Config
from chatflow.flow.graph import BATCH, READING_TOKENS, Graph, MethodKind, Node
from chatflow.planner import memory
from chatflow.planner.allocations import Allocation, Allocations, Budgets, configured
from chatflow.planner.devices import Cluster, Speeds
from chatflow.planner.network import NetworkShare
from chatflow.planner.simulator import SimulatedSteps, Simulator
from chatflow.planner.timing import CostModel
from chatflow.planner.workload import RowShape, Workload, replica_rows
from chatflow.records.events import TaskEvent
from chatflow.records.groups import GroupId
from chatflow.roles.call_sampling import model_token_limit
from chatflow.rollout.engine import engine_class
from chatflow.schedule.placement import Device, Placement, WorkerGroupSpec, own_engine
from chatflow.schedule.tasks import Lowering, Task

PASSES = *READING_TOKENS, MethodKind.SCORE  # over whole rows
_TASK_SECONDS, _RANK_SECONDS = 4e-3, 2e-4  # a round trip through Ray, and the driver's work for each rank
_ROW_SECONDS = 5e-5  # of an op, a reward function or a role of the user's, until a run calibrates it
_RUNS = "run"  # the simulated pool, in which one device stands for adjacent ones that have the same worker groups


@dataclass(frozen=True, eq=False)
class Routed:
    """A step's nodes, under any placement that has the same rollout replicas."""

    graph: Graph
    calls: Mapping[GroupId, tuple[str, ...]]  # the nodes that each worker group runs, without syncs
    tasks: Mapping[str, Counter[int]]  # by node, how many tasks have so many prompts

    @cached_property
    def syncs(self) -> list[tuple[GroupId, ...]]:
        """The two worker groups of each weight sync, which are on their devices together."""
        return [tuple(node.access) for node in self.graph.nodes.values() if node.source]

    def method_kinds(self, model: str) -> set[MethodKind | None]:
        """The kinds of the calls that a model's worker groups run."""
        return {node.method_kind for node in self.graph.nodes.values() if node.model == model}


class Load(NamedTuple):
    """The peak bytes on each of the devices from `start` to before `stop`, and each worker group's own."""

    start: int
    stop: int
    peak: float
    worker_groups: Mapping[GroupId, float]


class Estimator:
    """The planner's predictions for one workload on one cluster, under any placement.

    Predicting memory needs no `speeds`. `scales` has, by node, a calibrating run's seconds over the estimated ones.
    """

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        speeds: Speeds | None = None,
        scales: Mapping[str, float] | None = None,
    ) -> None:
        self.workload, self.cluster, self.config = workload, cluster, workload.config
        self._timing, self._scales = speeds and CostModel(cluster, speeds), scales or {}
        self._alone = speeds.alone if speeds and cluster.nodes == 1 else 1.0
        self._routed: dict[object, Routed] = {}
        self._nodes: dict[str, Node] = {}
        self.rows: dict[str, RowShape] = {}
        # A search asks for the same few layouts over and over, on whichever devices.
        self._network, self._held_bytes = cache(self._new_network), cache(memory.held_bytes)
        self._engine = cache(partial(own_engine, self.config))
        self._steps = lru_cache(4096)(self._lower)
        self._task_seconds, self._task_bytes = cache(self._call_seconds), cache(self._call_bytes)

    def routed(self, allocations: Allocations) -> Routed:
        """A step's nodes under this placement."""
        # A LoRA policy stands in for a reference on the same devices.
        adapted = [GroupId(name) for name, model in self.config.models.items() if model.lora]
        hosts = [allocations[group_id][:2] for group_id in adapted if group_id in allocations]
        key = frozenset(
            (group_id, *(allocation[:2] == host for host in hosts)) for group_id, allocation in allocations.items()
        )
        if key not in self._routed:
            self._routed[key] = self.route(configured(self.config, allocations, {}, self.cluster.size))
        return self._routed[key]

    def route(self, config: Config) -> Routed:
        """The nodes under the placement that `config` itself has."""
        nodes = self.workload.route(config)
        graph, prompts = Graph(nodes), config.data.prompts_per_step
        self._nodes |= graph.nodes
        self.rows |= self.workload.rows(nodes)
        calls = {
            group_id: tuple(node.name for node in nodes if node.model and node.group == group_id and not node.source)
            for node in nodes
            for group_id in node.access
        }
        lowering, tasks = Lowering(graph, dict.fromkeys(calls, ()), config.schedule), dict[str, Counter[int]]()
        sizes = dict.fromkeys([BATCH, *(node.name for node in graph.downstream(BATCH))], prompts)
        for node in nodes:  # one at a time, since dependencies between many small tasks are slow to find
            split = Counter(len(task.groups or range(prompts)) for task in lowering.lower(1, [node], sizes))
            tasks |= {node.name: split} if split or node.updates_replica else {}
        return Routed(graph, calls, {name: split or Counter([prompts]) for name, split in tasks.items()})

    def network(self, group_id: GroupId, allocation: Allocation) -> NetworkShare | None:
        """One rank's share of a worker group's network. None for a role of the user's."""
        return self._network(
            group_id, allocation.replicas, allocation.tp, allocation.pp, allocation.zero, allocation.cp, allocation.ep
        )

    def _new_network(self, group_id: GroupId, *layout: int) -> NetworkShare | None:
        name = group_id.model
        if name not in self.workload.model_info:
            return None
        settings = self.config.models[name]
        if group_id.method or not settings.optimizer:
            settings = settings.model_copy(update=FROZEN)
        traits = self.cluster.on_gpu, name in self.workload.policies, self._engine(group_id)
        return NetworkShare(self.workload.model_info[name], settings, *traits, *layout)

    def is_costed(self, node: Node) -> bool:
        """Whether the cost model knows what the node does, as it does for a built-in role's passes and syncs."""
        known = node.method_kind is MethodKind.GENERATE or node.method_kind in PASSES or bool(node.source)
        return known and node.model in self.workload.model_info

    def held(self, group_id: GroupId, allocation: Allocation) -> float:
        """The bytes that one rank holds between calls."""
        network = self.network(group_id, allocation)
        return self._held_bytes(network) if network else 0.0

    def call_bytes(self, routed: Routed, name: str, network: NetworkShare | None, budgets: Budgets) -> float:
        return self._task_bytes(name, network, budgets, max(routed.tasks[name])) if network else 0.0

    def rows_at_once(self, name: str, network: NetworkShare, prompts: int) -> int:
        """The most rows that a replica works on, in a task of so many prompts."""
        node = self._nodes[name]
        if node.sliced:  # the rows of all steps in flight are sampled together
            prompts = self.config.data.prompts_per_step * (self.config.schedule.max_staleness + 1)
        return replica_rows(node, self.rows[name], prompts, network.dp)

    def _call_bytes(self, name: str, network: NetworkShare, budgets: Budgets, prompts: int) -> float:
        node, rows, count = self._nodes[name], self.rows[name], self.rows_at_once(name, network, prompts)
        if node.method_kind is MethodKind.GENERATE:
            if network.own_engine:
                engine, budget = engine_class(network.own_engine), budgets.kv_cache_tokens
                longest = model_token_limit(self.config, self._nodes.values(), str(node.model))
                tokens = engine.cache_tokens(self.config, network.settings, budget, longest)
                budgets = budgets._replace(kv_cache_tokens=tokens or budget)
            return memory.sampling_bytes(network, rows, count, budgets)
        if node.method_kind not in PASSES:
            return 0.0
        together = rows.count if node.scope == "group" else 1
        return memory.pass_bytes(network, rows, count, together, budgets, node.method_kind is MethodKind.TRAIN)

    def loads(self, allocations: Allocations, budgets: Mapping[str, Budgets] | None) -> list[Load]:
        """The memory of adjacent devices with the same worker groups. Without `budgets`, that between calls."""
        routed, process = self.routed(allocations), memory.process_bytes(self.cluster.on_gpu)
        active: dict[GroupId, float] = defaultdict(float)
        allocations = {group_id: allocation for group_id, allocation in allocations.items() if group_id in routed.calls}
        held = {group_id: self.held(group_id, allocation) for group_id, allocation in allocations.items()}
        for group_id, allocation in allocations.items() if budgets else ():
            network, own = self.network(group_id, allocation), (budgets or {})[group_id.model]
            active[group_id] = max(
                (self.call_bytes(routed, name, network, own) for name in routed.calls[group_id]), default=0
            )
        loads = []
        for start, stop, here in self.device_runs(allocations):
            own_peaks = {group_id: process + held[group_id] + active[group_id] for group_id in here}
            peak = sum(own_peaks.values())  # a CPU worker keeps the memory that it frees
            if self.cluster.on_gpu:
                # A model loads with no more beside it than it has in a call.
                in_calls = (
                    self.resident(here, allocations, self.working(group_id)) + active[group_id] for group_id in here
                )
                peak = max(*in_calls, *(self.resident(here, allocations, pair) for pair in routed.syncs), 0)
            loads.append(Load(start, stop, peak, own_peaks))
        return loads

    @staticmethod
    def device_runs(allocations: Allocations) -> Iterator[tuple[int, int, list[GroupId]]]:
        """Each range of devices that have the same worker groups: its start, its stop, and those worker groups."""
        for start, stop in pairwise(sorted({edge for allocation in allocations.values() for edge in allocation[:2]})):
            if here := [
                group_id for group_id, allocation in allocations.items() if allocation.start <= start < allocation.stop
            ]:
                yield start, stop, here

    def working(self, group_id: GroupId) -> tuple[GroupId, ...]:
        """The groups that cannot be offloaded while this one is at its peak.

        An engine with its own weights has its whole cache while its model sends it new ones.
        """
        return (group_id, GroupId(group_id.model)) if self._engine(group_id) else (group_id,)

    def resident(self, here: Collection[GroupId], allocations: Allocations, working: Collection[GroupId]) -> float:
        """What the worker groups `here` hold on a GPU, once all that offload and are not `working` have done so."""
        staying = [group_id for group_id in here if group_id in working or not allocations[group_id].offload]
        return len(here) * memory.process_bytes(True) + sum(
            self.held(group_id, allocations[group_id]) for group_id in staying
        )

    def fullness(self, loads: list[Load]) -> float:
        """The share of the usable memory that the loads take. Above 1, the placement does not fit."""
        if self.cluster.on_gpu:
            return max((load.peak for load in loads), default=0) / self.cluster.usable
        return sum(load.peak * (load.stop - load.start) for load in loads) / self.cluster.usable / self.cluster.nodes

    def call_seconds(self, routed: Routed, name: str, network: NetworkShare | None, budgets: Budgets) -> float:
        """The seconds of all the tasks that a call of a network has in a step."""
        if not (network and self._timing):
            return 0.0
        return sum(
            count * self._task_seconds(name, network, budgets, size) for size, count in routed.tasks[name].items()
        )

    def _call_seconds(self, name: str, network: NetworkShare, budgets: Budgets, prompts: int) -> float:
        node, rows, timing, whole = self._nodes[name], self.rows[name], self._timing, self.config.data.prompts_per_step
        assert timing
        if node.sliced and prompts < whole:  # chunks are sampled together
            return self._task_seconds(name, network, budgets, whole) * prompts / whole
        count = replica_rows(node, rows, prompts, network.dp)
        if node.method_kind is MethodKind.GENERATE:
            seconds = timing.sampling(network, rows, count, budgets)
        elif node.method_kind is MethodKind.TRAIN:
            update = timing.update(network, rows, count, rows.count if node.scope == "group" else 1, budgets)
            seconds = node.mini_batches * node.kwargs.get("epochs", 1) * update
        else:
            seconds = (
                timing.scoring(network, rows, count, budgets) if node.method_kind in PASSES else count * _ROW_SECONDS
            )
        return seconds * self._scales.get(name, 1.0) / node.when.every

    def busy(self, node: Node, allocations: Allocations, budgets: Mapping[str, Budgets], prompts: int) -> float:
        """The seconds that a task computes. A call that runs every n steps has a nth of its time in each."""
        assert self._timing
        allocation = allocations.get(node.group) if node.model else None
        network = allocation and self.network(node.group, allocation)
        if node.source:
            sender = allocations.get(GroupId(node.source))
            source = sender and self.network(GroupId(node.source), sender)
            seconds = 0.0
            if sender and source and allocation:
                seconds = self._timing.sync(source, sender, network, allocation)
        elif network:
            return self._task_seconds(node.name, network, budgets[node.group.model], prompts)
        else:
            seconds = _ROW_SECONDS * replica_rows(
                node, self.rows[node.name], prompts, allocation.replicas if allocation else 1
            )
        return seconds * self._scales.get(node.name, 1.0) / node.when.every

    def durations(self, allocations: Allocations, budgets: Mapping[str, Budgets]) -> dict[tuple[str, int], float]:
        """How long a task holds its devices, by its node and its number of prompts."""
        routed, durations = self.routed(allocations), dict[tuple[str, int], float]()
        for name, sizes in routed.tasks.items():
            node = routed.graph.nodes[name]
            trip = _TASK_SECONDS + _RANK_SECONDS * sum(
                allocations[group_id].size for group_id in node.access if group_id in allocations
            )
            durations |= {(name, size): trip + self.busy(node, allocations, budgets, size) for size in sizes}
        return durations

    def bound(self, allocations: Allocations, durations: Mapping[tuple[str, int], float]) -> float:
        """Seconds a step that no schedule can beat: those of the busiest device, or of the longest chain."""
        routed = self.routed(allocations)
        work = {allocation.start: 0.0 for allocation in allocations.values()}  # by device
        for (name, size), seconds in durations.items():
            used = [allocations[group_id] for group_id in routed.graph.nodes[name].access if group_id in allocations]
            for device in {device for each in used for device in work if each.start <= device < each.stop}:
                work[device] += seconds * routed.tasks[name][size]
        chain = self._steps(routed, ()).cycle(partial(self._duration, routed, durations))
        return max([chain, *work.values()]) / self._alone

    def simulate(
        self, allocations: Allocations, durations: Mapping[tuple[str, int], float], devices: list[Device] | None = None
    ) -> tuple[float, list[TaskEvent]]:
        """Seconds a step, and with the cluster's `devices`, the tasks too."""
        simulator, runs = self._simulator(allocations, durations)
        step = max(simulator.run(), self.bound(allocations, durations))
        if devices is None:
            return step, []
        named = {run: [str(devices[index]) for index in indices] for run, indices in runs.items()}
        return step, [
            replace(event, devices=tuple(name for device in event.devices for name in named.get(device, [device])))
            for event in simulator.events()
        ]

    def speedups(self, allocations: Allocations, durations: Mapping[tuple[str, int], float]) -> dict[str, float]:
        """By node, how many times as fast as its `durations` it is, because other devices stand idle meanwhile."""
        simulator, _ = self._simulator(allocations, durations)
        simulator.run()
        return simulator.speedups()

    def _simulator(
        self, allocations: Allocations, durations: Mapping[tuple[str, int], float]
    ) -> tuple[Simulator, dict[str, range]]:
        """Adjacent devices with the same worker groups are simulated as one, so the cluster's size costs nothing."""
        assert self._timing
        edges = sorted({edge for allocation in allocations.values() for edge in allocation[:2]})
        runs = {str(Device(_RUNS, index)): range(*pair) for index, pair in enumerate(pairwise(edges))}
        spots = tuple(
            (group_id, edges.index(s.start), edges.index(s.stop), s.offload) for group_id, s in allocations.items()
        )
        moves = {
            group_id: _TASK_SECONDS + self._timing.move(self.held(group_id, allocation))
            for group_id, allocation in allocations.items()
        }
        routed, size = self.routed(allocations), self.cluster.size

        def speedup(working: Iterable[str]) -> float:
            busy = sum(len(runs.get(name, ())) for name in set(working)) if self._alone > 1 else 0
            return 1 + (self._alone - 1) * (size - busy) / (size - 1) if 0 < busy < size else 1.0

        networks = {group_id: self.network(group_id, allocation) for group_id, allocation in allocations.items()}
        releasing = {group_id: _TASK_SECONDS for group_id, each in networks.items() if each and each.releases_weights}
        seconds = partial(self._duration, routed, durations)
        return Simulator(self._steps(routed, spots), seconds, moves, speedup, releasing), runs

    def _duration(self, routed: Routed, durations: Mapping[tuple[str, int], float], task: Task) -> float:
        """A simulated task may stand for several of a run's."""
        name, size = task.id.node, len(task.groups) if task.groups else self.config.data.prompts_per_step
        real = size if (name, size) in durations else max(routed.tasks[name])
        return durations[name, real] * size / real

    def _lower(self, routed: Routed, spots: tuple[tuple[GroupId, int, int, bool], ...]) -> SimulatedSteps:
        """`spots` has each worker group's first and last simulated device, and whether it offloads."""
        specs = {group_id: WorkerGroupSpec(group_id, group_id.model) for group_id in routed.calls}
        for group_id, start, stop, offloads in spots:
            if group_id in specs:
                specs[group_id] = replace(
                    specs[group_id], pool=_RUNS, slots=tuple(range(start, stop)), offloads=offloads
                )
        op_workers = map(GroupId.op_worker, range(self.config.schedule.op_workers))
        specs |= {group_id: WorkerGroupSpec(group_id) for group_id in op_workers}
        return SimulatedSteps(routed.graph, Placement({}, specs), self.config)
