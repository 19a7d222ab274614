"""Cuts a prompt down to a number of tokens, and leaves its start token, its chat template and each image whole."""

import bisect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from chatflow.data.image_tokens import ImageToken
from chatflow.data.images import images_in, text_of
from chatflow.records.errors import Refused
from chatflow.tokenization.image_marks import without_first
from chatflow.tokenization.template import Messages


def keep_end(ids: list[int], limit: int, start: list[int]) -> list[int]:
    remaining_tokens = limit - len(start)
    if remaining_tokens < 1:
        raise Refused(f"a limit of {limit} tokens leaves no room after the start token; raise it")
    return start + ids[-remaining_tokens:]


def abridge_rendered(
    text: str, limit: int, dividers: Iterable[str], abridge: Callable[[str], str]
) -> tuple[list[str], list[float]]:
    """What `shorten_text` can keep of a text with the special tokens `dividers`, and perhaps more.

    Returns a list in which texts alternate with the special tokens, and the factor by which each text became shorter.
    """
    names = "|".join(map(re.escape, sorted(dividers, key=len, reverse=True))) or "(?!)"
    parts = re.split(f"({names})", text)[-2 * limit - 5 :]
    whole, parts[::2] = parts[::2], [abridge(part) for part in parts[::2]]
    return parts, [len(before) / len(after) if after else 1.0 for before, after in zip(whole, parts[::2], strict=True)]


def shorten_text(
    ids: list[int], limit: int, start: list[int], special: Collection[int], factors: Sequence[float] = ()
) -> list[int]:
    """Cuts off a text's beginning. A rendered chat, which has `special` tokens, loses its longest messages' middles.

    `factors` says how many times longer the last messages were before they were abridged.
    """
    dividers = [i for i in range(len(start), len(ids)) if ids[i] in special]
    if not dividers:
        return keep_end(ids, limit, start)
    edges = list(zip([len(start) - 1, *dividers], [*dividers, len(ids)], strict=True))
    scales = dict(zip(reversed(edges), reversed(factors), strict=False))
    excess, cuts = len(ids) - limit, []
    for left, right in sorted(edges, key=lambda pair: (pair[0] - pair[1]) * scales.get(pair, 1.0)):
        spare = right - left - 1 - 8  # four tokens at either edge may be the template's, such as a role
        if (cut := min(spare, excess)) > 0:
            at = left + 5 + (spare - cut) // 2
            cuts += [at, at + cut]
            excess -= cut
    ends = [0, *sorted(cuts), len(ids)]
    shorter = [token for first, last in zip(ends[::2], ends[1::2], strict=True) for token in ids[first:last]]
    return keep_end(shorter, limit, start) if excess > 0 else shorter


def shorten_chat(prompt: Messages, limit: int, tokens: Callable[[Messages], int | None]) -> Messages:
    """Drops the oldest whole turns, then the beginning of the longest message's text. Only a turn takes images with it.

    `tokens` counts a chat's tokens, or gives None for one that is far over the limit.
    """

    def fits(chat: Messages) -> bool:
        return (count := tokens(chat)) is not None and count <= limit

    if fits(prompt):
        return prompt
    turns = [i for i, message in enumerate(prompt) if message["role"] == "user"] or [0]
    kept = bisect.bisect_left(turns, True, key=lambda i: fits([*prompt[: turns[0]], *prompt[i:]]))
    chat = [*prompt[: turns[0]], *prompt[turns[min(kept, len(turns) - 1)] :]]
    while not fits(chat):
        index = max(range(len(chat)), key=lambda i: len(text_of(chat[i]["content"])))
        size = len(text_of(chat[index]["content"]))
        if size <= 1 and any(images_in(chat)):
            raise Refused(
                f"the images and the chat template alone are over {limit} tokens, and an image is never cut; raise "
                "data.max_prompt_tokens, or have data.image_processor_kwargs make the images smaller"
            )
        if size <= 1:
            raise Refused(f"the chat template alone is over {limit} tokens; raise data.max_prompt_tokens")
        # Cut at most half at a time, so that a long system message and a long question both get shorter.
        low, high = 1, size // 2
        if size > limit and tokens(_cut(chat, index, high)) is None:
            low = high
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(_cut(chat, index, middle)) else (middle + 1, high)
        chat = _cut(chat, index, low)
    return chat


def _cut(chat: Messages, index: int, characters: int) -> list[Mapping[str, Any]]:
    shorter = {**chat[index], "content": without_first(chat[index]["content"], characters)}
    return [*chat[:index], shorter, *chat[index + 1 :]]


def example_length(tokens: list[int], mask: list[bool], context: int | None) -> int:
    """How many of an example's first tokens a model with this `context` is given.

    One with images that is cut ends with a trained token. None of those is an image's, or stands around one.
    """
    if context is None or len(tokens) <= context:
        return len(tokens)
    if ImageToken not in map(type, tokens):
        return context
    return next((length for length in range(context, 0, -1) if mask[length - 1]), 1)
