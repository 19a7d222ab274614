"""The nodes that evaluate: twins of the flow's own, which run on each held-out set and change no model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from chatflow.compiler.assignment import assign_calls
from chatflow.compiler.flows import calls, origin
from chatflow.compiler.held_out import HeldOutSet, held_out_sets
from chatflow.compiler.held_out_columns import columns_read, source_columns
from chatflow.compiler.sample_sources import SampleSource, sample_sources
from chatflow.compiler.samples import CompletionsFile
from chatflow.compiler.splits import DataSplit
from chatflow.config.schema import Config, EvalConfig
from chatflow.data.batch import Batch
from chatflow.flow.graph import BATCH, EVAL, Graph, MethodKind, Node, Ref, When
from chatflow.flow.leaves import find_leaves, replace_leaves
from chatflow.records.errors import Refused
from chatflow.records.run_files import COMPLETIONS
from chatflow.roles.base import NetworkRole
from chatflow.storage.folder import Folder

if TYPE_CHECKING:
    from chatflow.compiler.preflight import JobSpec


@dataclass(frozen=True)
class Evaluation:
    """A job's held-out sets, each with its own copy of the nodes that evaluate. Without `data.eval` it has none."""

    settings: EvalConfig
    split: DataSplit | None = None
    sets: Sequence[HeldOutSet] = ()
    nodes_by_set: Sequence[Sequence[Node]] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for nodes in self.nodes_by_set for node in nodes]

    def sources(self) -> dict[str, Batch]:
        """The prompts of each set, by the name of the node that holds them."""
        return {each.prefix + BATCH: each.batch(self.split) for each in self.sets} if self.split else {}


def plan_evaluation(job: "JobSpec", config: Config, folder: Folder | None, written: Collection[str]) -> Evaluation:
    """Completions go into the run's `folder`, if there is one. `written` names the models that the flow changes."""
    if not job.eval:
        return Evaluation(config.eval)
    assigned = assign_calls([_twin(node) for node in evaluated_nodes(job)], config, job.roles, written)
    sets = held_out_sets(config, job.eval)
    completions = folder / COMPLETIONS if folder and config.eval.write_completions else None
    return Evaluation(
        config.eval, job.eval, sets, [[_for_set(n, each, completions) for n in assigned] for each in sets]
    )


def evaluated_nodes(job: "JobSpec") -> list[Node]:
    """The calls that lead to the reward and KL. In a flow without a reward, those that lead to its losses.

    The nodes that record the completions come last.
    """
    flow, sources = job.graph, sample_sources(job.graph, job.config, job.roles)
    losses: list[Node] = []
    if recorded := [source for source in sources if source.reward]:
        needed = _needed(flow, [_recorder(replace(source, returned={}), job) for source in recorded])
        counts = _sample_counts(flow, needed, recorded, job.config.eval.samples_per_prompt)
    else:
        losses = [node for node in calls(flow, MethodKind.TRAIN) if issubclass(job.roles[node.owner], NetworkRole)]
        if not losses:
            raise Refused("data.eval: the flow has no reward and no loss to evaluate; remove the held-out data")
        needed, counts = _needed(flow, losses), {}
        for source in (source for source in sources if source.sampler.name in needed):
            has_kl = source.reference and source.reference.node in needed
            recorded.append(source if has_kl else replace(source, reference=None))
    for node in (flow.nodes[name] for name in needed):
        if node.writes:
            raise Refused(
                f"{node.where}: evaluation needs the result of {node.name}, which would change that model. "
                "Compute the reward with a method that only reads, or remove data.eval."
            )

    recorders: list[Node] = []
    for source in recorded:
        returned = {name: value for name, value in source.returned.items() if _can_add(job, value, needed, counts)}
        recorders.append(_recorder(replace(source, returned=returned, suffix=source.suffix if recorders else ""), job))
    policies, nodes = _evaluated_policies(flow, recorded), []
    for name in _needed(flow, [*losses, *recorders]):
        node = flow.nodes[name].with_samples(counts[name]) if name in counts else flow.nodes[name]
        nodes.append(replace(node, is_evaluated=name in policies))
    return [*nodes, *losses, *recorders]


def _recorder(source: SampleSource, job: "JobSpec") -> Node:
    return source.recorder(CompletionsFile(None, source.suffix, job.config.eval.pass_reward))


def _needed(flow: Graph, goals: Sequence[Node]) -> list[str]:
    return [node.name for node in flow.upstream([name for goal in goals for name in goal.inputs])]


def _earlier_samplers(flow: Graph, sampler: Node) -> list[Node]:
    """The calls of `generate` whose samples this one reads."""
    return [node for node in flow.upstream(sampler.inputs) if node.method_kind is MethodKind.GENERATE]


def _sample_counts(flow: Graph, needed: Sequence[str], scored: Sequence[SampleSource], n: int) -> dict[str, int]:
    """The samplers that draw `n` samples in place of the flow's number. One that continues those samples does not.

    At an `n` of 1, one whose prompts the flow builds keeps the flow's number, as it did in the first release.
    """
    samplers, counts = {source.sampler.name for source in scored}, {}
    for node in (flow.nodes[name] for name in needed if name in samplers):
        continues = any(earlier.name in counts for earlier in _earlier_samplers(flow, node))
        if node.inputs == [BATCH] or (n > 1 and not continues):
            counts[node.name] = n
    return counts


def _evaluated_policies(flow: Graph, sources: Sequence[SampleSource]) -> set[str]:
    """The calls of `generate` that take `eval.temperature`. A judge, which reads samples and is not scored, is none."""
    scored = {sampler.name for node in calls(flow, MethodKind.SCORE) if (sampler := origin(flow, node))}
    names = set()
    for source in sources:
        sampler, earlier = source.sampler, _earlier_samplers(flow, source.sampler)
        if source is sources[0] or not earlier or sampler.name in scored:
            names |= {sampler.name, *(node.name for node in earlier if node.owner == sampler.owner)}
    return names


def _can_add(job: "JobSpec", returned: Any, needed: Collection[str], counts: Mapping[str, int]) -> bool:
    """Whether a value that the flow returns can be computed on held-out rows, as a column of the completions."""
    flow, refs = job.graph, find_leaves(returned, Ref)
    further = [node for node in flow.upstream([ref.node for ref in refs]) if node.name not in needed]
    regrouped = any(flow.nodes[name].samples != count for name, count in counts.items())
    if any(node.writes or (regrouped and node.scope == "group") for node in further):
        return False
    read = columns_read(job, [*refs, *(ref for node in further for ref in node.refs)])
    return not read or all(read <= columns for columns in source_columns(job))


def _twin(node: Node) -> Node:
    args, kwargs = replace_leaves((node.args, dict(node.kwargs)), Ref, lambda ref: replace(ref, node=EVAL + ref.node))
    twin = replace(node, name=EVAL + node.name, args=args, kwargs=kwargs, twin_of=node.name)
    return replace(twin, after=(), when=When(), evaluating=True, writes=False)


def _for_set(twin: Node, held_out: HeldOutSet, completions: Folder | None) -> Node:
    """A set's copy of an assigned twin. All copies share its reward functions, and with them any pool of processes."""

    def renamed(name: str) -> str:
        return held_out.prefix + name.removeprefix(EVAL)

    folder = completions / held_out.name if completions else None
    arguments = replace_leaves((twin.args, dict(twin.kwargs)), Ref, lambda ref: replace(ref, node=renamed(ref.node)))
    args, kwargs = replace_leaves(arguments, CompletionsFile, lambda file: replace(file, folder=folder))
    part_of = twin.part_of and renamed(twin.part_of)
    return replace(twin, name=renamed(twin.name), args=args, kwargs=kwargs, part_of=part_of, seeded_as=twin.name)
