"""Cuts a prompt down to a number of tokens, and leaves its start token and its chat template whole."""

import bisect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from chatflow.records.errors import Refused
from chatflow.tokenization.template import Messages


def keep_end(ids: list[int], limit: int, start: list[int]) -> list[int]:
    remaining_tokens = limit - len(start)
    if remaining_tokens < 1:
        raise Refused(f"a limit of {limit} tokens leaves no room after the start token; raise it")
    return start + ids[-remaining_tokens:]


def shorten_text(ids: list[int], limit: int, start: list[int], special: Collection[int]) -> list[int]:
    """Cuts off a text's beginning. A rendered chat, which has `special` tokens, loses its longest message's middle."""
    marks = [i for i in range(len(start), len(ids)) if ids[i] in special]
    if not marks:
        return keep_end(ids, limit, start)
    edges = zip([len(start) - 1, *marks], [*marks, len(ids)], strict=True)
    left, right = max(edges, key=lambda pair: pair[1] - pair[0])
    spare = right - left - 1 - 8  # four tokens at either edge may be the template's, such as a role
    if spare <= 0:
        return keep_end(ids, limit, start)
    cut = min(spare, len(ids) - limit)
    at = left + 5 + (spare - cut) // 2
    shorter = ids[:at] + ids[at + cut :]
    return shorter if len(shorter) <= limit else shorten_text(shorter, limit, start, special)


def shorten_chat(prompt: Messages, limit: int, tokens: Callable[[Messages], int]) -> Messages:
    """Drops the oldest whole turns, then the beginning of the longest message."""

    def fits(chat: Messages) -> bool:
        return tokens(chat) <= limit

    if fits(prompt):
        return prompt
    turns = [i for i, message in enumerate(prompt) if message["role"] == "user"] or [0]
    kept = bisect.bisect_left(turns, True, key=lambda i: fits([*prompt[: turns[0]], *prompt[i:]]))
    chat = [*prompt[: turns[0]], *prompt[turns[min(kept, len(turns) - 1)] :]]
    while not fits(chat):
        index = max(range(len(chat)), key=lambda i: len(chat[i]["content"]))
        size = len(chat[index]["content"])
        if size <= 1:
            raise Refused(f"the chat template alone is over {limit} tokens; raise data.max_prompt_tokens")
        # Cut at most half at a time, so that a long system message and a long question both get shorter.
        low, high = 1, size // 2
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(_cut(chat, index, middle)) else (middle + 1, high)
        chat = _cut(chat, index, low)
    return chat


def _cut(chat: Messages, index: int, characters: int) -> list[Mapping[str, Any]]:
    return [*chat[:index], {**chat[index], "content": chat[index]["content"][characters:]}, *chat[index + 1 :]]
