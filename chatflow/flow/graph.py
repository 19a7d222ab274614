"""The traced flow: nodes, the references between them, and their levels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, Protocol

import networkx as nx

from chatflow.flow.leaves import find_leaves
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.records.header import MetricSum

Scope = Literal["row", "group", "batch"]
BATCH = "batch"  # the node that holds a step's prompts
EVAL = "eval/"  # starts the name of a node's twin that runs on held-out prompts


class MethodKind(StrEnum):
    """What a role's method does. Checks, routing, the planner and reports go by this, and never by its name."""

    GENERATE = "generate"  # samples sequences from prompts
    ENCODE = "encode"  # makes sequences from the data
    LOGPROBS = "logprobs"  # gives each trained token's log-prob
    TOP_LOGPROBS = "top_logprobs"  # gives the likeliest tokens at each trained token's position
    VALUES = "values"  # gives each trained token's value
    SCORE = "score"  # gives each sequence's reward
    TRAIN = "train"  # updates the weights
    ADAPT_KL = "adapt_kl"  # steers a KL coefficient


READING_TOKENS = MethodKind.LOGPROBS, MethodKind.TOP_LOGPROBS, MethodKind.VALUES, MethodKind.TRAIN
"""The kinds that run a network on the very token ids of their sequences."""

_TASK_KINDS: dict[MethodKind | None, TaskKind] = {
    MethodKind.GENERATE: TaskKind.GENERATE,
    MethodKind.TRAIN: TaskKind.TRAIN,
}


@dataclass(frozen=True)
class Ref:
    """A node's result, or the field of it that `path` leads to."""

    node: str
    path: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class When:
    """The steps in which a node runs, as `cf.when` sets them."""

    every: int = 1
    start: int = 1

    def includes(self, step: int) -> bool:
        return step >= self.start and step % self.every == 0

    def within(self, other: "When") -> bool:
        first = -(-self.start // self.every) * self.every
        return self.every % other.every == 0 and first >= other.start


class Gate(Protocol):
    """The rule by which a step goes on from a filter: a node whose result is the groups that later nodes may see.

    While the gate wants more, the nodes before it run again on new prompts. `cf.keep_groups` is one.
    """

    def wants_more(self, passed: int, wanted: int, rounds: int) -> bool:
        """Whether to run another round, when `passed` groups have passed in so many `rounds` of `wanted` prompts."""

    def close(self, step: int, passed: int, wanted: int, rounds: int, unscored_cause: str = "") -> dict[str, MetricSum]:
        """The gate's metrics for the step, which then goes on with at most `wanted` groups. It may end the run."""


@dataclass(frozen=True)
class Node:
    """One piece of a step's work.

    A source is filled by the driver. An op is a function that sees one scope at a time. A call is a role's method.
    A sync copies weights from `source` to `model`. A keep is `cf.keep_groups`, which the compiler makes a gate.
    A system task is a function that sees whole columns, after the role if it names a model.

    `name` is a label. It seeds sampling and stands in stored runs, and the other fields say what the node is.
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
    mini_batches: int = 1  # each is spread over all ranks
    source: str | None = None
    after: tuple[str, ...] = ()
    when: When = When()
    where: str = ""  # the user's file and line
    method_kind: MethodKind | None = None  # of a call, if its method has one
    owner: str = ""  # the model or op that the flow called, whose name its metrics carry
    repeat: int = 1  # which of the flow's calls of that method or op it is
    seeded: bool = True  # whether the random generators are seeded for it

    # The compiler sets the rest.
    on_replica: bool = False  # runs on the rollout replica that serves `method`, or as a sync, updates that
    system_kind: TaskKind = TaskKind.FUNCTION  # what a system task does
    part_of: str | None = None  # the flow's call that it was added for
    twin_of: str | None = None  # the flow's node that it repeats on held-out prompts
    evaluating: bool = False
    is_evaluated: bool = False  # samples from the policy that is evaluated, as opposed to a judge
    seeded_as: str = ""  # the name that seeds it, where that is not its own: all held-out sets share one
    keeps_owner: bool = False  # logs the run's `reward` for a sampler that is not the first, and its own keys too
    summarises: bool = False  # a system task whose one small result goes to the driver
    lenient: bool = False  # its first input decides the rows, and what another lacks is None
    stale: bool = False  # may read weights that are `schedule.max_staleness` steps old
    sliced: bool = False  # a stale call that runs as partial rollouts, which carry on under new weights
    slow: bool = False  # runs reward functions, and so is worth spreading over all op workers
    gate: Gate | None = None

    @property
    def group(self) -> GroupId:
        """The worker group that runs a node which has a model."""
        assert self.model
        return GroupId(self.model, self.method if self.on_replica and self.method else "")

    @cached_property
    def access(self) -> dict[GroupId, bool]:
        """The worker groups that it uses, and whether it writes each one's model."""
        access = {self.group: self.writes} if self.model else {}
        return access | {GroupId(self.source): False} if self.source else access

    @property
    def updates_replica(self) -> bool:
        """Whether it is the weight sync that keeps a rollout replica up to date, as opposed to a `cf.sync`."""
        return self.kind == "sync" and self.on_replica

    @property
    def mix(self) -> float:
        """How far a sync moves its target's weights towards its source's."""
        return 1.0 if self.updates_replica else float(self.args[0])

    @property
    def task_kind(self) -> TaskKind:
        if self.kind == "call":
            return _TASK_KINDS.get(self.method_kind, TaskKind.CALL)
        return TaskKind.SYNC if self.kind == "sync" else self.system_kind

    @property
    def divisible(self) -> bool:
        """Whether running it on some prompts at a time leaves its result the same."""
        return self.scope != "batch" and not self.writes and self.mini_batches == 1

    @property
    def samples(self) -> Any:
        """The `n` of a call of `generate`."""
        return self.args[1] if len(self.args) > 1 else self.kwargs.get("n", 1)

    def with_samples(self, n: int) -> "Node":
        """A call of `generate` with another `n`."""
        return replace(self, args=self.args[:1], kwargs={**self.kwargs, "n": n})

    @cached_property
    def refs(self) -> list[Ref]:
        return find_leaves((self.args, self.kwargs), Ref)

    @cached_property
    def inputs(self) -> list[str]:
        """The nodes whose results it reads, in the order of its arguments."""
        return list(dict.fromkeys(ref.node for ref in self.refs))


class Graph:
    """A flow's nodes, in the order of its code. An edge is data, `cf.after`, or the order of access to a model."""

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
                for group_id, writes in node.access.items()
                if group_id in other.access and (writes or other.access[group_id])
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
