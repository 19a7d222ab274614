"""The nodes that evaluate: twins of the flow's own, which run on held-out prompts and change no model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from chatflow.compiler.flows import calls
from chatflow.compiler.sample_sources import SampleSource
from chatflow.config.schema import Config
from chatflow.flow.graph import BATCH, EVAL, Graph, MethodKind, Node, Ref, When, replace_leaves
from chatflow.flow.role import Role
from chatflow.records.errors import Refused
from chatflow.roles.base import NetworkRole


def evaluation_nodes(
    flow: Graph, sources: Sequence[SampleSource], config: Config, roles: Mapping[str, type[Role]]
) -> list[Node]:
    """The calls that lead to the reward and KL. In a flow without a reward, those that lead to its losses."""
    scored = [source for source in sources if source.reward]
    losses = [node for node in calls(flow, MethodKind.TRAIN) if issubclass(roles[node.owner], NetworkRole)]
    goals = [source.logger() for source in scored] or losses
    if not goals:
        raise Refused("data.eval: the flow has no reward and no loss to evaluate; remove the held-out data")
    samplers, nodes = {source.sampler.name for source in scored}, []
    for node in flow.upstream([name for goal in goals for name in goal.inputs]):
        if node.writes:
            raise Refused(
                f"{node.where}: evaluation needs the result of {node.name}, which would change that model. "
                "Compute the reward with a method that only reads, or remove data.eval."
            )
        resampled = node.name in samplers and node.inputs == [BATCH]
        nodes.append(node.with_samples(config.eval.samples_per_prompt) if resampled else node)
    return [_twin(node) for node in [*nodes, *goals]]


def _twin(node: Node) -> Node:
    args, kwargs = replace_leaves((node.args, dict(node.kwargs)), Ref, lambda ref: replace(ref, node=EVAL + ref.node))
    twin = replace(node, name=EVAL + node.name, args=args, kwargs=kwargs, twin_of=node.name)
    return replace(twin, after=(), when=When(), evaluating=True, writes=False)
