"""Fast paths for the most common kinds of row. Each gives what `RowReader` would, or leaves the row to it."""

from collections.abc import Callable
from functools import partial

from chatflow.data.formats import CONVERSATIONS
from chatflow.data.messages import first_answer, read_messages
from chatflow.data.values import DataRow, Warn

Shortcut = Callable[[DataRow, Warn], bool]
"""Completes a row in place and returns True, or leaves it unchanged and returns False."""


def _prompt(row: DataRow, warn: Warn) -> bool:
    prompt = row["prompt"]
    if type(prompt) is str:
        return bool(prompt) and not prompt.isspace()
    if prompt:
        row["prompt"] = read_messages(prompt, "prompt", warn)
    return bool(prompt)


def _prompt_and_answers(answers: tuple[str, ...], row: DataRow, warn: Warn) -> bool:
    kind = type(row["prompt"])
    for name in answers:
        if type(row[name]) is not kind:
            return False
    if kind is str:
        return _prompt(row, warn)
    if kind is not list:
        return False
    read = {"prompt": read_messages(row["prompt"], "prompt", warn)}
    for name in answers:
        read[name] = read_messages(row[name], name, warn)
        if read[name][0]["role"] != "assistant":
            return False
    row.update(read)
    return True


def _conversation(column: str, row: DataRow, warn: Warn) -> bool:
    if type(row[column]) is not list:
        return False
    messages = read_messages(row[column], column, warn)
    cut = first_answer(messages)
    if cut is None or messages[-1]["role"] != "assistant" or messages[cut - 1]["role"] != "user":
        return False
    row["completion"], row["prompt"] = messages[cut:], messages[:cut]
    return True


SHORTCUTS: dict[frozenset[str], Shortcut] = {
    frozenset(("prompt",)): _prompt,
    frozenset(("prompt", "completion")): partial(_prompt_and_answers, ("completion",)),
    frozenset(("prompt", "chosen", "rejected")): partial(_prompt_and_answers, ("chosen", "rejected")),
    **{frozenset((column,)): partial(_conversation, column) for column in CONVERSATIONS},
}
"""By the set of a row's columns that can belong to its conversation."""
