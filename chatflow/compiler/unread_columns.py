"""Finds the data's columns that no part of a job asks for, which `chatflow check` lists."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chatflow.agents.command import Command
from chatflow.compiler.flows import calls
from chatflow.config.schema import Config
from chatflow.data.dataset import Dataset
from chatflow.flow.graph import Graph, MethodKind
from chatflow.flow.role import Role
from chatflow.rewards.kinds import kind_of
from chatflow.roles.registry import BUILT_IN

if TYPE_CHECKING:
    from chatflow.compiler.preflight import JobSpec

_ANSWERS = {"completion", "chosen", "rejected"}  # which reading makes, and only `encode` uses
TRUTHS = {"ground_truth", "reward_model", "label", "answer", "solution"}  # where a reward looks for the reference


def unread_columns(job: "JobSpec", dataset: Dataset, *, truths: bool = True) -> list[str]:
    """Those that neither reading nor the job's flow, rewards and environments use."""
    read = set(dataset.read_columns) - _ANSWERS
    columns = [name for name in dataset.columns if not {name, f"data_{name}"} & read]
    return unnamed_columns(job.config, job.graph, job.roles, columns, truths=truths)


def unnamed_columns(
    config: Config, graph: Graph, roles: Mapping[str, type[Role]], columns: Sequence[str], *, truths: bool = True
) -> list[str]:
    """Code that is handed whole rows, such as an environment, counts as reading the columns that its source names.

    With `truths`, a reward that asks for the reference reads every column in which it looks for that.
    """
    references = TRUTHS if truths else set()
    refs = [*(ref for node in graph.nodes.values() for ref in node.refs), *graph.returned.values()]
    names = {str(ref.path[0]) for ref in refs if ref.path}
    names |= {column for node in calls(graph, MethodKind.ENCODE) for column in node.args[1:] or ["completion"]}
    code = list(_user_code(graph, roles))
    for entry in (entry for name in roles for entry in config.models[name].functions):
        reads = kind_of(entry).reads(entry, columns)
        names |= reads.columns | (references if reads.ground_truth else set())
        code += [reads.code] if reads.code else []
    source = "\n".join(map(_source, code))
    return [
        column
        for column in columns
        if not {column, f"data_{column}"} & names and not re.search(rf"""["'.](data_)?{re.escape(column)}\b""", source)
    ]


def _user_code(graph: Graph, roles: Mapping[str, type[Role]]) -> Iterator[Any]:
    for node in graph.nodes.values():
        yield from (each for each in (node.function, *node.args, *node.kwargs.values()) if callable(each))
    yield from (role for role in roles.values() if role not in BUILT_IN.values())


def _source(code: Any) -> str:
    if isinstance(code, Command):
        return "\n".join(path.read_text(errors="replace") for path in code.scripts())
    with suppress(OSError, TypeError):  # as for a function that was typed at a prompt
        return inspect.getsource(getattr(code, "func", code))
    return ""
