"""Checks that the held-out sets fit the flow: their names, their columns, and what pass@k needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from chatflow.compiler.assignment import has_functions
from chatflow.compiler.evaluation import evaluated_nodes
from chatflow.compiler.held_out import held_out_sets
from chatflow.compiler.held_out_columns import columns_read, source_columns
from chatflow.compiler.reward_data import episode_columns
from chatflow.compiler.sample_sources import sample_sources
from chatflow.compiler.unread_columns import TRUTHS, unread_columns
from chatflow.flow.graph import EVAL, Graph, Node
from chatflow.records.errors import Refused
from chatflow.records.events import TaskKind
from chatflow.rewards.functions import RewardFunctions
from chatflow.tracking.estimates import estimate_names

if TYPE_CHECKING:
    from chatflow.compiler.preflight import JobSpec

_POOLED_FIGURES = ("reward", "kl", "completion_tokens", "prompts", *estimate_names(()))
_REMEDY = "Map one of its own by `columns: {NEW: OLD}` in that source, or if it has no such value, add it as null."


def check_evaluation(job: "JobSpec", *, as_released: bool = False) -> list[str]:
    """Returns warnings. In a run that the first release began, a source that lacks a column is only a warning."""
    if not job.eval:
        return []
    config, nodes = job.config, evaluated_nodes(job)
    if config.eval.pass_at and not any(source.reward for source in sample_sources(job.graph, config, job.roles)):
        raise Refused(
            "eval.pass_at: the flow has no reward for its samples, so none can pass. Score them with a reward model, "
            'have the flow return {"reward": ...}, or remove eval.pass_at.'
        )
    owners = {node.owner for node in nodes if node.owner}
    for each in held_out_sets(config, job.eval):
        if each.prefix != EVAL and each.name in (taken := owners.union(_POOLED_FIGURES)):
            what = "a model or op of the flow" if each.name in owners else "a figure of all sets"
            raise Refused(
                f'data.eval: a set cannot be named "{each.name}", since {EVAL}{each.name} is where the metrics have '
                f"{what}; choose a name other than {', '.join(sorted(taken))}"
            )
    return list(_check_columns(job, nodes, as_released))


def _check_columns(job: "JobSpec", nodes: Sequence[Node], as_released: bool) -> Iterator[str]:
    train, in_any_source = job.train.dataset, set[str]().union(*source_columns(job))
    for index, (source, columns) in enumerate(zip(job.config.data.eval or (), source_columns(job), strict=True)):
        if columns.issuperset(train.columns):
            continue
        where = f"data.eval.{index} ({source.name or source.path})"
        lacking = _named_columns(job, nodes, columns) - columns
        if problem := next(_unmet_needs(job, nodes, columns), None):
            # Code that training already gives None for a column is written for that.
            is_meant = lacking and all(any(row[name] is None for row in train.scan([name])) for name in lacking)
            if not (is_meant or as_released) or any(_unmet_needs(job, nodes, in_any_source)):
                raise Refused(f"{where}: {problem}. {_REMEDY}")
            yield f"{where}: {problem}, so it gets None. {_REMEDY}"
        elif lacking:
            names = ", ".join(f'"{name}"' for name in sorted(lacking))
            yield f"{where}: has no column {names}, which the evaluated code may read in the training data. {_REMEDY}"


def _unmet_needs(job: "JobSpec", nodes: Sequence[Node], columns: set[str]) -> Iterator[str]:
    """What evaluation requires, and a source with these `columns` lacks."""
    for node in nodes:
        if missing := columns_read(job, node.refs) - columns:
            reader = "the flow's reward" if node.task_kind is TaskKind.SAMPLES else node.name
            yield f'{reader} reads the column "{min(missing)}", and this source has only {", ".join(sorted(columns))}'
    for name in dict.fromkeys(node.owner for node in nodes if has_functions(node, job.config)):
        try:
            RewardFunctions(job.config.models[name], f"models.{name}").check(
                [*sorted(columns), *episode_columns(job.graph)]
            )
        except Refused as error:
            yield str(error).partition(" (data.columns:")[0]


def _named_columns(job: "JobSpec", nodes: Sequence[Node], columns: set[str]) -> set[str]:
    """The training data's columns that the evaluated code may read. A reward finds its reference under several."""
    train = job.train.dataset
    roles = {node.owner: job.roles[node.owner] for node in nodes if node.owner in job.roles}
    evaluated = replace(job, graph=Graph([replace(node, after=()) for node in nodes]), roles=roles)
    named = set(train.columns) - set(unread_columns(evaluated, train, truths=not columns & TRUTHS))
    return named - (train.read_columns - columns_read(job, [ref for node in nodes for ref in node.refs]))
