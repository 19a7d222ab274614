"""Records the user's code that a job names by its module or is given as a function, and says what has changed in it."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from chatflow.agents.command import Command
from chatflow.compiler.preflight import JobSpec
from chatflow.config.redaction import is_server
from chatflow.config.source import load_object
from chatflow.flow.graph import Ref
from chatflow.flow.leaves import replace_leaves
from chatflow.job.code_digest import file_digest
from chatflow.job.code_origin import is_built_in
from chatflow.job.fingerprint import masked_params
from chatflow.job.live_code import WHOLE, describe

CodeRecord = dict[str, dict[str, str]]
"""For each config key that names code, the digests that `describe` gives."""

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Bytecode, and so a digest, is comparable only within one version."""
_MOST_NAMED = 5
_IN_FLOW = "compute_flow, in "
# A run in this process may change the user's values in ways that the bytecode does not show. This maps the digest
# after such a run to the record from before it, so that a second run in the process does not take that for an edit.
_before_a_run: dict[str, dict[str, str]] = {}
_log = logging.getLogger("chatflow")


def record_code(job: JobSpec) -> CodeRecord:
    return {key: _before_a_run.get(each[WHOLE], each) for key, each in _described(job).items()}


@contextmanager
def discounting_changes(job: JobSpec, record: CodeRecord) -> Iterator[None]:
    """What the user's code does to its own values inside the block is not taken for an edit by a later run."""
    try:
        yield
    finally:
        for key, after in _described(job).items():
            if key in record and after[WHOLE] != record[key][WHOLE]:
                _before_a_run[after[WHOLE]] = record[key]


def code_differences(stored: Mapping[str, Mapping[str, str]], now: CodeRecord) -> Iterator[str]:
    """A line for each key whose code has changed. It gives names and no values, since a value may be a secret."""
    said: set[str] = set()
    for key, parts in now.items():
        if key in stored and stored[key].get(WHOLE) != parts[WHOLE]:
            changed = [name for name in parts if name != WHOLE and stored[key].get(name, parts[name]) != parts[name]]
            if not (key.startswith(_IN_FLOW) and changed and said.issuperset(changed)):
                named = ", ".join(changed[:_MOST_NAMED]) or "its code, or a value that it reads or is given,"
                yield f"{key}: {named} {'have' if len(changed) > 1 else 'has'} changed"
            said.update(changed)


def config_keys(record: Mapping[str, Any]) -> list[str]:
    """The keys of a record, without those for the single nodes of a flow."""
    return [key for key in record if not key.startswith(_IN_FLOW)]


def _described(job: JobSpec) -> CodeRecord:
    record, secrets = {}, masked_params(job)
    for key, value, docstrings in _named_code(job):
        try:
            record[key] = describe(value, docstrings=docstrings, secrets=secrets)
        except Exception as error:  # the user's objects may fail in any way when they are looked at
            _log.warning("%s: a resume will not notice changes to this code (%s)", key, type(error).__name__)
    return record


def _named_code(job: JobSpec) -> Iterator[tuple[str, Any, bool]]:
    """Each key, what it names, and whether a model may read its docstrings. A FILE.py counts by its text instead."""
    config = job.config
    if (config.compute_flow is None or _names_module(config.compute_flow)) and not is_built_in(job.flow):
        yield "compute_flow", job.flow, False
        for node in job.graph.nodes.values():
            given = {name: value for name, value in node.kwargs.items() if name != "env"}
            arguments = replace_leaves((node.args, given), Ref, lambda ref: ref.node)
            op = (node.function, node.scope) if node.function is not None and not is_built_in(node.function) else None
            yield _IN_FLOW + node.name, (op, arguments), False
            if env := node.kwargs.get("env"):
                yield f"{_IN_FLOW}the env of {node.name}", env, True
            if callable(agent := node.kwargs.get("agent")):
                yield f"{_IN_FLOW}the agent of {node.name}", agent, True
    for node in job.graph.nodes.values():
        if isinstance(command := node.kwargs.get("agent"), Command):
            words = [os.path.basename(word) if os.path.isabs(word) else word for word in command.args]  # it may move
            yield f"{_IN_FLOW}the command of {node.name}", (words, [*map(file_digest, command.scripts())]), False
    for name in job.roles:
        model = config.models[name]
        references = {f"functions.{index}": entry.function for index, entry in enumerate(model.functions)}
        for part, reference in {"role": model.role, **references}.items():
            key = f"models.{name}.{part}"
            if _names_module(reference) and not reference.startswith("chatflow."):
                yield key, load_object(reference, key), False


def _names_module(reference: str) -> bool:
    return ":" in reference and not is_server(reference) and not reference.rpartition(":")[0].endswith(".py")
