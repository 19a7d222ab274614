"""Sends each of a flow's calls to the workers that serve it, and adds the weight syncs that this takes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from chatflow.config.schema import Config
from chatflow.flow.graph import Node, Ref, When
from chatflow.roles.protocols import AdapterHost
from chatflow.roles.reward import FunctionScorer
from chatflow.schedule.placement import pool_of, worker_group_of

_CLASSIFIER = ":classifier"


def route(nodes: Sequence[Node], config: Config, written: Collection[str], pausing: Collection[str]) -> list[Node]:
    """`written` names the models that the flow changes, and `pausing` those that can sample in slices."""
    routed: list[Node] = []
    for node in nodes:
        for part in _split_reward(node, config):
            if part.kind == "keep":  # it repeats the calls before it, and so their classifiers
                classifiers = [each.name for each in routed if each.name.endswith(_CLASSIFIER)]
                part = replace(part, after=(*part.after, *classifiers))
            if part.kind != "call":
                routed.append(part)
                continue
            model = str(part.model)
            if host := _adapter_host(nodes, model, config, written):
                routed.append(replace(part, model=host, method=AdapterHost.base_logprobs.__name__))
                continue
            group_id = worker_group_of(config, model, part.method)
            samples = part.method == "generate" and not (part.writes or part.evaluating)
            stale = samples and model in written and config.schedule.max_staleness > 0
            if group_id != model and model in written:
                when = When() if stale else node.when  # a stale call relies on an earlier step's sync
                routed.append(Node(f"{node.name}:sync", "sync", group_id, writes=True, source=model, when=when))
            routed.append(replace(part, model=group_id, stale=stale, sliced=stale and model in pausing))
    return routed


def has_functions(node: Node, config: Config) -> bool:
    return node.method == "score" and bool(config.models[str(node.model)].functions)


def _split_reward(node: Node, config: Config) -> Iterator[Node]:
    """Moves reward functions to the op workers, so that they hold no device while they run."""
    if not has_functions(node, config):
        yield node
        return
    name, kwargs = str(node.model), dict(node.kwargs)
    if config.models[name].path:
        yield replace(node, name=node.name + _CLASSIFIER)
        kwargs["classifier"] = Ref(node.name + _CLASSIFIER)
    scorer = FunctionScorer(name, config.models[name], config.steps)
    yield replace(
        node, kind="system", model=None, method=None, function=scorer, kwargs=kwargs, scope="group", slow=True
    )


def _adapter_host(nodes: Sequence[Node], name: str, config: Config, written: Collection[str]) -> str | None:
    """The LoRA policy on the same devices that is this frozen one, once its adapter is switched off."""
    frozen = config.models[name]
    methods = {node.method for node in nodes if name in node.access}
    if frozen.role != "policy" or name in written or frozen.calls or methods != {"logprobs"}:
        return None
    for host in written:
        other = config.models[host]
        same = all(getattr(other, key) == getattr(frozen, key) for key in ("role", "path", "devices", "dtype"))
        if other.lora and same and pool_of(other) == pool_of(frozen):
            return host
    return None
