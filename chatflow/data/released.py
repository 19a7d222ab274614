"""Reads a row as the first release did, whose stored runs hold a fingerprint of the result.

Only a run that it began on data that is now refused trains on these rows. What this returns must never change.
"""

import os
from typing import Any

from chatflow.data.mapping import ColumnMapping
from chatflow.data.messages import is_chat
from chatflow.data.rows import as_row, standard_spellings
from chatflow.data.values import BadRow, DataRow, Messages, is_blank, without_nulls

_STARTS = ("prompt", "input", "context_messages", "messages", "conversations", "chosen", "text")
RELEASED_COLUMNS = (*_STARTS, "completion", "output", "response", "rejected")
_UNREADABLE = "this run reads its data as the first release did, which cannot read this row; correct or remove it"


def released_row(raw: Any, mapping: ColumnMapping) -> DataRow | None:
    """The row, or None if it is blank. Raises `BadRow` if that release refused it."""
    row = as_row(raw)
    renames = standard_spellings(tuple(row))
    if all(map(is_blank, row.values())):
        return None
    row = mapping.apply({renames.get(name, name): value for name, value in row.items()}, removes_any_case=False)
    start = next((name for name in _STARTS if not is_blank(row.get(name))), None)
    if start is None or (start != "prompt" and "instruction" in row):
        raise BadRow(_UNREADABLE)
    prompt: str | Messages = ""
    if start in ("prompt", "input", "context_messages"):
        prompt = _content(row[start])
        answer = next((row[name] for name in ("output", "response") if isinstance(row.get(name), str)), None)
        if answer is not None:
            row.setdefault("completion", answer)
    elif start in ("messages", "conversations"):
        prompt = _messages(row[start])
        roles = [message["role"] for message in prompt]
        if len(roles) > 1 and roles[-1] == "assistant":
            cut = roles.index("assistant", 1)
            prompt, row["completion"] = prompt[:cut], prompt[cut:]
    elif start == "text":
        row["completion"] = row["text"]
    if row.get("completion") is not None:
        row["completion"] = _content(row["completion"])
        if isinstance(row["completion"], list) and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
    if row.get("chosen") is not None and ("rejected" in row or start == "chosen"):
        prompt, row["chosen"], row["rejected"] = _pair(prompt, _content(row["chosen"]), _content(row.get("rejected")))
    row["prompt"] = prompt
    return row


def differs(released: DataRow, row: DataRow) -> bool:
    """Whether the first release's reading of a row has another prompt or other answers than today's."""
    names = [name for name in ("prompt", "completion", "chosen", "rejected") if released.get(name) is not None]
    return any(_spelled(released[name]) != _spelled(row.get(name)) for name in names)


def _spelled(value: Any) -> str:
    # A template writes 2.0 for 2, and keeps the order of a call's arguments, but not that of a message's fields.
    return repr([sorted(each.items()) for each in value] if is_chat(value) else value)


def _pair(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    if type(chosen) is not type(rejected):
        raise BadRow(_UNREADABLE)
    end = 0
    if isinstance(chosen, str):
        if prompt:
            return prompt, chosen, rejected
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - by character is meant
        end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    elif prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, chosen, rejected
    else:
        while end < min(len(chosen), len(rejected)) - 1 and chosen[end] == rejected[end]:
            end += 1
        if isinstance(prompt, list) and prompt != chosen[: len(prompt)]:
            return prompt + chosen[:end], chosen[end:], rejected[end:]
    return chosen[:end], chosen[end:], rejected[end:]


def _content(value: Any) -> str | Messages:
    return value if isinstance(value, str) else _messages(value)


def _messages(value: Any) -> Messages:
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise BadRow(_UNREADABLE)
    messages = []
    for message in value:
        if isinstance(speaker := message.get("from"), str) and "value" in message:
            message = {"role": {"human": "user", "gpt": "assistant"}.get(speaker, speaker), "content": message["value"]}
        message = without_nulls(message)
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(isinstance(p, dict) and type(p.get("text")) is str for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) or not isinstance(message.get("role"), str):
            raise BadRow(_UNREADABLE)
        messages.append(message | {"content": content})
    return messages
