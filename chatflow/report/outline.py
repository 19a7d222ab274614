"""A flow and its placement, reduced to what a drawing shows. A run keeps it as `graph.json`."""

from dataclasses import dataclass

import networkx as nx

from chatflow.config.degrees import degrees_of
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, MethodKind, Node
from chatflow.schedule.placement import own_engine, pool_of, settings_of, worker_group_of


@dataclass(frozen=True)
class Box:
    """One node. Boxes come in the order of the flow, so each names only earlier ones."""

    name: str
    pool: str | None
    seat: str  # where it runs, in words. The key has this name in stored runs
    reads: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()  # waits for these without reading their results


def outline(graph: Graph, config: Config) -> list[Box]:
    """Leaves out each edge that a longer path implies, or sampling would have an arrow to nearly everything."""
    carrying = nx.subgraph_view(graph.edges, filter_edge=lambda source, name: source in graph.nodes[name].inputs)
    data, order = nx.transitive_reduction(carrying), nx.transitive_reduction(graph.edges)
    boxes = []
    for name, node in graph.nodes.items():
        reads = tuple(other for other in graph.nodes if data.has_edge(other, name))
        follows = tuple(other for other in graph.nodes if order.has_edge(other, name) and other not in reads)
        boxes.append(Box(name, *_location(node, config), reads, follows))
    return boxes


def _location(node: Node, config: Config) -> tuple[str | None, str]:
    if node.model is None:
        return None, f"{config.data.prompts_per_step} prompts" if node.kind == "source" else "op worker"
    group_id = worker_group_of(config, node.model, node.method)
    settings = settings_of(config, group_id)
    pool, layout = pool_of(settings), settings.parallel
    if pool is None:
        return None, "op worker" if settings.functions else "no device"
    start, stop = settings.devices or (0, config.pools[pool].devices if pool in config.pools else 0)
    devices = "all devices" if not stop else f"device {start}" if stop == start + 1 else f"devices {start}-{stop - 1}"
    engine = own_engine(config, group_id)
    traits = {
        **{f"{key} {degree}": degree > 1 for key, degree in degrees_of(layout).items()},
        f"ZeRO {layout.zero}": layout.zero > 0 and settings.optimizer is not None,
        engine.label if engine else "": engine is not None,
        "op worker": node.method_kind is MethodKind.SCORE and bool(settings.functions),
    }
    return pool, ", ".join([f"{pool}: {devices}", *(trait for trait, holds in traits.items() if holds)])
