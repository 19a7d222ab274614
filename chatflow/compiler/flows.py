"""Finds a config's flow, and reads from a traced graph what the job must know of it."""

import importlib
import pkgutil
from collections.abc import Callable, Container, Mapping
from typing import Any

import chatflow.algorithms
from chatflow.config.source import load_object
from chatflow.flow.graph import BATCH, READING_TOKENS, Graph, MethodKind, Node
from chatflow.records.errors import Refused, suggest
from chatflow.roles import call_sampling

Flow = Callable[..., Any]


def built_in_flows() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(chatflow.algorithms.__path__)]


def find_flow(name: str | None) -> Flow:
    known = built_in_flows()
    if name is None:
        raise Refused(f"compute_flow: missing; name a built-in flow ({', '.join(known)}) or FILE.py:FUNCTION")
    if ":" not in name and name not in known:
        raise Refused(f'compute_flow: unknown flow "{name}"; {suggest(name, known)} (or FILE.py:FUNCTION)')
    if name in known:
        flow: Flow = importlib.import_module(f"chatflow.algorithms.{name}").compute_flow
    elif not callable(flow := load_object(name, "compute_flow")):
        raise Refused(f"compute_flow: {name} is not a function")
    return flow


def origin(graph: Graph, node: Node) -> Node | None:
    """The `generate` or `encode` that made the sequences which `node` takes, through any ops between."""
    while node.inputs:
        node = graph.nodes[node.inputs[0]]
        if node.method_kind in (MethodKind.GENERATE, MethodKind.ENCODE):
            return node
    return None


def calls(graph: Graph, *kinds: MethodKind) -> list[Node]:
    return [node for node in graph.nodes.values() if node.method_kind in kinds]


def takes_the_data(node: Node | None) -> bool:
    """Whether a call of `generate` or `encode` reads the data's own prompts, and none that the flow built."""
    return node is not None and node.inputs[:1] == [BATCH] and "prompt" not in node.kwargs


def plays_episodes(node: Node) -> bool:
    return node.method_kind is MethodKind.GENERATE and call_sampling.plays_episodes(node)


def argument_key(node: Node, argument: str, value: Any, params: Mapping[str, Any]) -> str:
    """For a message: the key of the flow's parameter that has an argument's value, or else the call's place."""
    names = [name for name, given in params.items() if given == value or given == str(value)]
    name = argument if argument in names else next(iter(names), None)
    return f"params.{name}" if name else f"{node.where}: {argument}"


def training_samplers(graph: Graph) -> list[Node]:
    """The `generate` calls whose samples are trained on, or all of them in a flow that trains on none."""
    trained = {source.name for node in calls(graph, MethodKind.TRAIN) if (source := origin(graph, node))}
    samplers = calls(graph, MethodKind.GENERATE)
    return [node for node in samplers if node.name in trained] or samplers


def token_readers(graph: Graph, networks: Container[str]) -> list[tuple[str, str]]:
    """Pairs of one of `networks` that makes token ids and one that reads them."""
    pairs = [(origin(graph, node), node) for node in calls(graph, *READING_TOKENS)]
    named = [(a.model, b.model) for a, b in pairs if a] + [(n.source, n.model) for n in graph.nodes.values()]
    return [(str(a), str(b)) for a, b in named if a in networks and b in networks]
