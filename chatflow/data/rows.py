"""Brings one raw row, in TRL's, verl's or OpenRLHF's format, into chatflow's columns."""

import os
import re
from typing import Any

from chatflow.config.schema import SourceConfig
from chatflow.records.errors import suggest

DataRow = dict[str, Any]
Messages = list[dict[str, Any]]

_PROMPTS = ("prompt", "input", "context_messages")
_CONVERSATIONS = ("messages", "conversations")
_COMPLETIONS = ("completion", "output", "response")
_STARTS = (*_PROMPTS, *_CONVERSATIONS, "chosen", "text")
_KNOWN = frozenset((*_STARTS, *_COMPLETIONS, "rejected", "label", "instruction", "prompt_index"))
_SPEAKERS = {"human": "user", "gpt": "assistant"}
# Only a name in braces is a field, so that \boxed{} and JSON need no escaping.
_FIELD = re.compile(r"\{\{([^\W\d][\w. -]*)\}\}|\{([^\W\d][\w. -]*)\}")


class BadRow(Exception):
    """An error in one row. The dataset catches it, and adds the row's file and line to the message."""


class RowNormaliser:
    """A converter from one source's raw rows to chatflow's columns. It applies `data.columns` and `data.template`."""

    def __init__(self, source: SourceConfig) -> None:
        self._columns, self._template = source.columns or {}, source.template
        self._headers: dict[tuple[str, ...], tuple[dict[str, str], bool]] = {}
        self.read_columns = {"prompt", *(name for name in self.prompt_columns if name not in (*_STARTS, "instruction"))}
        """The columns that the rows so far were built from."""

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The lower-case names of the columns that a prompt can come from, the likeliest first."""
        template = self._template or ""
        texts = [template] if isinstance(template, str) else [v for m in template for v in m.values()]
        fields = [match[2] for text in texts for match in _FIELD.finditer(text) if match[2]]
        named = [name for name in (*self._columns.values(), *fields) if name]
        return tuple(dict.fromkeys(name.lower() for name in (*named, *_STARTS, "instruction")))

    def normalise(self, raw: Any) -> DataRow | None:
        """The row with its `prompt` and any `completion`, `chosen` and `rejected`; None if it is blank."""
        row: DataRow = raw
        if type(raw) is not dict:
            if raw is not None and not isinstance(raw, str):
                raise BadRow(f'a row must be an object such as {{"prompt": "..."}}, but is {_shown(raw)}')
            row = {"prompt": raw}
        names = tuple(row)
        renames, prompt_only = self._headers.get(names) or self._inspect_header(names)
        if renames:
            row = {renames.get(name, name): value for name, value in row.items()}
        if prompt_only and (prompt := row["prompt"]):  # a fast path for the most common kind of row
            if type(prompt) is not str:
                row["prompt"] = _messages(prompt, "prompt")
                return row
            if not prompt.isspace():
                return row
        if all(map(_is_blank, row.values())):
            return None
        if self._columns:
            made = {new: _lookup(row, old, "columns") for new, old in self._columns.items() if old}
            row = {name: value for name, value in row.items() if name not in self._columns} | made
        if "prompt_index" in row:
            raise BadRow(
                'the column "prompt_index" would hide the row\'s own number; rename it with '
                "data.columns: {source_index: prompt_index, prompt_index: null}"
            )
        if isinstance(self._template, str):
            row["prompt"] = _fill(self._template, row)
        elif self._template:
            row["prompt"] = [{k: _fill(v, row) for k, v in message.items()} for message in self._template]
        return _with_standard_columns(row, self.read_columns)

    def _inspect_header(self, names: tuple[str, ...]) -> tuple[dict[str, str], bool]:
        """The standard spelling of each of `names` that differs from it, and whether only the prompt needs checking.

        The result is cached, because most rows of a file have the same column names.
        """
        folded = {name: name.strip().lower() for name in names}
        renames = {name: low for name, low in folded.items() if low in _KNOWN and low not in names}
        if len(set(renames.values())) < len(renames):
            raise BadRow(f"some of the columns {', '.join(renames)} differ in letter case only; keep one")
        special = _KNOWN.intersection(folded.values()) - {"label"}
        header = renames, special == {"prompt"} and not self._columns and not self._template
        if len(self._headers) < 1000:
            self._headers[names] = header
        return header


def _with_standard_columns(row: DataRow, read: set[str]) -> DataRow:
    """Sets `prompt`, and any `completion`, `chosen` and `rejected`, from the columns that the row's format uses."""
    start = next((name for name in _STARTS if not _is_blank(row.get(name))), None)
    if "prompt" in row and start in ("input", "text"):
        start = None  # next to a prompt column these hold other data, so they do not replace an empty prompt
    if start != "prompt" and "instruction" in row:
        raise BadRow(
            'the prompt is not in one column; build it, as in data.template: "{instruction}\\n{input}", '
            "or name it with data.columns: {prompt: instruction}"
        )
    if start is None:
        if empty := next((name for name in _STARTS if name in row), None):
            raise BadRow(f'"{empty}" is empty; fill it in or remove the row')
        texts = [name for name, value in row.items() if isinstance(value, str | list)]
        raise BadRow(
            f'no "prompt" among the columns {", ".join(row)}; add it, or name its column, as in '
            f"data.columns: {{prompt: {texts[0] if texts else 'question'}}}"
        )
    read.add(start)
    prompt: str | Messages = ""
    if start in _PROMPTS:
        prompt = _content(row, start)
        answer = next((name for name in _COMPLETIONS[1:] if isinstance(row.get(name), str)), None)
        if answer and "completion" not in row:
            row["completion"] = row[answer]
            read.add(answer)
    elif start in _CONVERSATIONS:
        prompt = _messages(row[start], start)
        if prompt[-1]["role"] == "assistant":
            first = [message["role"] for message in prompt].index("assistant", min(1, len(prompt) - 1))
            if first == 0:
                raise BadRow(f'"{start}" has no message before the assistant\'s; add the prompt')
            prompt, row["completion"] = prompt[:first], prompt[first:]
    elif start == "text":
        row["completion"] = _content(row, "text")
    if row.get("completion") is not None:
        row["completion"] = _content(row, "completion")
        read.add("completion")
        if isinstance(row["completion"], list) and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
    if row.get("chosen") is not None and ("rejected" in row or start == "chosen"):
        prompt, row["chosen"], row["rejected"] = _pair(prompt, _content(row, "chosen"), row)
        read.update(("chosen", "rejected"))
    row["prompt"] = prompt
    return row


def _pair(prompt: str | Messages, chosen: str | Messages, row: DataRow) -> tuple[Any, Any, Any]:
    """The prompt and the two answers of a preference pair.

    Some formats start both answers with the prompt. That shared beginning is moved out of them, into the prompt.
    """
    rejected = _content(row, "rejected")
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt:
            return prompt, chosen, rejected
        # The prompt ends before a space, so that it does not end inside a token.
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - by character is meant
        end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
        return shared[:end], chosen[end:], rejected[end:]
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise BadRow('one of "chosen" and "rejected" is text and the other messages; use one form for both')
    if prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, chosen, rejected
    end = 0
    while end < min(len(chosen), len(rejected)) - 1 and chosen[end] == rejected[end]:
        end += 1
    if end == 0 or chosen[end]["role"] != "assistant" or rejected[end]["role"] != "assistant":
        raise BadRow('"chosen" and "rejected" must have the same messages up to an assistant\'s answer')
    if isinstance(prompt, list) and prompt != chosen[: len(prompt)]:
        return prompt + chosen[:end], chosen[end:], rejected[end:]
    return chosen[:end], chosen[end:], rejected[end:]


def _content(row: DataRow, name: str) -> str | Messages:
    value = row.get(name)
    return value if isinstance(value, str) else _messages(value, name)


def _messages(value: Any, name: str) -> Messages:
    if not isinstance(value, list) or not value:
        raise BadRow(f'"{name}" must be text in quotes or a list of messages, but is {_shown(value)}')
    messages = []
    for number, message in enumerate(value, 1):
        if isinstance(message, dict) and isinstance(message.get("from"), str) and "value" in message:
            message = {"role": _SPEAKERS.get(message["from"], message["from"]), "content": message["value"]}
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise BadRow(f'message {number} of "{name}" needs "role" and "content", but is {_shown(message)}')
        if len(message) != 2 or type(message.get("content")) is not str:
            message = _plain_message(message, f'message {number} of "{name}"')
        messages.append(message)
    return messages


def _plain_message(message: DataRow, what: str) -> DataRow:
    """`message` without its null fields, and with content that is a list of text parts joined into one text."""
    # Parquet gives every message every key, and templates test whether a key is present.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(p, dict) and type(p.get("text")) is str for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f'{what} needs text as its "content", but has {_shown(content)}')
    return message | {"content": content}


def _lookup(row: DataRow, name: str, setting: str) -> Any:
    """The value of the column `name`, in any letter case. A name with dots reaches a field inside a column."""
    if name in row:
        return row[name]
    keys = {key.strip().lower(): key for key in row if isinstance(key, str)}
    if name.lower() in keys:
        return row[keys[name.lower()]]
    outer, dot, inner = name.partition(".")
    if dot and outer.lower() in keys:
        value = row[keys[outer.lower()]]
        if value is None or isinstance(value, dict):
            return None if value is None else _lookup(value, inner, setting)
    literal = f" (for the text itself, write {{{{{name}}}}})" if setting == "template" else ""
    raise BadRow(f'data.{setting} names "{name}"{literal}, which this row lacks; {suggest(name, keys.values())}')


def _fill(template: str, row: DataRow) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        value = _lookup(row, match[2], "template")
        if value is None or isinstance(value, list | dict):
            raise BadRow(f'data.template needs text in "{match[2]}", but it is {_shown(value)}')
        return str(value)

    return _FIELD.sub(replace, template)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip("\x1a").strip())


def _shown(value: Any) -> str:
    return "missing" if value is None else repr(value)[:80]
