"""Assigns each of a flow's calls to the workers that serve it, and adds the weight syncs that this takes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from chatflow.compiler.keep_groups import as_gate
from chatflow.config.schema import Config
from chatflow.flow.graph import MethodKind, Node, Ref, When
from chatflow.flow.role import Role
from chatflow.roles.policy import Policy
from chatflow.roles.protocols import AdapterHost, is_interruptible
from chatflow.roles.reward import FunctionScorer
from chatflow.schedule.placement import pool_of, worker_group_of


def assign_calls(
    nodes: Sequence[Node], config: Config, roles: Mapping[str, type[Role]], written: Collection[str]
) -> list[Node]:
    """The nodes that run for `nodes`, in order. `written` names the models that the flow changes."""
    assigned: list[Node] = []
    for node in nodes:
        if node.kind == "keep":  # it repeats the calls before it, with the calls that were split off them
            parts = [each.name for each in assigned if each.part_of and each.kind == "call"]
            assigned.append(as_gate(replace(node, after=(*node.after, *parts))))
            continue
        for part in _split_reward(node, config):
            if part.kind != "call":
                assigned.append(part)
            elif host := _adapter_host(nodes, part.group.model, config, roles, written):
                assigned.append(replace(part, model=host, method=AdapterHost.base_logprobs.__name__))
            else:
                assigned += _placed(part, config, roles[part.group.model], part.model in written)
    return assigned


def _placed(call: Node, config: Config, role: type[Role], is_trained: bool) -> Iterator[Node]:
    """A call on its worker group. If that is a trained model's rollout replica, a weight sync comes first."""
    on_replica = bool(worker_group_of(config, call.group.model, call.method).method)
    samples = call.method_kind is MethodKind.GENERATE and not (call.writes or call.evaluating)
    stale = samples and is_trained and config.schedule.max_staleness > 0
    if on_replica and is_trained:
        yield Node(
            f"{call.name}:sync",
            "sync",
            call.model,
            call.method,
            writes=True,
            source=call.model,
            when=When() if stale else call.when,  # a stale call relies on an earlier step's sync
            owner=call.owner,
            on_replica=True,
            part_of=call.name,
            evaluating=call.evaluating,
        )
    yield replace(call, on_replica=on_replica, stale=stale, sliced=stale and is_interruptible(role, str(call.method)))


def has_functions(node: Node, config: Config) -> bool:
    return node.method_kind is MethodKind.SCORE and bool(config.models[node.owner].functions)


def _split_reward(node: Node, config: Config) -> Iterator[Node]:
    """Moves reward functions to the op workers, so that they hold no device while they run."""
    if not has_functions(node, config):
        yield node
        return
    settings, kwargs = config.models[node.owner], dict(node.kwargs)
    if settings.path:
        classifier = replace(node, name=f"{node.name}:classifier", part_of=node.name, twin_of=None)
        yield classifier
        kwargs["classifier"] = Ref(classifier.name)
    scorer = FunctionScorer(node.owner, config)
    yield replace(
        node, kind="system", model=None, method=None, function=scorer, kwargs=kwargs, scope="group", slow=True
    )


def _adapter_host(
    nodes: Sequence[Node], name: str, config: Config, roles: Mapping[str, type[Role]], written: Collection[str]
) -> str | None:
    """The LoRA policy on the same devices that is the frozen policy `name`, once its adapters are switched off."""
    frozen, role = config.models[name], roles[name]
    called = {getattr(role, node.method or "", None) for node in nodes if name in (node.model, node.source)}
    if not _loads_as_policy(role) or name in written or frozen.calls or called != {Policy.logprobs}:
        return None
    for host in written:
        other = config.models[host]
        same = all(getattr(other, key) == getattr(frozen, key) for key in ("path", "revision", "devices", "dtype"))
        if other.lora and _loads_as_policy(roles[host]) and same and pool_of(other) == pool_of(frozen):
            return host
    return None


def _loads_as_policy(role: type[Role]) -> bool:
    """A subclass with a `setup` of its own may change the weights that it has loaded."""
    return issubclass(role, Policy) and role.setup is Policy.setup
