"""Checks what an environment's `start` and `step` return."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from chatflow.envs.arguments import valid_text
from chatflow.envs.calls import EpisodeFailed
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range, quoted
from chatflow.storage.jsonl import encode_rows
from chatflow.tokenization.tokenizer import Prompt


def read_start(result: Any) -> Prompt | None:
    if result is not None and not _is_prompt(result):
        raise EpisodeFailed(f"start returned {quoted(result)}; return text, messages with role and content, or None")
    prompt: Prompt | None = copy.deepcopy(result)
    return prompt


def read_step(result: Any) -> tuple[str | None, float]:
    with suppress(Exception):  # whatever the result's own methods raise
        observation, reward = result
        reward = math.nan if reward is None else float(reward.__float__())
        if isinstance(observation, str | None) and not is_out_of_range(reward):
            return observation and valid_text(observation), reward
    raise EpisodeFailed(
        f"step returned {quoted(result)}; return (text, reward) to go on, or (None, reward) to end, "
        f"where the reward is {WITHIN_RANGE}"
    )


def _is_prompt(prompt: Any) -> bool:
    """Whether `prompt` is text or messages that a tokenizer can read and the samples file can hold."""
    try:
        encode_rows([{"prompt": prompt}])
    except Exception:  # a lone surrogate, or whatever an object's own methods raise
        return False
    is_chat = isinstance(prompt, list | tuple) and all(map(_is_message, prompt))
    return (is_chat or isinstance(prompt, str)) and len(prompt) > 0


def _is_message(message: Any) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str) and "content" in message):
        return False
    content = message["content"]
    if isinstance(content, list | tuple):
        return all(isinstance(part, Mapping) for part in content) or message["role"] == "tool"
    return isinstance(content, str | None) or message["role"] == "tool"
