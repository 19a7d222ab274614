"""Divides a preference pair into its prompt and its two answers."""

import os
from typing import Any

from chatflow.data.messages import as_chat
from chatflow.data.values import BadRow, Message, Messages


def divided_pair(prompt: str | Messages, chosen: str | Messages, rejected: str | Messages) -> tuple[Any, Any, Any]:
    """The prompt and the two answers of a preference pair.

    Some formats start both answers with the prompt. That shared beginning is moved out of them, into the prompt.
    """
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
        return as_chat(prompt), chosen, rejected
    end = 0
    while end < min(len(chosen), len(rejected)) - 1 and _same_turn(chosen[end], rejected[end]):
        end += 1
    # Both may go on with the same call, and differ only in its result or in the user's reply.
    while end and (chosen[end]["role"] != "assistant" or rejected[end]["role"] != "assistant"):
        end -= 1
    if end == 0:
        if not prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
            raise BadRow('the pair has no prompt; add "prompt", or name its column, as in data.columns: {prompt: NAME}')
        raise BadRow('"chosen" and "rejected" must have the same messages up to an assistant\'s answer')
    if isinstance(prompt, str) or prompt == chosen[: len(prompt)]:
        return chosen[:end], chosen[end:], rejected[end:]
    if prompt[0]["role"] == "system" and prompt[1:] and prompt[1:] == chosen[: len(prompt) - 1]:
        prompt = prompt[:1]  # only the system message is missing from the answers' own beginning
    return prompt + chosen[:end], chosen[end:], rejected[end:]


def _same_turn(one: Message, other: Message) -> bool:
    """Fields such as `id` and `weight` set only the assistant's messages apart."""
    if one["role"] == "assistant":
        return one == other
    return all(one.get(key) == other.get(key) for key in ("role", "content", "name", "tool_call_id"))
