"""Pools as Ray placement groups, with one bundle for each device."""

import logging
import time
from collections import Counter
from collections.abc import Mapping

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from chatflow.config.schema import Config
from chatflow.records.errors import Refused
from chatflow.runtime.gpus import gpu_memory
from chatflow.runtime.ray.cluster import NODE_GROUP
from chatflow.schedule.placement import WorkerGroupSpec, splits_tensor_group
from chatflow.schedule.routes import Spot

GPU_SHARE = 0.01  # the bundle reserves the GPU; a share only makes Ray show it to the process


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def beside_driver() -> NodeAffinitySchedulingStrategy:
    """For a worker without a device. It asks for no resources, so Ray would choose any node, even another job's."""
    # Ray ignores a soft affinity of such an actor. The node cannot be lost without the driver.
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def node_groups(config: Config) -> dict[str, str]:
    """The node group of each pool that names one. A cluster without any node groups places pools anywhere."""
    named = {name: pool.node_group for name, pool in config.pools.items() if pool.node_group}
    if named and not any(NODE_GROUP in node["Labels"] for node in ray.nodes()):
        message = "pools.%s.node_group: no node of this cluster has the label %s, so the pools may be on any nodes"
        logging.getLogger("chatflow").warning(message, next(iter(named)), NODE_GROUP)
        return {}
    return named


class Pools:
    """The placement groups of a run's pools, and the node that each of their devices is on."""

    def __init__(self, sizes: Mapping[str, int], on_gpus: bool, tied_to: Mapping[str, str] | None = None) -> None:
        """`tied_to` has the node group of each pool that must stay in one."""
        self.on_gpus = on_gpus
        self._sizes = sizes
        self._resource = "GPU" if on_gpus else "CPU"
        self._tied_to = {name: group for name, group in (tied_to or {}).items() if name in sizes}
        # Tied pools come first, so that the others do not take their nodes.
        self._groups = {
            name: self._reserve(name) for name in (*self._tied_to, *(n for n in sizes if n not in self._tied_to))
        }
        self._bundles: dict[str, list[int]] = {}
        self._nodes: dict[str, list[str]] = {}

    def _reserve(self, pool: str) -> PlacementGroup:
        size = self._sizes[pool]
        selectors = [{NODE_GROUP: self._tied_to[pool]}] * size if pool in self._tied_to else None
        group: PlacementGroup = placement_group([{self._resource: 1}] * size, "PACK", bundle_label_selector=selectors)
        return group

    def wait(self, seconds: float, can_grow: bool) -> None:
        """Waits until every pool is placed. Ray itself would wait for ever."""
        if not can_grow and ray.cluster_resources().get(self._resource, 0) < sum(self._sizes.values()):
            raise Refused(f"pools: {self.shortage()}. Lower the pools' devices, or run on a larger cluster.")
        started, warned = time.monotonic(), False
        for group in self._groups.values():
            while not group.wait(0.5):
                waited = time.monotonic() - started
                if waited > seconds:
                    raise Refused(
                        f"pools: after {seconds:g} s (faults.placement_seconds), {self.shortage()}. "
                        "Lower the pools' devices, or add nodes."
                    )
                if waited > 2 and not warned:
                    logging.getLogger("chatflow").warning("waiting up to %g s: %s", seconds, self.shortage())
                    warned = True
        for name, group in self._groups.items():
            nodes = placement_group_table(group)["bundles_to_node_id"]
            self._bundles[name] = sorted(nodes, key=lambda bundle: (nodes[bundle], bundle))  # a node's are adjacent
            self._nodes[name] = [nodes[bundle] for bundle in self._bundles[name]]

    def shortage(self) -> str:
        pools = ", ".join(f"{name}: {size}" for name, size in self._sizes.items())
        total = ray.cluster_resources().get(self._resource, 0)
        free = ray.available_resources().get(self._resource, 0)
        nodes = [node for node in ray.nodes() if node["Alive"]]

        def supply(group: str) -> float:
            return sum(
                node["Resources"].get(self._resource, 0) for node in nodes if node["Labels"].get(NODE_GROUP) == group
            )

        ties = "".join(
            f"; {name} must be in the node group {group}, which has {supply(group):g}"
            for name, group in self._tied_to.items()
        )
        return (
            f"the run needs {sum(self._sizes.values())} {self._resource}s ({pools}), "
            f"and the cluster has {total:g}, of which {free:g} are free{ties}"
        )

    def strategy(self, pool: str, slot: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._groups[pool], self._bundles[pool][slot])

    def smallest_gpu(self, seconds: float) -> int | None:
        """The bytes of the pools' smallest GPU, or None if torch cannot use one of them.

        A short task on each node asks, because the driver's node may have no GPU, and must take no memory of one.
        """
        ask = ray.remote(num_cpus=0, num_gpus=GPU_SHARE, max_calls=1)(gpu_memory)
        spots = {node: (pool, slot) for pool, nodes in self._nodes.items() for slot, node in enumerate(nodes)}
        answers = [ask.options(scheduling_strategy=self.strategy(*spot)).remote() for spot in spots.values()]
        try:
            sizes = ray.get(answers, timeout=seconds)
        except ray.exceptions.RayError as error:
            raise Refused(
                f"pools: a node did not tell the size of its GPUs: {error}\n"
                "Run the command again, or set every model's micro_batch_tokens and kv_cache_tokens."
            ) from None
        return min(size or 0 for size in sizes) or None

    def devices_on_node(self, pool: str, slot: int) -> int:
        """How many of this run's devices share the cores of that device's node."""
        return Counter(node for nodes in self._nodes.values() for node in nodes)[self._nodes[pool][slot]]

    def spots(self, worker_group: WorkerGroupSpec) -> list[Spot]:
        nodes = self._nodes[str(worker_group.pool)]
        return [(nodes[slot], device) for slot, device in zip(worker_group.slots, worker_group.devices, strict=True)]

    def check_tensor_groups(self, worker_group: WorkerGroupSpec) -> None:
        nodes = [node for node, _ in self.spots(worker_group)] if worker_group.tp > 1 else []
        if splits_tensor_group(nodes, worker_group.tp):
            raise Refused(
                f"models.{worker_group.model}: a tensor group of {worker_group.tp} would span nodes, which hold "
                f"{', '.join(map(str, Counter(nodes).values()))} of its devices; choose a tp that divides those"
            )

    def release(self) -> None:
        for group in self._groups.values():
            ray.util.remove_placement_group(group)
