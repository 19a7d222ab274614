"""Turns an episode into the conversation that the page shows: its messages, calls and branches, at a bounded size."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from chatflow.report.images import IMAGES, digests_in
from chatflow.report.texts import LEAST_LETTERS, LETTERS, label, message_parts, plain_text, shorten

T = TypeVar("T")
_TURNS, _LEAST_TURNS = 40, 6  # of all branches, and of each
_BRANCHES = 12
_ENTRIES = 160  # of all branches. A message has one for each call


class Entry(NamedTuple):
    """One paragraph of a conversation. Its `kind` is a class in the page's style sheet."""

    kind: str
    speaker: str
    text: str


def conversation(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The `turns` of an episode's first row, and its further `branches`, each from where it leaves an earlier one."""
    shown = _ends(range(len(rows)), _BRANCHES)
    paths = {index: _prompt(rows[index]) + _transcript(rows[index]) for index in shown}
    forks = {index: _fork(index, paths) for index in shown[1:]}
    own = [_transcript(rows[0]), *(paths[index][shared:] for index, (_, shared) in forks.items())]
    first, *others = _fitted([_entries(messages, len(own)) for messages in own])
    branches = [
        {"index": index, "source": source, "shared": shared, "turns": turns}
        for (index, (source, shared)), turns in zip(forks.items(), others, strict=True)
    ]
    return {"turns": first} | ({"branches": branches, "branch_count": len(rows)} if branches else {})


def _prompt(row: Mapping[str, Any]) -> list[Any]:
    return prompt if isinstance(prompt := row.get("prompt", ""), list) else [prompt]


def _transcript(row: Mapping[str, Any]) -> list[Any]:
    return transcript if isinstance(transcript := row.get("env_transcript"), list) else []


def _fork(index: int, paths: Mapping[int, list[Any]]) -> tuple[int, int]:
    """The first of the earlier branches with which this one shares the most messages, and how many those are.

    Its last message is always its own: two answers to one request may read alike.
    """

    def shared(other: int) -> int:
        pairs = zip(paths[index][:-1], paths[other], strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    source = max((other for other in paths if other < index), key=shared)
    return source, shared(source)


def _ends(items: Sequence[T], most: int) -> list[T]:
    return list(items) if len(items) <= most else [*items[: most // 2], *items[-most // 2 :]]


def _entries(messages: list[Any], branches: int) -> list[Entry]:
    """Of one of so many `branches`, which share the room."""
    most = max(_TURNS // branches, _LEAST_TURNS)
    by_message = [_of_message(each) for each in _ends(messages, most)]
    if len(messages) > most:
        by_message.insert(most // 2, [Entry("note", "", f"[… {len(messages) - most:,} more messages …]")])
    entries, most = [entry for each in by_message for entry in each], _ENTRIES // branches
    shown = _ends(entries, most)
    if len(entries) > most:
        shown.insert(most // 2, Entry("note", "", f"[… {len(entries) - most:,} more calls and messages …]"))
    return shown


def _of_message(message: Any) -> list[Entry]:
    if not isinstance(message, dict):
        return [Entry("other", "", plain_text(message))]
    speaker, asides, content, calls = message_parts(message)
    kind = (
        "completion" if message.get("role") == "assistant" else "result" if message.get("role") == "tool" else "other"
    )
    entries = [Entry("aside", speaker, "\n".join(asides))] if asides else []
    entries += [Entry(kind, speaker, content)] if content or not (asides or calls) else []
    entries += [Entry(IMAGES, "", " ".join(images))] if (images := digests_in([message])) else []
    return entries + [_of_call(call) for call in calls]


def _of_call(call: Any) -> Entry:
    if not (isinstance(call, dict) and "name" in call):
        return Entry("call", "calls", plain_text(call))
    arguments = call.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Entry("call", label(f"calls {call['name']}"), text)


def _fitted(branches: list[list[Entry]]) -> list[list[Entry]]:
    """Shortens the longest texts, until all have room or each is as short as it may be."""
    lengths, letters = [len(entry.text) for entries in branches for entry in entries], LETTERS
    while letters > LEAST_LETTERS and sum(min(length, letters) for length in lengths) > 2 * LETTERS:
        letters = max(letters * 3 // 4, LEAST_LETTERS)
    return [
        [entry if entry.kind == IMAGES else entry._replace(text=shorten(entry.text, letters)) for entry in entries]
        for entries in branches
    ]
