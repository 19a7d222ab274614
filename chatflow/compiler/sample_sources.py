"""Finds, for each `generate` that is trained on, the reward and reference that its samples file and metrics show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from chatflow.compiler.assignment import has_functions
from chatflow.compiler.flows import calls, origin, training_samplers
from chatflow.compiler.samples import (
    ByName,
    CompletionsFile,
    SamplesFile,
    record_completions,
    record_samples,
    record_unrewarded,
)
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, MethodKind, Node, Ref
from chatflow.flow.role import Role
from chatflow.records.events import TaskKind
from chatflow.roles.base import NetworkRole
from chatflow.roles.policy import Policy
from chatflow.roles.registry import role_class
from chatflow.storage.folder import Folder

# Where several models score the same samples, the config chooses the headline's by giving it one of these names.
_HEADLINE_REWARD, _HEADLINE_REFERENCE = "reward", "ref"


@dataclass(frozen=True)
class SampleSource:
    """A call of `generate`, with the results that belong beside its samples."""

    sampler: Node
    reward: Ref | None
    reference: Ref | None  # the log-probs that the KL is taken from
    returned: Mapping[str, Ref | ByName]  # further columns of the samples file
    suffix: str  # of the samples file's name
    after: tuple[str, ...]
    is_first: bool  # of the flow's samplers

    def writer(self, folder: Folder, config: Config) -> Node:
        """The node that writes a step's samples into `folder`, and logs their reward and KL."""
        return self._node(record_samples, self.returned, SamplesFile(folder, self.suffix, config.samples, config.steps))

    def recorder(self, file: CompletionsFile) -> Node:
        """The node that does the same for a held-out set, and hands the driver each prompt's scores."""
        node = self._node(record_completions if self.reward else record_unrewarded, self.returned, file)
        return replace(node, summarises=True)

    def _node(self, function: Callable[..., object], *more: Any) -> Node:
        sampler = self.sampler
        return Node(
            f"{TaskKind.SAMPLES}:{sampler.name}",
            "system",
            function=function,
            args=(Ref(sampler.name), self.reward, self.reference, *more),
            after=self.after,
            when=sampler.when,
            owner=sampler.owner,
            repeat=sampler.repeat,
            system_kind=TaskKind.SAMPLES,
            lenient=True,
            keeps_owner=not self.is_first,
        )


def sample_sources(flow: Graph, config: Config, roles: Mapping[str, type[Role]]) -> list[SampleSource]:
    """The headline's source comes first. Only a built-in role's sequences have the fields that a samples file needs."""
    samplers = [node for node in training_samplers(flow) if issubclass(roles[node.owner], NetworkRole)]
    rewarded = _rewarded(flow, samplers)
    in_order = sorted(samplers, key=lambda sampler: sampler.name not in rewarded)
    return [_source(flow, config, sampler, samplers, sampler.name in rewarded) for sampler in in_order]


def _rewarded(flow: Graph, samplers: Sequence[Node]) -> set[str]:
    """The samplers whose rows have the `reward` that the flow returns.

    A judge's `generate` makes one row of each that it reads, so a reward that is read from its text is theirs too,
    unless they are trained on a score of their own.
    """
    if "reward" not in flow.returned:
        return set()
    node, names = flow.nodes[flow.returned["reward"].node], {sampler.name for sampler in samplers}
    about = node if node.name in names else origin(flow, node)
    if about is None or about.name not in names:
        return names
    found = {about.name}
    while about.samples == 1 and (about := origin(flow, about)) and not _has_own_reward(flow, about, node):
        found.add(about.name)
    return found


def _has_own_reward(flow: Graph, sampler: Node, returned: Node) -> bool:
    """Whether the sampler's rows are trained on a score of theirs, and not on the reward that is `returned`."""
    trains = [node.name for node in calls(flow, MethodKind.TRAIN) if origin(flow, node) is sampler]
    read = flow.upstream(trains)
    is_scored = any(node.method_kind is MethodKind.SCORE and origin(flow, node) is sampler for node in read)
    return is_scored and not any(node is returned for node in read)


def _details(flow: Graph, config: Config, sampler: Node, reward: Ref, headline: Node | None) -> dict[str, ByName]:
    """The parts and reasons of all reward functions that lead to `reward`. Those of the `headline` have no prefix."""
    scorers = [node for node in flow.upstream([reward.node]) if has_functions(node, config)]
    names = {
        "" if node is headline else node.owner + (f"#{node.repeat}/" if node.repeat > 1 else "/"): node.name
        for node in scorers
        if origin(flow, node) is sampler and sampler.when.within(node.when)
    }
    fields = {"reward_parts": "numbers", "reward_reasons": "reasons"} if names else {}
    return {
        column: ByName({prefix: Ref(name, (field,)) for prefix, name in names.items()})
        for column, field in fields.items()
    }


def _source(flow: Graph, config: Config, sampler: Node, samplers: Sequence[Node], is_rewarded: bool) -> SampleSource:
    def reader(kind: MethodKind, accept: Callable[[str], bool]) -> Node | None:
        """The first call of this kind on the sampler's rows, by an accepted model, that runs in all of its steps."""
        readers = [node for node in calls(flow, kind) if origin(flow, node) is sampler and accept(node.owner)]
        return next((node for node in readers if sampler.when.within(node.when)), None)

    def is_frozen(model: str) -> bool:
        return config.models[model].optimizer is None and model != sampler.owner

    def belongs(ref: Ref) -> bool:
        """Whether a returned value is not about another sampler's rows."""
        others = [node for node in samplers if node is not sampler]
        node = flow.nodes[ref.node]
        return node is sampler or not any(other is node or other is origin(flow, node) for other in others)

    returned = {name: ref for name, ref in flow.returned.items() if name != "reward" and belongs(ref)}
    scorer = reader(MethodKind.SCORE, lambda model: model == _HEADLINE_REWARD)
    scorer = scorer or reader(MethodKind.SCORE, lambda _: True)
    reward = flow.returned["reward"] if is_rewarded else Ref(scorer.name) if scorer else None
    details = _details(flow, config, sampler, reward, scorer) if reward else {}
    # A returned value keeps its name, except that a reward model's own score always comes with its parts.
    if scorer and reward == Ref(scorer.name) and "reward_parts" in details.keys() & returned.keys():
        returned["returned_reward_parts"] = returned.pop("reward_parts")
    columns = details | returned
    scored_by = reader(MethodKind.LOGPROBS, lambda model: model == _HEADLINE_REFERENCE)
    scored_by = scored_by or reader(MethodKind.LOGPROBS, is_frozen)
    reference = Ref(scored_by.name) if scored_by else None
    teacher = None if reference else reader(MethodKind.TOP_LOGPROBS, is_frozen)
    if teacher and role_class(teacher.owner, config.models[teacher.owner]) is Policy:  # whose fields are known
        reference = Ref(teacher.name, ("chosen",))
    is_first = sampler is samplers[0]
    suffix = "" if is_first else f"-{sampler.name}"
    gates = tuple(node.name for node in flow.nodes.values() if node.kind == "keep")
    return SampleSource(sampler, reward, reference, columns, suffix, gates, is_first)
