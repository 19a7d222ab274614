"""The traced flow: nodes, the references between them, and their levels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

import networkx as nx

Scope = Literal["row", "group", "batch"]
BATCH = "batch"  # the node that holds a step's prompts
EVAL = "eval/"  # starts the name of a node's twin that runs on held-out prompts


class MethodKind(StrEnum):
    """What a role's method does. Checks, routing, the planner and reports go by this, and never by its name."""

    GENERATE = "generate"  # samples sequences from prompts
    ENCODE = "encode"  # makes sequences from the data
    LOGPROBS = "logprobs"  # gives each trained token's log-prob
    VALUES = "values"  # gives each trained token's value
    SCORE = "score"  # gives each sequence's reward
    TRAIN = "train"  # updates the weights
    ADAPT_KL = "adapt_kl"  # steers a KL coefficient


@dataclass(frozen=True)
class Ref:
    """A node's result, or the field of it that `path` leads to."""

    node: str
    path: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class When:
    every: int = 1
    start: int = 1

    def includes(self, step: int) -> bool:
        return step >= self.start and step % self.every == 0

    def within(self, other: "When") -> bool:
        first = -(-self.start // self.every) * self.every
        return self.every % other.every == 0 and first >= other.start


@dataclass(frozen=True)
class Node:
    """One piece of a step's work.

    A source is filled by the driver. An op is a function that sees one scope at a time. A call is a
    role's method. A system task is the job's own work, such as saving: a function that sees whole columns,
    after the role if it names a model. A sync copies weights from `source` to `model`, and a keep is
    `cf.keep_groups`. Once the job has routed a node, `model` and `source` name worker groups.
    """

    name: str
    kind: Literal["source", "op", "call", "sync", "keep", "system"]
    model: str | None = None
    method: str | None = None
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    scope: Scope = "batch"
    writes: bool = False
    mini_batches: int = 1  # mini-batches, each of which is spread over all ranks
    source: str | None = None
    after: tuple[str, ...] = ()
    when: When = When()
    evaluating: bool = False
    lenient: bool = False  # its first input decides the rows, and what another lacks is None
    stale: bool = False  # may read weights that are `schedule.max_staleness` steps old
    sliced: bool = False  # a stale call that can pause, and carry on under new weights
    slow: bool = False  # a reward function's, which is worth spreading over all op workers
    where: str = ""  # the user's file and line
    method_kind: MethodKind | None = None  # of a call, if its method has one

    @property
    def access(self) -> dict[str, bool]:
        """The models that it uses, and whether it writes each."""
        return {name: writes for name, writes in ((self.model, self.writes), (self.source, False)) if name}

    @property
    def refreshes(self) -> bool:
        """Whether it is the sync that keeps a method's copy of a model up to date."""
        return self.kind == "sync" and not self.args

    @property
    def divisible(self) -> bool:
        """Whether running it on some prompts at a time leaves its result the same."""
        return self.scope != "batch" and not self.writes and self.mini_batches == 1

    @property
    def samples(self) -> Any:
        """The `n` of a call of `generate`."""
        return self.args[1] if len(self.args) > 1 else self.kwargs.get("n", 1)

    @cached_property
    def refs(self) -> list[Ref]:
        return find_leaves((self.args, self.kwargs), Ref)

    @cached_property
    def inputs(self) -> list[str]:
        """The nodes whose results it reads, in the order of its arguments."""
        return list(dict.fromkeys(ref.node for ref in self.refs))


def find_leaves(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    replace_leaves(value, kind, found.append)
    return found


def replace_leaves(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with `replace(leaf)` for each leaf of that kind."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) is dict:
        return {key: replace_leaves(item, kind, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replace_leaves(item, kind, replace) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(replace_leaves(item, kind, replace) for item in value))
    return value


class Graph:
    """Nodes in the order of the flow. An edge is data, `cf.after`, or the order of access to a model."""

    def __init__(self, nodes: Sequence[Node], returned: Mapping[str, Ref] | None = None) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.returned = dict(returned or {})
        self.edges: nx.DiGraph[str] = nx.DiGraph()
        earlier: list[Node] = []
        for node in nodes:
            self.edges.add_node(node.name)
            conflicts = [
                other.name
                for other in earlier
                for model, writes in node.access.items()
                if model in other.access and (writes or other.access[model])
            ]
            self.edges.add_edges_from((name, node.name) for name in [*node.inputs, *node.after, *conflicts])
            earlier.append(node)

    @property
    def levels(self) -> list[list[str]]:
        """Every node but the sources, by topological generation, then by order in the flow."""
        work = [name for name, node in self.nodes.items() if node.kind != "source"]
        generations = nx.topological_generations(self.edges.subgraph(work))
        return [sorted(generation, key=work.index) for generation in generations]

    def downstream(self, name: str) -> list[Node]:
        """The nodes that the named one's data reaches, in the order of the flow."""
        reached = {name}
        for node in self.nodes.values():
            if reached.intersection(node.inputs):
                reached.add(node.name)
        return [node for node in self.nodes.values() if node.name in reached - {name}]

    def upstream(self, names: Sequence[str]) -> list[Node]:
        """The named nodes and all whose data reaches them, in the order of the flow."""
        needed = set(names)
        for node in reversed(self.nodes.values()):
            if node.name in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes.values() if node.name in needed]
