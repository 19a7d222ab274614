"""Encodes a chat example as the first release did, for the runs that it began. What it returns must never change.

That release gave a chat template nothing but the messages, and found a turn by rendering the chat's beginnings.
"""

import os

from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Messages, Tokenizer


def released_example(tokenizer: Tokenizer, prompt: Messages, messages: Messages) -> tuple[list[int], list[bool]]:
    """The tokens of `messages`, which are `prompt` with its completion, and a mask of the assistant's."""
    tokens = _ids(tokenizer, messages)
    mask = [False] * len(tokens)
    for index in range(min(len(prompt), len(messages) - 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        opening = tokenizer.prompt_ids(prompt if index < len(prompt) else messages[:index], None)
        start = _shared(opening, tokens)
        if start < len(opening) - 1 and start < len(_ids(tokenizer, messages[:index])) - 1:
            raise Refused(
                f"{tokenizer.template.name} rewrites earlier messages, so the first release, which began this run, "
                "cannot tell the assistant's tokens apart; start a new run from this one's model"
            )
        turn = _ids(tokenizer, messages[: index + 1])
        # Some templates write an earlier turn otherwise than a last one. Then only its end token tells.
        stable = (shared := _shared(turn, tokens)) >= len(turn) - 1
        stops = [at for at in range(start, shared if stable else len(tokens)) if tokens[at] in tokenizer.stop_ids]
        end = stops[-1 if stable else 0] + 1 if stops else shared
        mask[start:end] = [True] * (end - start)
    if messages[-1]["role"] == "assistant" and not tokenizer.is_closed(tokens):
        tokens += tokenizer.example_end()
    return tokens, mask + [True] * (len(tokens) - len(mask))


def _ids(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    return tokenizer.started(tokenizer.encode_bare(tokenizer.render_chat(messages, None)))


def _shared(first: list[int], second: list[int]) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - by token is meant
