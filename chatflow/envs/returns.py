"""Checks what an environment's `start` and `step` return, and the reward of an environment or an agent."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from chatflow.data.images import naming_images
from chatflow.envs.calls import EpisodeFailed
from chatflow.envs.content import Content, image_parts
from chatflow.envs.given_content import given_content, image_content
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range, quoted
from chatflow.storage.jsonl import encode_rows
from chatflow.tokenization.tokenizer import Prompt

T = TypeVar("T")


def read_start(result: Any) -> Prompt | None:
    """The prompt that `start` returned, if any. Its images have yet to be read. Raises `EpisodeFailed`."""
    if result is None:
        return None
    with suppress(Exception):  # a lone surrogate, or whatever an object's own methods raise
        if prompt := _read_prompt(result):
            return prompt
    raise EpisodeFailed(
        f"start returned {quoted(result)}; return text, messages with role and content, a PIL image, a list of texts "
        "and images, or None"
    )


def read_step(result: Any) -> tuple[Content | None, float]:
    """The observation and the reward that `step` returned. Raises `EpisodeFailed`."""
    with suppress(Exception):  # whatever the result's own methods raise
        observation, given = result
        content = None if observation is None else given_content(observation)
        if (observation is None or content is not None) and (reward := read_reward(given)) is not None:
            return content, reward
    raise EpisodeFailed(
        f"step returned {quoted(result)}; return (text, reward) to go on, or (None, reward) to end, "
        f"where the reward is {WITHIN_RANGE}. A PIL image, or a list of texts and images, may stand for the text"
    )


def read_reward(given: Any) -> float | None:
    """A reward as a float, where None becomes NaN. Returns None if `given` is no number, or is out of range."""
    with suppress(Exception):  # whatever the value's own methods raise
        reward = math.nan if given is None else float(given.__float__())  # `float` alone would take a string too
        return None if is_out_of_range(reward) else reward
    return None


def _read_prompt(given: Any) -> Prompt | None:
    """A copy of `given`, if it is a prompt that a tokenizer can read and the samples file can hold."""
    if isinstance(given, str):
        return _checked_copy(given)
    if content := given_content(given):
        given = [{"role": "user", "content": content}] if image_parts(content) else None
    if not (isinstance(given, list | tuple) and all(map(_has_role, given))):
        return None
    messages = [_read_message(message) for message in given]
    return None if None in messages else [message for message in messages if message]


def _read_message(message: Mapping[str, Any]) -> dict[str, Any] | None:
    parts = message["content"] if isinstance(message["content"], list | tuple) else [message["content"]]
    if not any(map(image_content, parts)):
        return _checked_copy(dict(message)) if _has_text(message) else None
    if (content := given_content(parts, separator="")) is None:
        return None
    return _checked_copy({**message, "content": naming_images(content)}) | {"content": content}


def _checked_copy(value: T) -> T:
    """A copy of `value`. Raises an error if the samples file could not hold it."""
    encode_rows([{"prompt": value}])
    return copy.deepcopy(value)


def _has_role(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str) and "content" in message


def _has_text(message: Mapping[str, Any]) -> bool:
    content = message["content"]
    if isinstance(content, list | tuple):
        return all(isinstance(part, Mapping) for part in content) or message["role"] == "tool"
    return isinstance(content, str | None) or message["role"] == "tool"
