"""A step's work, whatever its placement: the calls, their rows, and the rows' lengths."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from chatflow.config.schema import Config
from chatflow.flow.graph import MethodKind, Node
from chatflow.models.info import ModelInfo
from chatflow.records.groups import GroupId
from chatflow.roles.call_sampling import call_token_limit, plays_episodes


@dataclass(frozen=True)
class Lengths:
    """Token counts. Time is estimated from the sample, and memory from `most`."""

    sample: tuple[int, ...]  # ascending
    mean: float
    most: int
    common: int = 0  # the tokens that all the sampled prompts begin with, such as a system prompt

    @classmethod
    def of(cls, counts: Iterable[int], most: int = 0) -> Self:
        sample = tuple(sorted(counts))
        return cls(sample, sum(sample) / len(sample), max(most, sample[-1]))

    def longest_of(self, rows: float) -> int:
        """What to expect of the longest among so many."""
        return self.sample[int(len(self.sample) * rows / (rows + 1))]


NO_TOKENS = Lengths.of([0])


@dataclass(frozen=True)
class RowShape:
    """What a node works on, for each of the step's prompts."""

    prompts: Lengths
    completions: Lengths = NO_TOKENS
    count: int = 1
    siblings: int = 1  # adjacent rows that share a prompt


@dataclass(frozen=True)
class Workload:
    """What the planner must know of a job: its networks, the lengths of its rows, and how to route its nodes."""

    config: Config
    model_info: Mapping[str, ModelInfo]  # of the models that are Hugging Face networks
    policies: Collection[str]  # those of them that are language models with their heads
    prompts: Lengths
    completions: Mapping[str, Lengths]  # by the name of a `generate` or `encode`. One that is absent runs to the limit
    route: Callable[[Config], Sequence[Node]]  # a step's nodes, under a config that differs in its placement
    permits: Callable[[Config, GroupId], bool]  # whether a run would accept a worker group's layout

    def rows(self, nodes: Sequence[Node]) -> dict[str, RowShape]:
        found: dict[str, RowShape] = {}
        for node in nodes:
            inputs = [found[name] for name in node.inputs] or [RowShape(self.prompts)]
            rows = max(inputs, key=lambda rows: (rows.count, rows.completions is not NO_TOKENS))
            if node.method_kind in (MethodKind.GENERATE, MethodKind.ENCODE):
                asked = node.samples if node.method_kind is MethodKind.GENERATE else max(len(node.args) - 1, 1)
                count = asked if isinstance(asked, int) else 1
                if rows.completions is not NO_TOKENS:  # as a judge's prompt does, it holds an earlier completion
                    sizes = (size + round(rows.completions.mean) for size in rows.prompts.sample)
                    rows = replace(rows, prompts=Lengths.of(sizes, rows.prompts.most + rows.completions.most))
                rows = RowShape(
                    rows.prompts,
                    self.completions.get(node.name, Lengths.of([completion_limit(self.config, node)])),
                    rows.count * count,
                    count,
                )
            found[node.name] = rows
        return found


def completion_limit(config: Config, sampler: Node) -> int:
    """Without a limit of their own, episodes are taken to be all their turns at full length."""
    tokens, episodes = call_token_limit(config, sampler), config.episodes
    return (episodes.max_tokens or episodes.max_turns * tokens) if plays_episodes(sampler) else tokens


def replica_rows(node: Node, rows: RowShape, prompts: int, replicas: int) -> int:
    """The most rows that a replica has in one mini-batch of a task."""
    row = rows.siblings if node.method_kind is MethodKind.GENERATE else 1  # it is handed prompts, not samples
    together = {"row": row, "group": rows.count, "batch": rows.count * prompts}[node.scope]
    return together * math.ceil(rows.count * prompts / together / node.mini_batches / replicas)


def micro_batches(
    count: int, siblings: int, prompt: float, completion: float, budget: int, together: int = 1, common: int = 0
) -> tuple[int, float]:
    """How many passes `count` rows take, and the tokens in all of them. A prompt counts once in each that has it.

    So do the first `common` tokens, which all prompts share.
    """
    if common:
        passes, own = micro_batches(count, siblings, prompt - common, completion, max(budget - common, 1), together)
        return passes, own + passes * common
    prompts, most = math.ceil(count / siblings), math.ceil(count / together)
    least = prompts * prompt + count * completion

    def tokens(passes: int) -> float:
        parted = 0 if together >= siblings else passes - math.gcd(passes, prompts)
        return least + min(parted, count - prompts) * prompt

    passes = max(math.ceil(least / budget), 1)
    if tokens(passes) > passes * budget:  # every further pass repeats a prompt
        passes = math.ceil((least - prompt) / max(budget - prompt, completion, 1))
    if prompt + 2 * completion > budget or (siblings == 1 and 2 * (prompt + completion) > budget):
        passes = most
    return (passes := max(min(passes, most), 1)), tokens(passes)
